"""Checking a user's model: compare it end to end, and then locate what differs in the program of its operators."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.calls.capture import with_plain_layouts
from torchparity.calls.programs.program import program_of
from torchparity.calls.user_model import UserModel
from torchparity.checks import model_findings
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.errors import TorchparityError
from torchparity.findings.grouping import sort_of
from torchparity.findings.oracle import Oracle, Trial
from torchparity.judge.observation import USUAL, ErrorKind, Observation, Outcome
from torchparity.judge.verdict import Status
from torchparity.planning.budget import Budget
from torchparity.planning.model_placements import placed_models
from torchparity.planning.planner import Case
from torchparity.reasons import Reason
from torchparity.results import MODEL, PROGRAM, Counts, Finding, OperatorResult
from torchparity.scripts.writer import PRIVATE_SUFFIX, private_values
from torchparity.settings import Effort, Settings
from torchparity.sources.models.capturing import Captured, capture_program
from torchparity.workers.sides import Sides

# With the model itself, its program, and the confirmation, that makes at most 40 compilations.
_BUDGET = Budget(error_shrinks=6, warning_shrinks=1, graphs_a_failure=36)
# A warning in a longer program isn't worth the compilations.
_MOST_STEPS_FOR_A_WARNING = 64


class ModelResults(NamedTuple):
    results: list[OperatorResult]
    # By their names in the output folder.
    private_files: dict[str, bytes]


class ModelCheck:
    def __init__(self, sides: Sides, settings: Settings) -> None:
        self._backend, self._settings = sides.backend, replace(settings, effort=Effort.QUICK)
        self._reference = sides.reference_for_programs(real_sizes=True)
        self._oracle = Oracle(self._backend, self._reference, [])
        self._total, self._private_files = OperatorResult(PROGRAM), dict[str, bytes]()

    def run(self, call: Call, has_grad_mode: bool) -> ModelResults:
        facts = self._backend.facts
        if not facts.has_data:
            raise TorchparityError(f"{facts.name} computes no values, so it cannot run a model.")
        if call.grad and not (has_grad_mode and facts.trains):
            self._note(Reason.NO_GRADIENTS if has_grad_mode else Reason.GRAD_MODE_OFF)
            call = call._replace(grad=False)
        call, expected, captured = self._on_cpu(self._fitted(call))
        calls = placed_models(call, self._settings.world_size) if facts.has_placements else [call]
        with self._oracle.in_haste():
            trials = [self._oracle.attempt(each, expected) for each in calls]
        if all(trial.verdict.status is Status.UNSUPPORTED for trial in trials):
            self._check_program_instead(trials, captured)
        else:
            for trial in trials:
                if trial.verdict.status is not Status.FAILED:
                    self._count(trial)
            self._explain([trial for trial in trials if trial.verdict.status is Status.FAILED], captured)
        self._total.internal_error = self._total.internal_error or self._oracle.internal_error
        return ModelResults([self._total, *self._by_operator(trials, captured)], self._private_files)

    def _note(self, reason: str) -> None:
        """Something about the model that was not checked."""
        self._total.counts.not_checked[str(reason)] = 1

    def _fitted(self, call: Call) -> Call:
        """With the same values, for a target that takes no layouts."""
        is_plain = all(tensor.plain() == tensor for tensor in call.args)
        return call if is_plain or self._backend.facts.has_layouts else with_plain_layouts(call)

    def _on_cpu(self, call: Call) -> tuple[Call, Observation, Captured | None]:
        """The call as both sides can run it alike, the CPU's answer, and the model's operators."""
        model = call.callee
        assert isinstance(model, UserModel)
        (captured,) = self._reference.run([call], capture_program)
        (expected,) = [captured] if isinstance(captured, Observation) else self._reference.observe([call])
        if expected.error_kind is ErrorKind.CUT_OFF:
            return self._on_cpu(call._replace(grad=False))
        _require_a_result(expected)
        if expected.drew_random and not model.has_dropout_off:
            return self._on_cpu(call._replace(callee=replace(model, has_dropout_off=True)))
        if model.has_dropout_off:
            self._note(Reason.DEPENDS_ON_RANDOM if expected.drew_random else Reason.DROPOUT_OFF)
        writes = frozenset(number for number, after in enumerate(expected.inputs) if after is not None)
        writes |= {number for number in captured.program.written if number < len(call.args)} if captured else set()
        if writes:  # the target is then asked for them too
            call = call._replace(callee=replace(model, writes=writes))
            (expected,) = self._reference.observe([call])
        if not (expected.results or writes):
            raise TorchparityError(
                "The model returns no tensor or number and writes to none, so nothing can be compared."
            )
        return call, expected, captured

    def _count(self, trial: Trial) -> None:
        status, reason, detail = trial.verdict.status, trial.verdict.reason, trial.verdict.detail
        self._total.counts.add(status, reason.format(detail) if reason else "")
        self._total.counts.compared += reason is None
        if status is Status.PASSED and detail:
            self._note(Reason.OUTPUTS_OPEN.format(detail))
        if left := trial.actual.left_to_cpu:
            self._note(f"{Reason.NOT_IMPLEMENTED}: {', '.join(sorted(left))}")

    def _check_program_instead(self, trials: list[Trial], captured: Captured | None) -> None:
        """An exporter can't follow control flow, and another interpreter may lack the model's classes."""
        why = model_findings.why_unsupported(trials[0])
        result = self._check_programs(trials, captured, "")
        if captured and result.findings:  # the program's outputs are the model's
            call = self._backend.fit(captured.call(trials[0].call))
            if (whole := self._oracle.attempt(call, self._reference.observe([call])[0])).verdict.difference:
                in_model = model_findings.describe_in_model(whole, captured.output_names)
                result.findings = [model_findings.in_a_model(finding, in_model) for finding in result.findings]
        if not result.counts.checked:
            raise TorchparityError(f"{self._backend.facts.name} cannot run the model: {why}")
        self._total.counts.merge(result.counts)
        self._total.findings += result.findings
        self._note(Reason.MODEL_UNSUPPORTED.format(why))

    def _explain(self, failures: list[Trial], captured: Captured | None) -> None:
        """Each sort of failure gets the findings of its program, or else one that says it could not be located."""
        names = captured.output_names if captured else ()
        for sort in dict.fromkeys(map(sort_of, failures)):
            alike = [trial for trial in failures if sort_of(trial) == sort]
            first, in_model = alike[0], model_findings.describe_in_model(alike[0], names)
            why = self._why_not_to_locate(first, captured)
            found = [] if why else self._check_programs(alike, captured, in_model).findings
            if not any(_may_explain(finding, first) for finding in found):
                alike = [self._oracle.judged(*trial[:3]) for trial in alike]  # with care, this time
                why = why or "its operators don't differ in this way when they run without its Python code"
                wrong = [trial for trial in alike if trial.verdict.difference]
                found = [finding for finding in found if finding.severity == "error"]
                found += (
                    [self._in_plan(self._unlocated(wrong[0], names, why, len(wrong)), first, captured)] if wrong else []
                )
            self._total.findings += found
            for trial in alike:
                self._count(trial)

    def _why_not_to_locate(self, failure: Trial, captured: Captured | None) -> str:
        assert isinstance(failure.call.callee, UserModel)
        if failure.call.callee.plan:
            return "under the plan, no call of the forward pass goes astray"
        if captured is None or not program_of(captured.call(failure.call)).steps:
            return "its operators cannot be captured"
        if failure.difference.severity != "error" and len(captured.program.steps) > _MOST_STEPS_FOR_A_WARNING:
            return f"a warning is located only among up to {_MOST_STEPS_FOR_A_WARNING} operators"
        return ""

    def _check_programs(self, trials: list[Trial], captured: Captured | None, in_model: str) -> OperatorResult:
        calls = [self._backend.fit(captured.call(trial.call)) for trial in trials] if captured else []
        cases = ([Case(call, answer)] for call in calls if (answer := self._reference.observe([call])[0]).returned)
        check = OperatorCheck(PROGRAM, [], self._backend, self._reference, Limits(), self._settings, _BUDGET)
        with check.oracle.in_haste():
            result = check.run((), cases)
        for finding, group in zip(result.findings, check.groups.reported()):
            if group.example.trial.call.private:
                self._private_files[finding.repro.removesuffix(".py") + PRIVATE_SUFFIX] = private_values(group.example)
        self._total.internal_error = self._total.internal_error or result.internal_error
        result.findings = [model_findings.in_a_model(finding, in_model) for finding in result.findings]
        return result

    def _unlocated(self, failure: Trial, names: tuple[str, ...], why: str, cases: int) -> Finding:
        """Confirmed in a new process, unless it is only a warning. One that doesn't come back says so."""
        comes_back = True
        if failure.difference.severity == "error":
            (answer,) = self._backend.observe_afresh([(failure.call, USUAL)])
            comes_back = answer == failure.actual or self._oracle.judged(*failure[:2], answer).fails_with_kind_of(
                failure
            )
        finding = model_findings.unlocated(failure, names, why)
        return replace(finding, cases=cases, frequency=None if comes_back else "1 of 2 runs")

    def _in_plan(self, finding: Finding, failure: Trial, captured: Captured | None) -> Finding:
        """With the first call that goes astray under the user's plan, if there is a plan and such a call."""
        model = failure.call.callee
        if not (isinstance(model, UserModel) and model.plan and captured and failure.actual.returned):
            return finding
        (answer,) = self._backend.observe([failure.call._replace(callee=replace(model, locates=True), grad=False)])
        found = next((rank.results for rank in (answer, *answer.others) if rank.results), None)
        if found is None:
            return finding
        name, *sites = map(ast.literal_eval, found)
        return model_findings.astray_at(finding, name, tuple(sites), captured.program)

    def _by_operator(self, trials: list[Trial], captured: Captured | None) -> Iterator[OperatorResult]:
        """The operators of a model that agrees have passed. Of one that doesn't, only the faulty ones are known."""
        counts = self._total.counts
        for op in dict.fromkeys(finding.op for finding in self._total.findings):
            yield OperatorResult(op, Counts(cases=counts.failed, failed=counts.failed))
        left_to_cpu = {op for trial in trials for op in trial.actual.left_to_cpu}
        if counts.passed and not counts.failed:
            for op in sorted(set(captured.program.ops if captured else ()) - left_to_cpu or {MODEL}):
                yield OperatorResult(op, Counts(cases=counts.passed, passed=counts.passed, compared=counts.passed))


def _may_explain(finding: Finding, failure: Trial) -> bool:
    """A wrong result in a part may become any wrong result of the whole. A warning explains no error."""
    is_as_grave = finding.severity in (failure.difference.severity, "error")
    return is_as_grave and (finding.kind in ("raises", "crash", "hang")) != failure.actual.returned


def _require_a_result(expected: Observation) -> None:
    if expected.message.startswith("CannotLoad"):
        cause = expected.message.partition(": ")[2]
        raise TorchparityError(
            f"A worker process cannot load the model: {cause}. Define it in a module that can be imported."
        )
    if expected.outcome is not Outcome.RETURNED:
        raise TorchparityError(f"The model fails in eager mode on the CPU: {expected.message}\n{expected.log}".strip())
