"""Telling Inductor and Dynamo about the device."""

import hashlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._inductor import graph, ir, lowering, scheduler
from torch._inductor.codegen import common
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from torchparity.ocl import module, runtime
from torchparity.ocl.codegen.primitives import PRIMITIVES
from torchparity.ocl.inductor.compiled import CompiledKernel
from torchparity.ocl.inductor.fused_kernel import FusedKernel
from torchparity.ocl.tensors import NAME

# Pointwise operators that Inductor takes every code generator to have, beyond those of its table of special functions.
_WITHOUT_PRIMITIVE = ("erfinv", "frexp")


class Scheduling(SIMDScheduling):
    kernel_type = FusedKernel

    @classmethod
    def get_backend_features(cls, device: torch.device) -> OrderedSet[common.BackendFeature]:
        return OrderedSet([common.BackendFeature.INPLACE_BUFFERS])

    @classmethod
    def get_tiling_and_scores(cls, node_schedule: Any, numel: Any, reduction_numel: Any = 1, *_: Any, **__: Any) -> Any:
        """One flat index of each kind. The kernel splits them into rows itself."""
        return cls.create_tiling([numel], [reduction_numel]), None

    def define_kernel(self, src_code: str, node_schedule: Any, kernel: Any) -> str:
        wrapper = V.graph.wrapper_code
        if src_code not in wrapper.src_to_kernel:
            wrapper.src_to_kernel[src_code] = name = f"ocl_kernel_{wrapper.next_kernel_suffix()}"
            imports = f"from {CompiledKernel.__module__} import CompiledKernel"
            wrapper.define_kernel(name, src_code, metadata=imports, gpu=False)
        return str(wrapper.src_to_kernel[src_code])


class _CacheKey(CustomGraphModulePass):
    """A pass that changes nothing. Inductor's disk cache would otherwise outlive the generator and its schedule."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        pass

    def uuid(self) -> Any:
        device = runtime.runtime() if runtime.is_started() else None
        return _digest_of_sources(), device and (device.lanes, "cl_khr_fp64" in device.extensions)


@cache
def _digest_of_sources() -> str:
    files = sorted(Path(module.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class _Interface(DeviceInterface):
    device = module.device  # type: ignore[assignment]
    current_device = staticmethod(module.current_device)
    device_count = staticmethod(module.device_count)
    is_available = staticmethod(module.is_available)
    synchronize = staticmethod(module.synchronize)

    @staticmethod
    def is_bf16_supported(including_emulation: bool = False) -> bool:
        return True

    @staticmethod
    def get_compute_capability(device: Any = None) -> str:
        return ""

    class Worker(DeviceInterface.Worker):
        current_device = staticmethod(module.current_device)

        @staticmethod
        def get_device_properties(device: Any = None) -> Any:
            return SimpleNamespace(multi_processor_count=module.get_device_properties().compute_units)


def _eager_on_the_device(op: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def lower(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(arg, ir.TensorBox) and ir.get_device_type(arg) == NAME for arg in args)
        return (lowering.fallback_handler(op, add_to_fallback_set=False) if is_ours else original)(*args, **kwargs)

    return lower


def _leave_special_functions_to_eager() -> None:
    missing = [entry.name for name, entry in common.pointwise_overrides_data.items() if name not in PRIMITIVES]
    for name in (*missing, *_WITHOUT_PRIMITIVE):
        for packet in filter(None, (getattr(space, name, None) for space in (torch.ops.aten, torch.ops.prims))):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if op in lowering.lowerings:
                    lowering.lowerings[op] = _eager_on_the_device(op, lowering.lowerings[op])


def _searching_in_logical_order(original: Callable[..., Any]) -> Callable[..., Any]:
    """Over several dimensions, Inductor counts positions in memory's order on any device that it doesn't know."""

    @wraps(original)
    def lower(x: Any, axis: int | None = None, keepdims: bool = False, **options: Any) -> Any:
        if axis is not None or len(x.get_size()) < 2 or ir.get_device_type(x) != NAME:
            return original(x, axis, keepdims, **options)
        position = original(lowering.view(x, [x.get_numel()]), 0, False, **options)
        return lowering.view(position, [1] * len(x.get_size())) if keepdims else position

    return lower


def _keep_the_layouts_of_convolutions() -> None:
    """Inductor would make them channels-last, and the device's kernels would then copy each weight back."""
    original = graph.GraphLowering.decide_layout_opt

    def decide(gm: torch.fx.GraphModule, **options: Any) -> bool:
        values = (node.meta.get("val") for node in gm.graph.nodes)
        is_ours = any(isinstance(value, torch.Tensor) and value.device.type == NAME for value in values)
        return not is_ours and original(gm, **options)

    graph.GraphLowering.decide_layout_opt = staticmethod(decide)  # type: ignore[method-assign]


def _never_invert_indices() -> None:
    """To fuse more on devices, Inductor rewrites a node's indices in a way that makes `repeat` read out of bounds."""
    original = scheduler.Scheduler.shared_data_after_inverting_indexing

    def invert(self: Any, node1: Any, node2: Any) -> int:
        return -1 if getattr(node1.get_device(), "type", None) == NAME else original(self, node1, node2)

    scheduler.Scheduler.shared_data_after_inverting_indexing = invert  # type: ignore[method-assign]


@cache
def register() -> None:
    common.register_backend_for_device(NAME, Scheduling, PythonWrapperCodegen, device_custom_pass=_CacheKey())
    common.register_device_op_overrides(NAME, CpuDeviceOpOverrides())
    register_interface_for_device(NAME, _Interface)
    _leave_special_functions_to_eager()
    _keep_the_layouts_of_convolutions()
    _never_invert_indices()
    for op in (torch.ops.aten.argmax.default, torch.ops.aten.argmin.default):
        lowering.lowerings[op] = _searching_in_logical_order(lowering.lowerings[op])
