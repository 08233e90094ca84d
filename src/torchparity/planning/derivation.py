"""Calls that follow from another: a backward call from its forward, an `out=` call from its functional form."""

import math
from functools import cache, partial
from typing import Any

from torchparity.calls import roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.signature import DEVICE
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import Conditions, Observation, Snapshot
from torchparity.sources.backward import first_backward_call
from torchparity.sources.siblings import adapt, functional_form, stem
from torchparity.variations.preconditions import meets_preconditions
from torchparity.workers.sandbox import Sandbox

# Elements after every tensor, to show a write past its end.
SPARE = 4
# The CPU's answers without data, by what decides their shapes.
KnownResults = dict[object, Observation]


def root_of(call: Call) -> Call:
    """The call to vary in order to get a valid variant of `call`."""
    functional = functional_form(call.op)
    return call.origin or (functional and adapt(call, functional)) or call


def derive(op: str, roots: list[Call], reference: Sandbox, known: KnownResults | None = None) -> list[Call | None]:
    """The call of `op` that each root leads to, or None if it leads to none. `known` is read and added to."""
    wanted = stem(op)
    sound = [root if meets_preconditions(root) else None for root in roots]
    forwards = [root for root in sound if root and stem(root.op) != wanted]
    traced = iter(reference.run(forwards, partial(first_backward_call, wanted)))
    calls: list[Call | None] = []
    for root in sound:
        if root is None or stem(root.op) == wanted:
            calls.append(root)
        else:
            found = next(traced)
            calls.append(found if isinstance(found, Call) else None)
    if functional := functional_form(op):
        calls = [call if call is None or call.op == functional else adapt(call, functional) for call in calls]
        results = iter(_shapes_of_results([call for call in calls if call], reference, {} if known is None else known))
        calls = [call and _with_outputs(op, call, next(results)) for call in calls]
    calls = [call if call is None or call.op == op else adapt(call, op) for call in calls]
    return [call and ready_for_any_target(call) for call in calls]


def _shapes_of_results(calls: list[Call], reference: Sandbox, known: KnownResults) -> list[Observation]:
    """A call that differs from a valid one only in its values is not run, unless values decide the shapes."""
    keys = [_without_values(call) for call in calls]
    unknown = [number for number, key in enumerate(keys) if key not in known]
    answers = dict(zip(unknown, reference.observe([calls[number] for number in unknown], Conditions(with_data=False))))
    known |= {keys[number]: answer for number, answer in answers.items() if answer.returned}
    return [answers.get(number) or known[key] for number, key in enumerate(keys)]


def _without_values(call: Call) -> object:
    key = call.key()
    if "dynamic_output_shape" in call.signature.tags:
        return key
    return tuple(
        [(item.shape, item.dtype) if type(item) is TensorSpec and item.kind != "int" else item for item in key]
    )


def ready_for_any_target(call: Call) -> Call:
    """With guards after each tensor, and with each argument on the right side of a device."""
    changes: dict[Slot, Any] = {
        slot: tensor._replace(spare=tensor.spare or SPARE, host=tensor.host or roles.stays_on_host(call, slot))
        for slot, tensor in call.tensors()
        if not tensor.spare or roles.stays_on_host(call, slot)
    }
    if "device" in call.signature.position and call.get("self") is None:
        changes[call.signature.position["device"], -1] = DEVICE  # a factory would otherwise run on the CPU
    return call.replace_all(changes) if changes else call


def _with_outputs(op: str, functional: Call, observation: Observation) -> Call | None:
    """A call that the CPU refuses keeps empty outputs: the target must still not die of it."""
    call = None if observation.fatal else adapt(functional, op)
    if call is None or not observation.returned:
        return call
    outs = [_output_for(result) for result in observation.results]
    positions = call.signature.outs
    changes: dict[Slot, Any] = {}
    if len(positions) == 1 and call.parameter((positions[0], -1)).type.startswith("List"):
        changes[positions[0], -1] = tuple(outs)
    elif len(positions) == len(outs):
        changes = {(position, -1): out for position, out in zip(positions, outs)}
    return call.replace_all(changes)


@cache
def _stale(dtype: str) -> bytes:
    """What an output holds beforehand: unlike zeros, it shows when it isn't overwritten."""
    return TensorSpec.of([55], dtype).data


def _output_for(result: Any) -> TensorSpec:
    dtype, shape = (result.dtype, result.shape) if isinstance(result, Snapshot) else ("float32", (0,))
    # Room for a kernel that takes the output for a wider dtype, so that it is caught and doesn't corrupt the heap.
    return TensorSpec(shape, dtype, _stale(dtype), spare=min(SPARE + math.prod(shape), 1024))


def lacks_forward(call: Call) -> bool:
    """Whether it is a backward call whose forward is unknown. Only its dtypes and layouts can be varied safely."""
    return roles.has_unchecked_preconditions(call) and call.origin is None


def transplant(old: Call, new: Call, keep_out_shapes: bool) -> Call:
    """`new` with the dtypes, layouts and output mask that were given to `old` directly."""
    before = dict(old.tensors())
    changes: dict[Any, Any] = {}
    for slot, tensor in new.tensors():
        if model := before.get(slot):
            keep = keep_out_shapes and new.parameter(slot).is_out
            changes[slot] = model if keep else tensor.with_dtype(model.dtype).with_layout_of(model)
    if "input_dtype" in new.signature.position:
        new = new.set(input_dtype=old.get("input_dtype"))
    if "output_mask" in new.signature.position:
        both = zip(old.get("output_mask"), new.get("output_mask"))
        new = new.set(output_mask=tuple(before and after for before, after in both))
    return new.replace_all(changes)._replace(grad=old.grad, dynamic=old.dynamic, private=old.private)
