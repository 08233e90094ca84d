"""One run against one baseline: what is known, new, worse, lost or fixed.

The baseline's figures hold for the cases that it was made with. So where a run with another seed or effort leaves a
doubt about an operator, that operator is checked again with those cases.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torchparity.baselines import matching
from torchparity.baselines.changes import Changes
from torchparity.baselines.entries import Baseline, Fault, Scope, Support, folded
from torchparity.baselines.syntax import format_entry, scope_items
from torchparity.findings.trigger import COMES_AND_GOES
from torchparity.results import BaselineOutcome, Finding, Results

# Checks these operators again, with other cases.
Rerun = Callable[[list[str], Scope], Results]


class Absent(NamedTuple):
    """The entries that didn't show in a run."""

    fixed: list[Fault]
    # An unlisted finding may be the same fault, with a wider trigger or another.
    replaced: list[Fault]
    # Their calls were unsupported or skipped.
    not_run: list[Fault]
    # They come and go, or take other cases.
    unseen: list[Fault]


def _family(op: str) -> str:
    """What an operator's functional, in-place and `out=` forms share."""
    return folded(op).rpartition(".")[0].removesuffix("_")


def _describe(fault: Fault | Finding) -> str:
    needs = f" (needs {', '.join(fault.traits)})" if fault.traits else ""
    return f"{fault.kind} {fault.severity}{needs}"


