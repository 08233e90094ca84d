"""The worker's job of making a rule's failure small, and writing it out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.calls import elements
from torchparity.calls.call import Call
from torchparity.calls.literals import argument, number, shortest
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings import simplifications
from torchparity.findings.search import minimize
from torchparity.planning.derivation import lacks_forward
from torchparity.sharding import dtensor_internals
from torchparity.sharding.examination import Failure, applies, call_from, first_trial, with_other_gradients
from torchparity.sharding.notation import Rule, sharded_dim
from torchparity.sharding.registry import Lookup, LookupFailed
from torchparity.sharding.results import Counterexample, Options, RankView
from torchparity.sharding.samples import structure_of
from torchparity.sharding.simulation import (
    Fit,
    Outcome,
    Refused,
    Trial,
    describe_error,
    inputs_of,
    is_out,
    is_partial,
)
from torchparity.sharding.splitting import Array, reduced, to_array

# A look-up through a decomposition costs as much as thirty attempts.
_MOST_ATTEMPTS, _DECOMPOSITION_COST = 1000, 30
_MOST_SHOWN = 64


class Request(NamedTuple):
    op: str
    rule: Rule
    failure: Failure
    options: Options


class _Witness(NamedTuple):
    root: Call
    trial: Trial
    outcome: Outcome
    # The first result that is wrong, unless a rank raised.
    wrong: int | None


def explain(request: Request) -> Counterexample | None:
    """None if the failure doesn't come back."""
    with np.errstate(all="ignore"):
        if request.failure.death:
            return _describe_death(request)
        shrinker = _Shrinker(request)
        return _describe(request.rule, shrinker.shrink(first)) if (first := shrinker.reproduce()) else None


class _Shrinker:
    def __init__(self, request: Request) -> None:
        self._op, self._rule, self._failure, options = request
        self._device = torch.device(options.device)
        self._passes = [simplifications.shapes, simplifications.arguments, simplifications.values]
        if not options.dtypes:
            self._passes.insert(0, _plainer_dtypes)
        self._lookups: dict[Any, Lookup | None] = {}
        self._attempts = 0

    def reproduce(self) -> _Witness | None:
        root, seed = self._failure.root, self._failure.seed
        return self._attempt(root, seed, traced=True) or self._attempt(root, seed, traced=False)

    def shrink(self, best: _Witness) -> _Witness:
        def accept(candidate: Call, _: object) -> bool:
            nonlocal best
            found = self._attempts <= _MOST_ATTEMPTS and self._attempt(candidate, self._failure.seed, traced=True)
            if found and _sort_of(self._rule, found) <= _sort_of(self._rule, best):
                best = found
            return best is found

        minimize(best.root, [] if lacks_forward(best.root) else self._passes, accept)
        return best

    def _attempt(self, root: Call, seed: int, traced: bool) -> _Witness | None:
        """`traced` keeps a backward call's incoming gradients as they were traced."""
        self._attempts += 1
        rule, ranks = self._rule, self._failure.ranks
        try:
            call = call_from(self._op, root)
            if not applies(rule.inputs, tuple(tensor.rank for _, tensor in inputs_of(call))):
                return None
            trial = first_trial(call if traced else with_other_gradients(call), self._device)
        except Refused:
            return None
        if trial.output_count != len(rule.outputs) or (lookup := self._lookup(trial)) is None:
            return None
        splits = [(n, True) for n in range(6)] if any(map(is_partial, rule.inputs)) else []
        placements = (*rule.outputs, *(rule.inputs[position] for position in trial.kept))
        for split, simple in (*splits, (seed, False)):
            outcome = trial.run(rule.inputs, ranks, split, lookup.kernels.get(rule.inputs, ()), simple)
            if outcome and outcome.error:
                return _Witness(root, trial, outcome, None)
            for result, placement in enumerate(placements):
                if outcome and not trial.holds(outcome, result, placement, thorough=True):
                    return _Witness(root, trial, outcome, result)
        return None

    def _lookup(self, trial: Trial) -> Lookup | None:
        """None unless the rule is registered for this call."""
        if (key := structure_of(trial.call)) not in self._lookups:
            lookup = Lookup(trial, self._failure.ranks, self._device)
            try:
                lookup.find([self._rule.inputs])
                if self._rule not in lookup.rules and not self._lookups:
                    lookup.find_all()  # DTensor may choose it only for inputs that lie in another way
            except LookupFailed:
                lookup.rules.clear()
            if dtensor_internals.method_of(trial.call.signature.operator) == dtensor_internals.DECOMPOSITION:
                self._attempts += _DECOMPOSITION_COST
            self._lookups[key] = lookup if self._rule in lookup.rules else None
        return self._lookups[key]


def _plainer_dtypes(call: Call) -> Iterator[Call]:
    """No step brings in a narrow dtype, whose overflow would be another fault."""
    allowed = call.dtypes | {"float32", "int64"}
    return (candidate for candidate in simplifications.dtypes(call) if candidate.dtypes <= allowed)


