"""ExecuTorch: `torch.export`, `to_edge` with no delegate, and the CPU kernels of its Python runtime."""

from collections.abc import Callable
from typing import Any

import torch

from torchparity.targets.compilers import internals
from torchparity.targets.compilers.base import Compiler


def load_on_executorch(program: Any) -> Any:
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
    loaded.load_method("forward")  # this is where a missing kernel shows
    return lambda *inputs: loaded.load_method("forward").execute(inputs)


class ExecuTorch(Compiler):
    load_exported = staticmethod(load_on_executorch)
    # The Edge dialect takes none of these, apart from complex numbers in a few copies.
    missing_dtypes = ("complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "uint32", "uint64")
    # Each kernel refuses a dtype in words of its own.
    has_every_dtype = False
    no_lowering = (
        r"not in Core ATen opset|mismatched dtypes|Missing out variants|Missing operator|[Uu]nhandled dtype"
        r"|[Uu]nsupported|not (yet )?(supported|implemented)"
    )
    # Its exceptions hold only a code. The lines that are left out list a kernel's arguments, or the processor's cores.
    reason_on_stderr = r"^\[(?!cpuinfo|threadpool)\S+\] (?!arg \d|dtype: )([A-Za-z].+)"

    def __init__(self) -> None:
        internals.make_executorch_single_threaded()

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return dict(torch.export.default_decompositions().items())
