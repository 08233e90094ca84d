"""A finding's trigger and its two results, in words."""

import re
from collections.abc import Sequence

from torchparity.calls.call import Call
from torchparity.calls.dtypes import COMMON, COMPLEXES, DTYPES, FLOATS, INTEGERS
from torchparity.calls.gradients import differentiable
from torchparity.calls.programs.program import Program
from torchparity.calls.programs.source import output_names
from torchparity.calls.source import describe_call
from torchparity.findings.example import Example, Shrunk
from torchparity.findings.grouping import Group
from torchparity.findings.oracle import Trial
from torchparity.planning.traits import is_rank

# A trait that says more makes these redundant.
_IMPLIED = {
    "expanded": "non-contiguous",
    "permuted": "non-contiguous",
    "sharded along dim": "sharded",
    "uneven shards": "sharded",
    "empty shard": "uneven shards",
    "subnormals": "tiny values",
    "negative zero": "zeros",
}
# From this share of the cases on, it says more than the arguments that the others differ in.
_MOST = 0.75
_KINDS = {"float": FLOATS, "integer": INTEGERS, "complex": COMPLEXES}
_NUMBER = re.compile(r"(?<![\w.])[-+]?\d[\d.]*(e[-+]?\d+)?j?")


def describe_trigger(group: Group, judged: int | None = None) -> str:
    """`judged` is how many valid cases the operator had in the failing dtypes, if it had a plan."""
    example = group.example
    parts = [_circumstances(group, judged)]
    if example.shrunk is not Shrunk.NOT_AT_ALL and not example.prelude:
        parts.append(_dtypes(group))
    if example.shrunk is Shrunk.PARTLY:
        parts.append("not fully shrunk")
    if example.needs_dirty_memory:
        parts.append("reads uninitialised memory")
    if example.first_seen:
        parts.append(f"in the run it showed as {example.first_seen.difference.kind}, and its script fails this way")
    if example.frequency and example.frequency.runs > 1:
        parts.append(f"failed {describe_frequency(example)}")
    return "; ".join(filter(None, parts))


def describe_frequency(example: Example) -> str | None:
    return example.frequency and f"{example.frequency.failures} of {example.frequency.runs} runs"


def _circumstances(group: Group, judged: int | None) -> str:
    example = group.example
    if prelude := example.prelude:
        calls = "an earlier call" if len(prelude) == 1 else f"{len(prelude)} earlier calls"
        shown = ", then ".join(dict.fromkeys(map(describe_call, prelude[:2])))
        return f"needs {calls} in the same process: {shown}{', ...' if len(prelude) > 2 else ''}"
    if example.was_seen_once:
        return "seen once, and not again in a new process, so its script may pass"
    if example.shrunk is Shrunk.NOT_AT_ALL:
        return "not shrunk" if example.frequency else "not shrunk: no other finding's trigger covers these calls"
    phrases, is_valid = _phrases(group), example.trial.expected.returned
    share = f"{group.cases:,} of {max(judged, group.cases):,} cases" if judged and is_valid else ""
    if not group.trigger.traits:
        if share and judged and group.cases >= _MOST * judged:
            return "every call" if group.cases >= judged else f"most calls ({share})"
        phrases = list(example.telling) or phrases
    if phrases:
        return f"needs {_listed(phrases)}"
    if not is_valid:
        return "every call that the CPU refuses with this error"
    return f"{share}, which no one argument sets apart" if share else "every similar call that was tried"


def _listed(phrases: Sequence[str], word: str = "and") -> str:
    return ", ".join([*phrases[:-2], f" {word} ".join(phrases[-2:])])


def _dtypes(group: Group) -> str:
    """A word such as "any" stands only for dtypes that were all tried. The CPU refuses the example in the others."""
    example, trigger = group.example, group.trigger
    if not trigger.failing:
        return ""
    failing, passing = {*trigger.failing, *(example.rare_failing or ())}, {*trigger.passing, *example.rare_passing}
    for tried, every in ((DTYPES, "any dtype"), (COMMON, "any common dtype")):
        exceptions = [name for name in tried if name in passing - failing]
        was_tried = (failing | passing).issuperset(COMMON) and (tried is COMMON or example.rare_failing is not None)
        if was_tried and len(exceptions) <= 2:
            return f"{every} but {_listed(exceptions)}" if exceptions else every
    kinds = [word for word, members in _KINDS.items() if failing.issuperset(members)]
    rest = failing.difference(*(_KINDS[word] for word in kinds))
    names = [name for name in COMMON if name in rest] if failing & set(COMMON) else sorted(rest)
    return ", ".join([*([f"any {_listed(kinds, 'or')} dtype"] if kinds else []), *names])


def _phrases(group: Group) -> list[str]:
    """One for each trait that isn't implied by another, with the other parameters in which it matters too."""
    needed = group.example.needed
    redundant = {_IMPLIED[name] for name in needed if name in _IMPLIED} | set([*filter(is_rank, needed)][:-1])
    phrases = []
    for name, phrase in needed.items():
        others = sorted(where for trait, where in group.trigger.located - group.profile.located if trait == name)
        if name not in redundant:
            phrases.append(f"{phrase} (or {', '.join(others)})" if others else phrase)
    # "x sharded" says nothing beside "x sharded on dimension 1".
    return [p for p in dict.fromkeys(phrases) if not any(other.startswith(f"{p} on ") for other in phrases)]


def describe_answers(trial: Trial) -> tuple[str, str]:
    """What the CPU and the target did. Of a private call, without any number that may come from its tensors."""
    difference, call = trial.difference, trial.call
    expected, actual = difference.expected, difference.actual
    if call.private and difference.kind == "value":
        unusual = (word for word in ("nan", "inf") if word in actual and word not in expected)
        expected, actual = "a private value", next(unusual, "another value")
    elif call.private:
        expected = expected if trial.expected.returned else without_numbers(expected)
        actual = actual if trial.actual.returned else without_numbers(actual)
    return expected, actual


def describe_results(trial: Trial) -> tuple[str, str]:
    """The same, and in which of the results."""
    difference, call = trial.difference, trial.call
    expected, actual = describe_answers(trial)
    if (place := difference.place) and difference.kind != "mutation":
        if place.is_input:
            actual += f" in {call.label(call.tensors()[place.number][0])}"
        elif isinstance(call.callee, Program):
            actual += f" in {name_of_result(call, output_names(call.callee), place.number)}"
        elif call.grad and place.number >= (count := len(trial.expected.results) - sum(differentiable(call))):
            actual += f" in {name_of_result(call, [''] * count, place.number)}"
        elif len(trial.expected.results) > 1 + call.grad * sum(differentiable(call)):
            actual += f" in result {place.number}"
    if (difference.kind, difference.severity) == ("value", "warning") and difference.cause:
        actual += f" ({difference.cause})"
    return expected, actual


def name_of_result(call: Call, outputs: Sequence[str], number: int) -> str:
    """Of a program or a model whose outputs have these names. Its gradients follow them."""
    inputs = (call.label(slot) for (slot, _), wanted in zip(call.tensors(), differentiable(call)) if wanted)
    return [*outputs, *(f"the gradient of {name}" for name in inputs)][number]


def without_numbers(message: str) -> str:
    return _NUMBER.sub("#", message)
