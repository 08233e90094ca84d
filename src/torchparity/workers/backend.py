"""How the checker reaches a target. Nothing outside this package asks which kind of target that is."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, HALVES
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.errors import TorchparityError
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome, with_layouts_of
from torchparity.targets.compilers.facts import Costs
from torchparity.targets.script import Harness, Script
from torchparity.variations import VARIATIONS, Axis
from torchparity.variations.dtype import retype
from torchparity.workers import saved_statistics, worker
from torchparity.workers.sandbox import Chore, Sandbox

# While shrinking a hang, anything this slow is taken for the same hang. The result is confirmed with the real timeout.
_SHORT_TIMEOUT = 0.5
# Workers lost in a row, before we ask whether the target runs anything: at first, and once it has answered a call.
_LOSSES_AT_FIRST, _LOSSES_LATER = 4, 32
# A hang costs a whole timeout, so it counts as this many deaths.
_HANG_WEIGHT = 4
_FIRST_ANSWER_TIMEOUT, _PATIENCE_FOR_A_QUESTION = 10.0, 5.0
_MOST_HISTORY_BYTES = 400 << 20
_FREE = Costs(lowering=0, pack=0, member=0, most_graphs=1)


class Preflight(NamedTuple):
    """Calls of one operator that must work before any other's result means anything, and the backend to run them on."""

    backend: "Backend"
    calls: list[Call]
    missing_dtypes: frozenset[str] = frozenset()
    is_about_lazy_bits: bool = False


