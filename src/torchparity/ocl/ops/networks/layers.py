"""The fused operators that `torch.nn`'s recurrent and transformer layers call on any accelerator, from other operators.

A replay turns each into its launches alone.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchparity.ocl.ops.forms import require
from torchparity.ocl.ops.registry import implements
from torchparity.ocl.torch_internals import Operator

aten = torch.ops.aten
Optional = Tensor | None
# The `mask_type` of a mask of [batch, keys]. The others broadcast to the scores as they are.
_KEY_PADDING = 1


def _plus(x: Tensor, other: Optional) -> Tensor:
    return x if other is None else x + other


def _check_gates(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, count: int, *biases: Optional) -> None:
    if len({each.dtype for each in (input_gates, hidden_gates, state, *biases) if each is not None}) > 1:
        raise RuntimeError("A recurrent layer's input, state and parameters must have one dtype.")
    if not input_gates.shape == hidden_gates.shape == (len(state), count * state.shape[-1]):
        shapes = [list(each.shape) for each in (input_gates, hidden_gates, state)]
        raise RuntimeError(f"The input's gates, the state's gates and the state don't fit: {shapes}.")


@implements("_thnn_fused_lstm_cell", replay=True)
def lstm_cell(op: Operator, input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Optional) -> Any:
    """The third result, for the backward pass, is the gates after their activations."""
    _check_gates(input_gates, hidden_gates, cell, 4, *biases)
    gates = input_gates + hidden_gates
    for bias in biases:
        gates = _plus(gates, bias)
    entry, forget, candidate, exit_ = gates.chunk(4, 1)
    new_cell = forget.sigmoid_() * cell + entry.sigmoid_() * candidate.tanh_()
    return exit_.sigmoid_() * new_cell.tanh(), new_cell, gates


@implements("_thnn_fused_lstm_cell_backward_impl", replay=True)
def lstm_cell_backward(
    op: Operator, to_hidden: Optional, to_cell: Optional, cell: Tensor, new_cell: Tensor, gates: Tensor, has_bias: bool
) -> Any:
    entry, forget, candidate, exit_ = gates.chunk(4, 1)
    to_hidden, squashed = torch.zeros_like(cell) if to_hidden is None else to_hidden, new_cell.tanh()
    total = _plus(aten.tanh_backward(to_hidden * exit_.conj(), squashed), to_cell)
    parts = (
        aten.sigmoid_backward(total * candidate.conj(), entry),
        aten.sigmoid_backward(total * cell.conj(), forget),
        aten.tanh_backward(total * entry.conj(), candidate),
        aten.sigmoid_backward(to_hidden * squashed.conj(), exit_),
    )
    to_gates = torch.cat(parts, 1)
    return to_gates, total * forget.conj(), to_gates.sum(0) if has_bias else None


@implements("_thnn_fused_gru_cell", replay=True)
def gru_cell(
    op: Operator,
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Optional = None,
    bias: Optional = None,
) -> Any:
    """The second result has all that the backward pass needs, side by side."""
    _check_gates(input_gates, hidden_gates, hidden, 3, input_bias, bias)
    from_input, from_hidden = _plus(input_gates, input_bias).chunk(3, 1), _plus(hidden_gates, bias).chunk(3, 1)
    reset, update = ((from_input[n] + from_hidden[n]).sigmoid_() for n in range(2))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh_()
    return (hidden - candidate) * update + candidate, torch.cat([reset, update, candidate, hidden, from_hidden[2]], 1)


@implements("_thnn_fused_gru_cell_backward", replay=True)
def gru_cell_backward(op: Operator, gradient: Tensor, saved: Tensor, has_bias: bool) -> Any:
    reset, update, candidate, hidden, from_hidden = saved.chunk(5, 1)
    to_update = aten.sigmoid_backward(gradient * (hidden - candidate).conj(), update)
    to_candidate = aten.tanh_backward(gradient * (1 - update).conj(), candidate)
    to_reset = aten.sigmoid_backward(to_candidate * from_hidden.conj(), reset)
    to_gates = [torch.cat([to_reset, to_update, last], 1) for last in (to_candidate, to_candidate * reset.conj())]
    return *to_gates, gradient * update.conj(), *(each.sum(0) if has_bias else None for each in to_gates)


def _attend(
    inputs: list[Tensor], heads: int, weights: tuple[Tensor, ...], mask: Optional, mask_type: int | None
) -> Any:
    in_weight, in_bias, out_weight, out_bias = weights
    require(inputs[0].dim() == 3 and inputs[0].numel() and all(each.shape == inputs[0].shape for each in inputs))
    projected = map(F.linear, inputs, in_weight.chunk(3), in_bias.chunk(3))
    query, key, value = (torch.unflatten(each, 2, (heads, -1)).transpose(1, 2) for each in projected)
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if mask is not None:
        scores.masked_fill_((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    return F.linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias), shares


@implements("_native_multi_head_attention")
def multi_head_attention(
    op: Operator, query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any
) -> Any:
    weights, options = rest[:4], rest[4:]
    defaults: list[Any] = [None, True, True, None]
    mask, needs_shares, averages, mask_type = list(options) + defaults[len(options) :]
    result, shares = _attend([query, key, value], heads, weights, mask, mask_type)
    return result, (shares.mean(1) if averages else shares) if needs_shares else None


@implements("_transformer_encoder_layer_fwd", replay=True)
def encoder_layer(op: Operator, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    weights, (uses_gelu, is_norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attention(x: Tensor) -> Any:
        return _attend([x, x, x], heads, weights, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Any:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (scale, shift) in ((attention, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


@implements("_nested_tensor_from_mask_left_aligned")
def can_become_nested(op: Operator, x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this to see whether it may use a nested tensor, and the device has none."""
    return False


@implements("_nested_tensor_from_mask")
def refuse_nested(op: Operator, *args: Any) -> Tensor:
    raise NotImplementedError("ocl has no nested tensors. Make the TransformerEncoder with enable_nested_tensor=False.")
