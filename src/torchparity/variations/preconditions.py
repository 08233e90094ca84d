"""What some kernels trust their callers to have checked.

The CPU runs a call that breaks one of these without complaint, often on memory that it doesn't own. Such a call has
no meaning, so none is planned.
"""

import math
from collections.abc import Callable
from functools import cache

from torchparity.calls import operators, roles
from torchparity.calls.call import Call
from torchparity.calls.custom import FUNCTION
from torchparity.calls.signature import Symbol, signature
from torchparity.calls.tensor_spec import TensorSpec

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def _one_value_per_channel(call: Call) -> bool:
    subject = roles.subject(call)
    given = [tensor for name in _PER_CHANNEL if (tensor := call.get(name))]
    statistics = [call.get(name) for name in _PER_CHANNEL[2:]]
    is_training = call.get("training", call.get("use_input_stats", operators.is_in(call.op, operators.ALWAYS_TRAINING)))
    has_statistics = all(statistics) or (is_training and not any(statistics))
    shaped = subject is not None and subject.rank >= 2 and all(t.shape == subject.shape[1:2] for t in given)
    return bool(shaped and has_statistics)


def _parallel_lists_match(call: Call) -> bool:
    """An optimiser walks a parameter, its gradient and its state as flat arrays."""
    steps = call.get("state_steps", ())
    lists = [value for _, p, value in call.named() if p.type == "List[Tensor]" and value and value is not steps]
    if len({len(value) for value in (*lists, *filter(None, [steps]))}) > 1 or any(step.numel != 1 for step in steps):
        return False
    return all(
        len({(tensor.shape, tensor.stride, tensor.dtype) for tensor in row}) == 1 and row[0].extent == row[0].numel
        for row in zip(*lists)
    ) and all(tensor.numel == 1 for slot, tensor in call.tensors() if slot[1] < 0)


def _recurrent_weights_fit(call: Call) -> bool:
    source, state = call.get("input", call.get("data")), call.get("hx", call.get("hx_"))
    states = state if type(state) is tuple else (state,)
    weights = call.get("params") or [call.get(f"weight{n}") for n in range(4 if call.get("has_biases") else 2)]
    if (
        not source.rank
        or not states
        or not states[0].rank
        or len({s.shape for s in (*states, call.get("cx_")) if s}) > 1
    ):
        return False
    hidden, directions = states[0].shape[-1], 1 + bool(call.get("params") and call.get("bidirectional"))
    rows = hidden * (operators.look_up(call.op, operators.RECURRENT_GATES) or 1)
    layers = call.get("num_layers") if call.get("params") else 1
    widths = [source.shape[-1]] * directions + [hidden * directions] * (directions * (layers - 1))
    biases = [(rows,)] * (2 * call.get("has_biases"))
    shapes = [shape for width in widths for shape in ((rows, width), (rows, hidden), *biases)]
    fits = [weight.shape for weight in weights] == shapes and hidden == call.get("hidden_size", hidden)
    if sizes := call.get("batch_sizes") if call.get("data") else None:
        return (
            fits
            and sum(sizes.values) == source.shape[0]
            and states[0].shape[:-1] == (len(widths), sizes.values[0])
            and sizes.numel == len(sizes.values)
        )
    batch = source.shape[0 if call.get("batch_first") and call.get("params") else 1] if source.rank == 3 else None
    return fits and states[0].shape[:-1] == ((len(widths), batch) if call.get("params") else (batch,))


def _one_norm_per_slice(call: Call) -> bool:
    direction, norm, dim = call.get("v"), call.get("g"), call.get("dim")
    kept = tuple(size if number == dim else 1 for number, size in enumerate(direction.shape))
    return bool(0 <= dim < direction.rank and norm.shape == kept)


def _labels_are_classes(call: Call) -> bool:
    scores, labels = call.get("log_probs"), call.get("targets")
    return bool(scores.rank) and all(0 <= label < scores.shape[-1] for label in labels.values)


def _one_pivot_per_step(call: Call) -> bool:
    factors = next(t for name in ("LU_data", "LU", "LD") if type(t := call.get(name)) is TensorSpec)
    pivots = call.get("LU_pivots", call.get("pivots"))
    return factors.rank >= 2 and bool(pivots.shape == (*factors.shape[:-2], min(factors.shape[-2:])))


def _operands_are_aligned(call: Call) -> bool:
    matrix = call.get("self")
    return matrix.rank == 2 and matrix.shape[1] % 16 == 0 and not any(t.offset or t.strides for _, t in call.tensors())


def _scales_give_the_output_size(call: Call) -> bool:
    scales = [value for _, parameter, value in call.named() if parameter.name.startswith("scales")]
    sides = zip(call.get("self").shape[::-1], call.get("output_size")[::-1], scales[::-1])
    return all(scale is None or size == int(length * scale) for length, size, scale in sides)


def _window_is_inside(call: Call) -> bool:
    """Only `as_strided` itself, a view, may reach the rest of the storage."""
    base, size, stride = call.get("self"), call.get("size"), call.get("stride")
    reach = (call.get("storage_offset") or 0) + sum((length - 1) * step for length, step in zip(size, stride))
    is_view = operators.is_in(call.op, operators.STRIDED_VIEW)
    return is_view or (base.strides is None and not base.offset and bool(0 in size or reach < base.numel))


def _keys_match_values(call: Call) -> bool:
    query, key, value = (call.get(name).shape for name in ("query", "key", "value"))
    is_kernel = call.op.startswith("aten.") and not operators.is_in(call.op, operators.PUBLIC_ATTENTION)
    # Even the public function hands the flash kernel fewer values than keys.
    return bool(key[:-1] == value[:-1] and query[:2] == key[:2] if is_kernel else key[-2:-1] == value[-2:-1])


