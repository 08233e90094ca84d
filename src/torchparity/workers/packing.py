"""The lane's side of compiling: each graph once, many to a pack, and the culprit found when a pack fails."""

from collections.abc import Iterable
from typing import Any

from torchparity.calls.call import Call
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome, Snapshot
from torchparity.targets.compilers import diagnostics
from torchparity.targets.compilers.facts import Mode, Stage
from torchparity.targets.compilers.model import Key, at_other_sizes, graph_key, mode_of, neutral
from torchparity.workers.compile_worker import KEPT_HANGING, Reply, Step, take_step
from torchparity.workers.sandbox import Sandbox

# A worker that holds more is replaced.
_MOST_KEPT = 400
# After this many, nothing more is compiled for the operator.
_MOST_HANGS = 2
# Seconds after which compiling a graph, or running it, is taken for a hang. Findings get the whole timeout.
_PATIENCE_TO_COMPILE, _PATIENCE_TO_RUN = 15.0, 2.0
# What these cost, in the units of `Costs`.
_CASE, _DEATH, _NEW_WORKER, _EXPORT, _HANG_IN_RUN, _HANG_IN_COMPILER = 1, 25, 100, 12, 1000, 6000
_TOO_LARGE = Observation(Outcome.UNSUPPORTED, "the compiler ran out of the memory that it is allowed")
_HEAP_ERRORS = ("free()", "malloc", "corrupt", "munmap", "stack smashing")


