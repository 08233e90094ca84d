"""The listener that `watch` puts in the program."""

import math
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import NotPlainData
from torchparity.calls.roles import has_unchecked_preconditions
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError
from torchparity.judge import screen
from torchparity.live.provenance import Provenance
from torchparity.live.sketches import name_of, sketch, tensors_of
from torchparity.live.stacks import Stack
from torchparity.live.torch_internals import without_function_modes
from torchparity.live.watching import exemptions
from torchparity.live.watching.exemptions import CPU_CANNOT, RANDOM, SILENT
from torchparity.live.watching.log import STACK_SUFFIX, Log
from torchparity.live.watching.naming import unwatchable
from torchparity.live.watching.providers import providers
from torchparity.live.watching.repetition import CPU, Repetition, Side, describe_error
from torchparity.live.watching.suspects import Examiner, Suspect
from torchparity.live.watching.twins import Scratch, leaves
from torchparity.results import Finding
from torchparity.settings import Settings
from torchparity.sources.schemas import describe_if_defined
from torchparity.targets.base import Target
from torchparity.targets.loading import load_target

# Views, and whether read-only inputs stay as they were, are checked up to this size and in an operator's first calls.
_THOROUGH_BYTES, _THOROUGH_CALLS = 1 << 20, 4
# After this many legal differences of one sort, the judge sees only the 8th, the 16th and so on.
_ALWAYS_JUDGED = 4
_LEGAL_BEFORE = "it differs as it did before, when that was legal"
_UNSUPPORTED = "the target does not implement it"


class Watcher:
    def __init__(self, log: Log, root: str, target: str | None, imports: tuple[str, ...]) -> None:
        self._log, self._target_name, self._imports = log, target, imports
        self._target: Target | None = None
        self._provenance, self._examiner = Provenance(root), Examiner()
        self._thread = threading.local()
        # Held while the CPU's generator is borrowed, and by the program's own draws.
        self._generator_lock = threading.RLock()
        self._allowances: dict[tuple[str, float], float] = {}
        self._suspicions: Counter[Any] = Counter()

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
            self._log.count(op, "skipped", f"{CPU_CANNOT}: it takes {error}")
        except TorchparityError as error:  # the program may be half-way through importing the target's own file
            self._log.count(op, "skipped", f"the target or the judge did not start: {error}")
        except Exception:  # never the program's problem
            self._log.results.internal_errors.setdefault(op, traceback.format_exc())
            self._log.count(op, "skipped", "torchparity itself failed on it")

    def _prepare(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Repetition | None:
        counts = self._log.results.ops.get(op)
        if self._log.results.findings and counts:
            return None  # a new operator is still tried once, to list it if the CPU can't repeat it
        self._provenance.note(op, args, kwargs)
        tensors = tensors_of(op, args, kwargs)
        if (device := self._device(tensors, kwargs)) is None or (reason := exemptions.why_not_repeated(op)) == SILENT:
            return None
        if reason := reason or exemptions.why_not_comparable(op, device, list(tensors.values())):
            self._log.count(op, "skipped", reason)
            return None
        if (target := self.load_target()) and not target.supports(signature(op).operator):
            self._log.count(op, "unsupported", _UNSUPPORTED)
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
            if not facts.has_data or facts.on_ranks or facts.compiler:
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
            self._log.count(op, "passed")
        elif isinstance(other.error, NotImplementedError):
            self._log.count(op, "unsupported", _UNSUPPORTED)
        elif cpu.error and (isinstance(cpu.error, NotImplementedError) or not _is_about_an_index(cpu.error)):
            self._log.count(op, "skipped", f"{CPU_CANNOT}: {describe_error(cpu.error).splitlines()[0][:100]}")
        elif cpu.error or other.error:
            self._suspect(repetition, cpu, other, [math.inf])
        elif not all(screen.is_dense(item) for item in leaves(cpu.result) if isinstance(item, torch.Tensor)):
            self._log.count(op, "skipped", f"{CPU_CANNOT}: it returns a sparse or nested tensor")
        elif drew and _outline(cpu) == _outline(other):
            self._log.count(op, "skipped", RANDOM)
        else:
            distances = repetition.distances(cpu, other)
            if any(distances) and max(distances) > self._allowance(op, repetition.eps(cpu)):
                self._suspect(repetition, cpu, other, distances)
            else:
                self._log.count(op, "passed")

    def _allowance(self, op: str, eps: float) -> float:
        return self._allowances.get((op, eps)) or screen.usual_allowance(eps, signature(op).pointwise)

    def _suspect(self, repetition: Repetition, cpu: Side, other: Side, distances: list[float]) -> None:
        op, eps, provenance = repetition.op, repetition.eps(cpu), self._provenance
        stack, forward = provenance.stacks.current(), provenance.forward()
        sites, allowance = provenance.sites(stack, forward), self._allowance(op, eps)
        sort = op, eps, sites, tuple(distance > allowance for distance in distances)
        self._suspicions[sort] += 1
        is_due = self._suspicions[sort] <= _ALWAYS_JUDGED or self._suspicions[sort].bit_count() == 1
        if self._log.results.findings or not is_due:
            self._log.count(op, "skipped", "it differs too" if self._log.results.findings else _LEGAL_BEFORE)
            return
        outline = sketch(op, *repetition.arguments_on_cpu())
        if forward and forward.sketch and has_unchecked_preconditions(Call(op, ())):
            outline["forward"] = forward.sketch
        evidence = (repetition.call(), *map(repetition.observation, (cpu, other))) if repetition.is_small else None
        named = {op, outline.get("forward", outline)["op"]}
        custom = tuple(filter(None, (describe_if_defined(name) for name in named if not name.startswith("aten."))))
        name = self._thread.device
        imports = tuple(dict.fromkeys((*self._imports, *providers(name.partition(":")[0]))))
        ruling = self._examiner.examine(Settings(name, imports=imports), Suspect(outline, evidence, custom))
        if ruling.finding:
            self._log.found(_located(ruling.finding, sites, stack, forward.stack if forward else ()))
            return
        self._log.count(op, "skipped" if ruling.undecided else "passed", ruling.undecided)
        if plausible := [distance for distance in distances if distance <= screen.largest_allowance(eps)]:
            self._allowances[op, eps] = max(allowance, min(2 * max(plausible), screen.largest_allowance(eps)))


def _is_about_an_index(error: Exception) -> bool:
    """A device may take more than the CPU does, but not an index that is out of range."""
    return isinstance(error, IndexError) or "out of bounds" in str(error) or "out of range" in str(error)


def _has_drawn_since(state: torch.Tensor) -> bool:
    return not torch.equal(state, torch.default_generator.get_state())


def _outline(side: Side) -> list[Any]:
    return [(item.shape, item.dtype) if isinstance(item, torch.Tensor) else type(item) for item in leaves(side.result)]


def _located(finding: Finding, sites: tuple[str, ...], stack: Stack, forward: Stack) -> Finding:
    lines = []
    for heading, frames in (("The call was made from", stack), ("It is the gradient of a call made from", forward)):
        if frames:
            summary = traceback.StackSummary.from_list([(*frame, None) for frame in reversed(frames)])
            lines += [f"{heading}:\n", *summary.format()]
    return replace(finding, sites=sites, attachments=finding.attachments | {STACK_SUFFIX: "".join(lines)})
