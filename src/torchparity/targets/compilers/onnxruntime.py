"""`torch.onnx.export`, and ONNX Runtime on the CPU."""

import os
from collections.abc import Callable
from typing import Any

import torch

from torchparity.targets.compilers import internals
from torchparity.targets.compilers.base import Compiler, Listing, exported
from torchparity.targets.compilers.facts import Costs, Mode, Route
from torchparity.targets.compilers.merging import Function, Graph
from torchparity.targets.script import source_of

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


def load_on_onnxruntime(model: Any) -> Any:
    import onnxruntime as ort

    def start(path: Any) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    program = torch.onnx.ONNXProgram(model, None)
    program.initialize_inference_session(start)
    return lambda *inputs: [y.clone() for y in program(*inputs)]


class OnnxRuntime(Compiler):
    # The exporter spells a complex tensor as a real one with another dimension.
    missing_dtypes = ("complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2")
    no_lowering = (
        r"No ONNX function found|NOT_IMPLEMENTED|Type Error: Type '\S+' of input parameter .* is invalid"
        r"|No Op registered|not (yet )?(supported|implemented)|[Uu]nsupported|[Oo]nly (.* (is|are) )?support"
    )
    # Once the exporter's tables are built, a model has no fixed cost to share.
    _costs = Costs(lowering=30, pack=0, member=0, most_graphs=32)

    def __init__(self) -> None:
        os.environ[_NO_TELEMETRY] = "1"  # it would report each session to its makers
        self._exporter = internals.OnnxExporter()

    def compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
        function: Function = load_on_onnxruntime(self._exporter.translate(graph))
        return function

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return self._exporter.decompositions

    def _lower(self, graph: Graph) -> Function:
        return self.compile(*graph)

    def _link(self, lowered: list[Any]) -> list[Function]:
        return lowered

    def _listing(self, graph: Graph, lowered: bool) -> Listing:
        from onnxscript import ir

        return Listing(".onnxtxt", ir.to_onnx_text(self._exporter.translate(graph.module)))

    def _route(self, mode: Mode) -> Route:
        definitions = f'import os\nos.environ["{_NO_TELEMETRY}"] = "1"\n\n{source_of(load_on_onnxruntime)}'
        compiled = "load_on_onnxruntime(torch.onnx.export(program, dynamo=True, verbose=False).model)"
        return exported(mode, definitions, compiled)
