"""The mean and deviation that a normalisation saves for its backward kernel.

For half-precision inputs the CPU saves halves, and CUDA float32. Each takes back only what it saved. So the target's
own forward kernel says which dtype its backward kernel gets. The values stay the CPU's, which float32 holds exactly.
"""

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.dtypes import HALVES
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import Observation, Snapshot


def forward_of(op: str, dtype: str) -> Call | None:
    """A small call of the forward operator. None unless `op` takes saved statistics."""
    if not operators.is_in(op, operators.NORM_BACKWARDS):
        return None
    x, ones = TensorSpec.of(range(8), dtype, (2, 2, 2)), TensorSpec.of([1, 1], dtype)
    if "normalized_shape" in (parameters := signature(op).position):
        return Call.of("aten.native_layer_norm.default", x, (2,), ones, ones, 1e-5)
    if "group" in parameters:
        return Call.of("aten.native_group_norm.default", x, ones, ones, 2, 2, 2, 1, 1e-5)
    return Call.of("aten.native_batch_norm.default", x, ones, ones, None, None, True, 0.1, 1e-5)


def are_float32(answer: Observation) -> bool:
    """In the answer to a forward call."""
    return any(isinstance(item, Snapshot) and item.dtype == "float32" for item in answer.results[1:2])


def positions_to_widen(call: Call) -> tuple[int, ...]:
    """Those of the statistics that the CPU saved as halves."""
    if not operators.is_in(call.op, operators.NORM_BACKWARDS) or roles.main_dtype(call) not in HALVES:
        return ()
    halves = (slot for slot, tensor in call.tensors() if tensor.dtype == roles.main_dtype(call))
    return tuple(slot[0] for slot in halves if call.parameter(slot).name in operators.SAVED_STATISTICS)


def widened(call: Call) -> Call:
    return call.replace_all({(n, -1): call.args[n].with_dtype("float32") for n in positions_to_widen(call)})
