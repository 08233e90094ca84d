"""`torch.compile`, with any backend: one that is registered by name, or a user's function."""

from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.calls.user_model import UserModel
from torchparity.targets.compilers import internals
from torchparity.targets.compilers.base import Compiler
from torchparity.targets.compilers.facts import Costs, Mode, Route
from torchparity.targets.compilers.merging import Graph
from torchparity.targets.script import source_of


def compile_for_any_size(model: Any, example: Any, **options: Any) -> Any:
    compiled = torch.compile(model, fullgraph=True, dynamic=True, **options)
    compiled(*example)
    return torch.compiler.set_stance("fail_on_recompile")(lambda *inputs: compiled(*inputs))


class Dynamo(Compiler):
    """The backend sees only what Dynamo gives it, so each graph is compiled by itself."""

    no_lowering = r"MissingOperatorWith|^Unsupported: |Detected recompile|^UserError: "
    has_layouts = _has_numbers = _trains = True
    _has_packs = False
    _costs = Costs(lowering=200, pack=0, member=0, most_graphs=8)

    def __init__(self, backend: Any, expression: str | None, setup: tuple[str, ...] = ()) -> None:
        """After the statements of `setup`, `expression` gives the backend. None is for the default one."""
        self._backend, self._setup = backend, setup
        self._option = f", backend={expression}" if expression else ""
        internals.configure_inductor()

    def supports(self, op: Operator) -> bool:
        return torch_internals.is_dispatched(op) and super().supports(op)  # Dynamo refuses operators on Python numbers

    def _trace(self, model: torch.nn.Module, inputs: list[Any], symbolic: bool = False) -> tuple[Graph, list[Any]]:
        return Graph(internals.trace_as_written(model, inputs, symbolic), inputs), []

    def _route(self, mode: Mode) -> Route:
        definitions = "\n".join(
            [*self._setup, f"torch.set_num_threads({self._threads})  # the generated code depends on it"]
        )
        if mode is Mode.SYMBOLIC:
            definitions += f"\n\n{source_of(compile_for_any_size)}"
            return Route(definitions, "model", f"compile_for_any_size(program, example{self._option})")
        return Route(definitions, "model", f"torch.compile(program{self._option}, fullgraph=True, dynamic=False)")

    def _run_model(self, model: UserModel, tensors: list[torch.Tensor], dynamic: bool) -> list[torch.Tensor]:
        """Graph breaks are allowed, as they are by default."""
        internals.forget_compiled()
        internals.compile_on_every_core()
        torch.set_num_threads(self._threads)
        before = internals.graphs_compiled()
        compiled = torch.compile(model.load(model.model, tensors), backend=self._backend, dynamic=dynamic)
        outputs = model.run(compiled, tensors)
        if internals.graphs_compiled() == before:
            raise NotImplementedError("Dynamo compiled no part of it")
        return list(outputs.values())

    def _warm_up(self) -> None:
        torch_internals.load_lazy_modules()
        torch.compile(lambda x: x + 1, backend="aot_eager", fullgraph=True)(torch.ones(3))
        internals.forget_compiled()

    def _keep_files_in(self, folder: str) -> None:
        super()._keep_files_in(folder)
        internals.keep_inductor_cache_in(folder)
