"""The calls that rules are tested on: the checker's seeds and variations, with shapes and values that suit ranks.

A sample is a call's shapes, dtypes and other arguments, which is all that a rule may depend on. Each is tried with
several sets of values.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache
from random import Random
from typing import Any

from torchparity.calls import elements, operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.planning.derivation import lacks_forward, root_of
from torchparity.sharding.results import Options
from torchparity.sharding.splitting import grid_of
from torchparity.variations import VARIATIONS
from torchparity.variations.arguments import FIXED
from torchparity.variations.dtype import retype
from torchparity.variations.registry import Rewrite, shuffled
from torchparity.variations.reshaping import PERIOD, groups_of, keep_sizes, reshape, resized, shapes_of

_BY_NAME = {variation.name: variation.rewrite for variation in VARIATIONS}
_SMALL, _LARGEST = 400, 20_000
_NUMBERS = (0, -1, 1, 2, 3, 0.5, -2.5)
# Without these a sample differs only in its values.
_ORDINARY_VALUES = ("ties", "zeros", "negatives", "halves_and_edges", "probabilities")
_INDEX_VALUES = ("duplicate_indices", "scattered_indices", "negative_indices", "first_and_last")
_RANGES = ((-4, 4), (-4, 4), (-1, 1), (0, 1), (0, 9), (-9, 0), (-24, 24))


def structure_of(call: Call) -> Any:
    return call.op, *map(_structure, call.args)


def _structure(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_structure, value))
    return (value.shape, value.dtype) if type(value) is TensorSpec else repr(value)


def _ranks_agree(call: Call, model: Call) -> bool:
    ranks = {slot: tensor.rank for slot, tensor in model.tensors()}
    return all(ranks.get(slot) == tensor.rank for slot, tensor in call.tensors())


def _with_lengths(call: Call, lengths: dict[int, int], rng: Random) -> Call:
    shapes = {slot: tuple(lengths.get(size, size) for size in shape) for slot, shape in shapes_of(call).items()}
    return reshape(call, shapes, rng)


def _lengths_in(call: Call) -> list[int]:
    return sorted({size for shape in shapes_of(call).values() for size in shape if size >= 0})


def _numbers_in(call: Call) -> Iterator[tuple[Slot, Any]]:
    """The arguments that are operands or scales, and not sizes, dimensions or modes."""
    for position, parameter, value in call.named():
        if parameter.name in FIXED or parameter.name in roles.COUNTS:
            continue
        if parameter.type in ("number", "float") or (parameter.type == "Tensor" and type(value) in (int, float)):
            yield (position, -1), value
        elif parameter.type == "List[number]" and value:
            yield (position, 0), value[0]


def _is_plain(value: Any) -> bool:
    """False for a complex or boolean scalar: a rule is not blamed for what that does to the dtype."""
    return all(map(_is_plain, value)) if type(value) is tuple and value else type(value) not in (complex, bool)


class Sampler:
    """Drafts one operator's samples. Some are invalid, which only running them shows."""

    def __init__(self, op: str, seeds: list[Call], options: Options) -> None:
        self._op, self._options = op, options
        self._rng = Random(f"{op} {options.seed}")
        self._lacks_forward = lacks_forward(seeds[0])
        self._roots = [self._plain(root_of(seed)) for seed in seeds]
        self._seen: set[Any] = set()
        self._most_elements = max(3 * _SMALL, min(max(root.numel for root in self._roots), _LARGEST))
        shapes: list[Rewrite] = [self._even, self._other_lengths, self._one_length, self._short]
        names = ["zero_dim", "broadcast", "empty", "size_one", "lower_rank", "higher_rank", "negative_dims"]
        names += ["other_dims", "flags_and_modes", "optionals_omitted", "integer_edges", "special_index_occurs"]
        names += ["number_for_tensor"]
        self._rewrites = [*shapes, *(_BY_NAME[name] for name in names), self._other_numbers, self._other_dtypes]
        if self._lacks_forward:
            self._rewrites = [self._other_dtypes]

    def _plain(self, call: Call) -> Call:
        """The call with contiguous tensors. A `_foreach` list keeps one item, since each item has its own rule."""
        if operators.is_foreach(call.op):
            lists = {n: value for n, p, value in call.named() if p.type in ("List[Tensor]", "List[number]") and value}
            kept = max(range(len(first := next(iter(lists.values()), ()))), key=lambda n: first[n].numel, default=0)
            call = call.replace_all({(n, -1): value[kept : kept + 1] for n, value in lists.items()})
            if type(scalars := call.get("scalars")) is TensorSpec:
                call = call.set(scalars=scalars.with_shape((1,)))
        return call.map_tensors(TensorSpec.plain)._replace(grad=False)

    def seeds(self, dtypes: tuple[str, ...] = ()) -> list[Call]:
        """Each seed, or if it is large, a smaller one like it."""
        drafts = []
        for root in self._roots:
            if root.numel > _SMALL and not self._lacks_forward:
                long = [size for size in _lengths_in(root) if size > 6]
                drafts.append(_with_lengths(root, dict(zip(long, itertools.cycle((4, 5, 6, 7)))), self._rng))
                drafts.append(_with_lengths(root, dict.fromkeys(_lengths_in(root)[-2:], 4), self._rng))
            drafts.append(root)
        if dtypes := dtypes or self._options.dtypes:
            drafts = [retype(draft, dtype) for draft in drafts for dtype in dtypes]
        return list(self._new(draft for draft in drafts if draft.numel <= _LARGEST))

    def variants(self, bases: list[Call]) -> Iterator[Call]:
        """Each variation alone, and then a few at once. It ends when nothing new turns up."""
        yield from self._new(self._one_step(bases[0], 1))
        if not (self._lacks_forward or bases[0].signature.pointwise):
            for base in bases[:3]:
                yield from self._new(itertools.islice(self._each_shorter(base), 8))
            yield from self._new(itertools.islice(_BY_NAME["flags_and_modes"](bases[0], self._rng), 6))
        misses = 0
        while misses < 60:
            call, steps = self._rng.choice(bases), self._rng.choice((1, 2, 2, 3))
            for rewrite in shuffled(self._rewrites, self._rng):
                if steps and (varied := next(rewrite(call, self._rng), None)):
                    call, steps = varied, steps - 1
            misses += 1
            for draft in self._new([call]):
                misses = 0
                yield draft

    def neighbours(self, base: Call) -> list[Call]:
        """Samples one step from `base`, and `base` itself, to find the edge of what holds for it."""
        drafts = [base, *self._one_step(base, 2), *self._other_dtypes(base, self._rng)]
        if not self._lacks_forward:
            drafts += itertools.islice(self._each_shorter(base), 6)
            drafts += [self._with_number(base, slot, number) for slot, _ in _numbers_in(base) for number in _NUMBERS]
            drafts += itertools.islice(_BY_NAME["flags_and_modes"](base, self._rng), 8)
            drafts += itertools.islice(_BY_NAME["other_dims"](base, self._rng), 6)
            drafts += itertools.islice(_BY_NAME["integer_edges"](base, self._rng), 8)
        return list({structure_of(draft): draft for draft in drafts if self._is_wanted(draft)}.values())

    def _one_step(self, base: Call, draws: int) -> Iterator[Call]:
        for rewrite in self._rewrites:
            own = rewrite in (self._other_numbers, self._other_dtypes)
            yield from itertools.islice(rewrite(base, self._rng), 3 if own else draws)
        if not self._lacks_forward and (scalars := next(self._all_zero_dim(base), None)):
            yield scalars

    def _is_wanted(self, call: Call) -> bool:
        # A user's kernel often runs on ranks that it was never meant for, and its rules needn't cover those.
        if not self._op.startswith("aten.") and not any(_ranks_agree(call, root) for root in self._roots):
            return False
        return call.numel <= self._most_elements and all(_is_plain(call.args[slot[0]]) for slot, _ in _numbers_in(call))

    def _new(self, drafts: Iterable[Call]) -> Iterator[Call]:
        for draft in drafts:
            if (key := structure_of(draft)) not in self._seen and self._is_wanted(draft):
                self._seen.add(key)
                yield draft

    def _even(self, call: Call, rng: Random) -> Iterator[Call]:
        """Lengths that shard evenly. PyTorch's samples are mostly five long, which the ranks don't divide."""
        sizes, long = self._options.world_sizes, [size for size in _lengths_in(call) if size > 1]
        for length in (math.lcm(*sizes), 2 * rng.choice(sizes), rng.choice(sizes)):
            lengths = dict.fromkeys(long, length if length > 2 else 4)
            if long and (changed := _with_lengths(call, lengths, rng)).numel <= 3 * _SMALL:
                yield changed

    def _other_lengths(self, call: Call, rng: Random) -> Iterator[Call]:
        """Random lengths. Dimensions of size 1 grow too, since many rules hold only because of them."""
        most = max(self._options.world_sizes)
        for ones in (True, False):
            lengths = {size: rng.randint(2, 2 * most + 1) for size in _lengths_in(call) if ones or size != 1}
            yield _with_lengths(call, lengths, rng)

    def _each_shorter(self, call: Call) -> Iterator[Call]:
        """Shortens each of several equal dimensions alone: an index may be smaller than what it gathers from."""
        shapes = shapes_of(call)
        lengths = [size for shape in shapes.values() for size in shape]
        for slot, shape in reversed(shapes.items()) if len(shapes) > 1 else ():
            for dim, size in enumerate(shape):
                if size > 2 and lengths.count(size) > 1:
                    yield reshape(call, resized(shapes, ((slot, dim),), max(size - 2, 2)), self._rng)

    def _one_length(self, call: Call, rng: Random) -> Iterator[Call]:
        shapes = shapes_of(call)
        for group in shuffled(groups_of(shapes), rng):
            size = shapes[group[0][0]][group[0][1]]
            yield reshape(call, resized(shapes, group, max(size + rng.choice((-2, -1, 1, 2)), 2)), rng)

    def _short(self, call: Call, rng: Random) -> Iterator[Call]:
        """Lengths that leave the last rank with one element, or with none."""
        ranks = rng.choice(self._options.world_sizes)
        for size in shuffled(_lengths_in(call), rng):
            yield _with_lengths(call, {size: rng.choice((ranks + 1, ranks + 1, ranks, ranks - 1))}, rng)

    def _all_zero_dim(self, call: Call) -> Iterator[Call]:
        return (varied for varied in _BY_NAME["zero_dim"](call, self._rng) if not any(shapes_of(varied).values()))

    def _other_numbers(self, call: Call, rng: Random) -> Iterator[Call]:
        slots = shuffled((slot for slot, _ in _numbers_in(call)), rng)
        numbers = _NUMBERS if call is self._roots[0] or rng.random() < 0.5 else shuffled(_NUMBERS, rng)
        return (self._with_number(call, slot, number) for number in numbers for slot in slots)

    @staticmethod
    def _with_number(call: Call, slot: Slot, number: float) -> Call:
        return call.replace(slot, float(number) if call.parameter(slot).type == "float" else number)

    def _other_dtypes(self, call: Call, rng: Random) -> Iterator[Call]:
        if self._options.dtypes:
            return
        results = [(n, -1) for n, parameter, _ in call.named() if parameter.type == "ScalarType"]
        drafts = [retype(call, "int64"), retype(call, "bool" if rng.random() < 0.3 else "int64")]
        drafts += [call.replace(slot, Symbol(dtype)) for slot in results for dtype in ("int64", "bool", "float64")]
        yield from (draft for draft in (drafts[0], *shuffled(drafts[1:], rng)) if draft != call)


