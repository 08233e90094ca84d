"""All the evidence about one operator, indexed by rule.

A row is one sample on one number of ranks, with ordinary values, NaN or infinity. Sets of rows are bit masks.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from torchparity.sharding.conditions import (
    NO_EMPTY_SHARD,
    NO_INFINITY,
    NO_NAN,
    Condition,
    Fact,
    facts_of_call,
    facts_of_shards,
)
from torchparity.sharding.examination import Evidence
from torchparity.sharding.notation import PARTIALS, REPLICATED, Placements, Rule, Survivors, applies, sharded_dim
from torchparity.sharding.simulation import inputs_of

_MOST_PROPOSALS = 4


class RuleRows(NamedTuple):
    """Sets of rows for one rule."""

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
        self.rows: list[tuple[Evidence, dict[Placements, Survivors]]] = []
        self._facts: dict[Fact, int] = defaultdict(int)
        self._shard_facts: dict[Placements, dict[Fact, int]] = defaultdict(lambda: defaultdict(int))
        # The rows in which these inputs were tried, by their number.
        self._tried: dict[Placements, list[int]] = defaultdict(list)
        self._informative: dict[Placements, int] = defaultdict(int)

    def add(self, evidence: Evidence) -> None:
        self.evidence.append(evidence)
        inputs = [tensor for _, tensor in inputs_of(evidence.call)]
        largest = max(inputs, key=lambda tensor: tensor.numel)
        is_nontrivial = evidence.varied and 1 not in largest.shape and all(tensor.numel for tensor in inputs)
        facts = {NO_NAN, NO_INFINITY, *facts_of_call(evidence.call)}
        shard_facts = {p: facts_of_shards(evidence.call, p, evidence.ranks) for p in evidence.survivors[None]}
        for broken, table in evidence.survivors.items():
            number, bit = len(self.rows), 1 << len(self.rows)
            self.rows.append((evidence, table))
            for fact in facts - {broken}:
                self._facts[fact] |= bit
            for placements in table:
                self._tried[placements].append(number)
                about_shards = shard_facts[placements]
                for fact in about_shards:
                    self._shard_facts[placements][fact] |= bit
                if is_nontrivial and (not about_shards or NO_EMPTY_SHARD in about_shards):
                    self._informative[placements] |= bit
                    self._propose(evidence, placements, table[placements], bit)

    def evidence_in(self, mask: int) -> list[Evidence]:
        return [evidence for number, (evidence, _) in enumerate(self.rows) if mask >> number & 1]

    def rows_of(self, rule: Rule) -> RuleRows:
        held = failed = registered = 0
        for number in self._tried.get(rule.inputs, ()):
            evidence, table = self.rows[number]
            is_registered = rule in evidence.registered
            if is_registered or applies(rule.outputs, evidence.output_ranks):
                if rule.is_among(table[rule.inputs]):
                    held |= 1 << number
                else:
                    failed |= 1 << number
                registered |= is_registered << number
        return RuleRows(held, failed, registered, held & self._informative[rule.inputs])

    def facts(self, inputs: Placements) -> dict[Fact, int]:
        return dict(sorted((self._facts | self._shard_facts[inputs]).items()))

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
                if all(outputs[output] == inputs[n] for output, n in evidence.in_place):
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
