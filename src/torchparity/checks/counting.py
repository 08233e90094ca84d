"""Counting the verdicts on an operator's cases."""

from collections import Counter

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.source import describe_call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.extent import Tally
from torchparity.findings.oracle import Trial
from torchparity.judge.verdict import Difference, Status, Verdict
from torchparity.planning.planner import Case
from torchparity.results import Counts, ReferenceFault


class CaseCounter:
    def __init__(self, op: str) -> None:
        self.counts, self.extent, self._op = Counts(), Tally(), op
        # The CPU's own faults by kind and cause: the smallest example of each, and how many cases showed it.
        self._faults: dict[tuple[str, str], tuple[Difference, Call]] = {}
        self._fault_counts: Counter[tuple[str, str]] = Counter()

    def add_trial(self, trial: Trial, is_new_case: bool = True) -> None:
        if is_new_case:
            self.add(Case(trial.call, trial.expected), trial.verdict)
        if trial.verdict.status is Status.FAILED:
            self.extent.add_failure(trial)

    def add(self, case: Case, verdict: Verdict) -> None:
        self.extent.add(case, verdict)
        counts, (call, expected, _) = self.counts, case
        counts.add(verdict.status, verdict.reason.format(verdict.detail) if verdict.reason else "")
        if verdict.status is Status.FAILED or (expected.returned and verdict.status is not Status.SKIPPED):
            counts.dtypes.setdefault(_main_dtype(call), Counter())[verdict.status.value] += 1
        if not verdict.reason and expected.returned and not any(0 in tensor.shape for _, tensor in call.tensors()[:1]):
            counts.compared += 1
        if fault := verdict.reference_fault:
            sort = fault.kind, fault.cause or fault.actual
            self._fault_counts[sort] += 1
            if sort not in self._faults or call.numel < self._faults[sort][1].numel:
                self._faults[sort] = fault, call

    def reference_faults(self) -> list[ReferenceFault]:
        return [
            ReferenceFault(self._op, fault.kind, fault.actual, describe_call(call), self._fault_counts[sort])
            for sort, (fault, call) in self._faults.items()
        ]


def _main_dtype(call: Call) -> str:
    subject = call.args[0] if call.args else None
    return subject.dtype if type(subject) is TensorSpec else min(roles.dtypes_of(call), default="none")
