"""The baseline that follows from a run. Entries keep their reasons, and those that the run didn't cover stay."""

from dataclasses import replace

from torchparity.baselines import matching
from torchparity.baselines.changes import Changes, extent_of
from torchparity.baselines.comparison import Comparison
from torchparity.baselines.entries import SOME_PROGRAMS, Baseline, Entry, Fault, Scope, Support, folded, in_order
from torchparity.calls.dtypes import DTYPES
from torchparity.results import Finding


def updated(baseline: Baseline, comparison: Comparison, can_rerun: bool, may_remove: bool) -> Baseline:
    """`baseline` is the file as it is now: another shard may have written it since `comparison` read it."""
    absent = comparison.absent()
    entries: dict[str, list[Entry]] = {}
    for entry in baseline.entries:
        if not (may_remove and entry in absent.fixed):
            kept = replace(entry, not_run=True) if isinstance(entry, Fault) and entry in absent.not_run else entry
            entries.setdefault(folded(entry.op), []).append(kept)
    for op, run in comparison.operators.items():
        old = entries.get(folded(op), [])
        faults = [entry for entry in old if isinstance(entry, Fault)]
        # The run whose figures are recorded, if there is one.
        measured = run if _takes_over(run, can_rerun) else comparison.on_own_cases(op)
        if measured:
            faults = _measured(_with_unlisted(faults, measured, may_remove), measured)
        faults = _with_unlisted(faults, run, may_remove)
        # A merge in git can leave a line twice, each with words of its own.
        lines = [entry for entry in old if isinstance(entry, Support)]
        if run.counts.preflight or run.scope.programs:
            entries[folded(op)] = [*lines, *faults]
        else:
            support = (_support(line, run, measured) for line in lines or [Support(op)])
            entries[folded(op)] = [*filter(None, support), *faults]
    return replace(baseline, entries=tuple(entry for listed in entries.values() for entry in listed))


def _takes_over(run: Changes, can_rerun: bool) -> bool:
    """Whether this run's cases become the operator's own. Another seed alone leaves the file as it is."""
    if run.support is None or run.counts.preflight:
        return True
    now, then = run.scope, run.support.checked_with
    if _is_narrower(now, then):
        return False
    return run.support.coverage is None or not can_rerun or replace(now, seed=then.seed) != then


def _is_narrower(now: Scope, then: Scope) -> bool:
    has_less = now.level < then.level or now.large < then.large or not now.has_dtypes(then.dtypes)
    return has_less or (now.recorded and not then.recorded)


def _with_unlisted(faults: list[Fault], run: Changes, may_remove: bool) -> list[Fault]:
    """With an entry for each finding that has none. An entry whose fault has spread to other dtypes gains those."""
    listed, added = list(faults), []
    for finding in run.findings:
        if matching.is_listed(finding, listed):
            continue
        same = [old for old in matching.related(finding, listed) if matching.has_same_trigger(finding, old)]
        if same:
            dtypes = in_order({*same[0].dtypes, *finding.dtypes}) if finding.dtypes else ()
            listed[listed.index(same[0])] = replace(same[0], dtypes=dtypes)
        else:
            replaced = [old for old in run.replaced_by(finding) if old.found_with == run.scope]
            added.append(_new_entry(finding, run, replaced))
            listed = [old for old in listed if not (may_remove and old in replaced)]
    return listed + list(dict.fromkeys(added))


def _new_entry(finding: Finding, run: Changes, replaced: list[Fault]) -> Fault:
    """It inherits what people wrote about the entries that it replaces."""
    extent = extent_of([finding]) if run.coverage else None
    entry = Fault(finding.op, finding.kind, finding.severity, finding.traits, finding.dtypes, run.scope, extent)
    reason = "; ".join(dict.fromkeys(old.reason for old in replaced if old.reason))
    return replace(entry, reason=reason, comments=tuple(line for old in replaced for line in old.comments))


def _measured(faults: list[Fault], run: Changes) -> list[Fault]:
    """With this run's figures. Those that vary from run to run are replaced only when they got worse."""
    now = replace(run, faults=faults)
    worse, is_unsteady = now.spread(), now.has_same_cases and not now.is_exact
    measured = []
    for fault in faults:
        findings = now.shown.get(fault)
        if findings and (fault in worse or not (is_unsteady and fault.extent and fault.found_with == run.scope)):
            gained = set().union(*(matching.unlisted_dtypes(found, faults) for found in findings))
            fault = replace(fault, dtypes=in_order({*fault.dtypes, *gained}) if fault.dtypes else (), not_run=False)
            if run.coverage:
                fault = replace(fault, found_with=run.scope, extent=extent_of(findings))
            elif run.scope.programs not in ("", SOME_PROGRAMS) and fault.found_with.programs == SOME_PROGRAMS:
                fault = replace(fault, found_with=run.scope)  # which can later show that it is fixed
        measured.append(fault)
    return measured


def _support(old: Support, run: Changes, measured: Changes | None) -> Support | None:
    latest = measured or run
    if not latest.counts.checked:
        if not latest.loss():
            return old if run.support else None
        left = set(old.dtypes) - set(latest.scope.dtypes or DTYPES)
        return replace(old, dtypes=in_order(left), without=(), coverage=None) if left else None
    dtypes = set(old.dtypes) - latest.lost_dtypes - (run.lost_dtypes - set(latest.counts.dtypes))
    # Other cases add only the dtypes that the operator's own lack, so that another seed leaves the line as it is.
    dtypes |= run.supported_dtypes.difference(old.checked_with.dtypes or DTYPES)
    if measured is None:
        return replace(old, dtypes=in_order(dtypes))
    new = replace(old, dtypes=in_order(dtypes | measured.supported_dtypes), checked_with=measured.scope)
    return replace(new, without=tuple(sorted(measured.counts.unsupported_traits)), coverage=measured.coverage)
