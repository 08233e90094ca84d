"""Validating one operator's rules: choosing samples and giving verdicts. Every kernel runs in a worker process."""

import cmath
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from torchparity.calls.call import Call
from torchparity.errors import TorchparityError
from torchparity.judge.observation import Observation
from torchparity.sharding import conditions
from torchparity.sharding.conditions import Condition
from torchparity.sharding.counterexample import describe_call, explain
from torchparity.sharding.evidence_table import EvidenceTable
from torchparity.sharding.examination import Evidence, Failure, Request, describe_operator, examine, is_pointwise
from torchparity.sharding.notation import REPLICATED, Placements, Rule
from torchparity.sharding.results import Counterexample, Method, OperatorResult, Options, RuleResult, Verdict
from torchparity.sharding.samples import Sampler, structure_of
from torchparity.sharding.simulation import Invalid, Refused
from torchparity.workers.sandbox import Sandbox

# Each argument is another way for samples to differ. Pointwise operators are all alike.
_SAMPLES_PER_ARGUMENT, _SAMPLES, _POINTWISE_SAMPLES = 16, 80, 28
# How many of them are searched for missing rules.
_SEARCHED = 48
# A look-up through a decomposition takes ten times as long as testing a sample does.
_DECOMPOSED_SAMPLES = 48
# By a condition's number of facts, how many rows it must survive that played no part in choosing it. A longer one is
# likelier to fit by chance.
_FRESH_ROWS = (12, 12, 36, 72)
_ROUNDS = 4
_MOST_BASES = 6
# Each costs several new workers, or a long wait.
_MOST_CRASHES = 8

Answer = list[Evidence] | Refused | Observation


class _Hypothesis(NamedTuple):
    rule: Rule
    # Whether it is about where an incorrect rule holds, as opposed to a missing one.
    is_registered: bool


class _Claim(NamedTuple):
    condition: Condition
    # The size of the table when the condition was chosen.
    since: int


