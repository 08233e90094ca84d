"""Which varied calls are fair to a user's function. It has no schema that says what it is meant to take."""

from collections.abc import Sequence

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION, IN_DOMAIN
from torchparity.calls.roles import Role
from torchparity.judge.observation import USUAL, Conditions, Observation, Runner
from torchparity.variations import Variation

# These try what only an ATen operator promises.
_LEFT_OUT = frozenset(
    """
    negative_bit negative_indices out_of_range invalid_dims mixed_kinds every_other_pair index_and_mask_dtypes
    with_gradients
    """.split()
)


def suits_functions(variation: Variation) -> bool:
    return variation.name not in _LEFT_OUT


def is_fair(call: Call, examples: Sequence[Call]) -> bool:
    """With numbers of an example's sign, and empty only as an empty batch is."""
    for position, parameter, value in call.named():
        given = [example.args[position] for example in examples]
        if type(value) in (int, float) and parameter.name not in roles.DIMS:
            if _sign(value) not in [_sign(other) for other in given if type(other) in (int, float)]:
                return False
    tensors = [tensor for _, tensor in roles.with_role(call, Role.DATA)]
    is_empty = any(not tensor.numel for _, tensor in call.tensors())
    return not is_empty or (tensors[0].rank > 1 and not tensors[0].numel and all(all(t.shape[1:]) for t in tensors))


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


class InDomain:
    """Answers as the reference does, but only for calls that the kernel takes too."""

    def __init__(self, reference: Runner) -> None:
        self._reference = reference

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        renamed = [call._replace(op=IN_DOMAIN, grad=False) if call.op == FUNCTION else call for call in calls]
        return self._reference.observe(renamed, conditions)
