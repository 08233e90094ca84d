"""The real pipeline over a target that runs in this process. A new "worker" is a new instance of the target."""

import json
from contextlib import nullcontext

from in_process import CATALOGUE, FACTS, InProcess

from torchparity.calls.codec import from_json
from torchparity.checks.limits import Limits
from torchparity.checks.operator_check import OperatorCheck
from torchparity.findings.oracle import Oracle
from torchparity.judge.observation import USUAL, Conditions
from torchparity.planning.planner import Case
from torchparity.settings import Effort, Settings
from torchparity.workers.backend import Backend


class InlineSandbox:
    facts, timeout, history_bytes = FACTS, 30, 0

    def __init__(self, make_function=lambda: None):
        self._make_function = make_function
        self.refresh()

    def refresh(self):
        self._worker, self.history = InProcess(self._make_function()), []

    def waiting(self, seconds):
        return nullcontext()

    def run_until_lost(self, items, work, meanwhile=None):
        if not isinstance(work, Conditions):
            return list(map(work, items))
        self.history += items
        return self._worker.observe(items, work)

    run = run_until_lost

    def observe(self, calls, conditions=USUAL):
        return self.run(calls, conditions)


def seeds_of(op):
    return [from_json(seed) for seed in json.loads(CATALOGUE.seeds(op))]


def oracle_for(op, function):
    return Oracle(Backend(InlineSandbox(lambda: function)), InlineSandbox(), seeds_of(op))


def check_calls(calls, make_function, effort=Effort.QUICK, faults_a_case=1):
    """The result of checking just these calls. `make_function` gives the target anew for each worker."""
    op, reference = calls[0].op, InlineSandbox()
    backend, settings = Backend(InlineSandbox(make_function)), Settings("inline", effort=effort)
    result = OperatorCheck(op, seeds_of(op), backend, reference, Limits(), settings).run(
        [list(map(Case, calls, reference.observe(calls)))]
    )
    assert result.internal_error is None, result.internal_error
    assert sum(finding.cases for finding in result.findings) == faults_a_case * result.counts.failed
    return result
