"""In a worker: try placements on one sample, and say what held."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.signature import signature
from torchparity.judge.observation import USUAL, Conditions, Observation
from torchparity.judge.observe import observe
from torchparity.judge.promises import matrices, non_finite
from torchparity.judge.unspecified import entries_for
from torchparity.planning.derivation import derive
from torchparity.reasons import Reason
from torchparity.sharding import dtensor_internals
from torchparity.sharding.conditions import NO_INFINITY, NO_NAN, Condition, Fact, facts_of_call, facts_of_shards
from torchparity.sharding.notation import PARTIALS, REPLICATED, Placements, Rule, Survivors, applies, shard, sharded_dim
from torchparity.sharding.registry import Lookup
from torchparity.sharding.results import Method, OperatorResult, Options
from torchparity.sharding.samples import Values, redrawn, structure_of
from torchparity.sharding.simulation import Invalid, Kernel, Refused, Trial, inputs_of
from torchparity.sources.siblings import stem
from torchparity.targets.cpu import Cpu
from torchparity.variations.preconditions import meets_preconditions

# How many sets of ordinary values a sample is tried with. A tiny one gets more, since each shows less. To a pointwise
# operator every element is a trial of its own.
_TRIALS, _TINY_TRIALS, _POINTWISE_TRIALS = 5, 8, 3
# Attention, dropout and their like are random only if none of these arguments is zero.
_SWITCHES = ("dropout_p", "dropout", "train", "training")
_MOST_OUTPUTS, _MOST_MIXTURES = 12, 40
# PyTorch promises nothing about NaN and infinity where the judge needs one of these.
_OPEN_IF_NOT_FINITE = (
    non_finite.depends_on_it,
    non_finite.spreads,
    non_finite.infinite_or_nan,
    non_finite.scaled_by_zero_or_infinity,
    matrices.matrix_is_not_finite,
)


class Request(NamedTuple):
    """One sample to examine."""

    op: str
    # The call itself, or the one that it follows from: see `planning.derivation`.
    root: Call
    options: Options
    seed: int
    # Also try placements that have no rule.
    search: bool = False
    # Try these inputs and no others, each where its condition is met or fails by one fact.
    focus: frozenset[tuple[Placements, Condition]] | None = None
    # Only look the rules up, and run no rank.
    dry: bool = False


class Failure(NamedTuple):
    """What it takes to repeat a failure of a registered rule."""

    root: Call
    ranks: int
    # The seed for splitting partial inputs.
    seed: int
    raised: bool
    # How the process ended, if a rank's kernel took it down.
    death: str | None = None


@dataclass
class Evidence:
    """What one sample showed on one number of ranks."""

    root: Call
    call: Call
    ranks: int
    output_ranks: tuple[int, ...]
    registered: set[Rule]
    # By which of `NO_NAN` and `NO_INFINITY` the values break, if either, and then by the inputs' placements.
    survivors: dict[Fact | None, dict[Placements, Survivors]] = field(default_factory=lambda: {None: {}})
    failures: dict[Rule, Failure] = field(default_factory=dict)
    # Whether the results changed with the values. If not, nearly any rule holds.
    varied: bool = False
    boolean_outputs: tuple[bool, ...] = ()
    # Outputs that are inputs too, and so must keep their placements, each with that input.
    in_place: tuple[tuple[int, int], ...] = ()


class _InThisProcess:
    """What `derive` needs of a sandbox. The worker is one already."""

    def run(self, items: list[Any], function: Callable[[Any], Any]) -> list[Any]:
        return list(map(function, items))

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        return [observe(Cpu(), call, conditions) for call in calls]


def call_from(op: str, root: Call) -> Call:
    is_its_own_root = root.op == op and not root.signature.outs
    call = root if is_its_own_root else derive(op, [root], cast(Any, _InThisProcess()))[0]
    if call is None or not meets_preconditions(call) or _is_meaningless(call):
        raise Invalid("its arguments don't fit together")
    return call.replace_all({s: t._replace(host=roles.stays_on_host(call, s)) for s, t in call.tensors()})


def _is_meaningless(call: Call) -> bool:
    """Calls that no public function makes, and that these kernels run all the same."""
    if dims := operators.look_up(call.op, operators.POOLING_BACKWARD_DIMS):  # a window of only padding has no index
        plane = math.prod(call.get("self").shape[-dims:])
        return not all(0 <= index < plane for index in call.get("indices").values)
    return bool(call.get("normalized_shape") == ())


def first_trial(call: Call, device: torch.device) -> Trial:
    """Raises Refused for a call that is invalid, or whose result PyTorch leaves open."""
    if "nondeterministic_seeded" in call.signature.tags and all(call.get(name) != 0 for name in _SWITCHES):
        raise Invalid("its results are random")
    trial = Trial(call, Kernel(call, device))
    if trial.output_count > _MOST_OUTPUTS:
        raise Refused(f"it has more than {_MOST_OUTPUTS} outputs")
    return trial


def describe_operator(op: str) -> OperatorResult:
    """What can be said of an operator before any sample of it has run."""
    facts = signature(op)
    result = OperatorResult(op, dtensor_internals.method_of(facts.operator))
    result.has_handler = dtensor_internals.has_handler(facts.operator)
    if result.method is Method.HANDLER:
        result.not_compared = "DTensor runs a handler for it, which no rule describes; use `torchparity check dtensor`"
    elif not any("Tensor" in parameter.type and not parameter.is_out for parameter in facts.parameters):
        result.not_compared = "it takes no tensor"
    elif "nondeterministic_seeded" in facts.tags and facts.position.keys().isdisjoint(_SWITCHES):
        result.not_compared = "its results are random"
    elif operators.is_in(op, operators.UNINITIALISED | operators.RESIZES):
        result.not_compared = "its results are uninitialised memory"
    elif result.has_handler:
        result.note = "DTensor runs a handler for it. These are the rules that operators which decompose into it get."
    elif dtensor_internals.is_shadowed(facts.operator):
        result.note = (
            "DTensor ignores your `register_sharding` for it, because it has a single-dim strategy. "
            "These verdicts are about that strategy; `register_single_dim_strategy` replaces it."
        )
    return result


@np.errstate(all="ignore")
def examine(request: Request) -> list[Evidence] | Refused:
    try:
        return _Examination(request).run()
    except Refused as refusal:
        return refusal


def _searched(trial: Trial) -> Iterator[Placements]:
    """Input placements to search: shards of equally long dimensions, or partials of one kind, mixed with replicas."""
    shapes = [tensor.shape for tensor in trial.inputs]
    for length in sorted({size for shape in shapes for size in shape if size > 1}):
        shards = [[shard(dim) for dim, size in enumerate(shape) if size == length] for shape in shapes]
        yield from _mixtures([[*options, REPLICATED] for options in shards])
    indices = {slot for slot, _ in roles.with_role(trial.call, roles.Role.INDEX, roles.Role.STRUCTURE)}
    slots = [slot for slot, _ in inputs_of(trial.call)]
    for kind in PARTIALS:
        for inputs in _mixtures([[REPLICATED] if slot in indices else [kind, REPLICATED] for slot in slots]):
            # The mixtures of a long list, as `cat` has, say nothing that those of two tensors don't.
            listed = [(slot[0], placement) for slot, placement in zip(slots, inputs) if slot[1] >= 0]
            if len(listed) <= 2 or len(set(listed)) == len({position for position, _ in listed}):
                yield inputs


def _mixtures(options: list[list[str]]) -> Iterator[Placements]:
    mixtures = itertools.islice(itertools.product(*options), _MOST_MIXTURES)
    return (inputs for inputs in mixtures if set(inputs) != {REPLICATED})


class _Examination:
    def __init__(self, request: Request) -> None:
        self._request, self._rng = request, Random(request.seed)
        self._device = torch.device(request.options.device)
        self._call = call_from(request.op, request.root)
        # The registered rules that can be simulated, by the number of ranks and their inputs.
        self._claims: dict[tuple[int, Placements], list[Rule]] = {}
        if not inputs_of(self._call):
            raise Refused("it takes no tensor")

    def run(self) -> list[Evidence]:
        request = self._request
        focus = {ranks: self._in_focus(ranks) for ranks in request.options.world_sizes} if request.focus else {}
        if request.focus and not any(focus.values()):
            return []
        _require_specified(self._call)
        first = first_trial(self._call, self._device)
        pairs = [self._start(first, ranks, focus.get(ranks)) for ranks in request.options.world_sizes]
        if request.dry:
            return [evidence for evidence, _ in pairs]
        for number, (root, trial, broken) in enumerate(self._trials(first)):
            varied = broken is None and any(a.tobytes() != b.tobytes() for a, b in zip(trial.expected, first.expected))
            for evidence, lookup in pairs:
                evidence.varied |= varied
                self._try(evidence, lookup, root, trial, broken, request.seed + number)
            if not any(all(survivors) for evidence, _ in pairs for survivors in evidence.survivors[None].values()):
                break
        for evidence, lookup in pairs:
            # The probes may not have covered these.
            lookup.find(inputs for inputs, survivors in evidence.survivors[None].items() if all(survivors))
            for rule in lookup.rules:
                tried = [table[rule.inputs] for table in evidence.survivors.values() if rule.inputs in table]
                if tried and all(map(rule.is_among, tried)):
                    evidence.registered.add(rule)
        return [evidence for evidence, _ in pairs]

    def _in_focus(self, ranks: int) -> set[Placements]:
        call, inputs = self._call, inputs_of(self._call)
        facts, ndims = {NO_NAN, NO_INFINITY, *facts_of_call(call)}, tuple(tensor.rank for _, tensor in inputs)

        def is_near(placements: Placements, condition: Condition) -> bool:
            unmet = set(condition) - facts
            return len(unmet) <= 1 or len(unmet.difference(facts_of_shards(call, placements, ranks))) <= 1

        return {p for p, condition in self._request.focus or () if applies(p, ndims) and is_near(p, condition)}

    def _start(self, trial: Trial, ranks: int, focus: set[Placements] | None) -> tuple[Evidence, Lookup]:
        """Looks up the rules, and lists the input placements to try, each with the outputs' candidates."""
        request, outputs = self._request, trial.expected[: trial.output_count]
        lookup = Lookup(trial, ranks, self._device)
        if focus is None:
            lookup.find_all()
        else:
            lookup.find(sorted(focus))
        registered = {rule for rule in lookup.rules if focus is None or rule.inputs in focus}
        evidence = Evidence(request.root, self._call, ranks, tuple(output.ndim for output in outputs), registered)
        written = itertools.product(range(trial.output_count), trial.kernel.written)
        evidence.in_place = tuple((output, n) for output, n in written if trial.results[output] is trial.afterwards[n])
        evidence.boolean_outputs = tuple(output.dtype == bool for output in outputs)
        candidates = ((REPLICATED, *PARTIALS, *map(shard, range(output.ndim))) for output in outputs)
        anything = tuple(frozenset(() if request.options.incorrect_only else each) for each in candidates)
        table = evidence.survivors[None]
        searched = filter(trial.can_be_placed, _searched(trial)) if request.search else ()
        table |= dict.fromkeys(sorted(focus or ()) or searched, anything)
        for rule in sorted(registered):
            if rule.can_be_simulated:
                self._claims.setdefault((ranks, rule.inputs), []).append(rule)
                table[rule.inputs] = tuple(s | {p} for s, p in zip(table.get(rule.inputs, anything), rule.outputs))
        return evidence, lookup

    def _trials(self, first: Trial) -> Iterator[tuple[Call, Trial, Fact | None]]:
        """The sample with several sets of values, each with its root and the fact about values that it breaks."""
        values = Values(self._request.root, self._rng)
        wanted = _TINY_TRIALS if self._call.numel < 8 else _TRIALS
        specials = ["nan", "infinity"]
        if is_pointwise(self._call) and self._call.numel >= 8 and not self._request.focus:
            wanted, specials = _POINTWISE_TRIALS, [self._rng.choice(specials)]
        deferred: list[tuple[Call, Trial]] = []
        for root in itertools.islice(values.ordinary(), 2 * wanted):
            if trial := first if root is self._request.root else self._variant(root, first):
                if _broken_fact(trial):
                    deferred.append((root, trial))
                    continue
                yield root, trial, None
                if not (wanted := wanted - 1):
                    break
        if _casts_to_integer(self._call) or any(e.frees in _OPEN_IF_NOT_FINITE for e in entries_for(self._call)):
            return
        for name in specials:
            if (special := values.special(name)) and (trial := self._variant(special, first)):
                deferred.append((special, trial))
        yield from ((root, trial, broken) for root, trial in deferred if (broken := _broken_fact(trial)))

    def _variant(self, root: Call, first: Trial) -> Trial | None:
        try:
            call = self._with_values_of(root)
            _require_specified(call)
            trial = Trial(call, first.kernel)
        except Refused:
            return None
        return trial if [a.ndim for a in trial.expected] == [a.ndim for a in first.expected] else None

    def _with_values_of(self, root: Call) -> Call:
        call = self._call
        if stem(root.op) == stem(call.op) and len(tensors := root.tensors()) == len(slots := inputs_of(call)):
            fits = all(old[:2] == new[:2] for (_, old), (_, new) in zip(slots, tensors))
            call = call.replace_all({slot: tensor for (slot, _), (_, tensor) in zip(slots, tensors)})
        else:
            call = with_other_gradients(call_from(call.op, root))
            fits = structure_of(call) == structure_of(self._call)
        if not fits or not meets_preconditions(call):
            raise Refused("its arguments changed with the values")
        return call

    def _try(
        self, evidence: Evidence, lookup: Lookup, root: Call, trial: Trial, broken: Fact | None, seed: int
    ) -> None:
        ordinary = evidence.survivors[None]
        table = evidence.survivors.setdefault(broken, {})
        # Whether a pointwise result's shards fit together doesn't depend on the values. Nor is a shard blamed for NaN:
        # the CPU's vector and scalar loops treat it differently, and a shard's length chooses between them.
        skips_shards = broken is not None or (is_pointwise(self._call) and seed > self._request.seed)
        for inputs, before in list(ordinary.items()):
            before = table.get(inputs, before)
            if not all(before) or (skips_shards and all(sharded_dim(p) is not None for each in before for p in each)):
                continue
            outcome = trial.run(inputs, evidence.ranks, seed, lookup.kernels.get(inputs, ()))
            if outcome is None:
                ordinary.pop(inputs, None)
                continue
            claims = self._claims.get((evidence.ranks, inputs), [])
            after = table[inputs] = trial.survivors(outcome, before, claims)
            for rule in claims:
                if rule not in evidence.failures and not rule.is_among(after):
                    evidence.failures[rule] = Failure(root, evidence.ranks, seed, outcome.error is not None)


