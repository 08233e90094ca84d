"""The layout axis. It applies to outputs as well as inputs."""

from collections.abc import Callable, Iterator
from random import Random

from torchparity.calls import roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec, dense_strides
from torchparity.variations.dtype import retype
from torchparity.variations.registry import Axis, Rewrite, each_and_all, shuffled, variation

# Gives one tensor a layout, or None if it cannot have it.
Change = Callable[[TensorSpec, Random], TensorSpec | None]


def _restride(tensor: TensorSpec, order: list[int], step: int = 1, gap: int = 0) -> TensorSpec | None:
    changed = tensor.with_strides(dense_strides(tensor.shape, order, step, gap))
    return None if changed == tensor else changed


def stepped_tensor(tensor: TensorSpec) -> TensorSpec:
    return _restride(tensor, list(range(tensor.rank)), step=2) or tensor


def _layout(draws: int = 8) -> Callable[[Change], Rewrite]:
    """Makes a variation that gives the layout to each tensor alone, and to all."""

    def register(change: Change) -> Rewrite:
        def on_all(call: Call, rng: Random) -> Iterator[Call]:
            if changes := {slot: new for slot, tensor in call.tensors() if (new := change(tensor, rng)) is not None}:
                yield call.replace_all(changes)

        @variation(Axis.LAYOUT, draws, name=change.__name__, thorough=on_all)
        def rewrite(call: Call, rng: Random) -> Iterator[Call]:
            return each_and_all(call, call.tensors(), rng, lambda tensor: change(tensor, rng))

        return rewrite

    return register


def _channels_last(tensor: TensorSpec, gap: int) -> TensorSpec | None:
    return _restride(tensor, [0, *range(2, tensor.rank), 1], gap=gap) if tensor.rank in (4, 5) else None


@_layout(draws=12)
def transposed(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Dense, so it passes for contiguous with kernels that only check for gaps."""
    order = list(range(tensor.rank))
    swapped = order[:-2] + order[-2:][::-1]
    return _restride(tensor, rng.choice((swapped, order[::-1], shuffled(order, rng))) if tensor.rank > 2 else swapped)


@_layout(draws=12)
def stepped(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Like `x[..., ::2]`: no dimension has stride 1."""
    return stepped_tensor(tensor) if tensor.rank else None


@_layout()
def sliced(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Like `x[:, :n]`: rows are contiguous, but further apart than they are long."""
    return _restride(tensor, list(range(tensor.rank)), gap=rng.choice((1, 3)))


@_layout(draws=12)
def storage_offset(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Kernels that start from the storage's base pointer read the wrong elements. Odd offsets are misaligned too."""
    return tensor.with_offset(rng.choice((1, 3, 3, 16 if DTYPES[tensor.dtype].size > 1 else 2)))


@_layout(draws=6)
def channels_last(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """The memory format that many kernels have a second implementation for."""
    return _channels_last(tensor, gap=0)


@_layout(draws=4)
def channel_slice(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Like `x[:, 1:-1]` of a channels-last tensor, which suggests that format and is not dense in it."""
    changed = _channels_last(tensor, gap=2)
    return changed and changed.with_offset(1)


@_layout(draws=4)
def transposed_slice(tensor: TensorSpec, rng: Random) -> TensorSpec | None:
    """Like `x.mT[..., 1:, :]`, or the heads of a fused projection: permuted, with gaps, at an odd offset."""
    order = list(range(tensor.rank))
    swapped = [0, 2, 1, 3] if tensor.rank == 4 and rng.random() < 0.5 else order[:-2] + order[-2:][::-1]
    changed = _restride(tensor, swapped, gap=1) if tensor.rank > 1 else None
    return changed and changed.with_offset(1)


@variation(Axis.LAYOUT)
def expanded(call: Call, rng: Random) -> Iterator[Call]:
    """With stride 0 the storage is smaller than the tensor."""

    def change(tensor: TensorSpec) -> TensorSpec | None:
        long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
        if not long:
            return None
        chosen = long if rng.random() < 0.25 else [rng.choice(long)]
        stored = tuple(1 if dim in chosen else size for dim, size in enumerate(tensor.shape))
        strides = dense_strides(stored, range(tensor.rank))
        shrunk = tensor.with_strides(tuple(0 if dim in chosen else stride for dim, stride in enumerate(strides)))
        # A kernel that ignores strides then meets guard elements, and not the heap.
        return shrunk._replace(spare=tensor.spare + min(tensor.numel, 4096))

    # Expanding changes the values that are seen, which a backward operator may rely on.
    unchecked = roles.has_unchecked_preconditions(call)
    tensors = [
        (slot, tensor)
        for slot, tensor in call.tensors()
        if ("grad" in call.parameter(slot).name if unchecked else roles.role(call, slot, tensor) is not Role.STRUCTURE)
    ]
    return each_and_all(call, tensors, rng, change)


@variation(Axis.LAYOUT, draws=12)
def conjugate_bit(call: Call, rng: Random) -> Iterator[Call]:
    """`x.conj()` only sets a flag, which a kernel that reads memory must honour."""
    if not any(tensor.kind == "complex" for _, tensor in call.tensors()):
        call = retype(call, "complex64")

    def change(tensor: TensorSpec) -> TensorSpec | None:
        if tensor.kind != "complex":
            return None
        if tensor.rank > 1 and tensor.strides is None and not tensor.storage and rng.random() < 0.4:
            tensor = _restride(tensor, [*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2]) or tensor  # `x.mH`
        return tensor._replace(conj=True)

    return each_and_all(call, call.tensors(), rng, change)


@variation(Axis.LAYOUT, draws=6)
def negative_bit(call: Call, rng: Random) -> Iterator[Call]:
    """`x.conj().imag` is negated by a flag too."""

    def change(tensor: TensorSpec) -> TensorSpec | None:
        if tensor.neg or not is_inexact(tensor.dtype):
            return None
        # Stored negated, so that the values stay in the operator's domain.
        negated = tensor.with_values([-value for value in tensor.values] or [1])
        return negated._replace(neg=True, drift=-tensor.drift)

    return each_and_all(call, call.tensors(), rng, change)


@variation(Axis.LAYOUT)
def shared_storage(call: Call, rng: Random) -> Iterator[Call]:
    """Two arguments are the same tensor, or neighbours in one storage, or alternate in it, or overlap."""
    tensors = [(slot, tensor) for slot, tensor in roles.with_role(call, Role.DATA, Role.OUT) if not tensor.host]
    pairs = [(a, b) for n, a in enumerate(tensors[:6]) for b in tensors[n + 1 : 6] if a[1].dtype == b[1].dtype]
    ways = ("beside",) if roles.has_unchecked_preconditions(call) else ("same", "beside", "interleaved", "overlapping")
    for ((slot, first), (other, second)), way in shuffled(((pair, way) for pair in pairs for way in ways), rng):
        first = first._replace(storage=1)
        if way == "same" and first.shape == second.shape:
            yield call.replace_all({slot: first, other: first})
        elif way == "interleaved" and first.rank and second.rank:
            even, odd = stepped_tensor(first), stepped_tensor(second)._replace(storage=1, offset=first.offset + 1)
            yield call.replace_all({slot: even, other: odd})
        elif way in ("beside", "overlapping") and first.numel > 1:
            offset = first.offset + (first.extent if way == "beside" else 1)
            yield call.replace_all({slot: first, other: second._replace(storage=1, offset=offset)})
