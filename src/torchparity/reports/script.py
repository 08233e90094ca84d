"""A finding as a script that needs only torch and the target. It fails while the fault is there."""

import inspect
import keyword
import re
from collections.abc import Callable
from typing import Any

import torch

from torchparity.calls import build
from torchparity.calls.call import Call
from torchparity.calls.gradients import differentiable, gradients
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.engine.confirmation import Example
from torchparity.engine.shrinker import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.observation import SAMPLED_ABOVE
from torchparity.judge.observe import sample_positions
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import unravel
from torchparity.reports import literals
from torchparity.targets.loading import TargetFacts

_TAKEN = frozenset({"op", "device", "place", "result", "torch", "target", "run", "gradients", "sys", "storage"})


def operator_source(op: str) -> str:
    source = "torch.ops"
    for part in op.split("."):
        source = f"getattr({source}, {part!r})" if keyword.iskeyword(part) else f"{source}.{part}"
    return source


def _helper_source(function: Callable[..., Any]) -> list[str]:
    first, *rest = inspect.getsource(function).splitlines()
    return [re.sub(r": (Sequence\[Any\]|Any)| -> Any", "", first).replace(" = None", "=None"), *rest]


class _Body:
    """The statements that build one call's tensors, and the expression that makes the call."""

    def __init__(self, call: Call, facts: TargetFacts, function: str) -> None:
        self._call, self._facts = call, facts
        self._device = "device" if facts.device != "cpu" and not facts.script.place else None
        self.names = [_variable(call.label(slot)) for slot, _ in call.tensors()]
        self.lines = self._tensors()
        remaining = iter(self.names)

        def convert(value: Any) -> str:
            if type(value) is tuple:
                return f"[{', '.join(map(convert, value))}]"
            return next(remaining) if type(value) is TensorSpec else literals.argument(value, self._device or "'cpu'")

        args, kwargs = build.split_arguments(call, convert)
        self.expression = f"{function}({', '.join([*args, *(f'{name}={value}' for name, value in kwargs.items())])})"

    def _placed(self, write: Callable[[str | None], str], spec: TensorSpec) -> str:
        if spec.host or not self._facts.script.place:
            return write(None if spec.host else self._device)
        return f"place({write(None)})"

    def _tensors(self) -> list[str]:
        specs = [spec for _, spec in self._call.tensors()]
        needs_gradient = differentiable(self._call) if self._call.grad else [False] * len(specs)
        lines = []
        for group in build.storage_groups(specs):
            members, first = [specs[position] for position in group], specs[group[0]]
            is_plain = len(group) == 1 and first.strides is None and first.storage_size == first.numel
            if (is_plain and not self._facts.script.place) or (is_plain and first.rank == 1):
                sources = [literals.lazy_bits(self._placed(lambda d: literals.dense_tensor(first, d), first), first)]  # noqa: B023
            else:
                base = self._placed(lambda device: literals.storage(members, device), first)  # noqa: B023
                if len(group) > 1:
                    lines.append(f"storage = {base}")
                sources = [literals.view("storage" if len(group) > 1 else base, spec) for spec in members]
            for position, source in zip(group, sources):
                lines.append(f"{self.names[position]} = {source}" + ".requires_grad_()" * needs_gradient[position])
        return lines

    def with_gradients(self) -> str:
        inputs = [name for name, needs in zip(self.names, differentiable(self._call)) if needs]
        return f"gradients(result, [{', '.join(inputs)}])"


def _variable(label: str) -> str:
    name = re.sub(r"\W", "", label, flags=re.ASCII)
    return (
        "x" + name[4:]
        if name.startswith("self")
        else name + "_" * (name in _TAKEN or keyword.iskeyword(name) or name == "x")
    )


def _path(structure: str, number: int) -> str:
    """The subscripts that lead to an item, in a result such as "(Tensor, (Tensor, Tensor))"."""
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


def _probe(trial: Trial, body: _Body) -> tuple[str, str]:
    """What `run` returns, and the statement that checks it."""
    difference = trial.difference

    def name(place: Place | None) -> str:
        if place is None:
            return "result"
        return body.names[place.number] if place.is_input else "result" + _path(trial.expected.structure, place.number)

    subject = name(difference.place)
    check = f'assert {difference.condition or "actual == expected"}, f"expected {{expected}}, got {{actual}}"'
    if difference.probe:
        items = "result" if trial.expected.structure.startswith("(") else "[result]"
        return difference.probe.format(subject, first=next(iter(body.names), ""), items=items), check
    if difference.kind == "value":
        return _value_probe(trial, subject)
    if difference.kind == "alias":
        other = name(difference.other)
        return f"{subject}.untyped_storage() is {other}.untyped_storage() and ({subject}.storage_offset(),)", check
    if difference.kind == "type" and difference.place is None:
        items = "(result if isinstance(result, (tuple, list)) else [result])"
        return f"isinstance(result, (tuple, list)), [torch.is_tensor(item) or type(item) for item in {items}]", check
    probes = {
        "type": "torch.is_tensor({0})",
        "shape": "{0}.shape",
        "dtype": "{0}.dtype",
        "stride": "[stride for stride, size in zip({0}.stride(), {0}.shape) if size > 1]",
    }
    return probes[difference.kind].format(subject), check


