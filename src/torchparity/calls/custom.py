"""What is known of a user's own operator beyond its schema. Each process that handles the operator is told."""

from collections.abc import Mapping
from typing import NamedTuple

# The operator that stands for the function of `check_function`.
FUNCTION = "function.kernel.default"
# The same under another name, which also refuses what the kernel calls unsupported.
IN_DOMAIN = "function.in_domain.default"


class CustomFacts(NamedTuple):
    # The parameters that require grad in a sample.
    gradients: frozenset[str] = frozenset()
    # Whether a second implementation says what the gradients should be.
    has_reference: bool = False
    # The narrowest float that the reference computes in, when it is given float64.
    precision: str = "float64"
    # For a parameter that holds indices, the parameter and the dimension that they point into.
    bounds: Mapping[str, tuple[str, int]] = {}
    # Other integer parameters, whose values mean something that is not known. They stay as they are.
    structures: frozenset[str] = frozenset()
    # The float parameters in which -inf and the lowest float are ordinary values.
    masks: frozenset[str] = frozenset()


_known: dict[str, CustomFacts] = {}
_NOTHING = CustomFacts()


def is_custom(op: str) -> bool:
    return not op.startswith("aten.")


def custom_facts(op: str) -> CustomFacts:
    return _known.get(op, _NOTHING)


def set_custom_facts(op: str, facts: CustomFacts) -> None:
    _known[op] = facts
