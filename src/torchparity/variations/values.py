"""The values axis."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from random import Random

from torchparity.calls import elements, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES, DType
from torchparity.calls.elements import Number
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import Axis, each_and_all, shuffled, variation
from torchparity.variations.reshaping import PERIOD, keep_sizes

# The special values of one kind that a dtype can hold.
Specials = Callable[[DType], Sequence[Number]]
_ALL_SPECIALS: list[Specials] = []


def data_tensors(call: Call) -> list[tuple[Slot, TensorSpec]]:
    return [
        (slot, tensor)
        for slot, tensor in roles.with_role(call, Role.DATA)
        if tensor.numel and call.parameter(slot).name not in roles.COUNTS
    ]


@cache
def _encoded(specials: Specials, dtype: str) -> tuple[bytes, ...]:
    values = list(specials(DTYPES[dtype]))
    if DTYPES[dtype].kind == "complex":
        values += [complex(1, value.real) for value in values]
    return tuple(elements.encode([value], dtype) for value in values)


def sprinkle(tensor: TensorSpec, pieces: Sequence[bytes], rng: Random, shares: Sequence[float]) -> TensorSpec | None:
    """Overwrite a share of the elements: at least one, and at either end as often as anywhere else."""
    if not pieces:
        return None
    size = DTYPES[tensor.dtype].size
    count = min(tensor.numel, max(PERIOD, len(tensor.data) // size))
    share, draws = rng.choice(shares), rng.randbytes(count)
    if share == 1:
        return tensor.with_data(b"".join([pieces[draw % len(pieces)] for draw in draws]))
    limit = 256 * share
    chosen = [(position, pieces[draw % len(pieces)]) for position, draw in enumerate(draws) if draw < limit]
    certain = rng.choice((0, (tensor.numel - 1) % count, rng.randrange(count)))
    return _overwritten(tensor, count, [*chosen, (certain, rng.choice(pieces))])


def _overwritten(tensor: TensorSpec, count: int, pieces: Iterable[tuple[int, bytes]]) -> TensorSpec:
    """With a pattern of `count` elements, and each piece at its position there."""
    size = DTYPES[tensor.dtype].size
    data = bytearray((tensor.data * (count * size // len(tensor.data) + 1))[: count * size])
    for position, piece in pieces:
        data[position * size : (position + 1) * size] = piece
    return tensor.with_data(bytes(data))


def _with_each(tensor: TensorSpec, pieces: Sequence[bytes], rng: Random, share: float) -> TensorSpec:
    """Like `sprinkle`, but every piece is there if the tensor has room."""
    count = min(tensor.numel, PERIOD)
    positions = rng.sample(range(count), min(count, max(len(pieces), int(count * share))))
    return _overwritten(tensor, count, zip(positions, itertools.cycle(shuffled(pieces, rng))))


def with_every_special_value(tensor: TensorSpec, rng: Random) -> TensorSpec:
    pieces = dict.fromkeys(piece for specials in _ALL_SPECIALS for piece in _encoded(specials, tensor.dtype))
    return tensor.with_data(b"".join(shuffled(pieces, rng)))


def special_values(draws: int = 8, shares: Sequence[float] = (0, 0.3, 0.3, 1)) -> Callable[[Specials], Specials]:
    """Makes a variation that puts the values into tensors, and into the numbers that stand in for tensors."""

    def register(specials: Specials) -> Specials:
        _ALL_SPECIALS.append(specials)

        def thorough(call: Call, rng: Random) -> Iterator[Call]:
            fitting = [(slot, t) for slot, t in data_tensors(call) if _encoded(specials, t.dtype)]
            if not fitting:
                yield from _in_numbers(call, rng, specials)
                return
            share, chosen = rng.choice(shares), fitting if rng.random() < 0.6 else [rng.choice(fitting)]
            yield call.replace_all({slot: _with_each(t, _encoded(specials, t.dtype), rng, share) for slot, t in chosen})

        @variation(Axis.VALUES, draws, name=specials.__name__, thorough=thorough)
        def rewrite(call: Call, rng: Random) -> Iterator[Call]:
            def change(tensor: TensorSpec) -> TensorSpec | None:
                return sprinkle(tensor, _encoded(specials, tensor.dtype), rng, shares)

            for _ in range(4):
                in_tensors = each_and_all(call, data_tensors(call), rng, change)
                in_numbers = _in_numbers(call, rng, specials)
                for source in (in_numbers, in_tensors) if rng.random() < 0.3 else (in_tensors, in_numbers):
                    yield from source

        return specials

    return register


def _in_numbers(call: Call, rng: Random, specials: Specials) -> Iterator[Call]:
    subject = roles.subject(call)
    for position, parameter, value in shuffled(call.named(), rng):
        is_operand = parameter.type in ("number", "Tensor", "List[number]") or call.signature.is_scalar
        slot, number = ((position, 0), value[0]) if type(value) is tuple and value else ((position, -1), value)
        if not is_operand or type(number) not in (int, float) or parameter.name in roles.COUNTS | roles.ORDERS:
            continue
        natural = subject.dtype if subject else "int64" if type(number) is int else "float64"
        if choices := [choice for choice in specials(DTYPES[natural]) if choice != 2**64 - 1]:
            yield call.replace(slot, rng.choice(choices))


@special_values(draws=10)
def nan(dtype: DType) -> Sequence[Number]:
    """Comparisons skip it, where PyTorch propagates it."""
    return (math.nan,) if dtype.eps else ()


@special_values(draws=10)
def infinity(dtype: DType) -> Sequence[Number]:
    """Formulas that subtract or scale turn it into NaN."""
    return (math.inf, -math.inf) if dtype.eps else ()


@special_values(draws=4, shares=(0.3, 1))
def minus_infinity(dtype: DType) -> Sequence[Number]:
    """Fully masked rows, and the start value of a maximum."""
    return (-math.inf,) if dtype.eps else (dtype.lowest,)


@special_values()
def zeros(dtype: DType) -> Sequence[Number]:
    """Poles, kinks and the sign of zero."""
    return (0.0, -0.0) if dtype.eps else (0,)


@special_values(draws=4)
def subnormal(dtype: DType) -> Sequence[Number]:
    """Some hardware flushes these to zero."""
    return (dtype.tiny / 2, -dtype.tiny / 4, dtype.tiny * dtype.eps) if dtype.eps else ()


@special_values()
def extremes(dtype: DType) -> Sequence[Number]:
    """Intermediates overflow, and the lowest integer has no negative."""
    return (dtype.lowest, dtype.highest, dtype.highest / 2, dtype.tiny) if dtype.eps else (dtype.lowest, dtype.highest)


@special_values()
def large_integers(dtype: DType) -> Sequence[Number]:
    """Just past what float16, float32, int32 and float64 hold exactly."""
    values = [sign * (2**bits + odd) for bits, odd in ((6, 37), (11, 1), (24, 1), (31, 3), (53, 1)) for sign in (1, -1)]
    fitting = [value for value in (*values, 200) if dtype.lowest <= value <= dtype.highest]
    return [float(value) for value in fitting] if dtype.eps else fitting


@special_values(draws=6, shares=(0.5, 1))
def negatives(dtype: DType) -> Sequence[Number]:
    """Division rounds them the other way, and a maximum that starts from zero misses them."""
    return (-0.75, -1.0, -2.25, -3.0, -7.5) if dtype.eps else (-1, -2, -3, -7) if dtype.lowest else ()


@special_values(shares=(1,))
def ties(dtype: DType) -> Sequence[Number]:
    """Equal elements, within a tensor and between two."""
    return (1.0, 2.0, -1.0) if dtype.eps else (1, 2) if dtype.kind == "int" else (True,)


@special_values(draws=6, shares=(0.5, 1))
def halves_and_edges(dtype: DType) -> Sequence[Number]:
    """Rounding to even, and the points where piecewise functions change."""
    return (0.5, 1.5, 2.5, -0.5, -2.5, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0) if dtype.eps else (1, -1, 3, 6)


@special_values(draws=6, shares=(1,))
def inexact_quotients(dtype: DType) -> Sequence[Number]:
    """1.0 / 0.1 rounds up to 10, while 1.0 // 0.1 is 9."""
    return (1.0, 0.1, 0.3, 0.7, -0.1, 6.0) if dtype.eps else (7, -7, 2, -2, 3)


