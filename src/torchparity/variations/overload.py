"""The overload axis. Each overload has its own seeds; these vary what only some forms have."""

import itertools
from collections.abc import Iterator
from random import Random

from torchparity.calls import operators, roles, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.gradients import differentiable
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.variations.registry import Axis, each_and_all, shuffled, variation
from torchparity.variations.reshaping import like_values


@variation(Axis.OVERLOAD, draws=6, direct=True)
def out_is_resized(call: Call, rng: Random) -> Iterator[Call]:
    """An empty `out=` is given the result's shape."""
    return each_and_all(call, roles.with_role(call, Role.OUT), rng, lambda out: out.plain().with_shape((0,)))


@variation(Axis.OVERLOAD, draws=5, direct=True)
def out_has_another_shape(call: Call, rng: Random) -> Iterator[Call]:
    """Deprecated, but still resized. One that must grow gets new storage, so a pointer taken earlier is stale."""

    def reshaped(out: TensorSpec) -> TensorSpec:
        return out.plain().with_shape((rng.choice((out.numel, out.numel + 2, 1)),))

    return each_and_all(call, roles.with_role(call, Role.OUT), rng, reshaped)


@variation(Axis.OVERLOAD, draws=12, direct=True)
def output_is_an_input(call: Call, rng: Random) -> Iterator[Call]:
    """As in `sub(x, y, out=y)`. A kernel that writes before it has read everything loses that input."""
    tensors = [(slot, tensor) for slot, tensor in roles.with_role(call, Role.DATA, Role.OUT) if not tensor.host]
    written = [(slot, tensor) for slot, tensor in tensors if call.parameter(slot).written]
    inputs = [(slot, tensor) for slot, tensor in tensors if not call.parameter(slot).written]
    for (slot, output), (other, source) in shuffled(itertools.product(written[:3], inputs[:6]), rng):
        if (output.shape, output.dtype) == (source.shape, source.dtype) and call.signature.pointwise:
            yield call.replace_all(dict.fromkeys((slot, other), source._replace(storage=1)))


@variation(Axis.OVERLOAD, draws=6)
def number_for_tensor(call: Call, rng: Random) -> Iterator[Call]:
    """A Python number promotes more weakly than a 0-d tensor does."""
    other = call.get("other")
    if not operators.is_in(call.op, operators.TAKING_NUMBERS) or call.parameter((1, -1)).type != "Tensor":
        return
    if type(other) is TensorSpec:
        yield from (call.set(other=number) for number in shuffled((2, -3, 0.1, 2.5, True), rng))
    elif type(other) in (int, float):
        yield call.set(other=TensorSpec.of([other], "int64" if type(other) is int else "float64", ()))


@variation(Axis.OVERLOAD, draws=6)
def list_lengths(call: Call, rng: Random) -> Iterator[Call]:
    """Kernels over many tensors take them in batches, and have a shortcut for one."""
    lists = {n: value for n, p, value in call.named() if p.type in ("List[Tensor]", "List[number]") and value}
    if not lists or "indices" in call.signature.position or "params" in call.signature.position:
        return
    for length in shuffled((1, 3, 5, 40), rng):
        longer = call.replace_all({(n, -1): (value * length)[:length] for n, value in lists.items()})
        if sum(tensor.numel for _, tensor in longer.tensors()) <= 8192:
            data = roles.with_role(longer, Role.DATA)
            yield longer.replace_all({slot: t.with_data(like_values(t, slot[0] + 3 * slot[1])) for slot, t in data})


@variation(Axis.OVERLOAD, draws=20, direct=True)
def with_gradients(call: Call, rng: Random) -> Iterator[Call]:
    """A composite operator reaches other kernels on a device, backward too."""
    facts = call.signature
    mutates = any(parameter.written for parameter in facts.parameters)
    if not mutates and any(differentiable(call)) and torch_internals.is_composite(facts.operator):
        yield call._replace(grad=True)
