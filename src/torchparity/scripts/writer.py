"""A finding as a script that needs only torch and the target. It fails while the fault is there."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchparity.calls import build, literals
from torchparity.calls.call import Call
from torchparity.calls.gradients import differentiable, gradients
from torchparity.calls.names import operator_source as operator_source
from torchparity.calls.names import variable_name
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.confirmation import Example
from torchparity.findings.shrinker import Trial
from torchparity.judge.comparison import snapshot_at
from torchparity.judge.verdict import Place
from torchparity.judge.wording import unravel
from torchparity.targets.loading import TargetFacts

_MOST_LINES = 25


def helper_source(function: Callable[..., Any]) -> list[str]:
    first, *rest = inspect.getsource(function).splitlines()
    return [re.sub(r": (Sequence\[Any\]|Any)| -> Any", "", first).replace(" = None", "=None"), *rest]


class Body:
    """The statements that build one call's tensors, and the expression that makes the call."""

    def __init__(self, call: Call, facts: TargetFacts) -> None:
        self._call, self._facts = call, facts
        self._device = "device" if facts.device != "cpu" and not facts.script.place else None
        self.names = [variable_name(call.label(slot)) for slot, _ in call.tensors()]
        self.lines = self._tensors()
        remaining = iter(self.names)

        def convert(value: Any) -> str:
            if type(value) is tuple:
                return f"[{', '.join(map(convert, value))}]"
            return next(remaining) if type(value) is TensorSpec else literals.argument(value, self._device or "'cpu'")

        args, kwargs = build.split_arguments(call, convert)
        self.expression = f"op({', '.join([*args, *(f'{name}={value}' for name, value in kwargs.items())])})"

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
            if is_plain and (first.rank == 1 or not self._facts.script.place):  # `place` takes flat tensors
                sources = [literals.lazy_bits(self._placed(partial(literals.dense_tensor, first), first), first)]
            else:
                base = self._placed(partial(literals.storage, members), first)
                if len(group) > 1:
                    lines.append(f"storage = {base}")
                sources = [literals.view("storage" if len(group) > 1 else base, spec) for spec in members]
            for position, source in zip(group, sources):
                lines.append(f"{self.names[position]} = {source}" + ".requires_grad_()" * needs_gradient[position])
        return lines

    def with_gradients(self) -> str:
        inputs = [name for name, needs in zip(self.names, differentiable(self._call)) if needs]
        return f"gradients(result, [{', '.join(inputs)}])"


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


def _probe(trial: Trial, body: Body) -> tuple[str, str]:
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
    # Other elements have other tolerances, so only an exact result is compared whole.
    index = list(unravel(difference.position, want.shape)) if difference.tolerance and count > 1 else []
    widen = ".to(torch.complex64)" if want.dtype == "complex32" else ".double()" if "float8" in want.dtype else ""
    tolerance = f"{difference.tolerance * 0.99:.3g}" if difference.tolerance else "0"
    check = f"torch.testing.assert_close(actual, expected, rtol=0, atol={tolerance}, equal_nan=True)"
    return f"{subject}.cpu(){widen}{index or ''}", check


