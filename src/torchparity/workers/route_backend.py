"""The backend for a compiler that is reached only as its users reach it, one graph at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchparity.calls.call import Call
from torchparity.calls.user_model import UserModel
from torchparity.judge.observation import Conditions, Observation, Outcome
from torchparity.targets.compilers.facts import Stage
from torchparity.workers.compile_worker import Step
from torchparity.workers.compiler_backend import MOST_KEPT, CompilerBackend
from torchparity.workers.sandbox import Chore, Sandbox


class RouteBackend(CompilerBackend):
    """Compiled code runs in the worker that compiled it, since `torch.compile` compiles on the first call."""

    has_packs = False

    def __init__(self, sandbox: Sandbox, limits_memory: bool) -> None:
        super().__init__(sandbox, limits_memory)
        self.costs = self.costs._replace(pack=0, member=0)

    def prepare(self, calls: Iterable[Call]) -> None:
        if len(self._linked) > MOST_KEPT:
            self._drop_worker()
        for number in self._still_open(list(dict.fromkeys(map(self._number, calls)))):
            if number not in self._linked:
                self._compile(number)

    def _compile(self, number: int) -> None:
        self.spent += self.costs.graph
        steps = [Step("export_publicly", (number, self._examples[number])), Step("compile_publicly", (number,))]
        for stage, reply in zip((Stage.EXPORT, Stage.LOWERING), self._send(steps, self.timeout)):
            if reply is not None:
                self._fail(number, stage, reply)
                return
        self._linked.add(number)

    def restart(self) -> None:
        """A new process would have to compile again. Confirming a finding does that."""

    def _observe(self, calls: list[Call], conditions: Conditions, meanwhile: Chore = None) -> list[Observation]:
        return [self._observe_one(call, conditions) for call in calls]

    def _observe_one(self, call: Call, conditions: Conditions) -> Observation:
        if isinstance(call.callee, UserModel):
            return self._as_answer(*self._send([Step("run_model", (call, conditions))], self.timeout))
        self.prepare([call])
        if failure := self._failures.get(number := self._number(call)):
            return failure
        answer = self._as_answer(*self._send([Step("run_here", (number, call, conditions))], self.timeout))
        self.hangs_in_runs += answer.outcome is Outcome.HUNG
        if answer.stage or answer.outcome is Outcome.UNSUPPORTED:
            self._failures[number] = answer
        return answer

    def observe_publicly(self, runs: list[tuple[Call, Conditions]]) -> list[Observation]:
        answers: list[Observation] = []
        for call, conditions in runs:
            self._failures.pop(self._number(call), None)
            answers.append(answer := self._observe_one(call, conditions))
            if answer.fatal or answer.stage:
                break
        return answers

    @contextmanager
    def reproducing(self, call: Call, answer: Observation) -> Iterator[None]:
        yield
