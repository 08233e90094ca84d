"""CPU tensors among a device's, where PyTorch allows them. A kernel that misses one reads a host address on the device.

Only a target with memory of its own can tell these calls from others, so they are no part of the usual plan.
"""

from collections.abc import Iterator

from torchparity.calls import operators
from torchparity.calls.call import Call, Slot
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.dtype import retype

_DTYPES = ("float32", "float16", "int64")
_MOST_SEEDS, _LARGEST_SEED = 6, 1000


def _scalar_slots(call: Call) -> list[Slot]:
    names = ["value", "values"] if operators.is_in(call.op, operators.TAKING_CPU_VALUES) else []
    names += ["self", "other"] if operators.is_in(call.op, operators.TAKING_CPU_OPERANDS) else []
    read = [slot for slot, _ in call.tensors() if not call.parameter(slot).is_out]
    wanted = (slot for slot in read if call.parameter(slot).name in names and not call.parameter(slot).written)
    return list(wanted) if len(read) > 1 else []


def _index_slots(call: Call) -> list[Slot]:
    takes_them = operators.is_in(call.op, operators.TAKING_CPU_INDICES)
    return [slot for slot, _ in call.tensors() if takes_them and call.parameter(slot).name == "indices"]


def optional_host_slots(call: Call) -> list[Slot]:
    """The tensors that are on the CPU and might as well be on the device."""
    on_host = [slot for slot, tensor in call.tensors() if tensor.host]
    return [slot for slot in on_host if slot in (*_scalar_slots(call), *_index_slots(call))]


def with_cpu_tensors(seeds: list[Call]) -> Iterator[Call]:
    """Some are invalid, and the caller leaves those out."""
    usable = [seed for seed in seeds if 1 < seed.numel <= _LARGEST_SEED]
    for call in (retype(seed, dtype) for seed in usable[:_MOST_SEEDS] for dtype in _DTYPES):
        tensors = dict(call.tensors())
        for slot in _scalar_slots(call):
            yield call.replace(slot, TensorSpec.of([3], tensors[slot].dtype, ())._replace(host=True))
        if indices := _index_slots(call):
            yield call.replace_all({slot: tensors[slot]._replace(host=True) for slot in indices})
