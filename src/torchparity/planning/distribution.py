"""The plan for a target that runs on ranks: an operator's cases, each with a few placements."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.capture import with_plain_layouts
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import Snapshot
from torchparity.planning.coverage.levels import ORDINARY, values_in
from torchparity.planning.planner import Case
from torchparity.settings import Effort, Settings
from torchparity.variations.placements import (
    CARRIED,
    Choice,
    any_mixture,
    is_distributable,
    partials,
    placed,
    shardings,
)
from torchparity.workers.sandbox import Sandbox

_MOST_ELEMENTS = {Effort.QUICK: 300, Effort.NORMAL: 1100, Effort.DEEP: 13_000}
# The first cases are PyTorch's own samples, and get up to this many placements each.
_THOROUGH_CASES, _MOST_PLACEMENTS = 3, 24
# A case costs ten times what it does on one device, and these say little about placements.
_ONE_IN = 8
_PLACEMENTS_OF_A_PROGRAM, _PLACEMENTS_IF_LARGE = 4, 8


def distribute(
    op: str, batches: Iterable[list[Case]], settings: Settings, reference: Sandbox | None = None
) -> Iterator[list[Case]]:
    """Cases that are too large, or whose layouts distributing would lose, are dropped unless a `reference` is given.

    Then each is kept, as a contiguous copy. Those that have placements already stay as they are.
    """
    chooser = _PlacementChooser(op, settings, has_size_limit=reference is None)
    for batch in batches:
        if reference:
            batch = [_with_plain_layouts(case, reference) for case in batch]
        if cases := [case._replace(call=call) for case in batch for call in chooser.placed_calls(case)]:
            yield cases


def _with_plain_layouts(case: Case, reference: Sandbox) -> Case:
    if case.call.mesh or all(tensor.plain() == tensor for _, tensor in case.call.tensors()):
        return case
    call = with_plain_layouts(case.call)
    return case._replace(call=call, expected=reference.observe([call])[0])


def _is_representable(case: Case) -> bool:
    call, expected, *_ = case
    outs = [(t, after) for (slot, t), after in zip(call.tensors(), expected.inputs) if call.parameter(slot).is_out]
    if any(after and after.shape != tensor.shape for tensor, after in outs):
        return False  # a DTensor is never resized
    results = {item.dtype for item in expected.results if type(item) is Snapshot}
    return bool(call.tensors()) and results <= CARRIED and is_distributable(call)


def _structure(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_structure, value))
    return value.shape if type(value) is TensorSpec else repr(value)


class _PlacementChooser:
    """Calls that differ only in values and dtypes take turns through one list of placements, and so cover it."""

    def __init__(self, op: str, settings: Settings, has_size_limit: bool) -> None:
        self._has_size_limit = has_size_limit
        self._rng, self._effort = Random(op), settings.effort
        self._mesh = (settings.world_size,)
        self._cycles: dict[Any, tuple[Iterator[Choice], Iterator[Choice]]] = {}
        self._count: Counter[str] = Counter()
        self._first_choices: list[Choice] = []

    def placed_calls(self, case: Case) -> list[Call]:
        call = case.call
        if call.mesh:
            return [call]
        is_large = call.numel > _MOST_ELEMENTS[self._effort]
        if not _is_representable(case) or (is_large and self._has_size_limit):
            return [] if self._has_size_limit else [call]  # the check loop counts it as unsupported
        if call.callee:
            choices = [self._any(call, *self._mesh) for _ in range(_PLACEMENTS_OF_A_PROGRAM)]
        elif not self._has_size_limit:
            choices = self._choices(call)[: _PLACEMENTS_IF_LARGE if is_large else None]
        elif not case.expected.returned and not roles.has_bad_index(call):
            choices = self._now_and_then("invalid", call)
        elif len(roles.dtypes_of(call)) > 1:
            choices = self._now_and_then("mixed dtypes", call)
        else:
            choices = self._choices(call) + self._for_a_new_kind_of_value(case)
        calls = [placed(call, self._mesh, [choice]) for choice in choices]
        if self._effort is Effort.DEEP and choices:
            calls.append(placed(call, (2, 2), [self._any(call, 2), self._any(call, 2)]))
        usable = list({call.key(): call for call in calls if is_distributable(call)}.values())
        return usable if usable or self._has_size_limit else [placed(call, self._mesh, [{}])]

    def _for_a_new_kind_of_value(self, case: Case) -> list[Choice]:
        """Each placement of the first sample meets each kind of value."""
        kind = values_in(case.levels)
        if kind == ORDINARY or self._count[kind] or _structure(case.call.args) != next(iter(self._cycles)):
            return []
        self._count[kind] += 1
        return self._first_choices

    def _now_and_then(self, sort: str, call: Call) -> list[Choice]:
        self._count[sort] += 1
        return [self._any(call, *self._mesh)] if self._count[sort] % _ONE_IN == 1 else []

    def _any(self, call: Call, ranks: int) -> Choice:
        choices = self._rng.choice((shardings, shardings, partials))(call, ranks, self._rng)
        return choices[0] if choices and self._rng.random() < 0.8 else any_mixture(call, ranks, self._rng)

    def _choices(self, call: Call) -> list[Choice]:
        (ranks,), rng = self._mesh, self._rng
        structure = _structure(call.args)
        is_new = structure not in self._cycles
        if is_new:
            sharded, partial = shardings(call, ranks, rng), partials(call, ranks, rng)
            self._cycles[structure] = itertools.cycle(sharded or [{}]), itertools.cycle(partial or [{}])
            self._count["structures"] += 1
            if self._count["structures"] <= (_THOROUGH_CASES if self._effort > Effort.QUICK else 1):
                choices = [{}, *sharded[:_MOST_PLACEMENTS], *partial[:_MOST_PLACEMENTS]]
                self._first_choices = self._first_choices or choices
                return choices
        shards, parts = self._cycles[structure]
        choices = list(itertools.islice(shards, 2 if is_new else 1))
        if rng.random() < 0.35:
            choices.append(next(parts) if rng.random() < 0.6 else any_mixture(call, ranks, rng))
        return choices
