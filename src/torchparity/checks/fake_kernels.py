"""Checking a custom operator's fake kernel. `torch.compile` plans with the shapes, dtypes and strides that it gives."""

import hashlib
from dataclasses import replace

from torchparity.calls.call import Call
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.judge.verdict import Status
from torchparity.planning.planner import Planner
from torchparity.reasons import Reason
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.workers.backend import Backend
from torchparity.workers.sandbox import Sandbox


def add_fake_kernel(
    result: OperatorResult, seeds: list[Call], fake: Backend, reference: Sandbox, settings: Settings
) -> None:
    """Add its findings and counts to the operator's. It gets only valid calls, since it need not refuse any."""
    if not any(answer.returned for answer in fake.observe_each(seeds)):
        result.counts.not_checked[str(Reason.NO_FAKE_KERNEL)] += 1
        return
    quick = replace(settings, effort=Effort.QUICK)
    planned = Planner(result.op, seeds, quick, reference).batches()
    valid = ([case for case in batch if case.expected.returned] for batch in planned)
    found = OperatorCheck(result.op, seeds, fake, reference, Limits(), quick).run(valid)
    result.internal_error = result.internal_error or found.internal_error
    for finding in found.findings:
        identifier = hashlib.sha256(f"fake {finding.id}".encode()).hexdigest()[:12]
        described = finding.with_note("; in its fake kernel")
        result.findings.append(replace(described, id=identifier, repro=finding.repro.replace(finding.id, identifier)))
    for status in (Status.PASSED, Status.FAILED):
        result.counts.add(status, cases=getattr(found.counts, status))
