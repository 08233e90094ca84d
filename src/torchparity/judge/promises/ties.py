"""Equal elements: any of them may be the one whose index is returned."""

import math
from typing import NamedTuple

import torch

from torchparity.calls import operators
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Comparison, same
from torchparity.judge.rounding import ULPS, WIDE, widened
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element, element_probe
from torchparity.reasons import Reason

# A script lists at most this many of the indices that would be right.
_MOST_CHOICES = 4096


class _Rows(NamedTuple):
    """The input and both sides' indices, each as rows along the dimension that the indices count."""

    source: torch.Tensor
    expected: torch.Tensor
    actual: torch.Tensor
    # Each index's position in the result.
    positions: torch.Tensor


def _index_number(comparison: Comparison) -> int:
    return comparison.forward_results - 1


def _rows(comparison: Comparison) -> _Rows | None:
    if not comparison.can_compare(_index_number(comparison)):
        return None
    expected, actual = comparison.result(_index_number(comparison))
    source, dim = torch.atleast_1d(comparison.argument("self")), comparison.call.get("dim", -1)
    if not source.numel() or not expected.numel():
        return None
    positions = torch.arange(expected.numel()).view(expected.shape)
    kept = (t if t.dim() == source.dim() else t.unsqueeze(dim) for t in (source, expected, actual, positions))
    return _Rows(*(tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim]) for tensor in kept))


def _check_indices(comparison: Comparison, rows: _Rows, in_window: torch.Tensor | bool = True) -> Difference | None:
    """The target's indices must point at the same values as the CPU's do."""
    source, expected, actual, positions = rows
    number, length = _index_number(comparison), source.shape[1]
    comparison.accept(number)
    wanted = source.gather(1, expected.clamp(0, length - 1))
    right = same(source.gather(1, actual.clamp(0, length - 1)), wanted) & (actual >= 0) & (actual < length) & in_window
    if not (wrong := ~right & (actual != expected)).any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    equal = same(source[row], wanted[row, column]).nonzero().flatten()[:_MOST_CHOICES].tolist()
    choices = {*equal, int(expected[row, column])} - {int(actual[row, column])}
    position = int(positions[row, column])
    want, got = (describe_element(side.results[number], position) for side in (comparison.expected, comparison.actual))
    probe, condition = element_probe(position), f"actual in {sorted(choices)}"
    return Difference(
        "value", f"index {want}", f"index {got}", place=Place(False, number), probe=probe, condition=condition
    )


def index_points_at_the_value(comparison: Comparison) -> Difference | None:
    if not (rows := _rows(comparison)):
        return None
    if operators.is_in(comparison.call.op, operators.RUNNING_EXTREMES):
        return _check_indices(comparison, rows, rows.actual <= torch.arange(rows.actual.shape[1]))
    return _check_indices(comparison, rows)


def indices_are_distinct_and_point_at_the_values(comparison: Comparison) -> Difference | None:
    if not (rows := _rows(comparison)):
        return None
    if comparison.call.get("sorted") is False and comparison.can_compare(0):
        return _same_selection(comparison, rows)
    repeated = (rows.actual.sort().values.diff() == 0).any(1)
    if (difference := _check_indices(comparison, rows)) or not repeated.any():
        return difference
    positions = rows.positions[int(repeated.nonzero()[0])].tolist()
    return Difference(
        "value",
        "each index once",
        "an index twice",
        place=Place(False, _index_number(comparison)),
        probe=f"{{}}.cpu().flatten()[{positions[0]}:{positions[-1] + 1}:{positions[1] - positions[0]}].tolist()",
        condition="len(set(actual)) == len(actual)",
    )


def _same_selection(comparison: Comparison, rows: _Rows) -> Difference | None:
    """An unsorted top k may come in any order."""
    source, expected, actual, positions = rows
    for number in (0, 1):
        comparison.accept(number)
    if not torch.equal(expected, actual):
        comparison.free_gradients(Reason.CHOICE_DECIDES)
    usual, chosen = (side.flatten()[positions] for side in comparison.result(0))
    has_the_values = same(usual.sort().values, chosen.sort().values).all()
    inside = ((actual >= 0) & (actual < source.shape[1])).all()
    if has_the_values and inside and same(source.gather(1, actual), chosen).all() and actual.sort().values.diff().all():
        return None
    return Difference(
        "value",
        "the top k, in any order",
        "other values or indices",
        place=Place(False, 1 if has_the_values else 0),
        probe=f"{{}}.cpu().sort({comparison.call.get('dim')}).values.tolist()",
        condition="str(actual) == str(expected)",
    )