def with_other_gradients(call: Call) -> Call:
    """Redraws a backward call's incoming gradients, seeded by its other values. Tracing always gives the same ones."""
    if call.origin is None:
        return call
    rng = Random(b"".join(tensor.data[:64] for _, tensor in call.origin.tensors()))
    gradients = [(slot, tensor) for slot, tensor in inputs_of(call) if "grad" in call.parameter(slot).name]
    return call.replace_all({slot: redrawn(tensor, (-4, 4), rng) for slot, tensor in gradients})


def _require_specified(call: Call) -> None:
    for entry in entries_for(call):
        if entry.reason is Reason.ARGUMENTS_LEAVE_IT_OPEN:
            raise Invalid(f"its arguments leave the result open: {entry.what}")


def _casts_to_integer(call: Call) -> bool:
    """Whether the call casts to an integer dtype, which leaves undefined what NaN and infinity become."""
    named = [value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value]
    written = [tensor.dtype for slot, tensor in inputs_of(call) if call.parameter(slot).written]
    return any(DTYPES[dtype].kind == "int" for dtype in named + written)


def is_pointwise(call: Call) -> bool:
    return call.signature.pointwise or operators.is_in(call.op, operators.FUSED_OPTIMISERS)


def _broken_fact(trial: Trial) -> Fact | None:
    for tensor in trial.inputs:
        if tensor.is_floating_point() and tensor.element_size() > 1 and not math.isfinite(tensor.sum()):
            return NO_NAN if any(other.isnan().any() for other in trial.inputs) else NO_INFINITY
    return None
