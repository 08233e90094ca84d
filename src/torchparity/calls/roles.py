"""What an argument is for, stated once by its name and not once per operator."""

import enum
import math
from typing import Any

from torchparity.calls import operators
from torchparity.calls.call import Call, Slot
from torchparity.calls.custom import FUNCTION, custom_facts
from torchparity.calls.signature import Parameter
from torchparity.calls.tensor_spec import TensorSpec


class Role(enum.Enum):
    DATA = enum.auto()
    # Positions in another argument.
    INDEX = enum.auto()
    MASK = enum.auto()
    # Offsets, lengths, pivots, step counts: kernels trust these, so their values stay as they were traced.
    STRUCTURE = enum.auto()
    OUT = enum.auto()


_MASKS = frozenset({"mask", "condition", "attn_mask", "indices"})
_STRUCTURE = frozenset(
    """
    offsets lengths input_lengths target_lengths targets batch_sizes pivots LU_pivots sorter repeats offset2bag
    bag_size maximum_indices tensor_indices_or_sections zero_point growth_tracker info workspace is_target
    """.split()
)
_FLOAT_STRUCTURE = frozenset({"state_steps", "found_inf", "random_samples", "is_target"})
_NOT_ALWAYS_DATA = _MASKS | _STRUCTURE | _FLOAT_STRUCTURE | {"index", "target"}
_ON_HOST = frozenset({"batch_sizes", "tensor_indices_or_sections", "scalars", "high"})

# For a call that has no dtype.
NO_DTYPE = "none"
DIMS = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "dimension", "axis", "start_dim", "end_dim", "axis0", "axis1"})
# Lists that repeat the shape of a tensor, or give that of the result.
SIZES = frozenset({"size", "shape", "sizes", "normalized_shape", "input_sizes", "input_size", "self_sizes"})
# Values that mark an index as special.
SPECIAL_INDICES = frozenset({"padding_idx", "ignore_index"})
# The time that an operator takes grows with these values.
COUNTS = frozenset({"n", "steps", "end", "start", "step"})
# The order of a norm: a choice of formula more than an operand.
ORDERS = frozenset({"p", "ord"})


def role(call: Call, slot: Slot, tensor: TensorSpec) -> Role:
    parameter = call.signature.parameters[slot[0]]
    name = parameter.name
    if parameter.is_out:
        return Role.OUT
    if call.op == FUNCTION:
        return _role_in_a_function(name, tensor)
    if name not in _NOT_ALWAYS_DATA:
        return Role.DATA
    if name in _MASKS and tensor.dtype in ("bool", "uint8") and (name != "indices" or slot[1] >= 0):
        return Role.MASK
    if name in _FLOAT_STRUCTURE or (tensor.kind == "int" and name in _STRUCTURE):
        return Role.STRUCTURE
    is_class = name == "target" and operators.is_in(call.op, operators.CLASSIFICATION_LOSSES)
    if tensor.kind == "int" and (name in ("index", "indices") or is_class):
        return Role.STRUCTURE if index_bound(call, slot) is None else Role.INDEX
    return Role.DATA


def _role_in_a_function(name: str, tensor: TensorSpec) -> Role:
    """A user's names promise nothing, so this goes by what the reference was seen to do."""
    facts = custom_facts(FUNCTION)
    if name in facts.bounds:
        return Role.INDEX
    return Role.STRUCTURE if name in facts.structures else Role.MASK if tensor.kind == "bool" else Role.DATA


def with_role(call: Call, *wanted: Role) -> list[tuple[Slot, TensorSpec]]:
    return [(slot, tensor) for slot, tensor in call.tensors() if role(call, slot, tensor) in wanted]


def subject(call: Call) -> TensorSpec | None:
    """The tensor that a `dim` or an index refers to."""
    for name in ("self", "input"):
        if type(value := call.get(name)) is TensorSpec:
            return value
    return next((tensor for _, tensor in call.tensors()), None)


def size_along(tensor: TensorSpec, dim: int) -> int | None:
    shape = tensor.shape or (1,)
    return shape[dim] if -len(shape) <= dim < len(shape) else None


def index_bound(call: Call, slot: Slot) -> int | None:
    """The first value that is too large for the index tensor at `slot`, where the call shows it."""
    name, indexed = call.parameter(slot).name, call.get("self")
    if call.op == FUNCTION:
        indexed_name, dim = custom_facts(FUNCTION).bounds.get(name, ("", 0))
        return size_along(table, dim) if type(table := call.get(indexed_name)) is TensorSpec else None
    if type(rows := call.get("num_weights")) is int:
        return rows
    if type(indexed) is not TensorSpec:
        table = call.get("weight")
        return table.shape[0] if type(table) is TensorSpec and table.rank and name == "indices" else None
    if slot[1] >= 0:
        return size_along(indexed, sum(map(_dims_consumed, call.args[slot[0]][: slot[1]])))
    if name == "target":
        return size_along(indexed, min(1, max(indexed.rank - 1, 0)))
    if operators.is_backward(call.op):
        return None
    if "output_size" in call.signature.position:
        return math.prod(max(size, 0) for size in call.get("output_size"))
    dim = call.get("dim")
    return size_along(indexed, dim) if type(dim) is int else indexed.numel


def _dims_consumed(index: Any) -> int:
    return index.rank if type(index) is TensorSpec and index.dtype in ("bool", "uint8") else 1


def stays_on_host(call: Call, slot: Slot) -> bool:
    """Devices take these as CPU tensors, because their values decide shapes or launches."""
    name = call.signature.parameters[slot[0]].name
    is_packing = name in ("lengths", "out1") and operators.is_in(call.op, operators.PACKING)
    return (name in _ON_HOST and call.op != FUNCTION) or is_packing


def is_size_list(parameter: Parameter, value: Any) -> bool:
    return parameter.name in SIZES and parameter.type == "List[int]" and value is not None


def has_unchecked_preconditions(call: Call) -> bool:
    """Backward kernels trust that their arguments came from a forward call."""
    return operators.is_backward(call.op) and not call.signature.pointwise


def dtypes_of(call: Call) -> set[str]:
    """The dtypes that the call computes with, as opposed to those of its indices and masks."""
    found = {tensor.dtype for _, tensor in with_role(call, Role.DATA)}
    return found or {value.name for _, parameter, value in call.named() if parameter.type == "ScalarType" and value}


def main_dtype(call: Call) -> str:
    """The one that a case is counted under: that of its first data tensor, or else one that it names."""
    for slot, tensor in call.tensors():
        if role(call, slot, tensor) is Role.DATA:
            return tensor.dtype
    return min(dtypes_of(call), default=NO_DTYPE)


def has_bad_index(call: Call) -> bool:
    """Whether any index is negative or past its bound."""
    indices = with_role(call, Role.INDEX)
    return any(not 0 <= value < (index_bound(call, slot) or 0) for slot, tensor in indices for value in tensor.values)


def updates_statistics(call: Call) -> bool:
    """For a normalisation that has running statistics."""
    trains = call.get("training") or call.get("use_input_stats") or operators.is_in(call.op, operators.ALWAYS_TRAINING)
    return bool(trains) and not operators.is_backward(call.op)
