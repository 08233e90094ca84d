"""The valid calls that covering and real sizes start from, and the cases of a cast."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.roles import Role
from torchparity.calls.signature import Symbol
from torchparity.judge.observation import Conditions, Runner
from torchparity.planning.coverage.dimensions import Dimensions, result_sizes
from torchparity.planning.coverage.levels import Level, flags_of
from torchparity.planning.derivation import lacks_forward
from torchparity.planning.drafts import Draft
from torchparity.variations.arguments import flags_and_modes, optionals_omitted
from torchparity.variations.dtype import retype
from torchparity.variations.preconditions import meets_preconditions
from torchparity.variations.reshaping import keep_indices
from torchparity.variations.shape import batch_shaped_mask
from torchparity.variations.values import with_every_special_value

_MOST_BASES, _MOST_AT_REAL_SIZES, _SEEDS_WITH_EVERY_FLAG = 24, 8, 3
_MOST_ELEMENTS = 4096
_ROOM_FOR_EVERY_VALUE = 331


class Bases(NamedTuple):
    # Between them these have every flag.
    for_covering: list[Dimensions]
    # Those that show little of a kernel, since they compute nothing, or only random numbers.
    trivial: set[Dimensions]
    # Calls such as a model makes: the most ordinary, and that with each other flag.
    for_real_sizes: list[Dimensions]


class _Candidate(NamedTuple):
    call: Call
    flags: frozenset[Level]
    is_trivial: bool

    @property
    def awkwardness(self) -> tuple[bool, ...]:
        tensors = [tensor for _, tensor in self.call.tensors()]
        is_complex, has_ones = any(t.kind == "complex" for t in tensors), any(1 in t.shape for t in tensors)
        # It would stand for the ranks from 4 on, and yet has no channels-last layout.
        has_high_rank = any(t.rank > 5 for t in tensors)
        return self.is_trivial, self.call.numel > _MOST_ELEMENTS, is_complex, has_high_rank, has_ones

    @property
    def unusualness(self) -> tuple[object, ...]:
        """A model's call has a batch, works along the last dimension, and sets few options."""
        names = [name for _, name in self.flags]
        ranks = [min(tensor.rank, 2 if self.call.signature.pointwise else 4) for _, tensor in self.call.tensors()] or [
            0
        ]
        options = sum(not parameter.is_default(value) for _, parameter, value in self.call.named())
        is_along_last = not any(name.endswith((" other", " several", " all")) for name in names)
        *unfit, has_ones = self.awkwardness
        return unfit, not self.call.grad, ranks[0] < 2, not is_along_last, -ranks[0], has_ones, -sum(ranks[:3]), options


def find_bases(seeds: Sequence[Call], varied: Sequence[Call], reference: Runner, rng: Random) -> Bases:
    """`varied` are valid calls with other flags and ranks than the valid `seeds`."""
    own = sorted(_candidates(seeds, reference), key=lambda candidate: candidate.unusualness)
    flipped = [
        call
        for seed in own[:_SEEDS_WITH_EVERY_FLAG]
        if not lacks_forward(seed.call)
        for variation in (flags_and_modes, optionals_omitted, batch_shaped_mask, _along_the_last)
        for call in variation(seed.call, rng)
        if meets_preconditions(call)
    ]
    own += _candidates(flipped, reference)
    # Where all calls are trivial, as a random operator's are, none is the worse for it.
    has_better = not all(candidate.is_trivial for candidate in own)
    usual = _one_for_each_flag([candidate for candidate in own if not (candidate.is_trivial and has_better)])
    covering = _covering_all_flags(own + _candidates(varied, reference))
    dimensions = {
        each: Dimensions(each.call, reference, not lacks_forward(each.call)) for each in dict.fromkeys(usual + covering)
    }
    trivial = {dimensions[each] for each in covering if each.is_trivial and has_better}
    return Bases(
        [dimensions[each] for each in covering], trivial, [dimensions[each] for each in usual if dimensions[each].links]
    )


def _along_the_last(call: Call, rng: Random) -> Iterator[Call]:
    if (position := call.signature.position.get("dim")) is not None and roles.subject(call):
        is_list = call.signature.parameters[position].type.startswith("List")
        yield keep_indices(call, call.set(dim=(-1,) if is_list else -1), rng)


def _candidates(calls: Sequence[Call], reference: Runner) -> list[_Candidate]:
    found = []
    for call, answer in zip(calls, reference.observe(list(calls), Conditions(with_data=False))):
        sizes = [call.numel] if call.tensors() else [size - 1 for size in result_sizes(answer)]
        is_empty = any(not tensor.numel for _, tensor in call.tensors()) or result_sizes(answer)[:1] == [0]
        if answer.returned and not answer.stray:
            is_trivial = is_empty or answer.drew_random or max(sizes, default=2) <= 1
            found.append(_Candidate(call, frozenset(flags_of(call)), is_trivial))
    return found


def _covering_all_flags(candidates: list[_Candidate]) -> list[_Candidate]:
    chosen: list[_Candidate] = []
    covered: set[Level] = set()
    while len(chosen) < _MOST_BASES and (useful := [c for c in candidates if not chosen or c.flags - covered]):
        chosen.append(best := min(useful, key=lambda each: (each.awkwardness, -len(each.flags - covered))))
        covered |= best.flags
    return chosen


def _one_for_each_flag(candidates: list[_Candidate]) -> list[_Candidate]:
    chosen: list[_Candidate] = []
    covered: set[Level] = set()
    for candidate in sorted(candidates, key=lambda candidate: candidate.unusualness):
        if not chosen or candidate.flags - covered:
            chosen.append(candidate)
            covered |= candidate.flags
    return chosen[:_MOST_AT_REAL_SIZES]


def cast_drafts(bases: Sequence[Dimensions], dtypes: Sequence[str], rng: Random) -> Iterator[Draft]:
    """For an operator that converts: each dtype to each other one, in a tensor with every special value."""
    base = next((base for base in bases if base.links and operators.is_in(base.call.op, operators.CONVERTING)), None)
    if base is None:
        return
    lengths = base.lengths(lambda link: 1)
    lengths[base.principal()[0]] = _ROOM_FOR_EVERY_VALUE
    long = base.at(lengths, rng)
    named = [(position, -1) for position, parameter, _ in long.named() if parameter.type == "ScalarType"]
    others = roles.with_role(long, Role.DATA)[1:]
    for first, second in itertools.permutations(dtypes, 2) if named or others else ():
        call = retype(long, first).replace_all(dict.fromkeys(named, Symbol(second)))
        call = call.replace_all({slot: tensor.with_dtype(second) for slot, tensor in others})
        data = roles.with_role(call, Role.DATA)
        yield Draft(call.replace_all({slot: with_every_special_value(tensor, rng) for slot, tensor in data}))
