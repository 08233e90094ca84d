"""Inductor, the default backend of `torch.compile`."""

from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.errors import TorchparityError, unknown
from torchparity.targets.compilers import cpp_kernels, internals
from torchparity.targets.compilers.base import Listing
from torchparity.targets.compilers.dynamo import Dynamo
from torchparity.targets.compilers.facts import Costs
from torchparity.targets.compilers.merging import Function, Graph
from torchparity.targets.device import Device
from torchparity.targets.names import DEVICES


class Inductor(Dynamo):
    _has_packs = True
    _costs = Costs(lowering=60, pack=700, member=30, most_graphs=48)

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        try:
            kind = torch.device(device).type
        except RuntimeError:
            hint = "For a device that a package registers, add --import PACKAGE."
            raise unknown("device", device, ("cpu", *DEVICES), hint) from None
        self._on_device = Device(device) if device != "cpu" else None
        if self._on_device:  # whatever isn't fused runs the device's own kernels
            self.has_every_dtype, self._devices = False, self._on_device._devices
        if not internals.inductor_has_backend(kind) or kind == "meta":
            raise TorchparityError(
                f"Inductor has no code generator for {kind!r}. If a package registers one, name it with --import."
            )
        super().__init__("inductor", None)

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        return storage.to(self.device)

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._on_device and op is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            return self._on_device.run(op, args, kwargs)  # the preflight's transfers, which no graph makes
        return super().run(op, args, kwargs)

    def _lower(self, graph: Graph) -> tuple[Function, list[cpp_kernels.Kernel]]:
        """Each graph gets its own code, as it would alone. Only the C++ compiler's start is worth sharing."""
        with cpp_kernels.deferred() as kernels:
            return internals.inductor_compile(*graph), kernels

    def _link(self, lowered: list[Any]) -> list[Function]:
        cpp_kernels.build([kernels for _, kernels in lowered])
        return [function for function, _ in lowered]

    def _link_cost(self, lowered: Any) -> float:
        return sum(kernel.source.count(";") for kernel in lowered[1]) / 15

    def _listing(self, graph: Graph, lowered: bool) -> Listing:
        modules: list[str] = []
        with internals.inductor_code_goes_to(modules.append):
            self._lower(graph)
        return Listing(".inductor.txt", "\n".join(modules)) if modules else super()._listing(graph, lowered)

    def _warm_up(self) -> None:
        torch_internals.load_lazy_modules()
        internals.remember_simplified_indices()
        # In Inductor's usual cache, which then has its precompiled header and its probes of the CPU for the next run.
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.ones(3, device=self.device)).cpu()
        internals.forget_compiled()
