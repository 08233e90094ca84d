"""A finding on a compiler as a script: a module of one operator, through the compiler's public route."""

from dataclasses import replace

from torchparity.findings.confirmation import Example
from torchparity.scripts.writer import Body, Writer, helper_source, indented
from torchparity.targets.base import Script
from torchparity.targets.compilers.facts import Mode
from torchparity.targets.compilers.model import Model, at_other_sizes, mode_of
from torchparity.targets.loading import TargetFacts


class CompiledWriter(Writer):
    """`run` takes the module as it is on one side, and compiled on the other."""

    may_be_long = True  # a compiler's driver can't be squeezed into a screen

    def __init__(self, example: Example, facts: TargetFacts, timeout: float, symbolic: bool) -> None:
        assert facts.compiler is not None
        super().__init__(example, replace(facts, script=Script()), timeout)
        call = self._trial.call
        self._mode = mode_of(call, symbolic)
        self._route = facts.compiler.routes[self._mode]
        self._model = Model(call, not facts.compiler.has_layouts, facts.device)
        self._returns_tensor = self._model.returns_number and not facts.compiler.has_numbers
        on_device = facts.device != "cpu"
        self._parameters = "(build, device)" if on_device else "(build)"
        self._on_cpu = "(eager, 'cpu')" if on_device else "(eager)"
        self._on_target = f"(compiled, {facts.device!r})" if on_device else "(compiled)"

    def lines(self, compact: bool) -> list[str]:
        call, model, route = self._trial.call, self._model, self._route
        body = Body(call, self._facts)
        returned, on_cpu, on_target = self._checks(body)
        inputs = model.number_statements() if model.takes_numbers else [self._as_input(line) for line in body.lines]
        built = [f"model = build(Model(), ({', '.join(model.names)}{',' * (len(model.names) == 1)}))"]
        if self._mode is Mode.SYMBOLIC:
            built = [*Body(at_other_sizes(call), self._facts).lines, *built, *inputs]
        else:
            built = [*inputs, *built]
        statements = [*built, *model.statements("model")]
        statements += ["result = result.item() if torch.is_tensor(result) else result"] * self._returns_tensor
        sections = [
            ["import torch", *self._safeguards()],
            route.definitions.splitlines(),
            self._helpers(),
            model.source(),
            ["def eager(model, example):", "    return model"],
            ["def compiled(model, example):", f"    program = {route.export}", f"    return {route.compile}"],
            [f"def run{self._parameters}:", *indented([*statements, f"return {returned}"])],
            [*on_cpu, *self._repeated(on_target)],
        ]
        return [line for section in sections if section for line in (*section, "")][:-1]

    def _as_input(self, statement: str) -> str:
        """Dynamo would trace how a view came from its base, where the check gave it none."""
        return statement + ".detach()" * ("as_strided(" in statement)

    def _helpers(self) -> list[str]:
        helper = self._trial.difference.helper
        return helper_source(helper) if helper else []
