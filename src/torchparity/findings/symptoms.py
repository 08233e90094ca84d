"""What is wrong with a failing call, in words that the same fault would have in another operator."""

import math
import re
import textwrap

from torchparity.calls import roles
from torchparity.calls.build import build_tensor
from torchparity.calls.dtypes import DTYPES
from torchparity.findings.grouping import Group
from torchparity.findings.oracle import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.contents import contents_of

# A bare `AssertionError` has fewer.
_FEWEST_WORDS, _LONGEST = 3, 90
# What differs between calls in an error: names of functions, quoted text, shapes, dtypes and numbers.
_PARTICULARS = re.compile(
    r"""[\w.]+\(\):?|(?<!\w)'[^']*'|"[^"]*"|[\[(][^\])]*[\])]|\baten(::|\.)[\w.]+|(?<![a-z\d])-?\d[\w.+-]*"""
    r"|(torch\.|c10::)?\b(u?int\d+(_t)?|b?float\d+|complex\d+|Float|Double|Half|BFloat16|Long|Int|Short|Byte|Char|Bool)\b"
)
# For a call that only the CPU refuses: the first of these traits that it needs says which check is missing.
_MISSING_CHECKS = {
    "index dtype": "takes any dtype for an index",
    "mixed dtypes": "takes mixed dtypes",
    "empty": "takes an empty tensor",
}
_MOST_ULPS_SHOWN = 1000


def symptom_of(group: Group) -> str:
    """Empty if only the trigger could tell this fault from another."""
    trial, traits = group.example.trial, group.trigger.traits
    kind, severity = trial.difference.kind, trial.difference.severity
    if kind == "raises":
        return _without_particulars(trial.actual.message.partition("\n")[0], trial)
    if kind == "crash":
        return _without_particulars(trial.actual.log.rpartition("\n")[2], trial)
    if kind == "accepts" and severity == "warning":
        return _missing_check(group)
    if kind == "stride":
        layout = next((name for name in ("permuted", "non-contiguous") if name in traits), "contiguous")
        return f"other strides for a {layout} input" if severity == "warning" else ""
    if kind == "alias":
        return "a view for a new tensor" if trial.difference.expected == "a new tensor" else ""
    if kind == "value":
        return trial.difference.cause if severity == "warning" else _wrong_value(trial)
    return ""


def _without_particulars(message: str, trial: Trial) -> str:
    words = _PARTICULARS.sub("…", message.replace(trial.call.op, "…"))
    words = re.sub(rf"\b{re.escape(trial.call.signature.family)}_?\b", "…", words) if not trial.call.callee else words
    is_telling = len(re.findall(r"[A-Za-z]{2,}", words)) >= _FEWEST_WORDS
    return textwrap.shorten(words.partition(". ")[0].rstrip("."), _LONGEST, placeholder=" …") if is_telling else ""


def _missing_check(group: Group) -> str:
    traits, call = group.trigger.traits, group.example.trial.call
    if known := next((words for trait, words in _MISSING_CHECKS.items() if trait in traits), None):
        return known
    if len({tensor.dtype for _, tensor in roles.with_role(call, roles.Role.DATA, roles.Role.OUT)}) > 1:
        return _MISSING_CHECKS["mixed dtypes"]
    if group.trigger.passing and "float32" not in group.trigger.failing:
        return "takes a dtype that the CPU refuses"
    if {"different shapes", "0-d"} & group.profile.traits or any(trait.startswith("rank ") for trait in traits):
        return "takes shapes that the CPU refuses"
    return "takes arguments that the CPU refuses"


def _elements(trial: Trial) -> tuple[complex, complex, str] | None:
    """The first wrong element on the CPU and on the target, and its dtype."""
    place, position = trial.difference.place, trial.difference.position
    want = place and snapshot_at(trial.expected, place)
    if trial.difference.kind != "value" or not (place and want) or position is None:
        return None
    span = slice(position, position + 1)
    answers = (snapshot_at(answer, place) for answer in (trial.actual, *trial.actual.others))
    got = next((got for got in answers if got and got.shape == want.shape and got.raw(span) != want.raw(span)), None)
    return (want.flat(span).item(), got.flat(span).item(), want.dtype) if got else None


def _is_unwritten(trial: Trial) -> bool:
    call, place = trial.call, trial.difference.place
    wrong = snapshot_at(trial.actual, place) if place else None
    written = ((n, spec) for n, (slot, spec) in enumerate(call.tensors()) if call.parameter(slot).written)
    for number, spec in written:
        ours, theirs = (side.inputs[number] if side.inputs else None for side in (trial.expected, trial.actual))
        if ours and theirs and wrong and ours.data != theirs.data == wrong.data == contents_of(build_tensor(spec)):
            return True
    return False


def _wrong_value(trial: Trial) -> str:
    if _is_unwritten(trial):
        return "leaves its output unwritten"
    expected, actual, _ = _elements(trial) or (0, 0, "")
    if math.isfinite(abs(expected)) != math.isfinite(abs(actual)):
        return "NaN or infinity for a number" if math.isfinite(abs(expected)) else "a number for NaN or infinity"
    return ""


def off_by(trial: Trial) -> str:
    """Such as "2.4e-07 (13 ULPs)" or "0.5 (25%)". Of a private value, only the relative error."""
    if (elements := _elements(trial)) is None:
        return ""
    expected, actual, dtype = elements
    facts, error, size = DTYPES[dtype], abs(actual - expected), abs(expected)
    if not 0 < error < math.inf or facts.kind == "bool":
        return ""
    ulps = error / (facts.eps * 2.0 ** (math.frexp(max(size, facts.tiny))[1] - 1)) if facts.eps else math.inf
    if size and ulps < _MOST_ULPS_SHOWN and error < size / 10:
        relative = f"{ulps:.0f} ULPs"
    else:
        relative = "" if not size or error > 100 * size else f"{float(f'{100 * error / size:.2g}'):g}%"
    if trial.call.private:
        return relative
    rounded = f"{error:,.0f}" if 10 <= error < 1e6 else f"{error:.2g}"
    absolute = rounded if facts.eps else f"{error:,}"
    return f"{absolute} ({relative})" if relative and facts.eps else absolute