@cache
def _pool(dtype: str, low: int, high: int) -> bytes:
    """Two periods of values on the grid that splits exactly."""
    rng, facts = Random(f"{low} {high}"), DTYPES[dtype]
    step = grid_of(dtype)[0] if facts.eps else 1
    if not facts.eps:  # an integer range that is too narrow would be all ties, and zeros are a variation of their own
        low, high = (min(low, -3) if low else 1), (max(high, 3) if high else -1)
    steps = [n for n in range(int(low / step), int(high / step) + 1) if n]
    values: list[Any] = [rng.choice(steps) * step for _ in range(2 * PERIOD)]
    if facts.kind == "complex":
        values = [complex(real, imaginary) for real, imaginary in zip(values, shuffled(values, rng))]
    elif facts.lowest == 0:
        values = [rng.random() < 0.5 if facts.kind == "bool" else abs(value) for value in values]
    return elements.encode(values, dtype)


def redrawn(tensor: TensorSpec, bounds: tuple[int, int], rng: Random) -> TensorSpec:
    size, start = DTYPES[tensor.dtype].size, rng.randrange(PERIOD)
    return tensor.with_data(_pool(tensor.dtype, *bounds)[start * size : (start + PERIOD) * size])


class Values:
    """Other values for one sample. A rule that is tested on one set of values passes by luck."""

    def __init__(self, root: Call, rng: Random) -> None:
        self._root, self._rng = root, rng
        self._data = [
            (slot, tensor)
            for slot, tensor in roles.with_role(root, Role.DATA, Role.MASK)
            if root.parameter(slot).name not in roles.COUNTS
        ]
        self._has_indices = bool(roles.with_role(root, Role.INDEX))
        self._operands = [n for _, n in _numbers_in(root) if type(n) in (int, float) and abs(n) < 1000]

    def ordinary(self) -> Iterator[Call]:
        rng = self._rng
        yield self._root
        if lacks_forward(self._root):
            return
        yield self._fresh(mixed=True)
        for turn in itertools.cycle(shuffled(range(3), rng)):
            if turn == 0:
                yield self._with(self._fresh(mixed=True), "ties")
            elif turn == 1 and self._operands:
                yield self._with_some_set_to(self._fresh(mixed=False), self._operands)
            else:
                call = self._fresh(mixed=False)
                yield self._with(call, rng.choice(_ORDINARY_VALUES)) if rng.random() < 0.4 else call

    def special(self, name: str) -> Call | None:
        """The sample with `nan` or `infinity` in some tensor."""
        if lacks_forward(self._root) or not any(tensor.kind == "float" and tensor.numel for _, tensor in self._data):
            return None
        return self._with(self._fresh(mixed=True), name)

    def _fresh(self, mixed: bool) -> Call:
        rng = self._rng
        changes = {slot: redrawn(t, _RANGES[0] if mixed else rng.choice(_RANGES), rng) for slot, t in self._data}
        call = self._root.replace_all(changes)
        if self._has_indices and rng.random() < 0.7:
            call = self._with(call, rng.choice(_INDEX_VALUES))
            for name in roles.SPECIAL_INDICES & call.signature.position.keys():
                if call.get(name) is not None and rng.random() < 0.6:
                    call = self._with_some_set_to(call, [call.get(name)], Role.INDEX)
        return call if not call.get("source") or keep_sizes(call) == call else self._root

    def _with(self, call: Call, variation: str) -> Call:
        """The variation's first rewrite that leaves all but the tensors' values alone."""
        rewrites = _BY_NAME[variation](call, self._rng)
        if not self._operands and not self._has_indices:
            return next(rewrites, call)
        structure = structure_of(call)
        return next((varied for varied in itertools.islice(rewrites, 8) if structure_of(varied) == structure), call)

    def _with_some_set_to(self, call: Call, numbers: list[Any], role: Role = Role.DATA) -> Call:
        """Puts `numbers` among the elements: a threshold or a special index does nothing unless the data has it."""
        for slot, tensor in roles.with_role(call, role):
            values = list(tensor.values)
            if values and tensor.kind != "bool":
                for position in self._rng.choices(range(len(values)), k=1 + len(values) // 4):
                    values[position] = self._rng.choice(numbers)
                call = call.replace(slot, tensor.with_values(values))
        return call
