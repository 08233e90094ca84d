"""Arguments that are written while another argument, or another element of their own, shares their memory."""

from collections.abc import Iterator

import torch

from torchparity.calls.call import Call, Slot
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.call_tensors import covered
from torchparity.judge.comparison import Chunk, Comparison, once_per_comparison
from torchparity.judge.contents import contents_of
from torchparity.judge.dependence import Dependents, Masks
from torchparity.judge.second_opinions import is_elementwise
from torchparity.judge.verdict import Place
from torchparity.reasons import Reason


def _written(call: Call) -> list[tuple[Slot, TensorSpec]]:
    if "inplace_view" in call.signature.tags:  # only the metadata is written
        return []
    return [(slot, tensor) for slot, tensor in call.tensors() if call.parameter(slot).written]


def _neighbours(call: Call) -> Iterator[tuple[TensorSpec, Slot, TensorSpec]]:
    """Each written tensor, with each other one in its storage. Reading an element and then writing it is safe."""
    for slot, written in _written(call):
        for other_slot, other in call.tensors() if written.storage else ():
            if other_slot != slot and (other.storage, other.dtype) == (written.storage, written.dtype):
                identical = (other.shape, other.stride, other.offset) == (written.shape, written.stride, written.offset)
                if not (identical and is_elementwise(call) and not call.parameter(other_slot).written):
                    yield written, other_slot, other


def _overwritten(call: Call) -> Masks:
    """For each argument, its elements that another argument's writes reach."""
    masks: Masks = {}
    for written, slot, other in _neighbours(call):
        memory = covered([written], max(written.storage_size, other.storage_size))
        if (mask := memory.as_strided(other.shape, other.stride, other.offset)).any():
            masks[slot] = mask | masks.get(slot, False)
    return masks


def overlaps(call: Call) -> bool:
    may_grow = any(not written.numel for written, _, _ in _neighbours(call))
    return may_grow or any(tensor.overlaps_itself for _, tensor in _written(call)) or bool(_overwritten(call))


def overwritten_inputs_may_change(comparison: Comparison) -> None:
    """Their other elements must stay. Nothing is left where two writes meet, or where values decide a shape."""
    call, masks = comparison.call, _overwritten(comparison.call)
    inputs = list(comparison.expected.inputs)
    is_resized = any(after and after.shape != spec.shape for after, (_, spec) in zip(inputs, call.tensors()))
    writes_meet = any(slot in masks or tensor.overlaps_itself for slot, tensor in _written(call))
    if is_resized or writes_meet or "dynamic_output_shape" in call.signature.tags:
        comparison.unchecked = Reason.OUTPUT_OVERLAPS
        return
    for number, ((slot, spec), after) in enumerate(zip(call.tensors(), comparison.actual.inputs)):
        if slot in masks:
            comparison.settle(Place(True, number), masks[slot], None)
            if inputs[number] is None and after and after.shape == spec.shape:
                inputs[number] = after._replace(data=contents_of(comparison.tensors[slot]))
    comparison.expected = comparison.expected._replace(inputs=tuple(inputs))


def has_an_out_beside_an_input(call: Call) -> bool:
    return bool(call.signature.outs) and any(_neighbours(call))


def resized_out_may_overlap(comparison: Comparison) -> None:
    """An `out=` of another shape becomes dense from where it starts."""
    call = comparison.call
    resized = {
        slot: spec._replace(shape=after.shape, strides=None)
        for (slot, spec), after in zip(call.tensors(), comparison.expected.inputs)
        if after and after.shape != spec.shape
    }
    if resized and _overwritten(call.replace_all(resized)):
        comparison.unchecked = Reason.OUTPUT_OVERLAPS


@once_per_comparison
def _readers(comparison: Comparison) -> Dependents:
    return Dependents(comparison, _overwritten(comparison.call))


def reads_what_is_overwritten(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    call, place = comparison.call, chunk.place
    is_read_only = place.is_input and not call.parameter(call.tensors()[place.number][0]).written
    is_overwritten = is_read_only and call.tensors()[place.number][0] in _overwritten(call)
    return torch.tensor(False) if is_overwritten else _readers(comparison).among(chunk)