class Packer:
    """Answers for calls as a Sandbox does, through graphs that are shared by calls that differ only in values."""

    def __init__(self, sandbox: Sandbox, symbolic: bool = False, memory: int | None = None) -> None:
        assert sandbox.facts.compiler is not None
        self.facts, self.symbolic = sandbox.facts.compiler, symbolic
        self._sandbox, self._memory = sandbox, memory
        self.spent = self._hangs = 0
        self._numbers: dict[Key, int] = {}
        self._examples: list[Call] = []
        self._failures: dict[int, tuple[Stage, Observation]] = {}
        self._known_to_lower: set[int] = set()
        # What the present worker holds.
        self._lowered: set[int] = set()
        self._linked: set[int] = set()
        self._has_worker = False

    def example_for(self, call: Call) -> Call:
        """What the call's graph is compiled from."""
        return at_other_sizes(call) if self.symbolic else neutral(call)

    def key(self, call: Call) -> Key:
        return graph_key(at_other_sizes(call) if self.symbolic else call)

    def is_free(self, call: Call, link: bool = True) -> bool:
        """Whether there is nothing left to compile for it."""
        number = self._numbers.get(self.key(call))
        return number in self._failures or number in (self._linked if link else self._known_to_lower)

    def failure(self, call: Call) -> Observation | None:
        """How its graph failed to compile."""
        return self._failures.get(self._number(call), (None, None))[1]

    def stage(self, call: Call) -> Stage:
        return self._failures.get(self._number(call), (Stage.RUN,))[0]

    def fails_only_in_linking(self, call: Call) -> bool:
        return self._number(call) in self._known_to_lower and self.stage(call) is Stage.LOWERING

    def lower(self, calls: Iterable[Call]) -> None:
        """As far as shows whether a graph gets into a pack."""
        self._lower([n for n in dict.fromkeys(map(self._number, calls)) if n not in self._known_to_lower])

    def compile(self, calls: Iterable[Call]) -> None:
        if len(self._linked) > _MOST_KEPT:
            self.start_afresh()
        numbers = [n for n in dict.fromkeys(map(self._number, calls)) if n not in self._linked]
        for start in range(0, len(numbers), most := self.facts.costs.most_graphs):
            self._build(numbers[start : start + most])

    def observe(self, calls: list[Call], afresh: bool = False) -> list[Observation]:
        numbers = [self._number(call) for call in calls]
        answers: dict[int, Observation] = {}
        if not self._linked.issuperset(numbers):
            self.compile(calls)
        while waiting := [n for n in range(len(calls)) if n not in answers and numbers[n] not in self._failures]:
            if not (ready := [n for n in waiting if numbers[n] in self._linked]):  # the worker was lost
                self.compile(calls[n] for n in waiting)
                continue
            patience = min(self._sandbox.timeout, _PATIENCE_TO_RUN + max(calls[n].numel for n in ready) / 1e6)
            replies = self._send([Step("run", (numbers[n], calls[n], USUAL, patience, afresh)) for n in ready])
            for n, reply in zip(ready, replies):
                answers[n] = self._as_answer(reply)
                self.spent += {Outcome.DIED: _DEATH, Outcome.HUNG: _HANG_IN_RUN}.get(answers[n].outcome, _CASE)
        return [answers.get(n) or self._failures[numbers[n]][1] for n in range(len(calls))]

    def by_public_route(self, call: Call, *conditions: Conditions) -> list[Observation]:
        """As a script does it, with the whole timeout. One answer for each run that it came to.

        The worker must be given up afterwards, before it serves anything else.
        """
        example = self.example_for(call) if self.symbolic else call
        steps = [Step("export_publicly", (0, example, self.mode(call))), Step("compile_publicly", (0,))]
        steps += [Step("run_here", (0, call, each)) for each in conditions]
        replies = self._send(steps, self._sandbox.timeout)
        return [self._as_answer(reply) for reply in replies if reply is not None]

    def listing(self, call: Call) -> dict[str, str]:
        """The code of the stages that the call gets through, by file suffix."""
        for lowered in (True, False) if self._number(call) in self._known_to_lower else (False,):
            (reply,) = self._send([Step("listing", (self.example_for(call), self.mode(call), lowered))])
            if not isinstance(reply, Reply | Observation):
                return {reply.suffix: reply.text}
        return {}

    def mode(self, call: Call) -> Mode:
        return mode_of(call, self.symbolic)

    def start_afresh(self) -> None:
        self._sandbox.refresh()
        self._lowered, self._linked, self._has_worker = set(), set(), False

    def _number(self, call: Call) -> int:
        number = self._numbers.setdefault(self.key(call), len(self._numbers))
        if number == len(self._examples):
            self._examples.append(self.example_for(call))
        return number

    def _send(self, steps: list[Step], patience: float | None = None) -> list[Any]:
        """The replies stop with the step that cost the worker."""
        sandbox, timeout = self._sandbox, self._sandbox.timeout
        if not self._has_worker:
            sandbox.refresh()
            sandbox.run_until_lost("call", [Step("begin", (self._memory,))], take_step)
            self._has_worker = True
            self.spent += _NEW_WORKER
        sandbox.timeout = patience or timeout + 2  # a run's own timeout comes first
        try:
            replies = sandbox.run_until_lost("call", steps, take_step)
        finally:
            sandbox.timeout = timeout
        for count, reply in enumerate(replies, 1):
            if isinstance(reply, Observation) or (isinstance(reply, Reply) and reply.spoils_worker):
                self.start_afresh()
                return replies[:count]
        return replies

    def _as_answer(self, reply: Reply | Observation) -> Observation:
        answer = reply.observation if isinstance(reply, Reply) else reply
        if not answer.returned and self._memory and diagnostics.ran_out_of_memory(answer.message + answer.log):
            return _TOO_LARGE
        return answer

    def _fail(self, number: int, stage: Stage, reply: Reply | Observation) -> None:
        self._failures[number] = stage, self._as_answer(reply)
        self._lowered.discard(number)
        if self._failures[number][1].outcome is Outcome.HUNG:
            self._hangs += 1

    def _still_open(self, numbers: list[int]) -> list[int]:
        if self._hangs >= _MOST_HANGS:
            self._failures |= {n: (Stage.LOWERING, KEPT_HANGING) for n in numbers if n not in self._failures}
        return [number for number in numbers if number not in self._failures]

    def _patience(self, graphs: int = 1) -> float:
        return min(self._sandbox.timeout, _PATIENCE_TO_COMPILE) * (1 + (graphs - 1) / 8)

    def _lower(self, numbers: list[int]) -> None:
        """One try for each. A crash takes with it those that were lowered before."""
        waiting = numbers
        while waiting := self._still_open(waiting):
            steps = []
            for number in waiting:
                example = self._examples[number]
                steps += [Step("export", (number, example, self.mode(example))), Step("lower", (number,))]
            replies = self._send(steps, self._patience())
            for number, first in zip(waiting, range(0, len(replies), 2)):
                exporting, lowering = (*replies[first : first + 2], None)[:2]
                self.spent += _EXPORT if exporting else self.facts.costs.lowering
                if reply := exporting or lowering:
                    self._fail(number, Stage.EXPORT if exporting else Stage.LOWERING, reply)
                    self.spent += _HANG_IN_COMPILER * (self._failures[number][1].outcome is Outcome.HUNG)
                else:
                    self._known_to_lower.add(number)
                    self._lowered.update([number] * self._has_worker)
            waiting = waiting[(len(replies) + 1) // 2 :]

    def _build(self, numbers: list[int]) -> None:
        """Afterwards each graph is known to fail or to link, although a lost worker may have taken it since."""
        while missing := [n for n in numbers if n not in self._lowered and n not in self._failures]:
            self._lower(missing)
        if not (numbers := self._still_open(numbers)):
            return
        costs = self.facts.costs
        (reply,) = self._send([Step("link", (numbers,))], self._patience(len(numbers)))
        hung = isinstance(reply, Observation) and reply.outcome is Outcome.HUNG
        heft = reply if isinstance(reply, float) else len(numbers) / 2
        self.spent += costs.pack + round(costs.member * heft) + _HANG_IN_COMPILER * hung
        if isinstance(reply, float):
            self._lowered.difference_update(numbers)
            if len(numbers) == 1 or not self.facts.merges or self._runs(numbers[0]):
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
        if hung or self.facts.costs.pack <= 2 * self.facts.costs.graph:  # halving would cost more than it saves
            return [[number] for number in numbers]
        return [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]


def as_the_cpu_would_show_it(packer: Packer, call: Call, expected: Observation, actual: Observation) -> Observation:
    """Without the differences that the compiler has declared it cannot avoid."""
    if actual.outcome is Outcome.DIED and not expected.returned and packer.facts.refuses_by_aborting:
        is_assertion = "SIGABRT" in actual.message and not any(word in actual.log for word in _HEAP_ERRORS)
        if is_assertion and packer.stage(call) is Stage.RUN:
            return Observation(Outcome.RAISED, actual.log)
    if packer.facts.has_layouts or not (expected.returned and actual.returned):
        return actual

    def laid_out(models: tuple[Any, ...], items: tuple[Any, ...]) -> tuple[Any, ...]:
        fitted = (
            item._replace(strides=model.strides, alias=model.alias) if type(item) is type(model) is Snapshot else item
            for model, item in zip(models, items)
        )
        return (*fitted, *items[len(models) :])

    return actual._replace(
        results=laid_out(expected.results, actual.results), inputs=laid_out(expected.inputs, actual.inputs)
    )
