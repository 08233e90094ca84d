"""What each compiler needs to have installed. Imports none of it."""

import os
import shutil
import sys
from importlib import metadata
from typing import NamedTuple

from torchparity.errors import TorchparityError


class Requirements(NamedTuple):
    location: str
    description: str
    distributions: tuple[str, ...]


_HERE = "torchparity.targets.compilers"
COMPILERS = {
    "inductor": Requirements(f"{_HERE}.inductor:Inductor", "torch.compile; also inductor:DEVICE", ("torch",)),
    "torch-mlir": Requirements(f"{_HERE}.torch_mlir:TorchMlir", "linalg on the reference backend", ("torch-mlir",)),
    "iree": Requirements(
        f"{_HERE}.iree:Iree", "IREE on the CPU", ("iree-turbine", "iree-base-compiler", "iree-base-runtime")
    ),
    "onnxruntime": Requirements(
        f"{_HERE}.onnxruntime:OnnxRuntime", "torch.onnx on ONNX Runtime's CPU", ("onnxruntime", "onnxscript")
    ),
    "executorch": Requirements(f"{_HERE}.executorch:ExecuTorch", "ExecuTorch's CPU kernels", ("executorch",)),
}
# Other builds of the same package.
_VARIANTS = {"onnxruntime": ("onnxruntime-gpu", "onnxruntime-openvino")}
_DEFAULT_CXX, _GET_CXX = (
    ("clang++", "xcode-select --install") if sys.platform == "darwin" else ("g++", "apt install g++")
)


def _version(distribution: str) -> str | None:
    for name in (distribution, *_VARIANTS.get(distribution, ())):
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
    return None


def versions(name: str) -> str:
    return ", ".join(filter(None, map(_version, COMPILERS[name].distributions))) if name in COMPILERS else ""


def install_command(name: str) -> str:
    return f"pip install 'torchparity[{name}]'"


def what_is_missing(name: str) -> str | None:
    """With the remedy."""
    if absent := [item for item in COMPILERS[name].distributions if not _version(item)]:
        return f"needs {' and '.join(absent)}: {install_command(name)}"
    if name == "inductor" and not shutil.which(cxx := os.environ.get("CXX", _DEFAULT_CXX)):
        return f"needs a C++ compiler, and {cxx!r} was not found: install one ({_GET_CXX}), or set CXX to its path"
    return None


def require(name: str) -> None:
    if missing := what_is_missing(name):
        raise TorchparityError(f"The target {name} {missing}")