def _one_target_per_input(call: Call) -> bool:
    return bool(call.get("self").shape == call.get("target").shape)


def _sequences_differ_only_in_length(call: Call) -> bool:
    return len({(tensor.rank, tensor.shape[1:]) for tensor in call.get("sequences")}) == 1


def _transform_fits_the_signal(call: Call) -> bool:
    """`torch.fft` wraps the dims, and cuts or pads a half spectrum to the length asked for."""
    shape, dims, length = call.get("self").shape, call.get("dim"), call.get("last_dim_size")
    if not dims or len(set(dims)) < len(dims) or not all(0 <= dim < len(shape) for dim in dims):
        return False
    return length is None or bool(shape[dims[-1]] == length // 2 + 1)


def _is_a_matrix(call: Call) -> bool:
    return bool(call.get("self").rank == 2)


def _is_one_element(call: Call) -> bool:
    return bool(call.get("self").numel <= 1)


def _input_dtype_is_the_gradients(call: Call) -> bool:
    """It differs only where softmax made float32 of float16."""
    stated, gradient = call.get("input_dtype"), call.get("grad_output").dtype
    return bool(stated == Symbol(gradient) or (stated, gradient) == (Symbol("float16"), "float32"))


def _heads_are_dense(call: Call) -> bool:
    """`scaled_dot_product_attention` gives the flash kernel nothing empty, and only heads with a stride of 1."""
    tensors = [tensor for name in ("query", "key", "value", "out") if (tensor := call.get(name))]
    return all(tensor.numel and tensor.stride[-1:] == (1,) for tensor in tensors)


def _indices_are_in_their_plane(call: Call) -> bool:
    """A dilated window that misses the input gives one that isn't, and the CPU's backward adds to the next plane."""
    rank = operators.look_up(call.op, operators.POOLING_BACKWARD_DIMS) or 0
    plane = math.prod(call.get("self").shape[-rank:])
    return all(index < plane for index in call.get("indices").values)


def _segments_are_inside(call: Call) -> bool:
    """Offsets are never checked, and the backward kernel writes wherever they point."""
    data, offsets = call.get("data"), call.get("offsets")
    if (bounds := offsets or call.get("lengths")) is None or not 0 < bounds.rank <= data.rank:
        return True
    if bounds.shape[:-1] != data.shape[: bounds.rank - 1] or not bounds.shape[-1]:
        return False
    size, width, values = data.shape[bounds.rank - 1], bounds.shape[-1], list(bounds.values)
    is_short = offsets or all(sum(values[start : start + width]) <= size for start in range(0, len(values), width))
    return bool(is_short) and all(0 <= value <= size for value in values)


# These hold for a backward kernel too, whatever its forward call was.
_BY_FAMILY: dict[frozenset[str], Callable[[Call], bool]] = {
    operators.ITEM: _is_one_element,
    operators.PAIRWISE_DISTANCES: _is_a_matrix,
    operators.CPU_FLASH_ATTENTION: _heads_are_dense,
    frozenset(operators.POOLING_BACKWARD_DIMS): _indices_are_in_their_plane,
    operators.SEGMENT_REDUCTIONS: _segments_are_inside,
    operators.SOFTMAX_BACKWARDS: _input_dtype_is_the_gradients,
    operators.BINARY_CROSS_ENTROPY: _one_target_per_input,
}
# By the names of the arguments that mark such a kernel.
_PRECONDITIONS: dict[frozenset[str], Callable[[Call], bool]] = {
    frozenset({"running_mean", "momentum"}): _one_value_per_channel,
    frozenset({"training", "momentum"}): _one_value_per_channel,
    frozenset({"grads", "maximize"}): _parallel_lists_match,
    frozenset({"has_biases", "num_layers", "train", "hx"}): _recurrent_weights_fit,
    frozenset({"has_biases", "num_layers", "train", "hx_"}): _recurrent_weights_fit,
    frozenset({"v", "g"}): _one_norm_per_slice,
    frozenset({"log_probs", "targets"}): _labels_are_classes,
    frozenset({"LU_data", "LU_pivots"}): _one_pivot_per_step,
    frozenset({"LU", "pivots"}): _one_pivot_per_step,
    frozenset({"LD", "pivots"}): _one_pivot_per_step,
    frozenset({"mat2", "scales"}): _operands_are_aligned,
    frozenset({"self", "output_size", "scales"}): _scales_give_the_output_size,
    frozenset({"self", "output_size", "scales_w"}): _scales_give_the_output_size,
    frozenset({"self", "size", "stride", "storage_offset"}): _window_is_inside,
    frozenset({"query", "key", "value"}): _keys_match_values,
    frozenset({"sequences"}): _sequences_differ_only_in_length,
    frozenset({"self", "dim", "normalization"}): _transform_fits_the_signal,
}


@cache
def _for_operator(op: str) -> list[Callable[[Call], bool]]:
    return [holds for marks, holds in _PRECONDITIONS.items() if marks <= signature(op).position.keys()]


@cache
def has_preconditions(op: str) -> bool:
    return any(operators.is_in(op, families) for families in _BY_FAMILY) or bool(_for_operator(op))


def meets_preconditions(call: Call) -> bool:
    """Of a program, this asks nothing: its steps' arguments are known only when it runs."""
    if call.callee or call.op == FUNCTION:
        return True
    if not (has_preconditions(call.op) or call.origin):
        return True
    if not all(holds(call) for families, holds in _BY_FAMILY.items() if operators.is_in(call.op, families)):
        return False
    if roles.has_unchecked_preconditions(call):
        return call.origin is None or meets_preconditions(call.origin)
    return all(holds(call) for holds in _for_operator(call.op))
