"""The helper process of `watch`: it judges a suspect call, and shrinks it if it is wrong."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.checks.finding import write_finding
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.errors import TorchparityError
from torchparity.findings.confirmation import Example
from torchparity.findings.cropping import cropped
from torchparity.findings.grouping import Group
from torchparity.findings.shrinker import Shrunk, Trial
from torchparity.findings.trigger import Trigger
from torchparity.judge.judge import Judge, judge_reference
from torchparity.judge.observation import USUAL, Conditions, Observation, Outcome, Runner, Snapshot
from torchparity.judge.verdict import Status
from torchparity.live.watching.naming import unwatchable
from torchparity.live.watching.suspects import Ruling, Suspect
from torchparity.planning.filling import Unusable, fill, ready_to_run
from torchparity.planning.planner import Case
from torchparity.planning.recorded import as_case
from torchparity.planning.reduction import reduced
from torchparity.results import Finding
from torchparity.runs.serving import serve
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.custom_operators import declare
from torchparity.sources.schemas import describe_if_defined
from torchparity.targets.base import Script
from torchparity.targets.loading import TargetFacts
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.worker import Recipe

_MEMORY = 8 << 30
# Of each tensor, in the script of a call that could not be shrunk.
_MOST_VALUES = 4096
_ONLY_IN_THE_PROGRAM = "not shrunk, since it passes outside the program; name what the program registers with --import"


class _OneAnswer:
    """Stands in for the CPU where only the program can run the operator."""

    def __init__(self, call: Call, answer: Observation) -> None:
        self._call, self._answer = call, answer

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        is_known = (call is self._call and not conditions.wide for call in calls)
        return [self._answer if known else Observation(Outcome.UNSUPPORTED) for known in is_known]


class WatchLane:
    def __init__(self, arguments: tuple[Settings, list[str]]) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self._settings, search = arguments
        sys.path += [entry for entry in search if entry not in sys.path]  # to import what the program did
        self._target: Sandbox | None = None
        self._problem: TorchparityError | None = None
        name, imports, timeout = self._settings.target, self._settings.imports, self._settings.timeout
        # All start now: a worker that inherited a declaration could not load the user's code.
        self._reference = self._custom_reference = Sandbox(Recipe("cpu", memory=_MEMORY), 10 * timeout)
        try:
            self._target = Sandbox(Recipe(name, imports), timeout, remember=True)
            if imports:
                self._custom_reference = Sandbox(Recipe("cpu", imports, _MEMORY), 10 * timeout)
        except TorchparityError as error:  # the program itself may be what registers the device
            self._problem = error
        self._facts = self._target.facts if self._target else TargetFacts(name, name, True, True, False, Script())

    def prepare(self) -> bool:
        """Raises unless the target can repeat a program's calls."""
        if self._problem:
            raise self._problem
        if not self._facts.has_data or self._facts.on_ranks or self._facts.compiler:
            raise unwatchable(self._facts.name)
        return True

    def check(self, suspect: Suspect) -> Iterator[Ruling]:
        for given in suspect.custom:
            declare(given)
        op, reference = suspect.sketch["op"], self._reference
        if suspect.custom:
            reference = self._custom_reference
            if not isinstance(reference.run("call", [op], describe_if_defined)[0], GivenSeeds):
                yield self._without_the_operator(suspect)
                return
        yield self._rule(suspect, reference)

    def _rule(self, suspect: Suspect, reference: Sandbox) -> Ruling:
        if suspect.evidence is None:
            finding = self._reproduce(suspect, None, reference)
            return Ruling(finding, "" if finding else "it differs, but is too large to judge, and its likeness passes")
        call = ready_to_run(suspect.evidence[0])
        (expected,) = reference.observe([call])
        trial = self._judged(call, expected, suspect.evidence[2], reference)
        if isinstance(trial, Ruling):
            return trial
        return Ruling(self._reproduce(suspect, trial, reference) or self._unshrunk(trial))

    def _without_the_operator(self, suspect: Suspect) -> Ruling:
        if suspect.evidence is None:
            return Ruling(undecided="it differs, but is too large to judge")
        call, expected, actual = suspect.evidence
        trial = self._judged(call, expected, actual, _OneAnswer(call, expected))
        return trial if isinstance(trial, Ruling) else Ruling(self._unshrunk(trial))

    def _judged(self, call: Call, expected: Observation, actual: Observation, reference: Runner) -> Trial | Ruling:
        """A trial if it is an error."""
        actual = actual._replace(
            results=_laid_out_like(actual.results, expected.results),
            inputs=_laid_out_like(actual.inputs, expected.inputs),
        )
        verdict = judge_reference(expected) or Judge(self._facts, reference, [])(call, expected, actual)
        if verdict.difference and verdict.difference.severity == "error":
            return Trial(call, expected, actual, verdict)
        return Ruling(undecided=verdict.reason if verdict.status in (Status.SKIPPED, Status.UNSUPPORTED) else "")

    def _reproduce(self, suspect: Suspect, real: Trial | None, reference: Sandbox) -> Finding | None:
        for case in self._cases(suspect, real, reference) if self._target else ():
            assert self._target is not None
            result = OperatorCheck(case.call.op, [], self._target, reference, Limits()).run([[case]])
            for finding in result.findings:
                if finding.severity == "error" and (real is None or finding.kind == real.difference.kind):
                    return finding
        return None

    def _cases(self, suspect: Suspect, real: Trial | None, reference: Sandbox) -> Iterator[Case]:
        """The cheapest to shrink first: a small likeness, one of real size, and the call with its real values."""
        with suppress(Unusable):
            likeness = fill(suspect.sketch)
            if small := reduced(likeness, reference):
                with suppress(Unusable):
                    yield as_case(small, reference)
            yield as_case(likeness, reference)
        attempt = partial(self._attempt, reference)
        if real and (again := attempt(real.call)).fails_like(real):
            yield Case(*cropped(again, attempt)[:2])

    def _attempt(self, reference: Sandbox, call: Call) -> Trial:
        assert self._target is not None
        (expected,) = reference.observe([call])
        if verdict := judge_reference(expected):
            return Trial(call, expected, expected, verdict)
        (actual,) = self._target.observe([call])
        return Trial(call, expected, actual, Judge(self._facts, reference, [])(call, expected, actual))

    def _unshrunk(self, trial: Trial) -> Finding:
        cut = trial.call.map_tensors(lambda t: t._replace(data=t.data[: _MOST_VALUES * DTYPES[t.dtype].size]))
        example = Example(Shrunk(trial._replace(call=cut), {}, (), ()))
        trigger = Trigger(trial.difference.kind, "error", frozenset())
        finding = write_finding(Group(example, trigger, []), self._facts, self._settings.timeout)
        summary = finding.summary.replace(finding.trigger, _ONLY_IN_THE_PROGRAM)
        script = finding.script.replace(finding.trigger, "not shrunk", 1)
        return replace(finding, trigger=_ONLY_IN_THE_PROGRAM, summary=summary, script=script)


def _laid_out_like(items: tuple[Any, ...], models: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(items) != len(models):
        return items
    return tuple(
        item._replace(strides=model.strides, alias=model.alias) if type(item) is type(model) is Snapshot else item
        for item, model in zip(items, models)
    )


def main(descriptor: int) -> None:
    serve(descriptor, WatchLane)
