"""Finding the OpenCL devices, and choosing one."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_VENDORS = "OCL_ICD_VENDORS"
_NO_RUNTIME = (
    "No OpenCL device was found. Install your GPU's OpenCL driver, or a runtime for the CPU: Intel's with the extra "
    "`ocl-cpu` (pip install '.[ocl-cpu]' in torchparity's folder), or PoCL (apt install pocl-opencl-icd, or "
    "conda install -c conda-forge pocl-cpu)."
)


class DeviceInfo(NamedTuple):
    """An OpenCL device, as `torch.ocl.list_devices()` shows it."""

    number: int
    name: str
    platform: str
    #: gpu, cpu or other.
    kind: str
    total_memory: int
    compute_units: int


def opencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise RuntimeError(
            f"The ocl device needs pyopencl ({error}). In torchparity's folder, run pip install '.[ocl]', or "
            "pip install '.[ocl-cpu]' if this machine has no OpenCL runtime."
        ) from None
    return pyopencl


@contextmanager
def _with_runtimes_of_this_environment() -> Iterator[None]:
    """Shows OpenCL's loader the drivers that pip and conda installed too. It reads only one folder, once."""
    prefix = Path(sys.prefix)
    own = [str(path) for path in prefix.glob("lib/libintelocl.so")]  # its own .icd file names a wrong path
    own += [path.read_text().strip() for path in prefix.glob("etc/OpenCL/vendors/*.icd") if "intel" not in path.name]
    if _VENDORS in os.environ or not own:
        yield
        return
    system = [path.read_text().strip() for path in sorted(Path("/etc/OpenCL/vendors").glob("*.icd"))]
    with tempfile.TemporaryDirectory() as folder:
        for number, library in enumerate(dict.fromkeys(system + own)):
            Path(folder, f"{number}.icd").write_text(library + "\n")
        os.environ[_VENDORS] = folder
        try:
            yield
        finally:
            del os.environ[_VENDORS]


@cache
def find_devices() -> list[tuple[DeviceInfo, Any]]:
    """The usable OpenCL devices, GPUs first, each with its pyopencl object."""
    cl = opencl()
    devices = []
    with _with_runtimes_of_this_environment(), suppress(cl.Error):  # having no platform is an error to OpenCL
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += [
                    d for d in platform.get_devices() if d.available and d.compiler_available and d.endian_little
                ]

    def kind(device: Any) -> str:
        return "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"

    devices.sort(key=lambda device: (("gpu", "other", "cpu").index(kind(device)), device.platform.name))
    return [
        (DeviceInfo(number, d.name.strip(), d.platform.name, kind(d), d.global_mem_size, d.max_compute_units), d)
        for number, d in enumerate(devices)
    ]


def choose_device(choice: str) -> tuple[DeviceInfo, Any]:
    """The device with this number, kind, or part of its name or its platform's. An empty choice takes the first."""
    devices = find_devices()
    if not devices:
        raise RuntimeError(_NO_RUNTIME)
    wanted = choice.strip().lower()
    for info, device in devices:
        words = f"{info.name} {info.platform} {device.platform.version}".lower()
        if wanted in (str(info.number), info.kind) or (not wanted.isdigit() and wanted in words):
            return info, device
    listed = "; ".join(f"{info.number}: {info.name} ({info.platform})" for info, _ in devices)
    raise RuntimeError(f"No OpenCL device matches {choice!r}. There are: {listed}.")
