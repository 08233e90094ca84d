"""Every private API of torch and of the compilers that these targets use, each behind a name."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any, Literal
from unittest.mock import patch

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator

Decompositions = dict[Any, Callable[..., Any]]


def result_types(op: Operator) -> list[str]:
    return [str(result.type) for result in torch_internals.schema_of(op).returns]


def arguments_returned(op: Operator) -> dict[int, int]:
    """For each tensor that the operator writes to and returns, from its place in the schema to that in the results."""
    schema = torch_internals.schema_of(op)
    return {
        position: place
        for place, result in enumerate(schema.returns)
        for position, argument in enumerate(schema.arguments)
        if result.alias_info and argument.alias_info and result.alias_info.is_write
        if result.alias_info.before_set == argument.alias_info.before_set
    }


@contextmanager
def composites_kept(table: Decompositions) -> Iterator[Decompositions]:
    """As `ExportedProgram.run_decompositions` does: composite operators outside the table stay whole."""
    from torch.export import exported_program

    composites, others = exported_program._split_decomp_table_to_cia_and_python_decomp(dict(table))
    with exported_program._override_composite_implicit_decomp(composites):
        yield others


def trace_functional(model: Any, inputs: list[Any], table: Decompositions, symbolic: bool) -> torch.fx.GraphModule:
    """What `torch.export` and `run_decompositions` give, without their cost. Call it within `composites_kept`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    functional = dispatch_functionalize(model.forward, FunctionalTensorMode(export=True))
    mode: Literal["symbolic", "fake"] = "symbolic" if symbolic else "fake"
    with enable_python_dispatcher(), _as_in_export():
        trace = make_fx(lambda *args: functional(*args), table, mode, _allow_non_fake_inputs=True)  # for constants
        return _with_flat_signature(trace(*inputs))


@contextmanager
def _as_in_export() -> Iterator[None]:
    from torch._export.utils import _compiling_state_context
    from torch.export._trace import _ignore_backend_decomps

    with _ignore_backend_decomps(), _compiling_state_context():
        yield


def trace_as_written(model: Any, inputs: list[Any], symbolic: bool) -> torch.fx.GraphModule:
    """What Dynamo gives its backend: nothing is decomposed."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with enable_python_dispatcher():
        trace = make_fx(lambda *args: model.forward(*args), None, "symbolic" if symbolic else "fake", pre_dispatch=True)
        return _with_flat_signature(trace(*inputs))


def _with_flat_signature(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    output = module.graph.output_node()
    output.args = (tuple(output.args[0]),)  # type: ignore[arg-type]
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def guards_of(module: torch.fx.GraphModule, count: int) -> Callable[[list[Any]], bool]:
    """A test of all that tracing, and later compiling, assume about the symbolic sizes of the first inputs."""
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")][:count]
    shapes = fakes[0].fake_mode.shape_env
    guards = cache(lambda: shapes.produce_guards_expression(fakes, ignore_static=False))
    return lambda inputs: not guards() or bool(shapes.evaluate_guards_expression(guards(), inputs))


def keep_quiet() -> None:
    """No logging of errors that are raised anyway, and no thread for progress bars, which would rule out forking."""
    logging.disable(logging.CRITICAL)
    with suppress(ImportError):
        import tqdm  # type: ignore[import-untyped, unused-ignore]

        tqdm.tqdm.monitor_interval = 0


def stderr_so_far() -> str:
    """Native compilers print their errors. In a worker, that is to a file."""
    try:
        return os.pread(2, 1 << 16, 0).decode(errors="replace")
    except OSError:
        return ""


def inductor_has_backend(device: str) -> bool:
    from torch._inductor.codegen import common

    common.init_backend_registration()
    return common.get_scheduling_for_device(device) is not None


def configure_inductor() -> None:
    """No pool of compiling processes, and no cache that could hold another version's code."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    config.compile_threads = 1
    config.fx_graph_cache = autograd_config.enable_autograd_cache = False


def remember_simplified_indices() -> None:
    """Inductor has sympy simplify the same index again for each loop around it, which is a third of its time."""
    import sympy

    sympy.simplify = lru_cache(maxsize=1 << 14, typed=True)(sympy.simplify)