@special_values(draws=4, shares=(0.3, 1))
def small(dtype: DType) -> Sequence[Number]:
    """`1 + x` loses them, and an epsilon matters beside them."""
    return (1e-4, -3e-5, 2e-7, 1e-9, -1e-12) if dtype.eps else ()


@special_values(draws=4, shares=(0.3, 1))
def past_exp(dtype: DType) -> Sequence[Number]:
    """Large enough to overflow an exponential that was not shifted."""
    return (30.0, -30.0, 100.0, -110.0, 800.0, -800.0) if dtype.eps else (33, 65, 100)


@special_values(draws=4, shares=(1,))
def probabilities(dtype: DType) -> Sequence[Number]:
    """Within most operators' domain. All positive, so that a long sum outgrows a narrow accumulator."""
    return [round(n * 0.6180339 % 0.98 + 0.01, 3) for n in range(1, 60)] if dtype.eps else (1, 1, 1, 2, 3)


@special_values(draws=3, shares=(1,))
def far_from_zero(dtype: DType) -> Sequence[Number]:
    """A variance taken from the mean of squares cancels."""
    return [1000 + n * 0.37 for n in range(-9, 10)] if dtype.eps else ()


@variation(Axis.VALUES, draws=6)
def nan_times_zero(call: Call, rng: Random) -> Iterator[Call]:
    """With a scale of 0 some operators don't read the tensor at all, and others give NaN."""
    scales = [position for position, parameter, _ in call.named() if parameter.type == "number"]
    for position, (slot, tensor) in shuffled(((n, entry) for n in scales for entry in data_tensors(call)), rng):
        if DTYPES[tensor.dtype].eps and call.parameter((position, -1)).name not in roles.COUNTS:
            yield call.replace_all({(position, -1): 0, slot: tensor.with_values([math.nan])})


