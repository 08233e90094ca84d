"""Which targets are usable on this machine."""

from importlib.util import find_spec

import torch

from torchparity.calls import torch_internals
from torchparity.errors import TorchparityError
from torchparity.targets.compilers import requirements
from torchparity.targets.importing import import_user_code
from torchparity.targets.names import BUILT_IN, DEVICES, OWN_DEVICES, installed_targets


def describe_targets(imports: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """Rows of name, state and description."""
    for module in imports:
        import_user_code(module)
    rows = [(name, "usable", description) for name, (_, description) in BUILT_IN.items()]
    for name, compiler in requirements.COMPILERS.items():
        missing = requirements.what_is_missing(name)
        state, detail = ("unavailable", missing) if missing else ("usable", requirements.versions(name))
        rows.append((name, state, f"{compiler.description}; {detail}"))
    for name in (*DEVICES, *{torch_internals.private_backend_name()} - {"privateuseone", *OWN_DEVICES}):
        available = getattr(getattr(torch, name, None), "is_available", bool)()
        rows.append((name, "usable" if available else "unavailable", f"a device of torch {torch.__version__}"))
    rows.append(("ocl", *_describe_ocl()))
    rows += [(name, "installed", entry.value) for name, entry in installed_targets().items()]
    rows.append(("python:PATH", "usable", "CPU eager in another interpreter, with its own torch"))
    return [*rows, ("FILE.py:FUNCTION", "usable", "your function(op, args, kwargs); also MODULE:FUNCTION")]


def _describe_ocl() -> tuple[str, str]:
    what = "torchparity's OpenCL device"
    if not find_spec("pyopencl"):
        return "unavailable", f"{what}; needs pyopencl: {requirements.install_command('ocl')}"
    try:
        import_user_code(OWN_DEVICES["ocl"])
    except TorchparityError as error:  # torch has room for one such device
        return "unavailable", f"{what}; {error}"
    if not torch.get_device_module("ocl").is_available():
        return "unavailable", f"{what}; needs an OpenCL driver, such as {requirements.install_command('ocl-cpu')}"
    return "usable", what