def _comment(text: str) -> str:
    """One line, whatever a target put in its error."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)[:200]


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Writer:
    """A script defines `run`, which makes the call and returns what is wrong with it, and tries that on both sides."""

    may_be_long = False

    def __init__(self, example: Example, facts: TargetFacts, timeout: float) -> None:
        self._example, self._facts, self._timeout = example, facts, timeout
        self._trial = example.shrunk.trial
        script = facts.script
        # What `run` takes after `op`: its name, and its value on either side.
        name, on_cpu, on_target = "", "", ""
        if script.place:
            name, on_cpu, on_target = ", place", ", lambda x: x", f", {script.place}"
        elif facts.device != "cpu":
            name, on_cpu, on_target = ", device", ", 'cpu'", f", {facts.device!r}"
        self._parameters, self._on_cpu, self._on_target = (
            f"(op{name})",
            f"(op{on_cpu})",
            f"({script.function}{on_target})",
        )

    def lines(self, compact: bool) -> list[str]:
        call, difference = self._trial.call, self._trial.difference
        body = Body(call, self._facts)
        returned, on_cpu, on_target = self._checks(body)
        statements = [*fitted(body.lines, compact), f"result = {body.expression}"]
        statements += [f"result = result, {body.with_gradients()}"] if call.grad else []
        helpers = [function for function in (gradients if call.grad else None, difference.helper) if function]
        gap = [] if compact else [""]
        # On `cpu` the imports are what is being checked, so the expected result is taken before them.
        early, late = ([], self._setup()) if self._facts.name == "cpu" else (self._setup(), [])
        return [
            "import torch",
            *fitted(early, compact),
            *(line for helper in helpers for line in (*gap, *helper_source(helper))),
            *gap,
            f"def run{self._parameters}:",
            *indented([*statements, f"return {returned}"]),
            *gap,
            f"op = {operator_source(call.op)}",
            *on_cpu,
            *late,
            *self._prelude(compact),
            *self._repeated(on_target),
        ]

    def _repeated(self, statements: list[str]) -> list[str]:
        if frequency := self._example.frequency:
            return [f"for _ in range({max(200, 20 * frequency[1] // frequency[0])}):", *indented(statements)]
        if self._trial.expected.drew_random and self._trial.difference.kind == "value":
            return ["for _ in range(100):", *indented(statements)]
        return statements

    def _setup(self) -> list[str]:
        return [*self._facts.script.setup, *self._safeguards()]

    def _safeguards(self) -> list[str]:
        """What makes the fault show, and the script end."""
        setup = []
        if self._example.needs_dirty_memory:
            setup.append('__import__("ctypes").CDLL(None).mallopt(-6, 0xA5)  # glibc: fresh memory is not zeros')
        if self._trial.difference.kind == "hang":
            setup.append(f'__import__("faulthandler").dump_traceback_later({self._timeout:g}, exit=True)')
        return setup

    def _in_context(self, statement: str) -> list[str]:
        context = self._facts.script.context
        return [f"with {context}:", f"    {statement}"] if context else [statement]

    def _prelude(self, compact: bool) -> list[str]:
        lines: list[str] = []
        for earlier in self._example.prelude:
            body = Body(earlier, self._facts)
            statements = [*fitted(body.lines, compact), f"try: {body.expression}", "except Exception: pass"]
            lines += [f"def earlier{self._parameters}:", *indented(statements)]
            switch = earlier.op != self._trial.call.op
            lines += [f"op = {operator_source(earlier.op)}"] * switch + self._in_context(f"earlier{self._on_target}")
            lines += [f"op = {operator_source(self._trial.call.op)}"] * switch
        return lines

    def _checks(self, body: Body) -> tuple[str, list[str], list[str]]:
        """What `run` returns, and the statements for the CPU and for the target."""
        kind = self._trial.difference.kind
        if kind not in ("crash", "hang", "raises", "accepts"):
            probe, check = _probe(self._trial, body)
            return (
                probe,
                [f"expected = run{self._on_cpu}"],
                [*self._in_context(f"actual = run{self._on_target}"), check],
            )
        # Looking at the result waits for a device that works asynchronously.
        returned = "repr(result)" if self._facts.is_accelerator else "result"
        attempt = self._in_context(f"run{self._on_target}")
        if self._trial.expected.returned:
            return returned, [f"run{self._on_cpu}  # works on the CPU"], attempt
        attempt = [
            "try:",
            *indented(attempt),
            "except Exception as error:",
            '    print("refused, as on the CPU:", error)',
        ]
        if kind == "accepts":
            attempt += ["else:", '    raise SystemExit("accepted a call that the CPU refuses")']
        return returned, [], attempt


def fitted(statements: list[str], compact: bool) -> list[str]:
    return ["; ".join(statements)] if compact and statements else statements


def write_script(writer: Writer, heading: list[str]) -> str:
    lines = writer.lines(compact=False)
    if writer.may_be_long:
        return "\n".join([*map(_comment, heading), *lines]) + "\n"
    if len(heading) + len(lines) > _MOST_LINES:
        lines = [line for line in lines if line]
    if len(heading) + len(lines) > _MOST_LINES:
        lines = writer.lines(compact=True)
    return "\n".join([*map(_comment, heading), *lines]) + "\n"