def _value_probe(trial: Trial, subject: str) -> tuple[str, str]:
    difference = trial.difference
    assert difference.place is not None and difference.position is not None
    want = snapshot_at(trial.expected, difference.place)
    assert want is not None
    count = torch.Size(want.shape).numel()
    position = int(sample_positions(count)[difference.position]) if count > SAMPLED_ABOVE else difference.position
    # Other elements have other tolerances, so only an exact result is compared whole.
    index = list(unravel(position, want.shape)) if difference.tolerance and count > 1 else []
    widen = ".to(torch.complex64)" if want.dtype == "complex32" else ".double()" if "float8" in want.dtype else ""
    tolerance = f"{difference.tolerance * 0.99:.3g}" if difference.tolerance else "0"
    check = f"torch.testing.assert_close(actual, expected, rtol=0, atol={tolerance}, equal_nan=True)"
    return f"{subject}.cpu(){widen}{index or ''}", check


def _comment(text: str) -> str:
    """One line, whatever a target put in its error."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)[:200]


def write_script(example: Example, facts: TargetFacts, heading: list[str], timeout: float) -> str:
    trial, script = example.shrunk.trial, facts.script
    call, difference = trial.call, trial.difference
    body = _Body(call, facts, "op")
    lines = [*map(_comment, heading), "import torch"]
    helpers = [function for function in (gradients if call.grad else None, difference.helper) if function]
    setup = list(script.setup)
    if example.needs_dirty_memory:
        setup += ['__import__("ctypes").CDLL(None).mallopt(-6, 0xA5)  # glibc: fresh memory is not zeros']
    if difference.kind == "hang":
        setup += [f'__import__("faulthandler").dump_traceback_later({timeout:g}, exit=True)']
    lines += [*setup, *(line for helper in helpers for line in _helper_source(helper)), ""]

    statements = [*body.lines, f"result = {body.expression}"]
    statements += [f"result = result, {body.with_gradients()}"] if call.grad else []
    where = "place" if script.place else "device" if facts.device != "cpu" else None
    on_cpu = "run(op" + {"place": ", lambda x: x)", "device": ', "cpu")', None: ")"}[where]
    on_target = f", {script.place})" if where == "place" else f", {facts.device!r})" if where else ")"
    checks = _checks(example, body, on_cpu, f"run({script.function}{on_target}", facts, statements)
    parameters = f"op, {where}" if where else "op"
    lines += [f"def run({parameters}):", *(f"    {line}" for line in statements), ""]
    for earlier in example.prelude:
        before = _Body(earlier, facts, "op")
        lines += [f"def earlier({parameters}):", *(f"    {line}" for line in (*before.lines, before.expression))]
        lines += [f"op = {operator_source(earlier.op)}"]
        lines += _in_context([f"try: earlier({script.function}{on_target}", "except Exception: pass"], facts)
    return "\n".join([*lines, f"op = {operator_source(call.op)}", *checks]) + "\n"


def _in_context(statements: list[str], facts: TargetFacts) -> list[str]:
    context = facts.script.context
    return [f"with {context}:", *(f"    {line}" for line in statements)] if context else statements


def _checks(
    example: Example, body: _Body, on_cpu: str, on_target: str, facts: TargetFacts, statements: list[str]
) -> list[str]:
    """The script's last lines. Also ends `statements`, the body of `run`."""
    trial = example.shrunk.trial
    difference: Difference = trial.difference
    before: list[str] = []
    if difference.kind in ("crash", "hang", "raises", "accepts"):
        # Printing waits for a device that works asynchronously.
        statements.append("return repr(result)" if facts.is_accelerator else "return result")
        if trial.expected.returned:
            before, checks = [f"{on_cpu}  # works"], _in_context([on_target], facts)
        else:
            checks = ["try:", *(f"    {line}" for line in _in_context([on_target], facts))]
            checks += ["except Exception as error:", '    print("refused, as on the CPU:", error)']
            checks += ["else:", '    raise SystemExit("accepted a call that the CPU refuses")'] * (
                difference.kind == "accepts"
            )
    else:
        probe, check = _probe(trial, body)
        statements.append(f"return {probe}")
        before, checks = [f"expected = {on_cpu}"], [*_in_context([f"actual = {on_target}"], facts), check]
    if example.frequency:
        failures, runs = example.frequency
        checks = [f"for _ in range({max(200, 20 * runs // failures)}):", *(f"    {line}" for line in checks)]
    return before + checks