def keep_inductor_cache_in(folder: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    os.environ.pop("TRITON_CACHE_DIR", None)


def compile_on_every_core() -> None:
    """For a worker that will not fork again."""
    from torch._inductor import config

    config.compile_threads = config.decide_compile_threads()


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


def names_that_dynamo_rewrites() -> frozenset[str]:
    """Such as `addcdiv`, which it splits into a division and an addition."""
    from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable

    functions = (getattr(function, "__name__", "") for function in TorchInGraphFunctionVariable._get_handlers())
    methods = (name.removeprefix("method_") for name in dir(TensorVariable) if name.startswith("method_"))
    return frozenset((*functions, *methods))


def dynamo_backends() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def is_backend_failure(error: BaseException) -> bool:
    """Whether `torch.compile` failed before there was any code to run."""
    from torch._dynamo import exc

    return isinstance(error, exc.TorchDynamoException)


def inductor_compile(module: torch.fx.GraphModule, example: list[Any]) -> Callable[..., Sequence[Any]]:
    """Inductor as `torch.compile` calls it, on a traced graph. The backward pass is compiled at once too."""
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = inputs[0].fake_mode if inputs else FakeTensorMode(shape_env=ShapeEnv())
    mode.allow_non_fake_inputs = True
    for fake, real in zip(inputs, example):
        fake.requires_grad_(real.requires_grad)
    try:
        with tracing(TracingContext(mode)), autograd_config.patch(force_non_lazy_backward_lowering=True):
            return compile_fx(module, inputs)  # type: ignore[return-value]
    finally:
        PyCodeCache.cache_clear()


def inductor_kernels_go_to(receive: Callable[[list[str], str], Any]) -> AbstractContextManager[Any]:
    """Have `receive(argument_types, source)` make the function for each C++ kernel."""
    from torch._inductor.async_compile import AsyncCompile

    return patch.object(AsyncCompile, "cpp_pybinding", staticmethod(receive))


def inductor_code_goes_to(receive: Callable[[str], None]) -> AbstractContextManager[Any]:
    from torch._inductor.graph import GraphLowering

    return patch.object(GraphLowering, "save_output_code", staticmethod(receive))


def build_cpp(argument_types: list[str], source: str) -> Any:
    """With Inductor's own flags and precompiled header."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(argument_types, source)


def forget_compiled() -> None:
    torch.compiler.reset()


def make_iree_single_threaded() -> None:
    """Its thread pool would hang a forked process."""
    from iree.compiler.api import ctypes_dl

    ctypes_dl._initializeGlobalCL("torchparity", "--mlir-disable-threading")


def make_executorch_single_threaded() -> None:
    """Its thread pool would rule out forking."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)


def remember_composite_operators() -> None:
    """`run_decompositions` lists them again for each namespace, which is more than half of its time."""
    from torch._export import utils

    utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)


class OnnxExporter:
    """The steps of `torch.onnx.export` after tracing, with the tables that it builds for each call built once."""

    def __init__(self) -> None:
        from torch.onnx import _constants
        from torch.onnx._internal.exporter import _decomp, _registration

        self._opset = _constants.ONNX_DEFAULT_OPSET
        self._registry = _registration.ONNXRegistry.from_torchlib(self._opset)
        implemented = set(_decomp.get_onnx_implemented_overloads(self._registry))
        self.decompositions: Decompositions = _decomp.create_onnx_friendly_decomposition_table(implemented)

    def translate(self, module: torch.fx.GraphModule) -> Any:
        from onnxscript import ir
        from torch.onnx._internal._lazy_import import onnxscript_apis  # type: ignore[attr-defined]
        from torch.onnx._internal.exporter import _constants, _core, _fx_passes, _ir_passes

        _fx_passes.insert_type_promotion_nodes(module)
        _fx_passes.remove_assertion_nodes(module)
        model = ir.Model(ir.Graph([], [], nodes=[], name="main_graph"), ir_version=_constants.ONNX_IR_VERSION)
        _core._translate_fx_graph(
            module.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=self._registry
        )
        _ir_passes.add_opset_imports(model)
        return onnxscript_apis.optimize(onnxscript_apis.convert_version(model, self._opset))