def value_is_a_most_frequent_one(comparison: Comparison) -> Difference | None:
    if not (rows := _rows(comparison)) or not comparison.can_compare(0):
        return None
    usual, chosen = (side.reshape(-1, 1).to(rows.source.dtype) for side in comparison.result(0))
    matches = same(rows.source, chosen)
    has_nan = (rows.source != rows.source).any(1)  # NaN equals nothing, so no count is defined
    is_a_mode = matches.any(1) & (has_nan | (matches.sum(1) == (rows.source == usual).sum(1)))
    comparison.accept(0, is_a_mode)
    if not torch.equal(usual, chosen):
        comparison.free_gradients(Reason.CHOICE_DECIDES)
    first_match = matches.byte().argmax(1, keepdim=True)
    return _check_indices(comparison, rows._replace(expected=first_match.where(is_a_mode[:, None], rows.expected)))


def _outside_its_window(comparison: Comparison, sizes: torch.Size, index: torch.Tensor) -> torch.Tensor:
    """Pooling each coordinate of the positions, and its negative, gives the edges of each window."""
    call, outside = widened(comparison.plain_call)._replace(grad=False), torch.tensor(False)
    shape = call.get("self").shape
    for dim, size in enumerate(sizes):
        inner = sizes[dim + 1 :].numel()
        along = torch.arange(size, dtype=torch.float64).view(size, *[1] * (len(sizes) - dim - 1)).expand(shape)
        for sign in (1, -1):
            if (edge := comparison.run(call.set(self=capture_tensor(sign * along)), WIDE)).returned:
                outside = outside | (sign * (index // inner % size) > edge.results[0].flat().view(index.shape))
    return outside


def pooled_index_points_at_the_value(comparison: Comparison) -> Difference | None:
    want, got = comparison.expected.results[1], comparison.actual.results[1]
    if not comparison.can_compare(1) or want.data == got.data:
        return None
    dims = operators.look_up(comparison.call.op, operators.POOLED_DIMS) or 0
    images = comparison.argument("self")
    tensors = (images, *comparison.result(1), torch.arange(want.numel), comparison.expected.results[0].tensor())
    source, expected, actual, positions, pooled = (t.reshape(math.prod(want.shape[:-dims]), -1) for t in tensors)
    # A dilated window can lie wholly in the padding, and then there is nothing to point at.
    real = same(source.gather(1, expected.clamp(0, source.shape[1] - 1)), pooled) & (expected < source.shape[1])
    actual = actual.where(real, expected)
    # Among -inf, kernels keep the index that they started from, which for some is not in the window.
    in_window = ~_outside_its_window(comparison, images.shape[-dims:], actual) | (pooled == -torch.inf)
    return _check_indices(comparison, _Rows(source, expected, actual, positions), in_window)


def gradient_goes_to_an_equal_element(comparison: Comparison) -> None:
    """Accepts the gradients of equal elements where their total is the CPU's, unless the same ones were chosen."""
    number, last = comparison.forward_results, comparison.expected.results[_index_number(comparison)]
    if number == len(comparison.expected.results) or not comparison.can_compare(number):
        return
    if number > 1 and last.data == getattr(comparison.actual.results[number - 1], "data", None):
        return
    _, value, counts = comparison.argument("self").flatten().unique(return_inverse=True, return_counts=True)
    expected, actual = (side.flatten() for side in comparison.result(number))
    gap, size = (torch.bincount(value, weights) for weights in (actual - expected, expected.abs()))
    tolerance = ULPS * DTYPES[comparison.expected.results[number].dtype].eps * counts.sqrt() * size
    comparison.accept(number, ((counts > 1) & (gap.abs() <= tolerance))[value])


def same_elements_in_any_order(comparison: Comparison) -> Difference | None:
    """The inverse and the counts must go with the order."""
    if not comparison.can_compare(0):
        return None
    (usual, order), (ascending, other_order) = (side.flatten().sort() for side in comparison.result(0))
    if torch.equal(order, other_order) or not same(usual, ascending).all():
        return None
    comparison.accept(0)
    moved_to = torch.empty_like(order).index_copy_(0, order, other_order)
    for number in range(1, len(comparison.expected.results)):
        if Place(False, number) not in comparison.ignored and comparison.can_compare(number):
            expected, actual = comparison.result(number)
            renumbered = moved_to[expected] if number == 1 else expected[moved_to.argsort()]
            if torch.equal(renumbered, actual):
                comparison.accept(number)
                continue
            probe = (
                "{items}[0].cpu()[{items}[1].cpu()]" if number == 1 else "{items}[2].cpu()[{items}[0].cpu().argsort()]"
            )
            sides = "what goes with its order of the elements", "something else"
            return Difference("value", *sides, place=Place(False, number), probe=f"str({probe}.tolist())")
    return None
