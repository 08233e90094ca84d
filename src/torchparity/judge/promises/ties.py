"""Equal elements: any of them may be the one whose index is returned."""

import torch

from torchparity.judge.comparison import Comparison, same
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element


def _dim(comparison: Comparison) -> int:
    dim: int = comparison.call.get("dim", -1)
    return dim


def _wrong_index(comparison: Comparison, number: int, position: int, allowed: torch.Tensor) -> Difference:
    expected, actual = comparison.result(number)
    want = comparison.expected.results[number]
    choices = allowed.nonzero().flatten().tolist()
    return Difference(
        "value",
        "index " + describe_element(want, expected.flatten(), position),
        "index " + describe_element(want, actual.flatten(), position),
        place=Place(False, number),
        probe=f"{{}}.cpu().flatten()[{position}].item()",
        condition=f"actual in {choices}",
    )


def _check_indices(
    comparison: Comparison, rows: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor, order: torch.Tensor
) -> Difference | None:
    """Each row of `actual` must point, in that of `rows`, at the same values as `expected` does.

    `order` gives each index's position in the result.
    """
    number = len(comparison.expected.results) - 1
    comparison.free(number)
    length = rows.shape[1]
    wanted = rows.gather(1, expected.clamp(0, length - 1))
    right = same(rows.gather(1, actual.clamp(0, length - 1)), wanted) & (actual >= 0) & (actual < length)
    if not (wrong := ~right & (actual != expected)).any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return _wrong_index(comparison, number, int(order[row, column]), same(rows[row], wanted[row, column]))


def _rows(comparison: Comparison) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """The input and both sides' indices, each as rows along the operator's dimension."""
    expected, actual = comparison.result(len(comparison.expected.results) - 1)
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
    number = len(comparison.expected.results) - 1
    if comparison.call.get("sorted") is False:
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
    comparison.free_all()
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
    if not (rows := _rows(comparison)):
        return None
    source, expected, actual, order = rows
    usual, chosen = (side.reshape(-1, 1) for side in comparison.result(0))
    as_frequent = (source == chosen).sum(1) == (source == usual).sum(1)
    as_frequent &= same(source, chosen).any(1)
    unordered = (source != source).any(1)  # NaN equals nothing, so no count is defined
    comparison.free(0, as_frequent | unordered)
    first_match = same(source, chosen).long().argmax(1, keepdim=True)
    return _check_indices(
        comparison,
        source,
        first_match.where(as_frequent[:, None], expected).where(~unordered[:, None], actual),
        actual,
        order,
    )


def pooled_index_points_at_the_value(comparison: Comparison) -> Difference | None:
    expected, actual = comparison.result(1)
    if not expected.numel():
        return None
    planes = expected.shape[: -next(rank for rank in (1, 2, 3) if f"{rank}d" in comparison.call.op)].numel()
    order = torch.arange(expected.numel())
    tensors = (comparison.argument("self"), expected, actual, order, comparison.result(0)[0])
    source, expected, actual, order, pooled = (tensor.reshape(planes, -1) for tensor in tensors)
    # A dilated window can lie wholly in the padding, and then there is nothing to point at.
    real = same(source.gather(1, expected.clamp(0, source.shape[1] - 1)), pooled) & (expected < source.shape[1])
    return _check_indices(comparison, source, expected, actual.where(real, expected), order)


def same_elements_in_any_order(comparison: Comparison) -> Difference | None:
    expected, actual = comparison.result(0)
    if same(expected, actual).all() or not same(expected.flatten().sort().values, actual.flatten().sort().values).all():
        return None
    comparison.free_all()
    return None