class Backend:
    """Runs calls on a target in a worker process. This one runs each directly; `CompilerBackend` compiles it first."""

    #: Whether a new call costs so much that planning and shrinking need a budget.
    is_metered = False
    #: Whether calls that are prepared together also run together, so that one can spoil another.
    has_packs = False
    #: The stage that is named for a failure of the call itself, if the target has stages.
    last_stage: str | None = None
    #: How many of this operator's prepared calls have hung.
    hangs_in_runs = 0

    def __init__(self, sandbox: Sandbox) -> None:
        self.facts, self._sandbox = sandbox.facts, sandbox
        #: How a script reaches the target.
        self.harness: Harness = self.facts.harness(self.facts.script, self.facts.device)
        #: What preparing calls costs now, and what has been spent on this operator. Both are nominal milliseconds.
        self.costs, self.spent = _FREE, 0
        self._losses, self._has_answered = 0, False
        # Distributing a tensor sees to its layout.
        self._takes_plain_tensors = not (self.facts.has_layouts or self.facts.has_placements)
        # Whether the target saves this operator's statistics as float32.
        self._widens_statistics = False

    @property
    def timeout(self) -> float:
        return self._sandbox.timeout

    @property
    def history(self) -> list[Call]:
        """The calls that the present worker has run. The list grows for as long as that worker lives."""
        return self._sandbox.history

    def limit_history(self) -> None:
        """Go on in a new worker, if remembering this one's calls takes too much memory."""
        if self._sandbox.history_bytes > _MOST_HISTORY_BYTES:
            self.restart()

    def supports(self, op: str) -> bool:
        return self._sandbox.run([op], worker.supports)[0] is not False

    def stand_in_for(self, device: str) -> None:
        """Judge, and write scripts, as for a device that could not be loaded. No call may be run afterwards."""
        self.facts = replace(self.facts, name=device, device=device, exact_strides=False)
        self.harness = Harness(Script(), device)

    def preflight(self) -> list[Preflight]:
        """Copies of each dtype and layout to a device and back. A later one runs only if the earlier show nothing."""
        if not self.facts.has_own_memory:
            return []
        source = TensorSpec.of([n - 10.25 for n in range(24)], "float32", (2, 3, 2, 2))
        destination, op = source.with_values([55]), "aten.copy_.default"
        copies = [
            Call.of(op, destination, source._replace(host=True)),
            Call.of(op, destination._replace(host=True), source),
        ]
        answers = self._sandbox.observe([retype(copies[0], dtype) for dtype in DTYPES])
        missing = {dtype for dtype, answer in zip(DTYPES, answers) if not (answer.returned or answer.fatal)}
        calls = [retype(copy, dtype) for dtype in DTYPES if dtype not in missing for copy in copies]
        layouts = [variation for variation in VARIATIONS if variation.axis is Axis.LAYOUT and self.facts.has_layouts]
        calls += [call for variation in layouts for copy in copies for call in variation.rewrite(copy, Random(0))]
        return [Preflight(Backend(self._sandbox), calls, frozenset(missing))]

    def ask(self, call: Call) -> Observation:
        """A question about the target, which is no case. If the call dies or hangs, that is not held against it."""
        with self._sandbox.waiting(min(self.timeout, _PATIENCE_FOR_A_QUESTION)):
            return self._sandbox.run_until_lost([call], USUAL)[0]  # type: ignore[no-any-return]

    def start_operator(self, op: str = "") -> None:
        """Forget what was prepared and spent for the last operator."""
        forwards = (saved_statistics.forward_of(op, dtype) for dtype in HALVES)
        answers = map(self.ask, filter(None, forwards)) if not self.facts.has_every_dtype else ()
        self._widens_statistics = any(map(saved_statistics.are_float32, answers))

    def harness_for(self, call: Call) -> Harness:
        positions = saved_statistics.positions_to_widen(call) if self._widens_statistics else ()
        return self.harness.with_float32(positions) if positions else self.harness

    def forget_hangs(self) -> None:
        """Calls of one operator are given up after a few hangs. Unrelated programs get a new chance."""

    def fit(self, call: Call) -> Call:
        """The call without what the target cannot express, such as layouts."""
        return call.map_tensors(TensorSpec.plain) if self._takes_plain_tensors else call

    def key(self, call: Call) -> object:
        """Equal for calls that are prepared as one."""
        return call.key()

    def is_prepared(self, call: Call) -> bool:
        """Whether running the call would cost next to nothing."""
        return True

    def prepare(self, calls: Iterable[Call]) -> None:
        """Do the costly part for these calls together, which is cheaper than one at a time."""

    def failure_to_prepare(self, call: Call) -> Observation | None:
        """The answer to a call that never got as far as running."""
        return None

    def can_run(self, call: Call) -> bool:
        """Whether the call is worth running with other values."""
        return True

    def observe(self, calls: list[Call], conditions: Conditions = USUAL, meanwhile: Chore = None) -> list[Observation]:
        """The answers may stop short, with one that cost the worker. `meanwhile` may be called while it is busy."""
        answers = self._observe(calls, conditions, meanwhile)
        for answer in answers:
            if answer.fatal:
                self._losses += _HANG_WEIGHT if answer.outcome is Outcome.HUNG else 1
            else:
                self._losses, self._has_answered = 0, True
        if self._losses >= (_LOSSES_LATER if self._has_answered else _LOSSES_AT_FIRST):
            self._require_life()
        return answers

    def _observe(self, calls: list[Call], conditions: Conditions, meanwhile: Chore = None) -> list[Observation]:
        calls = list(map(saved_statistics.widened, calls)) if self._widens_statistics else calls
        return self._sandbox.run_until_lost(calls, conditions, meanwhile)

    def observe_each(self, calls: list[Call]) -> list[Observation]:
        """An answer for every call, however many workers that takes."""
        return self._sandbox.observe(calls)

    def restart(self) -> None:
        """Make the next call the first that its process runs."""
        self._sandbox.refresh()

    def observe_afresh(self, runs: list[tuple[Call, Conditions]]) -> list[Observation]:
        """As a script would run them: in order, in a new process. The answers stop with one that ends the script."""
        self.restart()
        answers: list[Observation] = []
        for conditions, group in itertools.groupby(runs, key=lambda run: run[1]):
            calls = [call for call, _ in group]
            answers += (batch := self._observe(calls, conditions))
            if len(batch) < len(calls) or batch[-1].fatal:
                break
        return answers

    def observe_uncompiled(self, call: Call) -> Observation | None:
        """What the graph that a compiler is handed gives by itself. None unless torchparity traces for the target."""
        return None

    def as_the_cpu_would_show_it(self, expected: Observation, actual: Observation) -> Observation:
        """The target's answer without the differences that it has declared it cannot avoid."""
        return with_layouts_of(expected, actual) if self._takes_plain_tensors else actual

    @contextmanager
    def reproducing(self, call: Call, answer: Observation) -> Iterator[None]:
        """Within this, calls get only as much time and work as it takes to show the failure that `call` had."""
        is_hang = answer.outcome is Outcome.HUNG
        with self._sandbox.waiting(min(_SHORT_TIMEOUT, self.timeout) if is_hang else self.timeout):
            yield

    def attachments(self, call: Call) -> dict[str, str]:
        """What to keep beside the call's script, by file suffix."""
        return {}

    def _require_life(self) -> None:
        """After a driver fault every call dies. That is no operator's doing, and would take hours to list."""
        x = TensorSpec.of([1, 2], "float32")
        patience = max(self.timeout, _FIRST_ANSWER_TIMEOUT) if self._has_answered else _FIRST_ANSWER_TIMEOUT
        for call in (Call.of("aten.clone.default", x), Call.of("aten.add.Tensor", x, x)):
            self.restart()
            with self._sandbox.waiting(patience):
                (answer,) = self._observe([call], USUAL)
            if not answer.fatal:
                self._losses, self._has_answered = 0, True
                return
        raise TorchparityError(
            f"{self.facts.name} runs no call at all, not even an addition in a new process: {answer.message}. "
            f"Check the device and its driver.\n{answer.log}".strip()
        )
