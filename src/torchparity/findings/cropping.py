"""Cutting a call with real values down to the block in which it fails.

The shrinker expects values that repeat, and would lose the one element that matters.
"""

from collections.abc import Callable, Iterator
from functools import partial

from torchparity.calls import elements, roles
from torchparity.calls.build import stored_values
from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.findings.shrinker import Trial
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.reshaping import groups_of, reshape, resized, shapes_of

_MOST_TRIES, _MOST_GROUPS = 300, 12


def cropped(failure: Trial, attempt: Callable[[Call], Trial]) -> Trial:
    tries = _MOST_TRIES
    while True:
        for half in _halves(failure.call):
            if (tries := tries - 1) < 0:
                return failure
            trial = attempt(half)
            if trial.expected.returned == failure.expected.returned and trial.fails_like(failure):
                failure = trial
                break
        else:
            return failure


def _halves(call: Call) -> Iterator[Call]:
    shapes = shapes_of(call)
    sizes = {group: shapes[group[0][0]][group[0][1]] for group in groups_of(shapes)}
    # Saved positions, such as a pooling's, stay valid only if whole items of the batch go.
    only_batch = bool(roles.with_role(call, roles.Role.STRUCTURE))
    groups = [group for group, size in sizes.items() if size > 1 and not (only_batch and any(d for _, d in group))]
    for group in sorted(groups, key=lambda group: (-len(group), -sizes[group]))[:_MOST_GROUPS]:
        for from_end in (False, True):
            smaller = resized(shapes, group, (sizes[group] + 1) // 2)
            if meets_preconditions(half := reshape(call, smaller, None, partial(_block, from_end=from_end))):
                yield half


def _block(tensor: TensorSpec, shape: Shape, from_end: bool) -> TensorSpec:
    values = stored_values(tensor).view(tensor.stored_shape).expand(tensor.shape)
    window = tuple(slice(old - new, old) if from_end else slice(new) for old, new in zip(tensor.shape, shape))
    return tensor.with_shape(shape).with_data(elements.to_bytes(values[window]) or tensor.data)