class Comparison:
    def __init__(self, baseline: Baseline, results: Results, scope: Scope) -> None:
        self.scope, self._results = scope, results
        self._severities = ("error", "warning") if results.strict else ("error",)
        self._faults: dict[str, list[Fault]] = defaultdict(list)
        self._support: dict[str, Support] = {}
        for entry in baseline.entries:
            if isinstance(entry, Fault):
                self._faults[folded(entry.op)].append(entry)
            elif isinstance(entry, Support) and results.programs is None:  # a program says little of one operator
                self._support[folded(entry.op)] = entry
        self._faulty_families = set(map(_family, self._faults))
        # The operators of this run, and those of its reruns, by scope.
        self.operators = self._by_operator(results, scope)
        self._runs = {scope: self.operators}
        self._rechecked: set[str] = set()

    def _by_operator(self, results: Results, scope: Scope) -> dict[str, Changes]:
        """Without those on which torchparity itself failed."""
        findings = results.findings_by_op()
        return {
            op: Changes(self._support.get(folded(op)), self._faults.get(folded(op), []), scope, counts, findings[op])
            for op, counts in results.ops.items()
            if op not in results.internal_errors
        }

    def on_own_cases(self, op: str) -> Changes | None:
        """The operator as it did on the cases of its `supported` line, in this run or a rerun."""
        support = self.operators[op].support
        return self._runs.get(support.checked_with, {}).get(op) if support else None

    def marked(self, finding: Finding) -> Finding:
        """Known if an entry lists it, however far it has spread."""
        faults = self._faults.get(folded(finding.op), [])
        if not matching.is_listed(finding, faults):
            return replace(finding, known=False, discovered=False, reason="")
        reasons = dict.fromkeys(fault.reason for fault in matching.related(finding, faults) if fault.reason)
        return replace(finding, known=True, discovered=False, reason="; ".join(reasons))

    def settle_doubts(self, rerun: Rerun, update: bool) -> None:
        wanted: dict[Scope, set[str]] = defaultdict(set)
        for op, changes in self.operators.items():
            for scope in self._scopes_in_doubt(op, changes, update):
                wanted[scope].add(op)
        for scope, ops in wanted.items():
            if scope != self.scope:
                self._runs[scope] = self._rerun(rerun, ops, scope)
        # A fault may come and go without having done so when it was confirmed. So slight growth must repeat.
        slight: dict[Scope, set[str]] = defaultdict(set)
        for op in self.operators:
            own = self.on_own_cases(op)
            if own and self._is_worse(own) and not self._is_worse(replace(own, is_flaky=True)):
                slight[own.scope].add(op)
        for scope, ops in slight.items():
            for op, again in self._rerun(rerun, ops, scope).items():
                first = self._runs[scope][op]
                self._runs[scope][op] = replace(first, is_flaky=again.figures != first.figures)

    def _rerun(self, rerun: Rerun, ops: set[str], scope: Scope) -> dict[str, Changes]:
        """Without a device's preflight, which comes along with any operator."""
        self._rechecked |= ops
        again = rerun(sorted(ops), scope)
        self._results.internal_errors |= again.internal_errors
        return {op: changes for op, changes in self._by_operator(again, scope).items() if op in ops}

    def _scopes_in_doubt(self, op: str, changes: Changes, update: bool) -> Iterator[Scope]:
        for fault in self._absent(changes):
            if fault.found_with.level <= self.scope.level and COMES_AND_GOES not in fault.traits:
                yield fault.found_with
        support, counts = changes.support, changes.counts
        if support is None or counts.preflight:
            return
        has_new_error = any(found.severity == "error" for found in changes.unlisted)
        if has_new_error and not (update or self._results.strict) and (control := self._scope_for_discoveries(op)):
            yield control
        if support.coverage and self.scope.can_repeat(support.checked_with):
            fails = any(update or finding.severity in self._severities for finding in changes.findings)
            # Dtypes that the target never had are no cause for doubt.
            is_usual = support.coverage.unsupported and not (changes.faults or counts.unsupported_example)
            if fails or changes.loss() or (counts.unsupported and not is_usual):
                yield support.checked_with

    def _is_worse(self, changes: Changes) -> bool:
        return bool(self._spread(changes) or changes.loss())

    def _spread(self, changes: Changes) -> dict[Fault, str]:
        return {fault: how for fault, how in changes.spread().items() if fault.severity in self._severities}

    def _absent(self, changes: Changes) -> Iterator[Fault]:
        """The entries that didn't show, although the run covered their operator and dtypes."""
        if changes.counts.checked and not changes.counts.preflight:
            for fault in changes.faults:
                in_dtypes = self.scope.dtypes == fault.found_with.dtypes or self.scope.has_dtypes(fault.dtypes)
                if in_dtypes and self.scope.can_repeat(fault.found_with) and fault not in changes.shown:
                    yield fault

    def absent(self) -> Absent:
        """Only the cases that once showed a fault can show that it is gone."""
        absent = Absent([], [], [], [])
        for op, changes in self.operators.items():
            for fault in self._absent(changes):
                then = self._runs.get(fault.found_with, {}).get(op)
                if then is None or not then.counts.checked or COMES_AND_GOES in fault.traits:
                    absent.unseen.append(fault)
                elif fault in then.shown:
                    continue
                elif any(fault in then.replaced_by(finding) for finding in then.unlisted):
                    absent.replaced.append(fault)
                elif then.hides(fault):
                    absent.not_run.append(fault)
                else:
                    absent.fixed.append(fault)
        return absent

    def _scope_for_discoveries(self, op: str) -> Scope | None:
        """The cases that tell whether an unlisted error is new, or was only beyond those of the baseline.

        The first fault of a sound operator is never excused so, nor one that takes more effort than the baseline had.
        """
        support, run = self.operators[op].support, self.scope
        if support is None or _family(op) not in self._faulty_families:
            return None
        then = support.checked_with
        effort = run.effort if run.level > then.level else then.effort
        dtypes = then.dtypes if then.has_dtypes(run.dtypes) else run.dtypes
        return replace(run, seed=then.seed, effort=effort, dtypes=dtypes)

    def _new_findings(self, op: str, changes: Changes) -> list[Finding]:
        """The unlisted ones, apart from those that come of a new release's other cases for a faulty operator."""
        unlisted = [found for found in changes.unlisted if found.severity in self._severities]
        has_other_plan = changes is self.on_own_cases(op) and changes.before and not changes.has_same_plan
        if has_other_plan and _family(op) in self._faulty_families and not self._results.strict:
            return [found for found in unlisted if not changes.may_have_been_missed(found)]
        return unlisted

    def _is_discovery(self, finding: Finding) -> bool:
        scope = self._scope_for_discoveries(finding.op) if finding.op in self.operators else None
        control = self._runs.get(scope, {}).get(finding.op) if scope else None
        if control is None or not control.counts.checked or control.counts.preflight or self._results.strict:
            return False
        return finding.severity == "error" and not self._new_findings(finding.op, control)

    def conclude(self, path: str) -> tuple[BaselineOutcome, list[Finding]]:
        """How the run stands to the baseline, and its findings with the known ones marked."""
        outcome = BaselineOutcome(path)
        spread: dict[Fault, str] = {}
        for op in self.operators:
            spread |= self._conclude_operator(op, outcome)
        absent = self.absent()
        outcome.fixed = list(map(format_entry, absent.fixed))
        outcome.unseen = list(map(format_entry, absent.not_run + absent.replaced + absent.unseen))
        findings = []
        for finding in map(self.marked, self._results.findings):
            if spread.keys() & matching.closest(finding, self._faults.get(folded(finding.op), [])):
                finding = replace(finding, known=False)
            elif not finding.known and self._is_discovery(finding):
                finding = replace(finding, known=True, discovered=True)
            findings.append(finding)
        return outcome, findings

    def _conclude_operator(self, op: str, outcome: BaselineOutcome) -> dict[Fault, str]:
        """Adds the operator to `outcome`, and returns its entries that got worse."""
        run = self.operators[op]
        changes = self.on_own_cases(op) or run
        is_rerun = changes.scope != self.scope
        options = ", ".join(filter(None, scope_items(changes.scope))) or "default effort and seed"
        where = f" (on the baseline's cases: {options})" if is_rerun else ""
        if loss := changes.loss():
            outcome.lost[op] = loss + where
        elif run.lost_dtypes - set(changes.counts.dtypes):
            outcome.lost[op] = run.loss() or ""
        spread = self._spread(changes)
        worse = [f"its {_describe(fault)} {how}" for fault, how in spread.items()]
        if is_rerun and changes.before:
            seen = {finding.id for finding in run.findings}
            unseen = [found for found in self._new_findings(op, changes) if found.id not in seen]
            worse += [f"it has a new {_describe(found)}" for found in unseen]
        if worse:
            outcome.worse[op] = "; ".join(worse) + where
        elif not loss and changes.has_improved:
            outcome.improved.append(op)
        shown = [fault for fault in changes.shown if fault.severity in self._severities]
        has_no_limit = any(fault.extent is None for fault in shown)
        is_loose = not changes.has_same_plan and (shown or changes.counts.unsupported_example)
        if changes.support and not changes.counts.preflight and (has_no_limit or is_loose):
            outcome.loosely_compared.append(op)
        if run.support and op in self._rechecked:
            outcome.rechecked[op] = format_entry(run.support)
        return spread

    def adopt(self, ours: BaselineOutcome, shards: Iterable[Results]) -> None:
        """Take over what the shards concluded from reruns against the same entries. `merge` has no target to run."""
        results = self._results
        marks: dict[str, Finding] = {}
        for shard in shards:
            if (theirs := shard.baseline) is None or theirs.updated:
                continue
            lines = {op: format_entry(run.support) for op, run in self.operators.items() if run.support}
            ops = {op for op, line in theirs.rechecked.items() if lines.get(op) == line}
            for mine, other in ((ours.lost, theirs.lost), (ours.worse, theirs.worse)):
                for op in ops:
                    mine.pop(op, None)
                mine.update({op: how for op, how in other.items() if op in ops})
            ours.loosely_compared = [op for op in ours.loosely_compared if op not in ops - {*theirs.loosely_compared}]
            marks |= {found.id: found for found in shard.findings if found.op in ops or found.discovered}
        for number, finding in enumerate(results.findings):
            if (mark := marks.get(finding.id)) is None:
                continue
            is_listed = self.marked(finding).known
            discovered = mark.discovered and not (is_listed or results.strict)
            known = discovered or (is_listed and mark.known)
            results.findings[number] = replace(finding, known=known, discovered=discovered)
