"""What a script looks at in a call's results, and the assertion that it makes of that."""

import math
import re
from typing import NamedTuple

from torchparity.calls.source import tensor_names
from torchparity.findings.oracle import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.verdict import Place
from torchparity.judge.wording import unravel

_BY_KIND = {
    "type": "torch.is_tensor({0})",
    "shape": "{0}.shape",
    "dtype": "{0}.dtype",
    "stride": "[stride for stride, size in zip({0}.stride(), {0}.shape) if size > 1]",
}


class Probe(NamedTuple):
    # An expression over `result` and the call's tensors. Its value on the two sides is `expected` and `actual`.
    expression: str
    assertion: str


def probe_for(trial: Trial) -> Probe:
    """For a call that returns on both sides. A private call's tolerance and condition come from its private file."""
    difference, names = trial.difference, tensor_names(trial.call)

    def name(place: Place | None) -> str:
        if place is None:
            return "result"
        return names[place.number] if place.is_input else "result" + _subscripts(trial.expected.structure, place.number)

    subject, condition = name(difference.place), difference.condition or "actual == expected"
    if difference.condition and trial.call.private:
        condition = "eval(private['condition'])"
    assertion = f'assert {condition}, f"expected {{expected}}, got {{actual}}"'
    if difference.probe:
        items = "result" if trial.expected.structure.startswith("(") else "[result]"
        return Probe(difference.probe.format(subject, first=next(iter(names), ""), items=items), assertion)
    if difference.kind == "value":
        return _for_values(trial, subject)
    if difference.kind == "alias":
        shares = f"{subject}.untyped_storage() is {name(difference.other)}.untyped_storage()"
        return Probe(f"{shares} and ({subject}.storage_offset(),)", assertion)
    if difference.kind == "type" and difference.place is None:
        items = "(result if isinstance(result, (tuple, list)) else [result])"
        types = f"[torch.is_tensor(item) or type(item) for item in {items}]"
        return Probe(f"isinstance(result, (tuple, list)), {types}", assertion)
    return Probe(_BY_KIND[difference.kind].format(subject), assertion)


def _for_values(trial: Trial, subject: str) -> Probe:
    difference = trial.difference
    assert difference.place is not None and difference.position is not None
    want = snapshot_at(trial.expected, difference.place)
    assert want is not None
    # Other elements have other tolerances, so only an exact result is compared whole.
    index = list(unravel(difference.position, want.shape)) if difference.tolerance and math.prod(want.shape) > 1 else ""
    widen = ".to(torch.complex64)" if want.dtype == "complex32" else ".double()" if "float8" in want.dtype else ""
    tolerance = "private['tolerance']" if trial.call.private else f"{difference.tolerance * 0.99:.3g}"
    assertion = f"torch.testing.assert_close(actual, expected, rtol=0, atol={tolerance}, equal_nan=True)"
    return Probe(f"{subject}.cpu(){widen}{index}", assertion)


def _subscripts(structure: str, number: int) -> str:
    """Those that lead to an item, in a result such as "(Tensor, (Tensor, Tensor))"."""
    path: list[int] = []
    for token in re.findall(r"[(),]|[^(), ][^(),]*", structure):
        if token == "(":
            path.append(0)
        elif token == ")":
            path.pop()
        elif token == ",":
            path[-1] += 1
        elif (number := number - 1) < 0:
            break
    return "".join(f"[{step}]" for step in path)
