"""Inductor's C++ kernels, built many to a file: starting the C++ compiler costs as much as twenty kernels."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchparity.targets.compilers import internals
from torchparity.targets.compilers.merging import label

_INCLUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"
_FORMATS = {"float": "f4x", "double": "d"}


class Kernel:
    """Stands in the generated module for the function that Inductor would have built at once."""

    def __init__(self, types: list[str], source: str) -> None:
        self.types, self.source = [name.removeprefix("const ") for name in types], source
        self._format = "".join("Q" if "*" in name else _FORMATS.get(name, "q") for name in self.types)
        self.entry: Any = None
        self.number = 0

    def __call__(self, *args: Any) -> None:
        packed = struct.pack(self._format, *(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in args))
        buffer = ctypes.create_string_buffer(packed)
        self.entry(self.number, ctypes.addressof(buffer))


@contextmanager
def deferred() -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []

    def receive(types: list[str], source: str) -> Kernel:
        kernels.append(Kernel(types, source))
        return kernels[-1]

    with internals.inductor_kernels_go_to(receive):
        yield kernels


def build(members: list[list[Kernel]]) -> None:
    """The kernels of each member of a pack. Equal ones are built once."""
    numbers: dict[str, int] = {}
    definitions, cases = [_INCLUDE], []
    for member, kernels in enumerate(members):
        for kernel in kernels:
            if kernel.source not in numbers:
                number = numbers[kernel.source] = len(numbers)
                definitions += [f"#define kernel kernel_{number}", f'#line 1 "{label(member)}"']
                definitions += [kernel.source.replace(_INCLUDE, ""), "#undef kernel"]
                arguments = ", ".join(f"*({name}*)(slots + {8 * n})" for n, name in enumerate(kernel.types))
                cases.append(f"case {number}: return kernel_{number}({arguments});")
            kernel.number = numbers[kernel.source]
    if not numbers:
        return
    switch = [
        '#line 1 "switch"',
        "static void kernel(int64_t number, uintptr_t slots) { switch (number) {",
        *cases,
        "}}",
    ]
    entry = internals.build_cpp(["int64_t", "uintptr_t"], "\n".join(definitions + switch))
    for kernels in members:
        for kernel in kernels:
            kernel.entry = entry
