"""Calls at the sizes where kernels change their strategy, and at those of real models."""

import itertools
from bisect import bisect
from collections.abc import Iterator, Sequence
from random import Random

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.roles import Role
from torchparity.planning.coverage.dimensions import Dimensions, Limits, Link
from torchparity.planning.coverage.levels import ORDINARY
from torchparity.planning.drafts import Draft, first_rewrite, thorough
from torchparity.variations import Axis, Variation
from torchparity.variations.dtype import retype
from torchparity.variations.registry import shuffled

_LIMITS = Limits(elements=2**20 + 2**18, work=2**24 + 2**23)
# A backward call is traced from its forward call, and then holds all its values.
_LIMITS_IF_BACKWARD = Limits(elements=2**18 + 2**16, work=2**23)
# Each is the lower end of a range of ragged lengths.
_POWERS = (64, 128, 256, 512, 1024, 2048, 4096)
# Odd, or even and still no multiple of a warp.
_REMAINDERS = (1, 3, 5, 7, 11, 13, 21), (2, 4, 6, 8, 12, 24)
# Where tiles, 8-bit and 16-bit counters and grids end. Each with what the other dimensions are at most.
_THRESHOLDS = ((2**8, 20), (2**10, 20), (2**15, 18), (2**16, 17), (2**18, 2))
_MODEL_DTYPES = ("float32", "float16", "bfloat16")
_HEAD_SIZES, _WIDTHS = (64, 64, 96, 128, 128), (256, 384, 512, 768, 768, 1024, 3072, 4096)
# In decoding, in an image's patches or a layer's outputs, and in a long context.
_ROWS = ((1, 2, 4, 8), (256, 320, 512, 577), (1024, 1024, 1536, 2048))
_BATCHES = (2, 2, 3, 4, 8, 12, 32)
_SIDES, _CHANNELS = (7, 14, 28, 56), (32, 64, 64, 96, 128, 256, 512)
_USUAL_LAYOUTS = ("transposed", "sliced", "stepped", "storage_offset", "channels_last", "transposed_slice")
_SHARE_WITH_A_LAYOUT = 0.3
_ROUNDS, _TRIES = 3, 8
_ENOUGH = 2**18


