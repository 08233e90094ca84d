"""Checking one operator of a recording: its variations as any others, and then every recorded call."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torchparity.calls.call import Call
from torchparity.checks.compiled import CompiledCheck
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.grouping import Profile
from torchparity.findings.shrinker import Trial
from torchparity.judge.verdict import Difference, Verdict
from torchparity.planning.graphs import as_a_graph_input
from torchparity.planning.planner import Case
from torchparity.planning.recorded import RecordedCases
from torchparity.results import Finding, OperatorResult
from torchparity.sources.recording import MOST_SITES
from torchparity.workers.packing import Packer


class RecordedCheck(OperatorCheck):
    def __init__(self, recorded: RecordedCases, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recorded = recorded
        self._recorded_failures: list[tuple[Difference, Profile, list[str]]] = []

    def run_with_recorded(self, varied: Iterable[list[Case]], recorded: Iterator[list[Case]]) -> OperatorResult:
        """Small cases first: a fault that they show need not be shrunk from a call of real size."""
        return self._located(self.run(itertools.chain(varied, recorded)))

    def _count(self, case: Case, verdict: Verdict) -> None:
        super()._count(case, verdict)
        if verdict.difference and (sites := self._recorded.sites_of(case.call)) is not None:
            self._recorded_failures.append((verdict.difference, Profile.of(*case), sites))

    def _located(self, result: OperatorResult) -> OperatorResult:
        """Each finding with the lines whose own calls failed that way, or else with all of the operator's."""
        hit: dict[str, list[str]] = {}
        for difference, profile, sites in self._recorded_failures:
            alike = [f for f in result.findings if (f.kind, f.severity) == (difference.kind, difference.severity)]
            if likeliest := min(alike, key=lambda finding: _distance(finding, profile), default=None):
                hit.setdefault(likeliest.id, []).extend(sites)
        everywhere = [site for _, sites in self._recorded.calls for site in sites]
        result.findings = [_with_sites(f, hit.get(f.id, everywhere), f.id in hit) for f in result.findings]
        return result


class CompiledRecordedCheck(RecordedCheck, CompiledCheck):
    """A compiler's budget chooses among the variations. The recorded calls are all compiled, on top of it."""

    def run_with_recorded(self, varied: Iterable[list[Case]], recorded: Iterator[list[Case]]) -> OperatorResult:
        self._waiting = recorded
        return self._located(self.run(varied))

    def trials(self, cases: list[Case], packer: Packer, budget: float) -> Iterator[Trial]:
        yield from super().trials(cases, packer, budget)
        for batch in self._waiting:  # used up in the first round
            calls = [self._as_input(case.call) for case in batch]
            answers = [
                case.expected if call.key() == case.call.key() else self._reference.observe([call])[0]
                for call, case in zip(calls, batch)
            ]
            yield from self._run(self._still_to_run(list(map(Case, calls, answers))), packer)

    def _as_input(self, call: Call) -> Call:
        changed = as_a_graph_input(call, self._facts.has_layouts)
        self._recorded.stands_for(changed, call)
        return changed


def _distance(finding: Finding, profile: Profile) -> int:
    other_dtype = bool(finding.dtypes) and profile.dtypes.isdisjoint(finding.dtypes)
    return len(set(finding.traits) - profile.traits) + other_dtype


def _with_sites(finding: Finding, sites: list[str], as_recorded: bool) -> Finding:
    note = "; a recorded call fails" if as_recorded else "; no recorded call fails"
    lines = tuple(dict.fromkeys(sites))[:MOST_SITES]
    return replace(
        finding, sites=lines, trigger=finding.trigger + note, summary=finding.summary + note, as_recorded=as_recorded
    )