class Validation:
    def __init__(self, op: str, seeds: list[Call], options: Options, worker: Sandbox) -> None:
        self._op, self._seeds, self._options, self._worker = op, seeds, options, worker
        self._result: OperatorResult = ask(worker, describe_operator, op)
        self._table = EvidenceTable()
        self._rng = Random(f"{op} {options.seed}")
        self._roots: list[Call] = []
        self._crashes = 0
        self._refusal = "its samples are too large"

    def run(self) -> OperatorResult:
        started, result = time.monotonic(), self._result
        if result.has_handler:  # which may well cover what the rules lack
            self._options = replace(self._options, incorrect_only=True)
        if not result.not_compared and not self._seeds:
            result.not_compared = "there is no sample of it; `torchparity.add_sample` in an --import file gives one"
        if not result.not_compared:
            self._sampler = Sampler(self._op, self._seeds, self._options)
            self._test_samples()
            self._give_verdicts(self._find_conditions())
            result.not_compared = self._why_not_compared()
        result.seconds = time.monotonic() - started
        return result

    def _why_not_compared(self) -> str | None:
        result = self._result
        if result.method is None:
            return "DTensor has no sharding rule for it"
        if not result.samples:
            return result.skipped.most_common(1)[0][0] if result.skipped else f"no sample is valid: {self._refusal}"
        if any(rule.verdict != "missing" for rule in result.rules):
            return None
        if result.untested_rules:
            return "its rules use placements that cannot be simulated"
        return "DTensor has no sharding rule for it but to replicate everything"

    def _test_samples(self) -> None:
        """Test the registered rules on every sample, and look for others on the first ones."""
        most = self._options.max_samples or self._usual_samples()
        seeds = iter(self._sampler.seeds())
        # Every seed of the user's is tested. PyTorch's many similar ones leave room for variations.
        is_given = self._options.calls or not self._op.startswith("aten.")
        self._sample(seeds, most if self._options.max_samples else 1000 if is_given else most // 3)
        if not self._roots and not self._options.dtypes:  # a seed made from a sibling's may have a dtype it refuses
            self._sample(self._sampler.seeds(("int64", "float64")), max(most // 3, 1))
        if self._roots:
            wanted = most if self._options.max_samples else max(most, len(self._roots) + most // 2)
            self._sample(itertools.islice(self._sampler.variants(list(self._roots)), 8 * most), wanted)

    def _usual_samples(self) -> int:
        if is_pointwise(self._seeds[0]):
            return _POINTWISE_SAMPLES
        arguments = sum(not parameter.is_out for parameter in self._seeds[0].signature.parameters)
        most = _DECOMPOSED_SAMPLES if self._result.method is Method.DECOMPOSITION else _SAMPLES
        return min(_SAMPLES_PER_ARGUMENT * (arguments + 1), most)

    def _sample(self, drafts: Iterable[Call], wanted: int) -> None:
        drafts = iter(drafts)
        while batch := list(itertools.islice(drafts, max(wanted - len(self._roots), 0))):
            room = 0 if self._options.incorrect_only else _SEARCHED - len(self._roots)
            requests = [self._request(root, search=number < room) for number, root in enumerate(batch)]
            for request, answer in zip(requests, self._worker.run(requests, examine)):
                if isinstance(answer, Observation):
                    answer = self._isolate_crash(request, answer)
                if self._add_answer(answer):
                    self._roots.append(request.root)
                    self._result.samples += 1
            if self._result.skipped.total() > 3 * wanted or self._crashes > _MOST_CRASHES:
                return

    def _isolate_crash(self, request: Request, crash: Observation) -> Answer:
        """Finds out why the worker died or hung. A rule is at fault only if the whole call runs and its ranks don't."""
        if request.search and not isinstance(answer := self._examine(request._replace(search=False)), Observation):
            return answer  # shapes that don't match can kill a kernel, and the search tries many
        self._crashes += 1
        found = crash if self._crashes > _MOST_CRASHES else self._examine(request._replace(search=False, dry=True))
        for evidence in found if isinstance(found, list) else ():
            options, table = replace(request.options, world_sizes=(evidence.ranks,)), evidence.survivors[None]
            for inputs in list(table):
                alone = self._examine(request._replace(options=options, search=False, focus=frozenset({(inputs, ())})))
                if isinstance(alone, Observation):
                    table[inputs] = (frozenset(),) * len(table[inputs])
                    failure = Failure(request.root, evidence.ranks, request.seed, True, alone.message)
                    evidence.failures |= {rule: failure for rule in evidence.registered if rule.inputs == inputs}
                elif isinstance(alone, list) and inputs in alone[0].survivors[None]:
                    table[inputs] = alone[0].survivors[None][inputs]
                    evidence.failures |= alone[0].failures
                else:
                    del table[inputs]
        return found

    def _examine(self, request: Request) -> Answer:
        answer: Answer = self._worker.run([request], examine)[0]
        return answer

    def _request(self, root: Call, **details: Any) -> Request:
        return Request(self._op, root, self._options, self._rng.getrandbits(24), **details)

    def _add_answer(self, answer: Answer) -> bool:
        if isinstance(answer, Observation):
            ending = ": ".join([answer.message, *answer.log.splitlines()[-1:]])
            self._result.skipped[f"the process that ran it {ending}"] += 1
        elif isinstance(answer, Invalid):
            self._refusal = str(answer)
        elif isinstance(answer, Refused):
            self._result.skipped[str(answer)] += 1
        else:
            for evidence in answer:
                self._table.add(evidence)
            return bool(answer)
        return False

    def _find_conditions(self) -> dict[_Hypothesis, Condition]:
        """Choose each rule's widest condition, try to refute it on new samples, and choose again where that worked."""
        table = self._table
        failing = {rule for evidence in table.evidence for rule in evidence.failures}
        hypotheses = [_Hypothesis(rule, True) for rule in sorted(failing)]
        if not self._options.incorrect_only:
            hypotheses += [_Hypothesis(rule, False) for rule in sorted(table.proposals)]
        claims: dict[_Hypothesis, _Claim] = {}
        for turn in range(_ROUNDS):
            unconfirmed = {}
            for hypothesis in hypotheses:
                condition = self._widest(hypothesis)
                if condition is None:
                    claims.pop(hypothesis, None)
                    continue
                if hypothesis not in claims or claims[hypothesis].condition != condition:
                    is_last = turn == _ROUNDS - 1 and hypothesis in claims
                    if not (is_last and self._is_confirmed(hypothesis, claims[hypothesis])):
                        claims[hypothesis] = _Claim(condition, len(table.rows))
                claim = claims[hypothesis]
                if not self._is_confirmed(hypothesis, claim) and self._is_the_cause(hypothesis, claim):
                    unconfirmed[hypothesis] = claims[hypothesis].condition
            if not unconfirmed:
                break
            self._try_to_refute(unconfirmed)
        return {each: claim.condition for each, claim in claims.items() if self._is_confirmed(each, claim)}

    def _rows_for(self, hypothesis: _Hypothesis) -> tuple[int, int, int]:
        """The rows that speak against it, those that it is meant for, and all in which the rule held."""
        rule_rows = self._table.rows_of(hypothesis.rule)
        if hypothesis.is_registered:
            return rule_rows.failed & rule_rows.registered, rule_rows.informative & rule_rows.registered, rule_rows.held
        return rule_rows.failed, self._table.proposals[hypothesis.rule], rule_rows.held

    def _widest(self, hypothesis: _Hypothesis) -> Condition | None:
        rule = hypothesis.rule
        against, wanted, held = self._rows_for(hypothesis)
        if not wanted or (against and set(rule.outputs) == {REPLICATED} and not hypothesis.is_registered):
            return None  # an input that is sometimes ignored is no reason for a rule
        return conditions.widest(self._table.facts(rule.inputs), against, wanted, held)

    def _is_confirmed(self, hypothesis: _Hypothesis, claim: _Claim) -> bool:
        against, wanted, held = self._rows_for(hypothesis)
        satisfying = self._table.satisfying(hypothesis.rule.inputs, claim.condition)
        fresh = (held & satisfying) >> claim.since
        is_tested = fresh.bit_count() >= _FRESH_ROWS[len(claim.condition)]
        is_unrefuted = not against & satisfying and bool(wanted & satisfying)
        return is_unrefuted and is_tested and self._is_the_cause(hypothesis, claim)

    def _is_the_cause(self, hypothesis: _Hypothesis, claim: _Claim) -> bool:
        """Undoing any one fact must break the rule, or the fact only happened to go with whatever makes it hold."""
        inputs, rule_rows = hypothesis.rule.inputs, self._table.rows_of(hypothesis.rule)
        for fact in set(claim.condition) - {conditions.NO_NAN, conditions.NO_INFINITY}:
            others = tuple(other for other in claim.condition if other != fact)
            undone = (self._table.satisfying(inputs, others) & ~self._table.satisfying(inputs, (fact,))) >> claim.since
            held, failed = (undone & rows >> claim.since for rows in (rule_rows.informative, rule_rows.failed))
            if held.bit_count() > failed.bit_count():
                return False
        return True

    def _try_to_refute(self, unconfirmed: dict[_Hypothesis, Condition]) -> None:
        """Try each hypothesis on samples that haven't seen its input placements, and near those on which it held."""
        table = self._table
        focus = frozenset((hypothesis.rule.inputs, condition) for hypothesis, condition in unconfirmed.items())
        tried: dict[Any, set[Placements]] = {}
        for evidence in table.evidence:
            tried.setdefault(structure_of(evidence.root), set()).update(evidence.survivors[None])
        requests = []
        for root in self._roots:
            seen = tried[structure_of(root)]
            if unseen := frozenset(entry for entry in focus if entry[0] not in seen):
                requests.append(self._request(root, focus=unseen))
        for base, entries in self._bases(unconfirmed):
            requests += [self._request(root, focus=entries) for root in self._sampler.neighbours(base)]
        for answer in self._worker.run(requests, examine):
            if not isinstance(answer, Refused):
                self._add_answer(answer)

    def _bases(self, unconfirmed: dict[_Hypothesis, Condition]) -> list[tuple[Call, frozenset[Any]]]:
        """A few samples to vary, chosen so that each hypothesis held on one of them."""
        roots: dict[int, Call] = {}
        support: dict[int, set[tuple[Placements, Condition]]] = {}
        for hypothesis, condition in unconfirmed.items():
            inputs = hypothesis.rule.inputs
            _, wanted, _ = self._rows_for(hypothesis)
            for evidence in self._table.evidence_in(wanted & self._table.satisfying(inputs, condition)):
                roots[id(evidence.root)] = evidence.root
                support.setdefault(id(evidence.root), set()).add((inputs, condition))
        left = set().union(*support.values())
        keys = list(support)
        self._rng.shuffle(keys)
        bases: list[tuple[Call, frozenset[Any]]] = []
        while left and len(bases) < _MOST_BASES:
            key = max(keys, key=lambda key: len(support[key] & left))
            bases.append((roots[key], frozenset(support[key] & left)))
            left -= support[key]
        return bases

    def _give_verdicts(self, found_conditions: dict[_Hypothesis, Condition]) -> None:
        table, result = self._table, self._result
        if any(evidence.failures for evidence in table.evidence):
            self._worker.refresh()  # a failure counts only if it comes back in a process that ran no odd shapes
        for rule in sorted({rule for evidence in table.evidence for rule in evidence.registered}):
            rule_rows = table.rows_of(rule)
            failures = [evidence.failures[rule] for evidence in table.evidence if rule in evidence.failures]
            if not failures and rule_rows.held & rule_rows.registered:
                self._add(rule, "correct", rule_rows.held & rule_rows.registered)
            elif failures and (counterexample := self._counterexample(rule, failures)):
                condition = found_conditions.get(_Hypothesis(rule, True), ())
                failed = rule_rows.failed & rule_rows.registered
                self._add(rule, "incorrect", failed, condition).counterexample = counterexample
            elif failures or not rule.can_be_simulated:
                result.untested_rules.append(str(rule))
        for hypothesis, condition in found_conditions.items():
            if not hypothesis.is_registered:
                rows = self._rows_for(hypothesis)[2] & table.satisfying(hypothesis.rule.inputs, condition)
                self._add(hypothesis.rule, "missing", rows, condition)

    def _counterexample(self, rule: Rule, failures: list[Failure]) -> Counterexample | None:
        """A counterexample from the plainest failure: wrong numbers, on few ranks, without empty tensors or NaN."""

        def unusualness(failure: Failure) -> tuple[Any, ...]:
            tensors = [tensor for _, tensor in failure.root.tensors()]
            is_finite = all(cmath.isfinite(value) for tensor in tensors for value in tensor.values)
            shortest = min((size for tensor in tensors for size in tensor.shape), default=0)
            is_short = shortest < failure.ranks and not failure.raised
            return bool(failure.death), failure.raised, not is_finite, is_short, failure.ranks, failure.root.numel

        for failure in sorted(failures, key=unusualness)[:3]:
            (found,) = self._worker.run([failure], partial(explain, self._op, rule, self._options))
            if isinstance(found, Counterexample):
                return found
        return None

    def _add(self, rule: Rule, verdict: Verdict, rows: int, condition: Condition = ()) -> RuleResult:
        evidence = self._table.evidence_in(rows)
        calls = list({structure_of(each.call): each.call for each in evidence}.values())
        shown = 0 if verdict == "correct" else len(calls) if self._options.repros < 0 else self._options.repros
        world_sizes, spelt = (
            sorted({each.ranks for each in evidence}),
            " and ".join(fact.text for fact in condition) or None,
        )
        repros = [describe_call(call, with_shapes=True) for call in calls[:shown]]
        result = RuleResult(self._op, str(rule), verdict, spelt, world_sizes, len(calls), None, repros)
        self._result.rules.append(result)
        return result


def ask(worker: Sandbox, function: Callable[[Any], Any], item: Any = None) -> Any:
    """Runs `function(item)` in the worker. It must run no kernel, since a crash here ends the whole run."""
    (answer,) = worker.run([item], function)
    if isinstance(answer, Observation):
        raise TorchparityError(f"The worker {answer.message} in {function.__name__}.\n{answer.log}".strip())
    return answer