class RealSizes:
    def __init__(
        self,
        bases: Sequence[Dimensions],
        dtypes: Sequence[str],
        variations: Sequence[Variation],
        is_backward: bool,
        rng: Random,
    ) -> None:
        """`bases` are valid calls, the most ordinary first. `dtypes` is empty for an operator that has none."""
        self._rng, self._bases = rng, bases
        self._limits = _LIMITS_IF_BACKWARD if is_backward else _LIMITS
        # A pointwise kernel sees one flat loop, whatever the shape is.
        self._is_pointwise = any(base.call.signature.pointwise for base in bases)
        self._dtypes: Sequence[str | None] = dtypes or [None]
        self._model_dtypes = [dtype for dtype in _MODEL_DTYPES if dtype in dtypes] or self._dtypes[:3]
        self._values = {v.name: thorough(v) for v in variations if v.axis is Axis.VALUES}
        self._layouts = [v for v in variations if v.name in _USUAL_LAYOUTS]

    def drafts(self) -> list[Draft]:
        """Roughly the smallest first: a small failure shrinks fastest, and explains the larger ones."""
        drafts = (
            [*self._ragged(), *self._past_thresholds(), *self._as_in_models(), *self._as_images()]
            if self._bases
            else []
        )
        return sorted(shuffled(drafts, self._rng), key=lambda draft: size_band(draft.root))

    def _draft(self, base: Dimensions, lengths: list[int], dtype: str | None, values: str = ORDINARY) -> Draft:
        rng = self._rng
        root = base.at(lengths, rng, retype(base.call, dtype) if dtype else None)
        varied = first_rewrite([self._values[values]], root, rng) if values in self._values else _tamed(root)
        has_layout = self._layouts and rng.random() < _SHARE_WITH_A_LAYOUT
        finish = (rng.choice(self._layouts),) if has_layout else ()
        return Draft(varied, None, finish, ORDINARY if varied is root else values)

    def _others(self, base: Dimensions, *kept: int) -> list[int]:
        """The links that give way to those, batch dimensions first."""
        others = shuffled(set(range(len(base.links))) - set(kept), self._rng)
        return sorted(others, key=lambda number: -base.position(base.links[number]))

    def _ragged(self) -> Iterator[Draft]:
        """Between the powers of two. A dimension that is worked along has each range in each dtype, and each sign."""
        rng, in_turn = self._rng, itertools.cycle(self._dtypes)
        for number, base in enumerate(self._bases[: 1 if self._is_pointwise else _ROUNDS]):
            principal = base.principal()[: 1 if number else 2]
            for long, power in itertools.product(range(len(base.links)), _POWERS):
                # Idle lanes matter only where elements meet.
                has_signs = long in principal and not (number or self._is_pointwise)
                dtypes = self._dtypes if long in principal and number < 2 else [next(in_turn)]
                for dtype in dtypes:
                    kinds = ["all_positive", "all_negative"] if has_signs else [rng.choice([ORDINARY, ""])]
                    for values, remainders in zip(shuffled(kinds, rng), _REMAINDERS):
                        lengths = base.lengths(lambda link: rng.choice((2, 3, 3, 4)))
                        lengths[long] = rng.randrange(power, 2 * power, 32) + rng.choice(remainders)
                        if fitted := base.fitted(lengths, self._others(base, long), self._limits):
                            yield self._draft(base, fitted, dtype, values or rng.choice([ORDINARY, *self._values]))

    def _past_thresholds(self) -> Iterator[Draft]:
        """Each dimension in turn, while the others are past 16 as far as that is affordable."""
        rng = self._rng
        rest = [dtype for dtype in self._dtypes if dtype not in self._model_dtypes]
        others = itertools.cycle(shuffled(rest, rng) or self._model_dtypes)
        for number, base in zip(range(1 if self._is_pointwise else _ROUNDS), itertools.cycle(self._bases)):
            for long, (threshold, most) in itertools.product(range(len(base.links)), _THRESHOLDS):
                usual = self._model_dtypes[(number + long) % len(self._model_dtypes)]
                is_cheap = threshold < 2**15
                # Later rounds bring other dtypes and flags, which matter most where elements meet.
                if number and (threshold > 2**16 or (threshold == 2**15 and long not in base.principal())):
                    continue
                for dtype in dict.fromkeys([usual, next(others)] if is_cheap or threshold == 2**16 else [usual]):
                    tile = most if is_cheap or dtype == usual else 3
                    lengths = base.lengths(lambda link: rng.randint(min(tile, 17), tile))  # noqa: B023
                    lengths[long] = threshold + rng.choice((1, 3, 7, 35))
                    if fitted := base.fitted(lengths, self._others(base, long), self._limits):
                        yield self._draft(base, fitted, dtype)

    def _as_in_models(self) -> Iterator[Draft]:
        """Several dimensions large at once. Those that count rows take each mix of few, many and very many."""
        for number, base in enumerate(self._bases[: 1 if self._is_pointwise else None]):
            rows = [n for n, link in enumerate(base.links) if base.position(link) == 2 and not base.overlapped(link)]
            mixes = list(itertools.product(_ROWS, repeat=len(rows[:2])))
            dtypes = itertools.cycle(shuffled(self._model_dtypes, self._rng))
            has_every_dtype = not self._is_pointwise and (number < _ROUNDS or len(base.call.tensors()) > 1)
            for mix in mixes:
                for dtype in self._model_dtypes if has_every_dtype else [next(dtypes)]:
                    if lengths := self._model_lengths(base, dict(zip(rows, mix))):
                        yield self._draft(base, lengths, dtype)

    def _as_images(self) -> Iterator[Draft]:
        """Many channels and short sides, for what takes a batch of feature maps."""
        for base in () if self._is_pointwise else self._bases:
            subject = roles.subject(base.call)
            for dtype in self._model_dtypes if subject and subject.rank > 2 else ():
                assert subject is not None
                options = (self._image_lengths(base, subject.rank) for _ in range(_TRIES))
                if lengths := next(filter(None, options), None):
                    yield self._draft(base, lengths, dtype)

    def _image_lengths(self, base: Dimensions, rank: int) -> list[int] | None:
        rng, first = self._rng, base.call.tensors()[0][0]
        side = rng.choice(_SIDES)

        def usual(link: Link) -> int:
            if _is_a_window(base, link) or (link.only_multiples and base.overlapped(link)):
                return link.length
            return 2 if (first, 0) in link.dims else side if base.position(link) <= rank - 2 else rng.choice(_CHANNELS)

        batch = [number for number, link in enumerate(base.links) if (first, 0) in link.dims]
        return base.fitted(base.lengths(usual), batch, self._limits._replace(elements=_ENOUGH))

    def _model_lengths(self, base: Dimensions, rows: dict[int, tuple[int, ...]]) -> list[int] | None:
        """A draw that is affordable, or else the least of each range."""
        rng = self._rng
        # Queries, keys and values all have batch dimensions, while a layer's weights have none.
        batched = sum(tensor.rank > 2 for _, tensor in base.call.tensors())
        has_heads = rng.random() < (0, 0.1, 0.5, 1)[min(batched, 3)]
        for choose in (rng.choice, rng.choice, min):
            head = choose(_HEAD_SIZES)

            def usual(link: Link) -> int:
                if link.only_multiples and base.overlapped(link):  # heads in groups
                    return link.length * choose((2, 4))  # noqa: B023
                if _is_a_window(base, link):
                    return link.length
                is_width = base.position(link) == 1
                return (head if has_heads else choose(_WIDTHS)) if is_width else choose(_BATCHES)  # noqa: B023

            lengths = base.lengths(usual)
            for number, choices in rows.items():
                lengths[number] = max(choose(choices), base.links[number].least)
            kept = [n for n, link in enumerate(base.links) if base.position(link) <= 2 or link.only_multiples]
            # A large batch shows no more than a small one.
            for limits in (self._limits._replace(elements=_ENOUGH), self._limits):
                if fitted := base.fitted(lengths, self._others(base, *kept), limits):
                    return fitted
        return None


def size_band(call: Call) -> int:
    return bisect((2**14, 2**18), call.numel)


def _is_a_window(base: Dimensions, link: Link) -> bool:
    """Whether it can grow only with a dimension that can also grow alone, as a filter with its input."""
    return any(len(other.dims) < len(link.dims) and not other.only_multiples for other in base.overlapped(link))


def _tamed(call: Call) -> Call:
    """With values near 1, as a model's are. Larger ones saturate a softmax of long products, which hides errors."""
    changes = {}
    for slot, tensor in roles.with_role(call, Role.DATA):
        if tensor.kind == "float" and min(tensor.values, default=0) < -4:
            changes[slot] = tensor.with_values([value / 4 for value in tensor.values])
    return call.replace_all(changes)
