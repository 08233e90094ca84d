"""The listener that `watch` puts in the program."""

import math
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import NotPlainData
from torchparity.calls.roles import has_bad_index, has_unchecked_preconditions
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.judge import screen
from torchparity.judge.verdict import Status
from torchparity.live.provenance import Forward, Provenance
from torchparity.live.sketches import name_of, sketch, tensors_of
from torchparity.live.torch_internals import without_function_modes
from torchparity.live.watching import exemptions
from torchparity.live.watching.log import STACK_SUFFIX, Log
from torchparity.live.watching.repetition import CPU, Repetition, Side
from torchparity.live.watching.suspects import Examiner, Ruling, Suspect, providers
from torchparity.live.watching.twins import Scratch, leaves
from torchparity.reasons import Reason
from torchparity.settings import Settings
from torchparity.sources.given import describe_if_defined
from torchparity.sources.stacks import Stack, Stacks
from torchparity.targets.base import Target
from torchparity.targets.loading import load_target
from torchparity.targets.names import unwatchable

# Views, and whether read-only inputs stay as they were, are checked up to this size and in an operator's first calls.
_THOROUGH_BYTES, _THOROUGH_CALLS = 1 << 20, 4
# A larger call is screened, but not sent to the judge.
_MOST_JUDGED_BYTES = 2 << 30