def _sort_of(rule: Rule, witness: _Witness) -> tuple[int, bool]:
    """Shrinking must not trade a wrong number for an error or an empty shard, which could be another fault."""
    outcome, wrong = witness.outcome, witness.wrong
    has_empty = any(not tensor.numel() for tensors in outcome.inputs for tensor in tensors)
    if wrong is None:
        return 2, has_empty
    is_misshapen = wrong < len(rule.outputs) and witness.trial.fit(outcome, wrong, rule.outputs[wrong]) is Fit.MISSHAPEN
    return int(is_misshapen), has_empty


def _describe(rule: Rule, witness: _Witness) -> Counterexample:
    _, trial, outcome, wrong = witness
    call, ranks = trial.call, len(outcome.inputs)
    labels = [call.label(slot) for slot, _ in inputs_of(call)]
    dtypes = [result.dtype for result in trial.results]
    placements = (*rule.outputs, *(rule.inputs[position] for position in trial.kept))
    views = [RankView(dict(zip(labels, map(_tensor_source, tensors))), []) for tensors in outcome.inputs]
    for view, results in zip(views, outcome.results):
        view.outputs = list(map(_source, results, dtypes))
    combined: list[str | None] = []
    if wrong is None:
        assert outcome.error is not None
        views[len(outcome.results)].error = describe_error(outcome.error)
        problem = f"rank {len(outcome.results)} raises"
    else:
        for result, placement in enumerate(placements):
            whole = _combined(trial, outcome, result, placement)
            combined.append(None if whole is None else _source(whole, dtypes[result]))
        names = [f"output {n}" if trial.output_count > 1 else "the output" for n in range(trial.output_count)]
        name = [*names, *(f"{labels[position]}, which is written," for position in trial.kept)][wrong]
        is_misshapen = trial.fit(outcome, wrong, placements[wrong]) is Fit.MISSHAPEN
        problem = f"{name} has {'the wrong shape' if is_misshapen else 'wrong values'} for {placements[wrong]}"
    inputs = dict(zip(labels, map(_tensor_source, trial.inputs)))
    expected = list(map(_source, trial.expected, dtypes))
    return Counterexample(ranks, problem, describe_call(call), inputs, views, combined, expected)


def _describe_death(request: Request) -> Counterexample:
    """Without running a rank, and so without shrinking."""
    op, rule, failure, options = request
    trial = first_trial(call_from(op, failure.root), torch.device(options.device))
    labels = [trial.call.label(slot) for slot, _ in inputs_of(trial.call)]
    whole, *parts = (
        dict(zip(labels, map(_tensor_source, tensors)))
        for tensors in (trial.inputs, *(trial.split(rule.inputs, failure.ranks, failure.seed) or ()))
    )
    views, expected = [RankView(part, []) for part in parts], list(map(_tensor_source, trial.results))
    problem = f"a rank is lost: {failure.death}"
    return Counterexample(failure.ranks, problem, describe_call(trial.call), whole, views, [], expected)


def _combined(trial: Trial, outcome: Outcome, result: int, placement: str) -> Array | None:
    parts = [results[result] for results in outcome.results]
    try:
        if is_partial(placement):
            return reduced(placement, parts) if len({part.shape for part in parts}) == 1 else None
        if (dim := sharded_dim(placement)) is not None:
            return np.concatenate(parts, dim)
    except (ValueError, TypeError):
        return None
    alike = all(part.shape == parts[0].shape and part.tobytes() == parts[0].tobytes() for part in parts)
    return parts[0] if alike else None


def _tensor_source(tensor: torch.Tensor) -> str:
    return _source(to_array(tensor), tensor.dtype)


def _source(values: Array, dtype: torch.dtype) -> str:
    name = elements.dtype_name(dtype)
    if values.dtype.kind == "f" and not dtype.is_floating_point:
        name = "float64"  # the mean of integers
    if not 0 < values.size <= _MOST_SHOWN:
        return f"{name}{list(values.shape)}"

    def nested(item: Any) -> str:
        return f"[{', '.join(map(nested, item))}]" if isinstance(item, list) else number(shortest(item, name))

    text = nested(values.tolist()).replace("torch.", "")
    return text if name in ("float32", "int64", "bool", "complex64") else f"{name}({text})"


def describe_call(call: Call, with_shapes: bool = False) -> str:
    """Tensors appear by their names, or with their shapes. Defaults and `out=` arguments are left out."""

    def spelt(slot: tuple[int, int], value: Any) -> str:
        if type(value) is TensorSpec:
            return f"{value.dtype}{list(value.shape)}" if with_shapes else call.label(slot)
        if type(value) is tuple:
            return f"[{', '.join(spelt((slot[0], n), item) for n, item in enumerate(value))}]"
        return argument(value, "device")

    arguments = []
    for position, parameter, value in call.named():
        if not (parameter.is_default(value) or is_out(call, (position, -1))):
            text = spelt((position, -1), value)
            arguments.append(text if text == parameter.name else f"{parameter.name}={text}")
    return f"{call.op}({', '.join(arguments)})"
