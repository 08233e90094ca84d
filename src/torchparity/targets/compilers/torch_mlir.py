"""torch-mlir: FX import, lowering to linalg, and its reference backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch_mlir import fx, ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.extras.fx_importer import FxImporter

from torchparity.targets.compilers.base import Compiler, Listing, example_outputs, exported
from torchparity.targets.compilers.facts import Costs, Mode, Route
from torchparity.targets.compilers.merging import Function, Graph
from torchparity.targets.compilers.reference_backend import bfloat16_helpers, load_on_reference_backend, lower_to_llvm
from torchparity.targets.script import source_of


def _import(module: torch.fx.GraphModule, output_type: str) -> Any:
    context = ir.Context()
    context.enable_multithreading(False)  # a process with threads cannot fork
    torch_dialect.register_dialect(context)
    return fx.stateless_fx_import(module, output_type, FxImporter(context=context))


class TorchMlir(Compiler):
    _has_numbers = _refuses_by_aborting = True
    missing_dtypes = ("complex32", "float8_e4m3fn", "float8_e5m2")
    no_lowering = (
        r"failed to legalize|[Uu]nimplemented|[Uu]nsupported|not (yet )?(supported|implemented)|[Oo]nly support"
        r"|Symbols not found|LLVM Translation failed|cannot be converted to LLVM IR|unregistered"
    )
    _costs = Costs(lowering=50, pack=0, member=0, most_graphs=16)

    def compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
        function: Function = load_on_reference_backend(_import(graph, "linalg-on-tensors"), graph.graph)
        return function

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return dict(get_decomposition_table())

    def _lower(self, graph: Graph) -> Any:
        return self.compile(*graph)

    def _link(self, lowered: list[Any]) -> list[Function]:
        return lowered

    def _listing(self, graph: Graph, lowered: bool) -> Listing:
        stages = ("raw", "linalg-on-tensors") if lowered else ("raw",)
        return Listing(".mlir", "\n// -----\n\n".join(str(_import(graph.module, stage)) for stage in stages))

    def _route(self, mode: Mode) -> Route:
        definitions = source_of(example_outputs, lower_to_llvm, bfloat16_helpers, load_on_reference_backend)
        importer = "stateless_fx_import" if mode is Mode.NUMBERS else "export_and_import"
        compiled = f'load_on_reference_backend(fx.{importer}(program, output_type="linalg-on-tensors"), program.graph)'
        return exported(mode, f"from torch_mlir import fx\n\n{definitions}", compiled)
