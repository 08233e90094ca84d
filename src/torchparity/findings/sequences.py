"""Failures that need earlier calls in the same process, such as those of a stale cache."""

from collections.abc import Callable
from functools import partial

from torchparity.calls.call import Call
from torchparity.calls.roles import has_unchecked_preconditions
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings import simplifications as steps
from torchparity.findings.search import minimize
from torchparity.variations.preconditions import meets_preconditions

_MOST_TRIES, _TRIES_FOR_EACH_CALL = 120, 60
_PASSES = (steps.layouts, steps.dtypes, steps.arguments, steps.shapes, steps.values)
# Whether the failure is there after these calls.
Predicate = Callable[[list[Call]], bool]


def shortest_prelude(history: list[Call], still_fails: Predicate) -> list[Call]:
    """Drop ever smaller runs of calls, for as long as the failure stays."""
    tries, size = 0, max(len(history) // 2, 1)
    while tries < _MOST_TRIES:
        start, dropped = 0, False
        while start < len(history) and len(history) > 1 and tries < _MOST_TRIES:
            tries += 1
            shorter = history[:start] + history[start + size :]
            if shorter and still_fails(shorter):
                history, dropped = shorter, True
            else:
                start += size
        if size == 1 and not dropped:
            break
        size = max(min(size, len(history)) // 2, 1)
    return history


def closest_prelude(prelude: list[Call], call: Call, still_fails: Predicate) -> list[Call]:
    """Make each earlier call as like `call` as it can be, so that the difference which remains is what matters."""
    for number in range(len(prelude)):
        while True:
            options = (
                [*prelude[:number], version, *prelude[number + 1 :]] for version in _alike(prelude[number], call)
            )
            if (closer := next(filter(still_fails, options), None)) is None:
                break
            prelude = closer
    return prelude


def simplest_prelude(prelude: list[Call], still_fails: Predicate) -> list[Call]:
    """Shrink each earlier call as far as its share of the tries allows. Backward calls stay, since they are fragile."""
    prelude, tries = list(prelude), 0

    def accept(number: int, candidate: Call, _: object) -> bool:
        nonlocal tries
        if (tries := tries + 1) > _TRIES_FOR_EACH_CALL or not meets_preconditions(candidate):
            return False
        return still_fails([*prelude[:number], candidate, *prelude[number + 1 :]])

    for number, call in enumerate(prelude):
        if not has_unchecked_preconditions(call):
            tries = 0
            prelude[number] = minimize(call, _PASSES, partial(accept, number))
    return prelude


def _alike(earlier: Call, call: Call) -> list[Call]:
    """Versions of `earlier` that each take one more argument, or part of one, from `call`."""
    if earlier.op != call.op:
        return []
    mine, theirs = dict(earlier.tensors()), dict(call.tensors())
    versions = [earlier.replace((position, -1), value) for position, value in enumerate(call.args)]
    for slot in mine.keys() & theirs.keys():
        versions += [
            earlier.replace(slot, theirs[slot].with_dtype(mine[slot].dtype)),
            earlier.replace(slot, theirs[slot].with_layout_of(mine[slot])),
        ]
    return [version for version in sorted(versions, key=repr) if _distance(version, call) < _distance(earlier, call)]


def _distance(first: Call, second: Call) -> int:
    total = 0
    for mine, theirs in zip(first.args, second.args):
        both_tensors = type(mine) is TensorSpec and type(theirs) is TensorSpec
        total += sum(a != b for a, b in zip(mine, theirs)) if both_tensors else 20 * (mine != theirs)
    return total


def follow(earlier: Call, old: Call, new: Call) -> Call:
    """`earlier` changed as `old` was into `new`, wherever it was the same as `old`."""
    if earlier.op != old.op:
        return earlier
    return earlier._replace(args=tuple(map(_follow, earlier.args, old.args, new.args)))


def _follow(mine: object, old: object, new: object) -> object:
    if mine == old:
        return new
    if type(mine) is tuple and type(old) is tuple and type(new) is tuple and len(mine) == len(old) == len(new):
        return tuple(map(_follow, mine, old, new))
    if not (type(mine) is TensorSpec and type(old) is TensorSpec and type(new) is TensorSpec):
        return mine
    followed = mine.with_shape(new.shape) if mine.shape == old.shape != new.shape else mine
    if mine.dtype == old.dtype:
        followed = followed.with_dtype(new.dtype)
    if mine.with_dtype(old.dtype).data == old.data or mine.data == old.with_dtype(mine.dtype).data:
        followed = followed.with_data(new.with_dtype(followed.dtype).data)
    if mine.strides == old.strides and mine.shape == old.shape:
        followed = followed._replace(strides=new.strides)
    shared = {name: getattr(new, name) for name in ("offset", "spare") if getattr(mine, name) == getattr(old, name)}
    return followed._replace(**shared)
