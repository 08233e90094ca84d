"""The frame of a script for a compiler: a module of one operator or program, taken through the public route."""

from torchparity.calls.source import gradients_expression
from torchparity.targets.compilers.facts import CompilerFacts
from torchparity.targets.compilers.model import at_other_sizes, mode_of, model_for
from torchparity.targets.script import Harness, Script, ScriptParts, indented


class CompilerHarness(Harness):
    """`run` takes the module as it is on one side, and compiled on the other."""

    can_compact = False

    def __init__(self, compiler: CompilerFacts, device: str) -> None:
        super().__init__(Script(), device)
        self._compiler, self.versions = compiler, compiler.versions
        on_device = device != "cpu"
        self._parameters = "(build, device)" if on_device else "(build)"
        self.cpu_arguments = "(eager, 'cpu')" if on_device else "(eager)"
        self.target_arguments = f"(compiled, {device!r})" if on_device else "(compiled)"

    def can_call(self, public_function: str) -> bool:
        return public_function.rpartition(".")[2] not in self._compiler.rewritten

    def lines(self, parts: ScriptParts) -> list[str]:
        call, route = parts.call, self._compiler.routes[mode_of(parts.call)]
        model = model_for(call, not self._compiler.has_layouts, self._device)
        inputs = model.number_statements() if model.takes_numbers else list(map(_detached, self._tensors(call)))
        build = f"model = build(Model(), ({', '.join(model.names)}{',' if len(model.names) == 1 else ''}))"
        statements = [*self._tensors(at_other_sizes(call)), build, *inputs] if call.dynamic else [*inputs, build]
        statements += model.statements("model")
        statements += [f"result = result, {gradients_expression(call)}"] if call.grad else []
        if model.returns_number and not self._compiler.has_numbers:
            statements.append("result = result.item() if torch.is_tensor(result) else result")
        sections = [
            ["import torch", *parts.setup],
            route.definitions.splitlines(),
            parts.helper_lines()[1:],
            model.source(),
            ["def eager(model, example):", "    return model"],
            ["def compiled(model, example):", f"    program = {route.export}", f"    return {route.compile}"],
            [f"def run{self._parameters}:", *indented([*statements, f"return {parts.probe}"])],
            [*parts.on_cpu, *parts.on_target],
        ]
        return [line for section in sections if section for line in (*section, "")][:-1]


def _detached(statement: str) -> str:
    """Dynamo would trace how a view came from its base, where the check gave it none."""
    view, marker, _ = statement.partition(".requires_grad_()")
    return f"{view}.detach(){marker}" if "as_strided(" in statement else statement
