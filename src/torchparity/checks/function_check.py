"""Checking a user's function: its examples as they are, and every variation of small versions of them."""

from collections.abc import Iterator

from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION, custom_facts
from torchparity.checks.operator_check import OperatorCheck
from torchparity.checks.operators import with_and_without_gradients
from torchparity.checks.pace import Pace
from torchparity.checks.preflight import preflight
from torchparity.errors import TorchparityError
from torchparity.judge.observation import ErrorKind
from torchparity.judge.verdict import Status
from torchparity.planning.budget import Budget
from torchparity.planning.derivation import ready_for_any_target
from torchparity.planning.function_domain import InDomain
from torchparity.planning.planner import Case, Planner
from torchparity.planning.small_versions import smallest_in_domain
from torchparity.reasons import Reason
from torchparity.results import OperatorResult
from torchparity.settings import Effort, Settings
from torchparity.variations.dtype import retype
from torchparity.workers.sandbox import Sandbox
from torchparity.workers.sides import Sides

# What one call with a long dimension may take, and all of those in one band of sizes.
_SECONDS = {Effort.QUICK: (0.3, 2.0), Effort.NORMAL: (0.5, 7.0), Effort.DEEP: (5.0, 200.0)}
_BUDGET = Budget(error_shrinks=8, warning_shrinks=4)


def check_user_function(examples: list[Call], sides: Sides, settings: Settings) -> Iterator[OperatorResult]:
    reference = sides.reference(FUNCTION)
    sides.declare(FUNCTION)
    limits, faults = preflight(sides)
    yield from faults
    examples = list(map(ready_for_any_target, examples))
    has_gradients = _require_valid(examples, reference)
    seeds = [smallest_in_domain(example, InDomain(reference)) for example in examples]
    seeds = with_and_without_gradients(seeds) if has_gradients else seeds
    check = OperatorCheck(FUNCTION, seeds, sides.backend, reference, limits, settings, _BUDGET)
    check.pace = pace = Pace(*_SECONDS[settings.effort])
    planner = Planner(FUNCTION, seeds, settings, reference)
    planner.is_affordable = pace.is_affordable
    as_given = [
        retype(example._replace(grad=has_gradients), dtype) for example in examples for dtype in settings.dtypes
    ]
    required = ([Case(call, answer)] for call in as_given if (answer := reference.observe([call])[0]).returned)
    result = check.run(planner.batches(), required)
    result.counts.add(Status.SKIPPED, Reason.TOO_SLOW_AT_THIS_SIZE, pace.left_out)
    if not has_gradients and any(tensor.kind in ("float", "complex") for _, tensor in examples[0].tensors()):
        result.counts.not_checked[str(Reason.NO_SAMPLE_REQUIRES_GRAD)] = 1
    yield result


def _require_valid(examples: list[Call], reference: Sandbox) -> bool:
    """Returns whether they have gradients."""
    has_gradients = bool(custom_facts(FUNCTION).gradients)
    for answer in reference.observe([example._replace(grad=has_gradients) for example in examples]):
        if answer.error_kind is ErrorKind.CUT_OFF:
            raise TorchparityError("An example requires grad, but no result of the reference has a gradient.")
        if not answer.returned:
            raise TorchparityError(f"An example is refused in the worker process: {answer.message}")
    return has_gradients
