"""All the evidence about one operator, indexed by rule."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchparity.sharding import conditions
from torchparity.sharding.conditions import NO_INFINITY, NO_NAN, Condition
from torchparity.sharding.examination import Evidence, Survivors, applies
from torchparity.sharding.notation import PARTIALS, REPLICATED, Placements, Rule, sharded_dim
from torchparity.sharding.simulation import inputs_of

_MOST_PROPOSALS = 4


class Row(NamedTuple):
    """One sample on one number of ranks, with one sort of values."""

    evidence: Evidence
    # Which fact about values it breaks, if any.
    broken: str | None


class RuleRows(NamedTuple):
    """Sets of rows for one rule, as bit masks."""

    held: int
    failed: int
    registered: int
    # The rows of `held` that are not trivial: no dimension or shard is tiny, and the result depends on the values.
    informative: int


class EvidenceTable:
    def __init__(self) -> None:
        self.evidence: list[Evidence] = []
        # For each rule, the informative rows in which it held while its inputs had no rule.
        self.proposals: dict[Rule, int] = defaultdict(int)
        self._rows: list[Row] = []
        self._facts: dict[str, int] = defaultdict(int)
        self._shard_facts: dict[Placements, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        # The rows in which these inputs were tried, by their number.
        self._tried: dict[Placements, list[int]] = defaultdict(list)
        self._informative: dict[Placements, int] = defaultdict(int)

    @property
    def size(self) -> int:
        return len(self._rows)

    def add(self, evidence: Evidence) -> None:
        self.evidence.append(evidence)
        call, inputs = evidence.call, inputs_of(evidence.call)
        facts = conditions.facts_of_call(call, inputs)
        shapes = [tensor.shape for _, tensor in inputs]
        largest = max((tensor for _, tensor in inputs), key=lambda tensor: tensor.numel)
        is_nontrivial = evidence.varied and 1 not in largest.shape and not any(0 in shape for shape in shapes)
        shard_facts = {p: conditions.facts_of_shards(call, inputs, p, evidence.ranks) for p in evidence.survivors[None]}
        for broken, table in evidence.survivors.items():
            number, bit = len(self._rows), 1 << len(self._rows)
            self._rows.append(Row(evidence, broken))
            for fact in (*facts, *(fact for fact in (NO_NAN, NO_INFINITY) if fact != broken)):
                self._facts[fact] |= bit
            for placements in table:
                self._tried[placements].append(number)
                about_shards = shard_facts[placements]
                for fact in about_shards:
                    self._shard_facts[placements][fact] |= bit
                if is_nontrivial and (not about_shards or "no empty shard" in about_shards):
                    self._informative[placements] |= bit
                    self._propose(evidence, placements, table[placements], bit)

    def rows(self, mask: int) -> Iterator[Row]:
        return (row for number, row in enumerate(self._rows) if mask >> number & 1)

    def registered(self) -> list[Rule]:
        return sorted({rule for evidence in self.evidence for rule in evidence.registered})

    def rows_of(self, rule: Rule) -> RuleRows:
        held = failed = registered = 0
        for number in self._tried.get(rule.inputs, ()):
            evidence, broken = self._rows[number]
            is_registered = rule in evidence.registered
            if is_registered or applies(rule.outputs, evidence.output_ranks):
                if all(map(frozenset.__contains__, evidence.survivors[broken][rule.inputs], rule.outputs)):
                    held |= 1 << number
                else:
                    failed |= 1 << number
                registered |= is_registered << number
        return RuleRows(held, failed, registered, held & self._informative[rule.inputs])

    def facts(self, inputs: Placements) -> dict[str, int]:
        shards = self._shard_facts[inputs]
        return dict(sorted((self._facts | shards).items(), key=lambda item: conditions.precedence(item[0])))

    def satisfying(self, inputs: Placements, condition: Condition) -> int:
        mask = -1
        for fact in condition:
            mask &= self._facts.get(fact, 0) | self._shard_facts[inputs].get(fact, 0)
        return mask

    def _propose(self, evidence: Evidence, inputs: Placements, survivors: Survivors, bit: int) -> None:
        is_new = all(survivors) and all(rule.inputs != inputs for rule in evidence.registered)
        if is_new and not _places_an_ignored_input(evidence, inputs):
            choices = map(_best, survivors, evidence.boolean_outputs)
            for outputs in itertools.islice(itertools.product(*choices), _MOST_PROPOSALS):
                if all(outputs[output] == inputs[n] for output, n in evidence.in_place if output < len(outputs)):
                    self.proposals[Rule(inputs, outputs)] |= bit


def _places_an_ignored_input(evidence: Evidence, inputs: Placements) -> bool:
    """An input that the results don't depend on may have any placement, which would multiply every other rule."""
    placed = [n for n, placement in enumerate(inputs) if placement != REPLICATED]
    for n in placed if len(placed) > 1 else ():
        alone = tuple(placement if position == n else REPLICATED for position, placement in enumerate(inputs))
        if (survivors := evidence.survivors[None].get(alone)) and all(REPLICATED in each for each in survivors):
            return True
    return False


def _best(placements: frozenset[str], is_boolean: bool) -> list[str]:
    """The placements worth suggesting. A replicated result is trivially also the mean and extreme of its copies."""
    if REPLICATED in placements:
        return [REPLICATED]
    return sorted(p for p in placements if sharded_dim(p) is not None or (p in PARTIALS and not is_boolean))