@variation(Axis.VALUES, draws=4)
def ramp(call: Call, rng: Random) -> Iterator[Call]:
    """Sorted and never repeating, so that the far end of a long tensor decides the result."""

    def change(tensor: TensorSpec) -> TensorSpec | None:
        fits = tensor.kind != "bool" and tensor.numel < DTYPES[tensor.dtype].highest
        rising = rng.random() < 0.7
        return tensor.with_values([1 if rising else tensor.numel])._replace(drift=1 if rising else -1) if fits else None

    return each_and_all(call, data_tensors(call), rng, change)


@variation(Axis.VALUES, draws=3)
def equal_rows(call: Call, rng: Random) -> Iterator[Call]:
    """The first matrix of a batch is singular, and ties in every column. The others must not suffer from it."""

    def change(tensor: TensorSpec) -> TensorSpec | None:
        if tensor.rank < 2 or tensor.shape[-2] < 2 or tensor.is_expanded or tensor.numel > 8192:
            return None
        rows, columns = tensor.shape[-2:]
        values = list(itertools.islice(itertools.cycle(tensor.values), tensor.numel))
        return tensor.with_values([*values[:columns] * rows, *values[rows * columns :]])

    return each_and_all(call, data_tensors(call), rng, change)


@variation(Axis.VALUES, draws=6)
def uniform_masks(call: Call, rng: Random) -> Iterator[Call]:
    """Everything is selected, or nothing, or one element in many."""
    masks = [(slot, t) for slot, t in call.tensors() if t.kind == "bool" or roles.role(call, slot, t) is Role.MASK]
    for pattern in shuffled(([True], [False], [False] * 6 + [True]), rng):
        for slot, mask in masks:
            yield keep_sizes(call.replace(slot, mask.with_values(pattern)))