class Watcher:
    def __init__(self, log: Log, root: str, target: str | None, imports: tuple[str, ...]) -> None:
        self._log, self._target_name, self._imports = log, target, imports
        self._target: Target | None = None
        self._provenance, self._examiner = Provenance(root), Examiner()
        self._thread = threading.local()
        # Held while the CPU's generator is borrowed, and by the program's own draws.
        self._generator_lock = threading.RLock()
        self._allowances: dict[tuple[str, float], float] = {}

    def close(self) -> None:
        self._examiner.close()

    def __call__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, repetition = name_of(operator), None
        with self._unnoticed(op):
            repetition = self._prepare(op, args, kwargs)
        if repetition is None:
            self._log.leave()
            return operator(*args, **kwargs)
        try:
            result, drew = self._run(op, operator, args, kwargs)
        except Exception as error:
            if self._target is None and not isinstance(error, NotImplementedError | torch.OutOfMemoryError):
                with self._unnoticed(op):
                    self._compare(repetition, Side(None, {}, error), drew=False)
            raise
        else:
            with self._unnoticed(op):
                self._compare(repetition, repetition.programs_side(result), drew)
            return result
        finally:
            self._log.leave()

    def _run(self, op: str, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The program's own call, and whether it drew random numbers. Attention may or may not."""
        is_tagged = "nondeterministic_seeded" in signature(op).tags
        if not is_tagged and op.startswith("aten."):
            return operator(*args, **kwargs), False
        with self._generator_lock if is_tagged else nullcontext():
            state = torch.default_generator.get_state()
            result = operator(*args, **kwargs)
            has_own_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
            return result, has_own_generator or _has_drawn_since(state)

    @contextmanager
    def _unnoticed(self, op: str) -> Iterator[None]:
        try:
            with without_function_modes():
                yield
        except NotPlainData as error:
            self._log.count(op, Status.SKIPPED, Reason.CPU_CANNOT_REPEAT.format(f"it takes {error}"))
        except TorchparityError as error:  # the program may be half-way through importing the target's own file
            self._log.count(op, Status.SKIPPED, Reason.TARGET_NOT_LOADED.format(error))
        except Exception:  # never the program's problem
            self._log.fail(op, traceback.format_exc())

    def _prepare(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Repetition | None:
        counts = self._log.results.ops.get(op)
        if counts and (self._log.results.findings or op in self._log.results.internal_errors):
            return None  # a new operator is still tried once, to list it if the CPU can't repeat it
        self._provenance.note(op, args, kwargs)
        tensors = tensors_of(op, args, kwargs)
        if (device := self._device(tensors, kwargs)) is None or exemptions.computes_nothing(op):
            return None
        if reason := exemptions.why_not_compared(op, device, list(tensors.values())):
            self._log.count(op, Status.SKIPPED, reason)
            return None
        if (target := self.load_target()) and not target.supports(signature(op).operator):
            self._log.count(op, Status.UNSUPPORTED, Reason.NOT_IMPLEMENTED)
            return None
        is_early = counts is None or counts.cases < _THOROUGH_CALLS
        thorough = is_early or sum(tensor.nbytes for tensor in tensors.values()) <= _THOROUGH_BYTES
        if signature(op).is_view and not thorough:
            return None
        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = Scratch()
        self._thread.device = self._target_name or str(device).removesuffix(":0")
        self._log.results.target = self._log.results.target or self._thread.device
        provenance = self._provenance
        self._log.enter(op, provenance.sites(provenance.stacks.current(), provenance.forward()))
        return Repetition(op, args, kwargs, tensors, self._target, self._thread.scratch, thorough)

    def _device(self, tensors: dict[Slot, torch.Tensor], kwargs: dict[str, Any]) -> torch.device | None:
        """Where the call runs, if it is one to watch."""
        elsewhere = [tensor.device for tensor in tensors.values() if not tensor.is_cpu]
        if (asked := kwargs.get("device")) and asked.type != "cpu":
            elsewhere.append(asked)
        if self._target_name:
            return None if elsewhere else CPU
        return elsewhere[0] if elsewhere and all(device.type != "meta" for device in elsewhere) else None

    def load_target(self) -> Target | None:
        if self._target is None and self._target_name:
            with self._borrowed_generator(), warnings.catch_warnings(action="ignore"):
                target, facts = load_target(self._target_name, self._imports)
            if not facts.can_run_inline:
                raise unwatchable(facts.name)
            self._target = target
        return self._target

    @contextmanager
    def _borrowed_generator(self) -> Iterator[torch.Tensor]:
        with self._generator_lock:
            state = torch.default_generator.get_state()
            try:
                yield state
            finally:
                torch.default_generator.set_state(state)

    def _compare(self, repetition: Repetition, own: Side, drew: bool) -> None:
        op = repetition.op
        with self._borrowed_generator() as state:
            repeated = repetition.repeat()
            drew = drew or (self._target is None and _has_drawn_since(state))  # a target has no licence to draw
        cpu, other = (own, repeated) if self._target else (repeated, own)
        if cpu.error and other.error:
            self._log.count(op, Status.PASSED)
        elif isinstance(other.error, NotImplementedError):
            self._log.count(op, Status.UNSUPPORTED, Reason.NOT_IMPLEMENTED)
        elif cpu.error and (isinstance(cpu.error, NotImplementedError) or not _has_bad_index(repetition, cpu.error)):
            self._log.count(op, Status.SKIPPED, Reason.CPU_CANNOT_REPEAT.format(type(cpu.error).__name__))
        elif cpu.error or other.error:
            self._suspect(repetition, cpu, other, [math.inf])
        elif not all(screen.is_dense(item) for item in leaves(cpu.result) if isinstance(item, torch.Tensor)):
            self._log.count(op, Status.SKIPPED, Reason.CPU_CANNOT_REPEAT.format("it returns a sparse or nested tensor"))
        elif drew and _outline(cpu) == _outline(other):
            self._log.count(op, Status.SKIPPED, Reason.ONLY_SHAPES_COMPARED)
        else:
            distances = repetition.distances(cpu, other)
            if any(distances) and max(distances) > self._allowance(op, repetition.eps(cpu)):
                self._suspect(repetition, cpu, other, distances)
            else:
                self._log.count(op, Status.PASSED)

    def _allowance(self, op: str, eps: float) -> float:
        return self._allowances.get((op, eps)) or screen.usual_allowance(eps, signature(op).pointwise)

    def _suspect(self, repetition: Repetition, cpu: Side, other: Side, distances: list[float]) -> None:
        """Every result that the screen doesn't pass goes to the judge, however often the like was legal before."""
        op, eps, provenance = repetition.op, repetition.eps(cpu), self._provenance
        if self._log.results.findings:
            self._log.count(op, Status.SKIPPED, Reason.AFTER_A_FINDING)
            return
        stack, forward = provenance.stacks.current(), provenance.forward()
        try:
            ruling = self._examine(repetition, cpu, other, forward)
        except TorchparityError as error:
            self._log.fail(op, Reason.NOT_JUDGED.format(error))
            return
        if ruling.finding:
            frames = _describe_stacks(provenance.stacks, stack, forward.stack if forward else ())
            located = replace(
                ruling.finding, sites=provenance.sites(stack, forward), attachments={STACK_SUFFIX: frames}
            )
            self._log.found(located, ruling.private_files)
        elif reason := ruling.verdict.reason:
            self._log.count(op, Status.SKIPPED, reason.format(ruling.verdict.detail))
        elif cpu.error:
            self._log.count(op, Status.SKIPPED, Reason.CPU_CANNOT_REPEAT.format(type(cpu.error).__name__))
        else:
            self._log.count(op, Status.PASSED)
            if plausible := [distance for distance in distances if distance <= screen.largest_allowance(eps)]:
                widened = min(2 * max(plausible), screen.largest_allowance(eps))
                self._allowances[op, eps] = max(self._allowance(op, eps), widened)

    def _examine(self, repetition: Repetition, cpu: Side, other: Side, forward: Forward | None) -> Ruling:
        if repetition.size_in_bytes > _MOST_JUDGED_BYTES:
            raise TorchparityError(f"its inputs have more than {_MOST_JUDGED_BYTES >> 30} GiB")
        op, name = repetition.op, self._thread.device
        entry = sketch(op, *repetition.arguments_on_cpu())
        if forward and forward.sketch and has_unchecked_preconditions(Call(op, ())):
            entry["forward"] = forward.sketch
        named = {op, entry.get("forward", entry)["op"]}
        custom = tuple(filter(None, (describe_if_defined(each) for each in named if not each.startswith("aten."))))
        suspect = Suspect(repetition.call(), repetition.observation(cpu), repetition.observation(other), entry, custom)
        imports = tuple(dict.fromkeys((*self._imports, *providers(name.partition(":")[0]))))
        return self._examiner.examine(Settings(name, imports=imports), suspect)


def _has_bad_index(repetition: Repetition, error: Exception) -> bool:
    """A device may take more than the CPU does, but not an index that is out of range."""
    return isinstance(error, IndexError) or has_bad_index(repetition.call())


def _has_drawn_since(state: torch.Tensor) -> bool:
    return not torch.equal(state, torch.default_generator.get_state())


def _outline(side: Side) -> list[Any]:
    return [(item.shape, item.dtype) if isinstance(item, torch.Tensor) else type(item) for item in leaves(side.result)]


def _describe_stacks(stacks: Stacks, stack: Stack, forward: Stack) -> str:
    """Files, lines and functions. Not the source, which may hold a secret."""
    lines = []
    for heading, frames in (("The call was made from", stack), ("It is the gradient of a call made from", forward)):
        lines += [f"{heading}:"] if frames else []
        lines += [
            f'  File "{stacks.short_name(path)}", line {line}, in {name}' for path, line, name in reversed(frames)
        ]
    return "".join(f"{line}\n" for line in lines)
