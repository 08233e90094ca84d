"""One run against one baseline: what is known, new, fixed or lost, and the baseline that would follow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torchparity.baselines import matching
from torchparity.baselines.entries import Baseline, Entry, Fault, Scope, Support, folded
from torchparity.calls.dtypes import DTYPES
from torchparity.findings.trigger import COMES_AND_GOES
from torchparity.results import Finding, Results
from torchparity.settings import Effort

# Checks these operators again, with other cases.
Rerun = Callable[[list[str], Scope], Results]


def _family(op: str) -> str:
    """What an operator's functional, in-place and `out=` forms share."""
    return folded(op).rpartition(".")[0].removesuffix("_")


def _level(effort: str) -> Effort:
    return Effort[effort.upper()]


def _in_order(dtypes: set[str]) -> tuple[str, ...]:
    return tuple(dtype for dtype in DTYPES if dtype in dtypes)


def _judged_ops(results: Results) -> dict[str, str]:
    """The operators that were checked in full, by their folded names."""
    ops = results.ops.items()
    return {folded(op): op for op, c in ops if c.checked and not c.preflight and op not in results.internal_errors}


class Comparison:
    def __init__(self, baseline: Baseline, results: Results, scope: Scope) -> None:
        self._baseline, self._results, self._scope = baseline, results, scope
        self._faults: dict[str, list[Fault]] = defaultdict(list)
        self._support: dict[str, Support] = {}
        for entry in baseline.entries:
            if isinstance(entry, Fault):
                self._faults[folded(entry.op)].append(entry)
            elif isinstance(entry, Support):
                self._support[folded(entry.op)] = entry
        self._faulty_families = set(map(_family, self._faults))
        self._judged = _judged_ops(results)
        self._runs = {scope: results}

    def _related(self, finding: Finding) -> list[Fault]:
        return matching.related(finding, self._faults.get(folded(finding.op), ()))

    def _is_listed(self, finding: Finding) -> bool:
        return matching.accounts_for(finding, self._related(finding))

    def _shown_by(self, results: Results) -> set[Fault]:
        return {fault for finding in results.findings for fault in self._related(finding)}

    def marked(self, finding: Finding) -> Finding:
        if not self._is_listed(finding):
            return replace(finding, known=False, discovered=False, reason="")
        reasons = dict.fromkeys(fault.reason for fault in self._related(finding) if fault.reason)
        return replace(finding, known=True, discovered=False, reason="; ".join(reasons))

    def lost(self) -> dict[str, str]:
        losses = {
            op: matching.describe_loss(support, counts, self._scope.dtypes)
            for op, counts in self._results.ops.items()
            if (support := self._support.get(folded(op))) and not counts.preflight
        }
        return {op: loss for op, loss in losses.items() if loss}

    def _absent(self) -> Iterator[Fault]:
        """The entries that didn't show, although the run covered their operator and dtypes."""
        shown, run = self._shown_by(self._results), self._scope
        for op in self._judged:
            for fault in self._faults.get(op, ()):
                then = fault.found_with
                in_dtypes = run.dtypes in ((), then.dtypes) or set(fault.dtypes or DTYPES) <= set(run.dtypes)
                in_cases = (run.recorded, run.world_size) == (
                    then.recorded,
                    then.world_size,
                ) and run.large >= then.large
                if in_dtypes and in_cases and fault not in shown:
                    yield fault

    def _control(self, finding: Finding) -> Scope | None:
        """The cases that the baseline was made with, if the finding may only be beyond them.

        The first fault of a sound operator is never excused so, nor one that takes more effort than the baseline had.
        """
        support, run = self._support.get(folded(finding.op)), self._scope
        if support is None or _family(finding.op) not in self._faulty_families or self._is_listed(finding):
            return None
        then = support.checked_with
        dtypes = then.dtypes if set(run.dtypes or DTYPES) <= set(then.dtypes or DTYPES) else run.dtypes
        control = replace(run, seed=then.seed, effort=max(run.effort, then.effort, key=_level), dtypes=dtypes)
        return None if control == run else control

    def settle_doubts(self, rerun: Rerun, suspects: Iterable[Finding]) -> None:
        """Other cases reach other faults. So whether one came or went is asked of the cases that the baseline had."""
        wanted: dict[Scope, set[str]] = defaultdict(set)
        for fault in self._absent():
            if _level(fault.found_with.effort) <= _level(self._scope.effort) and COMES_AND_GOES not in fault.traits:
                wanted[fault.found_with].add(self._judged[folded(fault.op)])
        for finding in suspects:
            if control := self._control(finding):
                wanted[control].add(finding.op)
        self._runs |= {scope: rerun(sorted(ops), scope) for scope, ops in wanted.items() if scope != self._scope}

    def is_discovery(self, finding: Finding) -> bool:
        """Whether the baseline's own cases show no change in the finding's operator."""
        scope = self._control(finding)
        control = self._runs.get(scope) if scope else None
        if control is None or folded(finding.op) not in _judged_ops(control):
            return False
        return all(self._is_listed(found) for found in control.errors if found.op == finding.op)

    def fixed_and_unseen(self) -> tuple[list[Fault], list[Fault]]:
        """Only the cases that once showed a fault can show that it is gone."""
        asked = {scope: (_judged_ops(run), self._shown_by(run)) for scope, run in self._runs.items()}
        fixed, unseen = [], []
        for fault in self._absent():
            judged, shown = asked.get(fault.found_with, ({}, set()))
            if folded(fault.op) not in judged or COMES_AND_GOES in fault.traits:
                unseen.append(fault)
            elif fault not in shown:
                fixed.append(fault)
        return fixed, unseen

    def updated(self, fixed: Iterable[Fault]) -> Baseline:
        """Entries that still hold stay as they are, with their reasons, and so do those that the run didn't cover."""
        changes: dict[Entry, Entry | None] = dict.fromkeys(fixed)
        added: list[Entry] = []
        for finding in self._results.findings:
            if not self._is_listed(finding):
                same = (old for old in self._related(finding) if matching.has_same_trigger(finding, old))
                if (spread := next(same, None)) and spread not in changes:
                    dtypes = _in_order({*spread.dtypes, *finding.dtypes}) if finding.dtypes else ()
                    changes[spread] = replace(spread, dtypes=dtypes)
                else:
                    added.append(
                        Fault(finding.op, finding.kind, finding.severity, finding.traits, finding.dtypes, self._scope)
                    )
        for op, counts in self._results.ops.items():
            if not counts.preflight and op not in self._results.internal_errors:
                old = self._support.get(folded(op))
                new = self._updated_support(op, old)
                if old:
                    changes[old] = new
                elif new:
                    added.append(new)
        kept = (_changed(entry, changes.get(entry, entry)) for entry in self._baseline.entries)
        return replace(self._baseline, entries=[*filter(None, kept), *added])

    def _updated_support(self, op: str, old: Support | None) -> Support | None:
        counts, run = self._results.ops[op], self._scope
        dtypes = matching.supported_dtypes(counts) & set(run.dtypes or DTYPES)
        if old is None:
            return Support(op, _in_order(dtypes), run) if matching.is_supported(counts) else None
        if not counts.checked and matching.describe_loss(old, counts, run.dtypes):
            left = set(old.dtypes) - set(run.dtypes or DTYPES)
            return replace(old, dtypes=_in_order(left)) if left else None
        then = old.checked_with
        is_partial = run.dtypes not in ((), then.dtypes) or run.recorded or _level(run.effort) < _level(then.effort)
        dtypes |= set(old.dtypes) - matching.lost_dtypes(old, counts, run.dtypes)
        return replace(old, dtypes=_in_order(dtypes), checked_with=then if is_partial else run)


def _changed(old: Entry, new: Entry | None) -> Entry | None:
    """A merge can leave one entry twice, each with words of its own."""
    return new and replace(new, reason=old.reason, comments=old.comments)
