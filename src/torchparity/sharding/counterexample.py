"""In a worker: shrink a rule's failure, and write it out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.calls import elements
from torchparity.calls.call import Call
from torchparity.calls.literals import argument, number, shortest
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings import simplifications
from torchparity.findings.search import Pass, minimize
from torchparity.planning.derivation import lacks_forward
from torchparity.sharding.examination import Failure, call_from, first_trial, with_other_gradients
from torchparity.sharding.notation import Placements, Rule, applies, is_partial, sharded_dim
from torchparity.sharding.registry import Lookup, LookupFailed
from torchparity.sharding.results import Counterexample, Method, Options, RankView
from torchparity.sharding.samples import structure_of
from torchparity.sharding.simulation import Fit, Outcome, Refused, Trial, describe_error, inputs_of, is_out
from torchparity.sharding.splitting import Array, reduced, to_array

# A look-up through a decomposition costs as much as thirty attempts.
_MOST_ATTEMPTS, _DECOMPOSITION_COST = 1000, 30
_MOST_SHOWN = 64


class _Witness(NamedTuple):
    """A run of the ranks that shows a rule to be wrong."""

    root: Call
    trial: Trial
    outcome: Outcome
    # One for each result.
    placements: Placements
    # The first result that is wrong, unless a rank raised.
    wrong: int | None

    @property
    def is_misshapen(self) -> bool:
        wrong = self.wrong
        return wrong is not None and self.trial.fit(self.outcome, wrong, self.placements[wrong]) is Fit.MISSHAPEN

    @property
    def oddness(self) -> tuple[bool, bool, bool]:
        """Shrinking must not trade a wrong number for an error or an empty shard, which could be another fault."""
        has_empty = any(not tensor.numel() for tensors in self.outcome.inputs for tensor in tensors)
        return self.wrong is None, self.is_misshapen, has_empty


@np.errstate(all="ignore")
def explain(op: str, rule: Rule, options: Options, failure: Failure) -> Counterexample | None:
    """None if the failure doesn't come back."""
    device = torch.device(options.device)
    if failure.death:  # no rank can be run, and so nothing is shrunk
        trial = first_trial(call_from(op, failure.root), device)
        parts = trial.split(rule.inputs, failure.ranks, failure.seed) or []
        return _inputs_only(trial, parts, f"a rank is lost: {failure.death}")
    attempt = _Reproducer(op, rule, failure, device).attempt
    if (first := attempt(failure.root, traced=True) or attempt(failure.root, traced=False)) is None:
        return None
    best = first

    def accept(candidate: Call, _: object) -> bool:
        nonlocal best
        if (found := attempt(candidate, traced=True)) and found.oddness <= best.oddness:
            best = found
        return best is found

    passes: list[Pass] = [simplifications.shapes, simplifications.arguments, simplifications.values]
    if not lacks_forward(best.root):
        minimize(best.root, passes if options.dtypes else [_plainer_dtypes, *passes], accept)
    return _describe(best)


class _Reproducer:
    """Tries one rule on calls like that of its failure, a limited number of times."""

    def __init__(self, op: str, rule: Rule, failure: Failure, device: torch.device) -> None:
        self._op, self._rule, self._failure, self._device = op, rule, failure, device
        self._lookups: dict[Any, Lookup | None] = {}
        self._attempts = 0

    def attempt(self, root: Call, traced: bool) -> _Witness | None:
        """`traced` keeps a backward call's incoming gradients as they were traced."""
        if self._attempts > _MOST_ATTEMPTS:
            return None
        self._attempts += 1
        rule, ranks, seed = self._rule, self._failure.ranks, self._failure.seed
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
                return _Witness(root, trial, outcome, placements, None)
            for result, placement in enumerate(placements):
                if outcome and not trial.holds(outcome, result, placement, thorough=True):
                    return _Witness(root, trial, outcome, placements, result)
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
            if lookup.method is Method.DECOMPOSITION:
                self._attempts += _DECOMPOSITION_COST
            self._lookups[key] = lookup if self._rule in lookup.rules else None
        return self._lookups[key]


def _plainer_dtypes(call: Call) -> Iterator[Call]:
    """No step brings in a narrow dtype, whose overflow would be another fault."""
    allowed = call.dtypes | {"float32", "int64"}
    return (candidate for candidate in simplifications.dtypes(call) if candidate.dtypes <= allowed)


def _inputs_only(trial: Trial, parts: list[tuple[torch.Tensor, ...]], problem: str) -> Counterexample:
    """A counterexample without the ranks' results."""

    def named(tensors: Sequence[torch.Tensor]) -> dict[str, str]:
        labels = (trial.call.label(slot) for slot, _ in inputs_of(trial.call))
        return {label: _source(to_array(tensor), tensor.dtype) for label, tensor in zip(labels, tensors)}

    views = [RankView(named(tensors), []) for tensors in parts]
    expected = [_source(values, result.dtype) for values, result in zip(trial.expected, trial.results)]
    return Counterexample(len(parts), problem, describe_call(trial.call), named(trial.inputs), views, [], expected)


def _describe(witness: _Witness) -> Counterexample:
    _, trial, outcome, placements, wrong = witness
    example = _inputs_only(trial, outcome.inputs, f"rank {len(outcome.results)} raises")
    dtypes = [result.dtype for result in trial.results]
    for view, results in zip(example.ranks, outcome.results):
        view.outputs = list(map(_source, results, dtypes))
    if outcome.error:
        example.ranks[len(outcome.results)].error = describe_error(outcome.error)
    elif wrong is not None:
        for placement, dtype, parts in zip(placements, dtypes, zip(*outcome.results)):
            whole = _combined(list(parts), placement)
            example.combined.append(None if whole is None else _source(whole, dtype))
        names = [f"output {n}" if trial.output_count > 1 else "the output" for n in range(trial.output_count)]
        names += [f"{list(example.inputs)[position]}, which is written," for position in trial.kept]
        fault = "the wrong shape" if witness.is_misshapen else "wrong values"
        example.problem = f"{names[wrong]} has {fault} for {placements[wrong]}"
    return example


def _combined(parts: list[Array], placement: str) -> Array | None:
    try:
        if is_partial(placement):
            return reduced(placement, parts) if len({part.shape for part in parts}) == 1 else None
        if (dim := sharded_dim(placement)) is not None:
            return np.concatenate(parts, dim)
    except (ValueError, TypeError):
        return None
    alike = all(part.shape == parts[0].shape and part.tobytes() == parts[0].tobytes() for part in parts)
    return parts[0] if alike else None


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
