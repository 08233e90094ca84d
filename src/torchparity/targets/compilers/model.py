"""A call as a module whose inputs are its tensors. Workers and scripts make it from the same source."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchparity.calls import build, literals, operators, roles
from torchparity.calls.call import Call
from torchparity.calls.gradients import as_inputs
from torchparity.calls.programs import source as program_source
from torchparity.calls.programs.program import program_of
from torchparity.calls.roles import Role
from torchparity.calls.source import call_expression, variable_name
from torchparity.calls.torch_internals import tensors_in
from torchparity.targets.compilers import internals
from torchparity.targets.compilers.facts import Mode

# Calls with equal keys differ only in their inputs' values, and share a compiled graph.
Key = tuple[Any, ...]

_NUMBERS = (bool, int, float, complex)
_OTHER_SIZES = (6, 7, 11, 13, 14, 19, 23, 29, 31, 37, 41, 43)


def mode_of(call: Call) -> Mode:
    if call.signature.is_scalar and not call.tensors():
        return Mode.NUMBERS
    return Mode.SYMBOLIC if call.dynamic else Mode.STATIC


def graph_key(call: Call) -> Key:
    if mode_of(call) is Mode.NUMBERS:
        return call._replace(args=tuple(type(x) if type(x) in _NUMBERS else x for x in call.args)).key()
    sees_storage = call.callee or operators.is_in(call.op, operators.STRIDED_WINDOWS)
    call = at_other_sizes(call) if call.dynamic else call
    return call.map_tensors(lambda t: t._replace(data=b"", drift=0, spare=t.spare if sees_storage else 0)).key()


def neutral(call: Call) -> Call:
    """The same graph with values that should trouble no kernel. A program keeps its own, which it may index with."""
    if call.callee:
        return call
    if mode_of(call) is Mode.NUMBERS:
        return call._replace(args=tuple(type(x)(1) if type(x) in _NUMBERS else x for x in call.args))
    fillings = {Role.DATA: 1, Role.OUT: 1, Role.INDEX: 0}
    return call.replace_all(
        {slot: t.with_values([value]) for role, value in fillings.items() for slot, t in roles.with_role(call, role)}
    )


def at_other_sizes(call: Call) -> Call:
    """What a symbolic graph is compiled for. Sizes keep their order, equal ones stay equal, and 0 and 1 stay.

    A program's arguments repeat its sizes, so it is compiled for its own.
    """
    if call.callee:
        return call
    sizes = sorted({size for _, tensor in call.tensors() for size in tensor.shape if size > 1})
    ladder = [size for size in _OTHER_SIZES if size not in sizes]
    other = dict(zip(sizes, ladder))
    return neutral(call).map_tensors(lambda t: t.with_shape(tuple(other.get(size, size) for size in t.shape)))


class Model:
    """With `pure`, `forward` writes to copies of its inputs and returns those too."""

    def __init__(self, call: Call, pure: bool, device: str = "cpu") -> None:
        self._call, self._pure, self._device = call, pure, device
        self.takes_numbers = mode_of(call) is Mode.NUMBERS
        slots = [slot for slot, _ in call.tensors()]
        if self.takes_numbers:
            slots = [(position, -1) for position, value in enumerate(call.args) if type(value) in _NUMBERS]
        self._slots = slots
        self.names = [variable_name(call.label(slot)) for slot in slots]
        returns = internals.result_types(call.signature.operator)
        self._is_list = len(returns) == 1 and returns[0].startswith("List")
        self._count = len(returns)
        self.returns_number = returns in (["int"], ["float"], ["bool"], ["complex"], ["number"])
        # A graph cannot return None, which stands for a gradient that was not asked for.
        mask = call.get("output_mask") or ()
        self._asked = (
            [n for n, asked in enumerate(mask) if asked] if len(mask) == self._count and not all(mask) else None
        )
        declared = [n for n, slot in enumerate(slots) if call.parameter(slot).written]
        hidden = [
            n
            for n, slot in enumerate(slots)
            if call.parameter(slot).name in operators.RUNNING_STATISTICS and n not in declared
        ]
        self._written = sorted(declared + (hidden if roles.updates_statistics(call) else [])) if pure else []
        results = internals.arguments_returned(call.signature.operator)
        # The inputs that come back as results, with their place among them, and those that are returned after them.
        self._as_results = {n: results[slots[n][0]] for n in self._written if slots[n][0] in results}
        self._appended = [n for n in self._written if n not in self._as_results]

    def source(self) -> list[str]:
        names = self.names
        statements, items = self._computation()
        body = [
            *(f"{names[n]} = {names[n]}.clone()" for n in self._written),
            *statements,
            f"return [{', '.join(items + [names[n] for n in self._appended])}]",
        ]
        return [
            "class Model(torch.nn.Module):",
            f"    def forward({', '.join(['self', *names])}):",
            *(f"        {line}" for line in body),
        ]

    def _computation(self) -> tuple[list[str], list[str]]:
        """The statements of `forward`, and the expressions that it returns."""
        call, names = self._call, self.names
        operator, device = literals.operator(call.op), repr(self._device)
        if self.takes_numbers:
            given = dict(zip(self._slots, names))
            listed = [given.get((n, -1)) or literals.argument(value, device) for n, value in enumerate(call.args)]
            expression = f"{operator}({', '.join(listed)})"
        else:
            expression = call_expression(call, operator, device)
        if self._asked is not None:
            return [f"result = {expression}"], [f"result[{n}]" for n in self._asked]
        if self._count == 0:
            return [expression], []
        return [], [expression if self._count == 1 and not self._is_list else f"*{expression}"]

    def module(self) -> torch.nn.Module:
        namespace: dict[str, Any] = {"torch": torch, "__name__": "model"}
        exec("\n".join(self.source()), namespace)
        module: torch.nn.Module = namespace["Model"]()
        return module

    def statements(self, function: str) -> list[str]:
        """A script's version of `invoke`: they bind `result`, and each input that was written."""
        before = [f"result = [None] * {self._count}"] if self._asked is not None else []
        if self._asked is not None:
            items = [f"result[{n}]" for n in self._asked]
        else:
            items = ["*result" if self._count != 1 or self._is_list else "result"]
        targets = ", ".join(items + [self.names[n] for n in self._appended])
        return [*before, f"[{targets}] = {function}({', '.join(self.names)})"]

    def number_statements(self) -> list[str]:
        return [f"{name} = {literals.number(self._call.args[n])}" for name, (n, _) in zip(self.names, self._slots)]

    def inputs(self, place: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        if self.takes_numbers:
            return [self._call.args[position] for position, _ in self._slots]
        return [tensor.detach() for tensor in build.build_tensors(self._call, place)]

    def inputs_among(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if self.takes_numbers:
            return [args[n] if n < len(args) else self._call.args[n] for n, _ in self._slots]
        return [tensor.detach() for tensor in tensors_in((args, kwargs))]

    def invoke(self, function: Callable[..., Sequence[Any]], inputs: list[Any], has_numbers: bool) -> Any:
        """Do with the compiled module what the operator would do."""
        outputs = list(function(*inputs))
        split = len(outputs) - len(self._appended)
        results, updates = outputs[:split], dict(zip(self._appended, outputs[split:]))
        updates |= {n: results[place] for n, place in self._as_results.items() if place < len(results)}
        for n, new in updates.items():
            if (new.shape, new.dtype) == (inputs[n].shape, inputs[n].dtype):
                inputs[n].copy_(new)
            else:
                inputs[n].data = new
        if self._asked is not None:
            given = dict(zip(self._asked, results))
            return [given.get(n) for n in range(self._count)]
        if self.returns_number and not has_numbers:
            results = [item.item() if torch.is_tensor(item) and item.numel() == 1 else item for item in results]
        if self._count == 0:
            return None
        return results[0] if self._count == len(results) == 1 and not self._is_list else results


class ProgramModel(Model):
    """Its inputs keep their place in autograd's graph."""

    def __init__(self, call: Call, pure: bool, device: str = "cpu") -> None:
        self._call, self._program, self._device = call, program_of(call), device
        self.takes_numbers = self.returns_number = False
        self.names = list(self._program.input_names)
        self._is_list, self._count, self._asked, self._as_results = True, 1, None, {}
        self._written = self._appended = sorted(self._program.written) if pure else []

    def _computation(self) -> tuple[list[str], list[str]]:
        program = self._program
        return program_source.step_statements(program, repr(self._device)), program_source.output_names(program)

    def inputs(self, place: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        return as_inputs(self._call, build.build_tensors(self._call, place))

    def inputs_among(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return list(args)


def model_for(call: Call, pure: bool, device: str = "cpu") -> Model:
    return (ProgramModel if call.callee else Model)(call, pure, device)
