"""Checking one operator: on cases from PyTorch's samples or a recording."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.capture import with_plain_layouts
from torchparity.calls.codec import from_json
from torchparity.calls.custom import custom_facts, is_custom
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.gradients import differentiable
from torchparity.calls.operators import why_never_run
from torchparity.checks.fake_kernels import add_fake_kernel
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.judge.verdict import Status
from torchparity.planning.derivation import ready_for_any_target
from torchparity.planning.planner import Case, Planner
from torchparity.planning.recorded import RecordedCases
from torchparity.reasons import Reason
from torchparity.results import Finding, OperatorResult
from torchparity.settings import Settings
from torchparity.sources.recording import MOST_SITES, Entry
from torchparity.variations.host import with_cpu_tensors
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.sides import Sides

_MOST_BYTES, _MOST_BYTES_IF_LARGE = 1 << 30, 4 << 30


def check_operator(op: str, source: dict[str, Any], sides: Sides, limits: Limits, settings: Settings) -> OperatorResult:
    """`source` is what the catalogue has of the operator: its `samples`, and with a recording the calls `recorded`."""
    entries: list[Entry] = source.get("recorded", [])
    for forward in {entry["forward"]["op"] for entry in entries if "forward" in entry}:
        sides.declare(forward)
    result = OperatorResult(op)
    if not why_never_run(op) and not sides.declare(op):
        result.counts.add(Status.SKIPPED, Reason.NOT_IMPORTED, len(entries))
        return result
    recorded = RecordedCases(entries, settings.dtypes, _MOST_BYTES_IF_LARGE if settings.large else _MOST_BYTES)
    if recorded.calls or settings.calls is None:
        if sides.backend.supports(op):
            result = _check(op, [from_json(sample) for sample in source["samples"]], recorded, sides, limits, settings)
        else:
            result.counts.add(Status.UNSUPPORTED, Reason.NOT_IMPLEMENTED, len(recorded.calls) or 1)
    for reason, number in recorded.skipped.items():
        result.counts.add(Status.SKIPPED, reason, number)
    if left_out := source.get("left_out"):
        result.counts.add(Status.SKIPPED, Reason.NOT_RECORDED.format(left_out))
    return result


def _check(
    op: str, samples: list[Call], recorded: RecordedCases, sides: Sides, limits: Limits, settings: Settings
) -> OperatorResult:
    # The usual reference has room only for small cases, which is what keeps variations small.
    small, roomy = sides.reference(op), sides.reference(op, real_sizes=bool(recorded.calls))
    own = recorded.seeds(small)
    if sides.backend.facts.has_placements:  # distributing a tensor copies it, as it does a transposed weight
        own = list(map(with_plain_layouts, own))
    facts, seeds = sides.backend.facts, own or samples
    with_gradients = with_and_without_gradients(seeds) if custom_facts(op).gradients and facts.has_gradients else seeds
    varied = Planner(op, with_gradients, settings, small, not facts.has_placements).batches() if seeds else ()
    if facts.takes_cpu_tensors:
        varied = itertools.chain(varied, _with_cpu_tensors(seeds, small, settings))
    check = OperatorCheck(op, samples + own, sides.backend, roomy, limits, settings)
    result = check.run(varied, recorded.batches(roomy))
    if is_custom(op) and samples and facts.has_data and result.counts.checked:
        if with_gradients is seeds and any(any(differentiable(seed)) for seed in seeds):
            reason = Reason.NO_GRADIENTS if custom_facts(op).gradients else Reason.NO_SAMPLE_REQUIRES_GRAD
            result.counts.not_checked[str(reason)] += 1
        if fake := sides.fake_backend():
            add_fake_kernel(result, seeds, fake, small, settings)
    if recorded.calls:
        everywhere = tuple(dict.fromkeys(site for _, sites in recorded.calls for site in sites))
        result.findings = [_with_sites(finding, everywhere) for finding in result.findings]
    return result


def _with_cpu_tensors(seeds: list[Call], reference: Sandbox, settings: Settings) -> Iterator[list[Case]]:
    wanted = (call for call in with_cpu_tensors(seeds) if roles.main_dtype(call) in (settings.dtypes or DTYPES))
    if calls := list({call.key(): ready_for_any_target(call) for call in wanted}.values()):
        yield [Case(call, expected) for call, expected in zip(calls, reference.observe(calls)) if expected.returned]


def with_and_without_gradients(seeds: list[Call]) -> list[Call]:
    """A kernel may take another path when nothing requires grad."""
    return [seed._replace(grad=grad) for seed in seeds for grad in (True, False)]


def _with_sites(finding: Finding, everywhere: tuple[str, ...]) -> Finding:
    """With the lines whose own calls failed that way, or else with all of the operator's."""
    note = "; a recorded call fails" if finding.as_recorded else "; no recorded call fails"
    sites = (finding.sites if finding.as_recorded else everywhere)[:MOST_SITES]
    return replace(finding.with_note(note), sites=sites, as_recorded=bool(finding.as_recorded))
