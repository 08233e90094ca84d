"""The backend for a compiler: each graph is compiled once, many to a pack, and a failed pack is split to find why.

Calls that differ only in their values share a graph. `compile_worker` is the other end.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome
from torchparity.reasons import Reason
from torchparity.targets.compilers import diagnostics
from torchparity.targets.compilers.facts import Stage
from torchparity.targets.compilers.model import Key, at_other_sizes, graph_key, neutral
from torchparity.targets.compilers.script import CompilerHarness
from torchparity.workers.backend import Backend, Preflight
from torchparity.workers.compile_worker import KEPT_HANGING, Reply, Step, take_step
from torchparity.workers.sandbox import Chore, Sandbox

# What a worker may grow by.
_MEMORY = 2 << 30
# A worker that holds more graphs is replaced.
MOST_KEPT = 400
# After this many, nothing more is compiled for the operator.
_MOST_HANGS = 2
# Seconds after which compiling a graph, or running it, is taken for a hang. Findings get the whole timeout.
_PATIENCE_TO_COMPILE, _PATIENCE_TO_RUN = 15.0, 2.0
# What these cost, in the units of `Costs`.
_CASE, _DEATH, _NEW_WORKER, _EXPORT, _HANG_IN_RUN, _HANG_IN_COMPILER = 1, 25, 100, 12, 1000, 6000
_HEAP_ERRORS = ("free()", "malloc", "corrupt", "munmap", "stack smashing")
# The answer for a graph that lowers, while a failure to lower is being shrunk.
_LOWERS = Observation(Outcome.RETURNED, "it lowers")


class CompilerBackend(Backend):
    is_metered = has_packs = True
    last_stage = Stage.RUN

    def __init__(self, sandbox: Sandbox, limits_memory: bool) -> None:
        super().__init__(sandbox)
        assert self.facts.compiler is not None
        self._compiler = self.facts.compiler
        self.harness, self.costs = CompilerHarness(self._compiler, self.facts.device), self._compiler.costs
        self._memory = _MEMORY if limits_memory and not self.facts.has_own_memory else None
        # False while only lowering matters, so that the costly part of compiling can be left out.
        self._links = True
        self._needs_new_fork = self._is_reproducing = False
        self._last_uncompiled: tuple[object, Observation] | None = None
        self.start_operator()

    def start_operator(self, op: str = "") -> None:
        self.spent = self._hangs = 0
        # Graphs go by number. Each has the call that it is compiled from.
        self._numbers: dict[Key, int] = {}
        self._examples: list[Call] = []
        self._failures: dict[int, Observation] = {}
        self._known_to_lower: set[int] = set()
        # The graphs whose last run hung, or turned out to be unsupported.
        self._unrunnable: set[int] = set()
        self.hangs_in_runs = 0
        self._drop_worker()

    def forget_hangs(self) -> None:
        self._hangs = 0

    def preflight(self) -> list[Preflight]:
        """A compiler that ignores the negative or conjugate bit would fail every operator for that one reason."""
        copies = super().preflight()
        if not self._compiler.has_layouts:
            return copies
        real, complex_ = TensorSpec.of([1], "float32"), TensorSpec.of([1j], "complex64")
        tensors = (real, real._replace(neg=True), complex_._replace(conj=True))
        missing = copies[0].missing_dtypes if copies else frozenset()
        clones = [Call.of("aten.clone.default", tensor) for tensor in tensors if tensor.dtype not in missing]
        return [*copies, Preflight(self, clones, missing, is_about_lazy_bits=True)]

    def fit(self, call: Call) -> Call:
        return super().fit(call._replace(grad=call.grad and self.facts.has_gradients_of(call)))

    def key(self, call: Call) -> object:
        return graph_key(call)

    def is_prepared(self, call: Call) -> bool:
        number = self._numbers.get(graph_key(call))
        return number in self._failures or number in (self._linked if self._links else self._known_to_lower)

    def failure_to_prepare(self, call: Call) -> Observation | None:
        return self._failures.get(self._number(call))

    def can_run(self, call: Call) -> bool:
        return not self.failure_to_prepare(call) and self._number(call) not in self._unrunnable

    def prepare(self, calls: Iterable[Call]) -> None:
        numbers = list(dict.fromkeys(map(self._number, calls)))
        if not self._links:
            self._lower([number for number in numbers if number not in self._known_to_lower])
            return
        if len(self._linked) > MOST_KEPT:
            self._drop_worker()
        numbers = [number for number in numbers if number not in self._linked]
        for start in range(0, len(numbers), most := self.costs.most_graphs):
            self._build(numbers[start : start + most])

    def restart(self) -> None:
        self._needs_new_fork = True  # compiled code runs in a fork of the worker, which keeps its graphs

    def _observe(self, calls: list[Call], conditions: Conditions, meanwhile: Chore = None) -> list[Observation]:
        numbers = [self._number(call) for call in calls]
        if not self._linked.issuperset(numbers):
            self.prepare(calls)
        if not self._links:
            return [self._failures.get(number, _LOWERS) for number in numbers]
        afresh, self._needs_new_fork = self._needs_new_fork, False
        answers: dict[int, Observation] = {}
        while waiting := [n for n in range(len(calls)) if n not in answers and numbers[n] not in self._failures]:
            if not (ready := [n for n in waiting if numbers[n] in self._linked]):  # the worker was lost
                self.prepare(calls[n] for n in waiting)
                continue
            patience = min(self.timeout, _PATIENCE_TO_RUN + max(calls[n].numel for n in ready) / 1e6)
            replies = self._send([Step("run", (numbers[n], calls[n], conditions, patience, afresh)) for n in ready])
            for n, reply in zip(ready, replies):
                answers[n] = self._as_answer(reply)
                outcome = answers[n].outcome
                self.spent += {Outcome.DIED: _DEATH, Outcome.HUNG: _HANG_IN_RUN}.get(outcome, _CASE)
                self.hangs_in_runs += outcome is Outcome.HUNG
                if outcome in (Outcome.HUNG, Outcome.UNSUPPORTED):
                    self._unrunnable.add(numbers[n])
        return [answers.get(n) or self._failures[numbers[n]] for n in range(len(calls))]

    def observe_afresh(self, runs: list[tuple[Call, Conditions]]) -> list[Observation]:
        self._drop_worker()
        try:
            return self.observe_publicly(runs)
        finally:
            self._drop_worker()

    def observe_publicly(self, runs: list[tuple[Call, Conditions]]) -> list[Observation]:
        """Through the compiler's public route, with the whole timeout. The worker's packs are useless afterwards."""
        answers: list[Observation] = []
        for _, group in itertools.groupby(runs, key=lambda run: graph_key(run[0])):
            same_graph = list(group)
            first = same_graph[0][0]
            example = at_other_sizes(first) if first.dynamic else first
            steps = [Step("export_publicly", (0, example)), Step("compile_publicly", (0,))]
            steps += [Step("run_here", (0, *run)) for run in same_graph]
            replies = [self._as_answer(reply) for reply in self._send(steps, self.timeout) if reply is not None]
            answers += replies
            if len(replies) < len(same_graph) or replies[-1].fatal:
                break
        return answers

    def observe_uncompiled(self, call: Call) -> Observation | None:
        """Not for each of shrinking's candidates, since it is costly. The failure before and the one after get it."""
        if not self._compiler.is_given_graphs or self._is_reproducing:
            return None
        if self._last_uncompiled is None or self._last_uncompiled[0] != call.key():
            answer = self._as_answer(*self._send([Step("run_uncompiled", (call,))], self.timeout))
            self._last_uncompiled = call.key(), answer
        return self._last_uncompiled[1]

    def as_the_cpu_would_show_it(self, expected: Observation, actual: Observation) -> Observation:
        if actual is _LOWERS:
            return expected
        if actual.outcome is Outcome.DIED and not expected.returned and self._compiler.refuses_by_aborting:
            is_assertion = "SIGABRT" in actual.message and not any(word in actual.log for word in _HEAP_ERRORS)
            if is_assertion and actual.stage is None:
                return Observation(Outcome.RAISED, actual.log)
        return super().as_the_cpu_would_show_it(expected, actual)

    @contextmanager
    def reproducing(self, call: Call, answer: Observation) -> Iterator[None]:
        self._links = answer.stage is None or self._number(call) in self._known_to_lower
        if not self._links:
            self.costs = self.costs._replace(pack=0, member=0)
        self._is_reproducing = True
        try:
            yield
        finally:
            self._links, self.costs, self._is_reproducing = True, self._compiler.costs, False

    def attachments(self, call: Call) -> dict[str, str]:
        """The code of the stages that the call gets through."""
        number = self._number(call)
        for lowered in (True, False) if number in self._known_to_lower else (False,):
            (reply,) = self._send([Step("listing", (self._examples[number], lowered))])
            if not isinstance(reply, Reply | Observation):
                return {reply.suffix: reply.text}
        return {}

    def _drop_worker(self) -> None:
        self._sandbox.refresh()
        self._has_worker = False
        # What the present worker holds.
        self._lowered: set[int] = set()
        self._linked: set[int] = set()

    def _number(self, call: Call) -> int:
        number = self._numbers.setdefault(graph_key(call), len(self._numbers))
        if number == len(self._examples):
            self._examples.append(at_other_sizes(call) if call.dynamic else neutral(call))
        return number

    def _send(self, steps: list[Step], patience: float | None = None) -> list[Any]:
        """The replies stop with the step that cost the worker."""
        sandbox = self._sandbox
        if not self._has_worker:
            sandbox.refresh()
            sandbox.run_until_lost([Step("begin", (self._memory,))], take_step)
            self._has_worker = True
            self.spent += _NEW_WORKER
        with sandbox.waiting(patience or self.timeout + 2):  # a run's own timeout comes first
            replies = sandbox.run_until_lost(steps, take_step)
        for count, reply in enumerate(replies, 1):
            if isinstance(reply, Observation) or (isinstance(reply, Reply) and reply.spoils_worker):
                self._drop_worker()
                return replies[:count]
        return replies

    def _as_answer(self, reply: Reply | Observation) -> Observation:
        answer = reply.observation if isinstance(reply, Reply) else reply
        if not answer.returned and self._memory and diagnostics.ran_out_of_memory(answer.message + answer.log):
            return Observation(Outcome.UNSUPPORTED, reason=Reason.COMPILER_OUT_OF_MEMORY)
        if answer.outcome is Outcome.UNSUPPORTED and answer.reason is None:
            return answer._replace(reason=Reason.NO_LOWERING)
        return answer

    def _fail(self, number: int, stage: Stage, reply: Reply | Observation) -> None:
        self._failures[number] = self._as_answer(reply)._replace(stage=stage)
        self._lowered.discard(number)
        self._hangs += self._failures[number].outcome is Outcome.HUNG

    def _still_open(self, numbers: list[int]) -> list[int]:
        if self._hangs >= _MOST_HANGS:
            self._failures |= {number: KEPT_HANGING for number in numbers if number not in self._failures}
        return [number for number in numbers if number not in self._failures]

    def _patience(self, graphs: int = 1) -> float:
        return min(self.timeout, _PATIENCE_TO_COMPILE) * (1 + (graphs - 1) / 8)

    def _lower(self, numbers: list[int]) -> None:
        """One try for each. A crash takes with it those that were lowered before."""
        waiting = numbers
        while waiting := self._still_open(waiting):
            steps = []
            for number in waiting:
                steps += [Step("export", (number, self._examples[number])), Step("lower", (number,))]
            replies = self._send(steps, self._patience())
            for number, first in zip(waiting, range(0, len(replies), 2)):
                exporting, lowering = (*replies[first : first + 2], None)[:2]
                self.spent += _EXPORT if exporting else self.costs.lowering
                if reply := exporting or lowering:
                    self._fail(number, Stage.EXPORT if exporting else Stage.LOWERING, reply)
                    self.spent += _HANG_IN_COMPILER if self._failures[number].outcome is Outcome.HUNG else 0
                else:
                    self._known_to_lower.add(number)
                    if self._has_worker:
                        self._lowered.add(number)
            waiting = waiting[(len(replies) + 1) // 2 :]

    def _build(self, numbers: list[int]) -> None:
        """Afterwards each graph is known to fail or to link, although a lost worker may have taken it since."""
        while missing := [n for n in numbers if n not in self._lowered and n not in self._failures]:
            self._lower(missing)
        if not (numbers := self._still_open(numbers)):
            return
        (reply,) = self._send([Step("link", (numbers,))], self._patience(len(numbers)))
        hung = isinstance(reply, Observation) and reply.outcome is Outcome.HUNG
        link_cost = reply if isinstance(reply, float) else len(numbers) / 2
        self.spent += self.costs.pack + round(self.costs.member * link_cost) + (_HANG_IN_COMPILER if hung else 0)
        if isinstance(reply, float):
            self._lowered.difference_update(numbers)
            if len(numbers) == 1 or not self._compiler.merges or self._runs(numbers[0]):
                self._linked.update(numbers)
                return
        elif len(numbers) == 1:
            self._fail(numbers[0], Stage.LOWERING, reply)
            return
        named = [numbers[n] for n in reply.culprits if n < len(numbers)] if isinstance(reply, Reply) else []
        for part in self._parts(numbers, named, hung):
            self._build(part)

    def _runs(self, number: int) -> bool:
        """Whether a merged pack runs on neutral inputs. If not, one member would fail all the others' cases."""
        (reply,) = self._send([Step("run", (number, self._examples[number], USUAL, _PATIENCE_TO_RUN, True))])
        return self._as_answer(reply).returned

    def _parts(self, numbers: list[int], named: list[int], hung: bool) -> list[list[int]]:
        """What to try after a pack failed. The graphs that its error names are tried alone."""
        if named:
            return [*([number] for number in named), [number for number in numbers if number not in named]]
        if hung or self.costs.pack <= 2 * self.costs.graph:  # halving would cost more than it saves
            return [[number] for number in numbers]
        return [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
