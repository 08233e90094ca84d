"""A lane whose cases come from a recording."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchparity.calls.call import Call
from torchparity.calls.codec import from_json
from torchparity.engine.distribution import distribute
from torchparity.engine.grouping import Profile
from torchparity.engine.lane import Lane
from torchparity.engine.limits import Limits
from torchparity.engine.operator_check import OperatorCheck
from torchparity.engine.planner import Case, Planner
from torchparity.engine.sandbox import Sandbox
from torchparity.engine.serving import serve
from torchparity.engine.tasks import Task
from torchparity.engine.worker import Recipe
from torchparity.judge.verdict import Difference, Verdict
from torchparity.recording.cases import RecordedCases
from torchparity.recording.file import MOST_SITES
from torchparity.recording.filling import why_never_run
from torchparity.recording.schemas import describe_if_defined
from torchparity.recording.screening import ScreeningJudge
from torchparity.results import Counts, Finding, OperatorResult
from torchparity.settings import Settings
from torchparity.sources.catalogue import GivenSeeds
from torchparity.sources.custom_operators import declare

_MOST_BYTES, _MOST_BYTES_IF_LARGE = 1 << 30, 4 << 30
# The judge repeats a call in float64, and keeps a copy of its inputs.
_HEADROOM = 8


class _RecordedCheck(OperatorCheck):
    """Also notes which of the recorded calls themselves fail."""

    def __init__(self, recorded: RecordedCases, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorded = recorded
        self._judge = ScreeningJudge(self._judge)  # type: ignore[assignment]
        self._failures: list[tuple[Difference, Profile, list[str]]] = []

    def _count(self, case: Case, verdict: Verdict) -> None:
        super()._count(case, verdict)
        if verdict.difference and (sites := self._recorded.sites_of(case.call)) is not None:
            self._failures.append((verdict.difference, Profile.of(*case), sites))

    def located(self, findings: list[Finding]) -> list[Finding]:
        """With the lines whose own calls failed that way, or else with all of the operator's."""
        hit: dict[str, list[str]] = {}
        for difference, profile, sites in self._failures:
            alike = [f for f in findings if (f.kind, f.severity) == (difference.kind, difference.severity)]
            if likeliest := min(alike, key=lambda finding: _distance(finding, profile), default=None):
                hit.setdefault(likeliest.id, []).extend(sites)
        everywhere = [site for _, sites in self._recorded.calls for site in sites]
        return [_with_sites(finding, hit.get(finding.id, everywhere), finding.id in hit) for finding in findings]


def _distance(finding: Finding, profile: Profile) -> int:
    other_dtype = bool(finding.dtypes) and profile.dtypes.isdisjoint(finding.dtypes)
    return len(set(finding.traits) - profile.traits) + other_dtype


def _with_sites(finding: Finding, sites: list[str], as_recorded: bool) -> Finding:
    note = "; a recorded call fails" if as_recorded else "; no recorded call fails"
    lines = tuple(dict.fromkeys(sites))[:MOST_SITES]
    return replace(
        finding, sites=lines, trigger=finding.trigger + note, summary=finding.summary + note, as_recorded=as_recorded
    )


class RecordedLane(Lane):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._most_bytes = _MOST_BYTES_IF_LARGE if settings.large else _MOST_BYTES
        # The usual reference has room only for small cases, which is what keeps variations small.
        recipe = Recipe("cpu", memory=_HEADROOM * self._most_bytes)
        self._roomy = self._roomy_with_imports = Sandbox(recipe, self._target.timeout)
        if settings.imports:
            self._roomy_with_imports = Sandbox(replace(recipe, imports=settings.imports), self._target.timeout)
            self._reference_with_imports()  # before any declaration, which would keep it from loading them

    def check(self, task: Task) -> Iterator[OperatorResult]:
        for sandbox in (self._reference, self._target, self._roomy, self._roomy_with_imports):
            sandbox.refresh()
        for op, content in task.seeds.items():
            document = json.loads(content)
            result = self._check_operator(op, document, task.limits)
            if document["left_out"]:
                _skip(result.counts, f"some calls were not recorded: {document['left_out']}", 1)
            yield result

    def _check_operator(self, op: str, document: dict[str, Any], limits: Limits) -> OperatorResult:
        entries, is_custom, result = document["recorded"], not op.startswith("aten."), OperatorResult(op)
        for forward in {entry["forward"]["op"] for entry in entries if "forward" in entry}:
            self._declare(forward)
        if not why_never_run(op) and not self._declare(op):
            _skip(result.counts, "it is a custom operator that no --import defines", len(entries))
            return result
        recorded = RecordedCases(entries, self._settings.dtypes, self._most_bytes)
        if recorded.calls and self._target.run("supports", [op])[0] is False:
            result.counts.cases = result.counts.unsupported = len(recorded.calls)
            result.counts.not_checked["the target does not implement it"] = len(recorded.calls)
        elif recorded.calls:
            small = self._reference_with_imports() if is_custom else self._reference
            roomy = self._roomy_with_imports if is_custom else self._roomy
            samples = [from_json(sample) for sample in document["samples"]]
            seeds = recorded.seeds(small) or samples
            check = _RecordedCheck(recorded, op, samples + seeds, self._target, roomy, limits)
            # Small cases first: a fault that they show need not be shrunk from a call of real size.
            result = check.run(
                self._placed(op, itertools.chain(self._varied(op, seeds, small), recorded.batches(roomy)))
            )
            result.findings = check.located(result.findings)
        for reason, count in recorded.skipped.items():
            _skip(result.counts, reason, count)
        return result

    def _declare(self, op: str) -> bool:
        if op.startswith("aten."):
            return True
        (given,) = self._roomy_with_imports.run("call", [op], describe_if_defined)
        if isinstance(given, GivenSeeds):
            declare(given)
        return isinstance(given, GivenSeeds)

    def _varied(self, op: str, seeds: list[Call], reference: Sandbox) -> Iterator[list[Case]]:
        return Planner(op, seeds, self._settings, reference).batches() if seeds else iter(())

    def _placed(self, op: str, batches: Iterator[list[Case]]) -> Iterator[list[Case]]:
        return distribute(op, batches, self._settings) if self._target.facts.on_ranks else batches


def _skip(counts: Counts, reason: str, number: int) -> None:
    if number:
        counts.cases += number
        counts.skipped += number
        counts.not_checked[reason] += number


def main(descriptor: int) -> None:
    serve(descriptor, RecordedLane)
