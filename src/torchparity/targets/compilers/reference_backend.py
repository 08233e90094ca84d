"""A driver for torch-mlir's reference backend. The wheel has its passes and a JIT, but nothing that calls them.

Scripts carry the source of these functions.
"""

from typing import Any

import torch

from torchparity.targets.compilers.base import example_outputs


def lower_to_llvm(module: Any) -> Any:
    from torch_mlir import ir, passmanager

    passes = """
        func.func(refback-generalize-tensor-pad, refback-generalize-tensor-concat, linalg-fuse-elementwise-ops),
        convert-shape-to-std, func.func(tm-tensor-bufferize), one-shot-bufferize{copy-before-write
        bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map},
        refback-mlprogram-bufferize, inline, func.func(tm-tensor-to-loops, refback-munge-memref-copy,
        convert-linalg-to-loops, lower-affine), generate-runtime-verification{verbose-level=0}, convert-scf-to-cf,
        func.func(refback-expand-ops-for-llvm, convert-complex-to-standard, arith-expand, convert-math-to-llvm),
        convert-math-to-libm, expand-strided-metadata, lower-affine, convert-bufferization-to-memref,
        finalize-memref-to-llvm, convert-complex-to-llvm, convert-arith-to-llvm, convert-vector-to-llvm,
        convert-index-to-llvm, convert-ub-to-llvm, convert-func-to-llvm, convert-cf-to-llvm, reconcile-unrealized-casts
    """
    with module.context:
        main = ir.SymbolTable(module.operation)["main"]
        main.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        types = [str(result) for result in main.type.results]
        passmanager.PassManager.parse(f"builtin.module({' '.join(passes.split())})").run(module.operation)
    return types


def bfloat16_helpers() -> Any:
    # LLVM calls these to round to bfloat16, and the wheel lacks the library that has them.
    import ctypes as c

    def rounded(x: Any) -> Any:
        bits = c.c_uint32.from_buffer(c.c_float(x)).value
        bits = 0x7FC0 if x != x else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return c.c_float.from_buffer(c.c_uint32(bits)).value  # in the low half of the register

    sources = {"__truncsfbf2": c.c_float, "__truncdfbf2": c.c_double}
    return {name: c.CFUNCTYPE(c.c_float, source)(rounded) for name, source in sources.items()}


def load_on_reference_backend(module: Any, graph: Any) -> Any:
    import ctypes as c

    from torch_mlir.execution_engine import ExecutionEngine

    types = lower_to_llvm(module)
    engine = ExecutionEngine(module, opt_level=0)
    engine.helpers = bfloat16_helpers()
    for name, helper in engine.helpers.items():
        engine.raw_register_runtime(name, c.cast(helper, c.c_void_p))
    engine.lookup("main")
    numbers = {bool: c.c_bool, int: c.c_int64, float: c.c_double}
    scalars = {"i1": c.c_bool, "i64": c.c_int64, "f64": c.c_double}
    # MLIR's integers have no sign, so the dtypes come from the graph.
    examples = example_outputs(graph)
    fields = [
        (f"r{n}", scalars.get(t) or c.c_int64 * (3 + 2 * x.dim())) for n, (t, x) in enumerate(zip(types, examples))
    ]
    results_type = type("Results", (c.Structure,), {"_fields_": fields})

    def describe(x: Any) -> Any:
        if not torch.is_tensor(x):
            return c.pointer(numbers[type(x)](x))
        strides = [x.shape[dim + 1 :].numel() for dim in range(x.dim())]
        return c.pointer(c.pointer((c.c_int64 * (3 + 2 * x.dim()))(x.data_ptr(), x.data_ptr(), 0, *x.shape, *strides)))

    def read(memref: Any, example: Any) -> Any:
        if isinstance(memref, int | float):
            return memref
        result = torch.empty(memref[3 : 3 + example.dim()], dtype=example.dtype)
        c.memmove(result.data_ptr(), memref[1] + memref[2] * result.itemsize, result.nbytes)
        return result

    def run(*inputs: Any) -> Any:
        results = results_type()
        if types[1:] or types[0] not in scalars:
            engine.invoke("main", c.pointer(c.pointer(results)), *map(describe, inputs))
        else:
            engine.invoke("main", *map(describe, inputs), c.pointer(results))
        return [read(getattr(results, name), example) for (name, _), example in zip(fields, examples)]

    return run
