"""How a script reaches a target.

`scripts/` decides what a script checks. A target's `Harness` supplies the rest: the imports, and a function `run` that
makes the call on either side.
"""

import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torchparity.calls import source
from torchparity.calls.call import Call

# Sends each operator of a program to the target. Those that it lacks stay on the CPU, as they do in a check.
_ON_TARGET = """from torch.utils._python_dispatch import TorchDispatchMode

class OnTarget(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            result = ({function})(*args, **(kwargs or {{}}))
        except (KeyError, NotImplementedError):
            result = NotImplemented
        return op(*args, **(kwargs or {{}})) if result is NotImplemented else result"""

# Of a probe. Fetching a tensor would lose these.
_LOOKS_AT_A_LAYOUT = re.compile("stride|storage")


@dataclass(frozen=True)
class Script:
    """How a repro script reaches a target, as Python source. In it, `op` is the operator."""

    # Statements, such as imports.
    setup: tuple[str, ...] = ()
    # What to call in place of `op`, with the same arguments.
    function: str = "op"
    # A function that moves a CPU tensor to the target, where `device=` doesn't do it.
    place: str | None = None
    # A context manager to run in.
    context: str | None = None
    # A function that brings a tensor back to the CPU, where `.cpu()` doesn't do it. It goes with `place`.
    fetch: str | None = None
    # As the target says. Without layouts, `place` gets whole tensors.
    has_layouts: bool = True


class ScriptParts(NamedTuple):
    """What a script has to show, whatever the target."""

    call: Call
    # Calls that the target must make first.
    prelude: tuple[Call, ...]
    # The kind of difference, and whether the CPU accepts the call.
    kind: str
    is_valid: bool
    # What `run` returns: an expression over `result` and the call's tensors. It may use the helpers.
    probe: str
    helpers: list[Callable[..., Any]]
    # Statements: those that prepare the process, those that run the CPU, and those that run and check the target.
    setup: list[str]
    on_cpu: list[str]
    on_target: list[str]
    # Whether to save lines, by joining statements.
    compact: bool = False

    def joined(self, statements: list[str]) -> list[str]:
        return ["; ".join(statements)] if self.compact and statements else statements

    def helper_lines(self) -> list[str]:
        return [line for helper in self.helpers for line in ("", *source_of(helper).splitlines())]


def source_of(*functions: Callable[..., Any]) -> str:
    """For a script. The functions import what they need but torch, and annotate everything as Any."""
    text = "\n".join(map(inspect.getsource, functions))
    return re.sub(r": (Sequence\[Any\]|Any\b)| -> Any\b", "", text).rstrip()


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Harness:
    """The frame of a script for a target that runs operators directly. Other targets have subclasses."""

    #: Whether the script can be squeezed into a screen.
    can_compact = True
    #: A line for the script's heading.
    versions = ""

    def __init__(self, script: Script, device: str) -> None:
        self._script, self._device = script, device
        # What `run` takes after `op`: its name, and its value on either side.
        name, on_cpu, on_target = "", "", ""
        if script.place and script.fetch:
            name, on_cpu, on_target = ", place, fetch", 2 * ", lambda x: x", f", {script.place}, {script.fetch}"
        elif script.place:
            name, on_cpu, on_target = ", place", ", lambda x: x", f", {script.place}"
        elif device != "cpu":
            name, on_cpu, on_target = ", device", ", 'cpu'", f", {device!r}"
        self._parameters = f"(op{name})"
        #: What `run` returns where only the outcome matters. Looking at a result waits for a device's queued work.
        self.finished_result = "result" if device in ("cpu", "meta") else "repr(result)"
        self.cpu_arguments, self.target_arguments = f"(op{on_cpu})", f"({script.function}{on_target})"

    def for_call(self, call: Call) -> "Harness":
        return self.for_programs() if call.callee else self

    def can_call(self, public_function: str) -> bool:
        """Whether the target treats it as the operator that it reaches, so that a script may call it instead."""
        return self._script.function == "op"

    def for_programs(self) -> "Harness":
        """The harness for a script in which `op` is a program."""
        script = self._script
        if script.function == "op":
            return self
        setup = (*script.setup, *_ON_TARGET.format(function=script.function).splitlines())
        context = ", ".join(filter(None, [script.context, "OnTarget()"]))
        return type(self)(replace(script, setup=setup, function="op", context=context), self._device)

    def with_float32(self, positions: tuple[int, ...]) -> "Harness":
        """The harness for a script in which the target gets these arguments as float32."""
        widened = f"(x.float() if n in {positions} else x for n, x in enumerate(args))"
        function = f"lambda *args, **kwargs: ({self._script.function})(*{widened}, **kwargs)"
        return type(self)(replace(self._script, function=function), self._device)

    def in_context(self, statement: str) -> list[str]:
        context = self._script.context
        return [f"with {context}:", f"    {statement}"] if context else [statement]

    def lines(self, parts: ScriptParts) -> list[str]:
        call = parts.call
        statements = [*parts.joined(self._tensors(call)), f"result = {self._expression(call)}"]
        statements += [f"result = result, {source.gradients_expression(call)}"] if call.grad else []
        if self._script.place and self._script.fetch and not _LOOKS_AT_A_LAYOUT.search(parts.probe):
            names = ", ".join(["result", *source.tensor_names(call)])
            statements.append(f"{names} = torch.utils._pytree.tree_map_only(torch.Tensor, fetch, ({names}))")
        return [
            "import torch",
            *parts.joined([*self._script.setup, *parts.setup]),
            *parts.helper_lines(),
            "",
            f"def run{self._parameters}:",
            *indented([*statements, f"return {parts.probe}"]),
            "",
            *self._op(call),
            *parts.on_cpu,
            *self._before_the_target(parts),
            *parts.on_target,
        ]

    def _tensors(self, call: Call) -> list[str]:
        device, script = "device" if self._device != "cpu" else None, self._script
        return source.tensor_statements(call, device, bool(script.place), places_flat=script.has_layouts)

    def _op(self, call: Call) -> list[str]:
        return source.op_statements(call, "'cpu'" if self._device == "cpu" else "x0.device")

    def _expression(self, call: Call) -> str:
        has_device = self._device != "cpu" and not self._script.place
        return source.call_expression(call, device="device" if has_device else "'cpu'")

    def _before_the_target(self, parts: ScriptParts) -> list[str]:
        lines, op = [], self._op(parts.call)
        for _, run in itertools.groupby(parts.prelude, Call.key):
            earlier, *repeats = run
            attempt = [f"try: {self._expression(earlier)}", "except Exception: pass"]
            lines += [f"def earlier{self._parameters}:", *indented([*parts.joined(self._tensors(earlier)), *attempt])]
            if self._op(earlier) != op:
                op = self._op(earlier)
                lines += op
            statements = self.in_context(f"earlier{self.target_arguments}")
            lines += [f"for _ in range({len(repeats) + 1}):", *indented(statements)] if repeats else statements
        return lines if op == self._op(parts.call) else [*lines, *self._op(parts.call)]
