"""Telling PyTorch about the device."""

import itertools
from typing import Any

import torch

from torchparity.ocl import torch_internals

_KEY = "PrivateUse1"
# These fall back although they have a generic kernel: it refuses unknown devices, loses one of the CPU's checks, or
# writes through the tensor's address, which for a plain buffer is made up.
_BYPASS_GENERIC_KERNEL = frozenset(
    """
    conj_physical_ kaiser_window kaiser_window.periodic kaiser_window.beta
    mode.values addr_ quantile.out nanquantile.out range.out_
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward
    """.split()
)
# A library takes its kernels with it when it is collected.
_libraries: list[torch.library.Library] = []


def register() -> None:
    torch_internals.name_device("ocl")
    # These need the name.
    from torchparity.ocl import autocast, module, patches
    from torchparity.ocl.fallback import run_on_cpu
    from torchparity.ocl.ops import COMPOSITES, KERNELS

    torch_internals.create_device(module, patches.DeviceGuard())
    aten, anything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, anything))
    for name, kernel in KERNELS.items():
        aten.impl(name, kernel, _KEY)
    for key in ("Conjugate", "Negative"):  # resolving a lazy bit is itself a copy
        aten.impl("_copy_from", torch.library.fallthrough_kernel, key)
    anything.fallback(run_on_cpu, _KEY)

    def falling_back(name: str) -> Any:
        return lambda *args, **kwargs: run_on_cpu(torch_internals.find_operator(name), *args, **kwargs)

    # A generic kernel outranks the fallback, and may round or refuse unlike the CPU's own.
    for name in (torch_internals.operators_with_a_cpu_and_a_generic_kernel() | _BYPASS_GENERIC_KERNEL) - KERNELS.keys():
        aten.impl(name, falling_back(name), _KEY)
    for (name, kernel), key in itertools.product(COMPOSITES.items(), (_KEY, f"Autograd{_KEY}")):
        aten.impl(name, kernel, key)
    autocast.register(aten, anything)
    patches.apply()
    if torch_internals.has_inductor_started():
        from torchparity.ocl.inductor import registration

        registration.register()
