"""Choosing a rule for each dimension of the mesh. All ranks choose alike, as only global facts count."""

import math
from collections.abc import Hashable

from torch.distributed.tensor import Placement, Replicate

from torchparity.sharding.rules.rule import LINEAR, Arguments, Rule, Rules, applicable, with_operands
from torchparity.sharding.rules.torch_internals import Spec, is_strided, shard_like

REPLICATED = Rule({}, ())
_REMEMBERED = 1024


class Chooser:
    """Chooses one operator's rules, and caches each choice, since choosing costs more than a small kernel."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._choices: dict[Hashable, list[Rule]] = {}

    def choose(self, arguments: Arguments, specs: dict[str, Spec], written: list[Spec]) -> list[Rule]:
        """`written` are the tensors that take the outputs. They keep their placements."""
        described = with_operands(arguments, {key: _facts(spec) for key, spec in specs.items()}).values()
        facts = (*(tuple(value) if type(value) is list else value for value in described), *map(_facts, written))
        try:
            chosen = self._choices.get(facts)
        except TypeError:  # a symbolic size has no hash
            return _choose(applicable(self._rules, arguments), specs, written)
        if chosen is None:
            if len(self._choices) >= _REMEMBERED:
                self._choices.clear()
            chosen = self._choices[facts] = _choose(applicable(self._rules, arguments), specs, written)
        return chosen


def _facts(spec: Spec) -> Hashable:
    """All that a rule may know of a tensor."""
    return spec.placements, spec.shape, spec.tensor_meta and spec.tensor_meta.dtype


def _choose(rules: list[Rule], specs: dict[str, Spec], written: list[Spec]) -> list[Rule]:
    placements = [placement for spec in (*specs.values(), *written) for placement in spec.placements]
    if any(map(is_strided, placements)):
        rules = [rule for rule in rules if rule.kernel is None]  # kernels take a shard to be one run of elements
    kinds = {_kind(placement) for placement in placements if placement.is_partial()}
    rules = [rule for rule in rules if all(kinds <= {_kind(p)} for p in rule.outputs if p.is_partial())]
    return [_cheapest(rules, specs, written, mesh_dim) for mesh_dim in range(next(iter(specs.values())).mesh.ndim)]


def _kind(partial: Placement) -> Placement:
    """The kind of a partial, with sums and averages as one. Only reductions of one kind commute."""
    return LINEAR[0] if partial in LINEAR else partial


def _cheapest(rules: list[Rule], specs: dict[str, Spec], written: list[Spec], mesh_dim: int) -> Rule:
    current = {key: spec.placements[mesh_dim] for key, spec in specs.items()}
    kept = [spec.placements[mesh_dim] for spec in written]
    models = [placement for placement in (*current.values(), *kept) if is_strided(placement)]
    options = rules + [_split_like(model, rule) for model in models for rule in rules]

    def bytes_moved(rule: Rule) -> int:
        wanted = {key: rule.inputs.get(key, Replicate()) for key in specs if key not in rule.unread}
        moved = [specs[key] for key in wanted if not (current[key].is_replicate() or current[key] == wanted[key])]
        return sum(math.prod(spec.shape) * spec.tensor_meta.dtype.itemsize + 1 for spec in moved if spec.tensor_meta)

    # Writing an output must not communicate: a rank that raised over a bad index would strand the others.
    options = [
        rule
        for rule in options
        if all(made == placement or made.is_replicate() for made, placement in zip(rule.outputs, kept))
    ]
    if in_place := [rule for rule in options if kept and not kept[0].is_replicate() and rule.outputs[0] == kept[0]]:
        return min(in_place, key=bytes_moved)
    suggested = [rule for rule in options if any(current[key] == wanted for key, wanted in rule.inputs.items())]
    return min([REPLICATED, *suggested], key=bytes_moved)


def _split_like(model: Placement, rule: Rule) -> Rule:
    """The rule with strided shards like `model` in place of its plain ones."""
    inputs = {key: shard_like(model, placement) for key, placement in rule.inputs.items()}
    return rule._replace(inputs=inputs, outputs=tuple(shard_like(model, placement) for placement in rule.outputs))
