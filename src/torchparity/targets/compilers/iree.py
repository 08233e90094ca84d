"""IREE, through Turbine, on the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.api import Output, Session, Source
from iree.compiler.extras.fx_importer import FxImporter
from iree.turbine import aot

from torchparity.targets.compilers import internals
from torchparity.targets.compilers.base import Compiler, Listing, example_outputs, exported
from torchparity.targets.compilers.facts import Costs, Mode, Route
from torchparity.targets.compilers.merging import Function, Graph, label, mark
from torchparity.targets.script import source_of

FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)


def load_on_iree(binary: Any, graph: Any, name: Any) -> Any:
    import ml_dtypes
    from iree import runtime

    main = runtime.load_vm_flatbuffer(binary, driver="local-sync")[name]
    # MLIR's integers have no sign, so the dtypes come from the graph.
    examples = example_outputs(graph)

    def give(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()

    def take(y: Any, example: Any) -> Any:
        if isinstance(y, int | float):
            return bool(y) if isinstance(example, bool | torch.SymBool) else y
        array = y.to_host().copy()
        y = torch.from_numpy(array.view("int16") if array.dtype == ml_dtypes.bfloat16 else array)
        return y.view(example.dtype) if y.itemsize == example.itemsize else y

    def run(*inputs: Any) -> Any:
        outputs = main(*map(give, inputs))
        return list(map(take, outputs if isinstance(outputs, tuple | list) else [outputs], examples))

    return run


def compile_with_iree(program: Any) -> Any:
    program = program.run_decompositions(aot.current_aot_decompositions())
    module = aot.export(program)
    module.session.set_flags(*FLAGS)
    binary: Any = module.compile(None, target_backends=None)
    return load_on_iree(bytes(binary.map_memory()), program.graph, "main")


def import_graphs(**graphs: Any) -> Any:
    context = ir.Context()
    context.enable_multithreading(False)
    importer = FxImporter(context=context)
    for name, graph in graphs.items():
        importer.import_stateless_graph(graph, func_name=name)
    return importer.module.operation.get_asm(enable_debug_info=True)


def run_compiler(text: Any, passes: Any = None) -> Any:
    session, output = Session(), Output.open_membuffer()
    session.set_flags(*FLAGS)
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    parsed = invocation.parse_source(Source.wrap_buffer(session, text.encode()))
    if not (parsed and (invocation.execute_text_pass_pipeline(passes) if passes else invocation.execute())):
        raise RuntimeError("Compilation failed: See diagnostics")
    write = invocation.output_ir if passes else invocation.output_vm_bytecode
    write(output)
    return bytes(output.map_memory())


class Iree(Compiler):
    _has_numbers = True
    missing_dtypes = ("complex32", "float8_e4m3fn", "float8_e5m2")
    no_lowering = (
        r"failed to legalize|[Uu]nimplemented|[Uu]nsupported|not (yet )?(supported|implemented)|[Oo]nly support"
        r"|undefined symbol|cannot be converted to LLVM IR|LLVM Translation failed|unregistered"
    )
    _costs = Costs(lowering=35, pack=300, member=45, most_graphs=24)

    def __init__(self) -> None:
        internals.make_iree_single_threaded()

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return dict(aot.current_aot_decompositions())

    def _lower(self, graph: Graph) -> tuple[Graph, int]:
        results = [y for y in example_outputs(graph.module.graph) if y is not None]
        if any(map(torch.is_tensor, graph.inputs)) and not all(map(torch.is_tensor, results)):
            raise NotImplementedError("Turbine exports only functions that return tensors")
        return graph, run_compiler(import_graphs(main=graph.module.graph), "torch-to-iree").count(b"\n")

    def _link_cost(self, lowered: Any) -> float:
        lines: int = lowered[1]
        return max(1, (lines - 40) / 6)

    def _link(self, lowered: list[Any]) -> list[Function]:
        """One module, with a function for each graph."""
        graphs = {label(number): mark(graph.module.graph, number) for number, (graph, _) in enumerate(lowered)}
        binary = run_compiler(import_graphs(**graphs))

        def loaded_late(name: str) -> Function:  # the runtime starts a thread, after which a process cannot fork
            load = cache(lambda: load_on_iree(binary, graphs[name], name))
            return lambda *inputs: load()(*inputs)

        return [loaded_late(name) for name in graphs]

    def _listing(self, graph: Graph, lowered: bool) -> Listing:
        imported = import_graphs(main=graph.module.graph)
        linalg = [run_compiler(imported, "torch-to-iree").decode()] if lowered else []
        return Listing(".mlir", "\n// -----\n\n".join([f"// iree-compile {' '.join(FLAGS)}\n{imported}", *linalg]))

    def _route(self, mode: Mode) -> Route:
        flags = "\n".join(["FLAGS = [", *(f"    {flag!r}," for flag in FLAGS), "]"])
        if mode is not Mode.NUMBERS:
            functions = source_of(example_outputs, load_on_iree, compile_with_iree)
            definitions = f"from iree.turbine import aot\n\n{flags}\n\n{functions}"
            return exported(mode, definitions, "compile_with_iree(program)")
        imports = (
            "from iree.compiler import ir\n"
            "from iree.compiler.api import Output, Session, Source\n"
            "from iree.compiler.extras.fx_importer import FxImporter"
        )
        definitions = f"{imports}\n\n{flags}\n\n{source_of(import_graphs, run_compiler, example_outputs, load_on_iree)}"
        return exported(
            mode, definitions, 'load_on_iree(run_compiler(import_graphs(main=program.graph)), program.graph, "main")'
        )
