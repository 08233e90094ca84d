"""Equal elements: any of them may be the one whose index is returned."""

import torch

from torchparity.calls import operators
from torchparity.calls.capture import capture_tensor
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.comparison import Comparison, same
from torchparity.judge.rounding import ULPS, WIDE, widened
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element
from torchparity.reasons import Reason

# A script lists at most this many of the indices that would be right.
_MOST_CHOICES = 4096


def _dim(comparison: Comparison) -> int:
    dim: int = comparison.call.get("dim", -1)
    return dim


def _index_number(comparison: Comparison) -> int:
    return comparison.forward_results - 1


def _wrong_index(comparison: Comparison, position: int, allowed: torch.Tensor) -> Difference:
    number = _index_number(comparison)
    want, got = comparison.expected.results[number], comparison.actual.results[number]
    choices = {*allowed.nonzero().flatten()[:_MOST_CHOICES].tolist(), int(want.flat(slice(position, position + 1)))}
    return Difference(
        "value",
        "index " + describe_element(want, position),
        "index " + describe_element(got, position),
        place=Place(False, number),
        probe=f"{{}}.cpu().flatten()[{position}].item()",
        condition=f"actual in {sorted(choices)}",
    )


def _check_indices(
    comparison: Comparison, rows: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor, order: torch.Tensor
) -> Difference | None:
    """Each row of `actual` must point, in that of `rows`, at the same values as `expected` does.

    `order` gives each index's position in the result.
    """
    comparison.accept(_index_number(comparison))
    length = rows.shape[1]
    wanted = rows.gather(1, expected.clamp(0, length - 1))
    right = same(rows.gather(1, actual.clamp(0, length - 1)), wanted) & (actual >= 0) & (actual < length)
    if not (wrong := ~right & (actual != expected)).any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return _wrong_index(comparison, int(order[row, column]), same(rows[row], wanted[row, column]))


def _rows(comparison: Comparison) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """The input and both sides' indices, each as rows along the operator's dimension."""
    if not comparison.can_compare(_index_number(comparison)):
        return None
    expected, actual = comparison.result(_index_number(comparison))
    source, dim = torch.atleast_1d(comparison.argument("self")), _dim(comparison)
    if not source.numel() or not expected.numel():
        return None
    order = torch.arange(expected.numel()).view(expected.shape)
    kept = (t if t.dim() == source.dim() else t.unsqueeze(dim) for t in (source, expected, actual, order))
    first, second, third, fourth = (tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim]) for tensor in kept)
    return first, second, third, fourth


def index_points_at_the_value(comparison: Comparison) -> Difference | None:
    rows = _rows(comparison)
    return _check_indices(comparison, *rows) if rows else None


def indices_are_distinct_and_point_at_the_values(comparison: Comparison) -> Difference | None:
    if not (rows := _rows(comparison)):
        return None
    source, expected, actual, order = rows
    number = _index_number(comparison)
    if comparison.call.get("sorted") is False and comparison.can_compare(0):
        return _same_selection(comparison, source, expected, actual)
    repeated = (actual.sort().values.diff() == 0).any(1)
    if (difference := _check_indices(comparison, *rows)) or not repeated.any():
        return difference
    positions = order[int(repeated.nonzero()[0])].tolist()
    step = positions[1] - positions[0]
    return Difference(
        "value",
        "each index once",
        "an index twice",
        place=Place(False, number),
        probe=f"{{}}.cpu().flatten()[{positions[0]}:{positions[-1] + 1}:{step}].tolist()",
        condition="len(set(actual)) == len(actual)",
    )


def _same_selection(
    comparison: Comparison, source: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor
) -> Difference | None:
    """An unsorted top k may come in any order."""
    for number in (0, 1):
        comparison.accept(number)
    if not torch.equal(expected, actual):
        comparison.free_gradients(Reason.CHOICE_DECIDES)
    dim = _dim(comparison)
    values = [torch.atleast_1d(side).movedim(dim, -1).reshape(actual.shape) for side in comparison.result(0)]
    inside = ((actual >= 0) & (actual < source.shape[1])).all()
    pointed = inside and same(source.gather(1, actual), values[1]).all() and actual.sort().values.diff().all()
    if pointed and same(values[0].sort().values, values[1].sort().values).all():
        return None
    number = 1 if same(values[0].sort().values, values[1].sort().values).all() else 0
    return Difference(
        "value",
        "the top k, in any order",
        "other values or indices",
        place=Place(False, number),
        probe=f"{{}}.cpu().sort({dim}).values.tolist()",
        condition="str(actual) == str(expected)",
    )


def value_is_a_most_frequent_one(comparison: Comparison) -> Difference | None:
    if not (rows := _rows(comparison)) or not comparison.can_compare(0):
        return None
    source, expected, actual, order = rows
    usual, chosen = (side.reshape(-1, 1).to(source.dtype) for side in comparison.result(0))
    as_frequent = (source == chosen).sum(1) == (source == usual).sum(1)
    as_frequent &= same(source, chosen).any(1)
    unordered = (source != source).any(1)  # NaN equals nothing, so no count is defined
    comparison.accept(0, as_frequent | (unordered & same(source, chosen).any(1)))
    if not torch.equal(usual, chosen):
        comparison.free_gradients(Reason.CHOICE_DECIDES)
    first_match = same(source, chosen).byte().argmax(1, keepdim=True)
    return _check_indices(
        comparison,
        source,
        first_match.where((as_frequent | unordered)[:, None], expected),
        actual,
        order,
    )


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
    expected, actual = comparison.result(1)
    dims = operators.look_up(comparison.call.op, operators.POOLED_DIMS) or 0
    images = comparison.argument("self")
    tensors = (images, expected, actual, torch.arange(want.numel), comparison.expected.results[0].tensor())
    source, expected, actual, order, pooled = (t.reshape(expected.shape[:-dims].numel(), -1) for t in tensors)
    # A dilated window can lie wholly in the padding, and then there is nothing to point at.
    real = same(source.gather(1, expected.clamp(0, source.shape[1] - 1)), pooled) & (expected < source.shape[1])
    actual = actual.where(real, expected)
    if difference := _check_indices(comparison, source, expected, actual, order):
        return difference
    # Among -inf, kernels keep the index that they started from, which for some is not in the window.
    strays = (
        _outside_its_window(comparison, images.shape[-dims:], actual) & (actual != expected) & (pooled != -torch.inf)
    )
    if not strays.any():
        return None
    row, column = strays.nonzero()[0].tolist()
    allowed = same(source[row], pooled[row, column]) & (torch.arange(source.shape[1]) != actual[row, column])
    return _wrong_index(comparison, int(order[row, column]), allowed)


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
