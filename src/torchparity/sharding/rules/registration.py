"""Which overloads get which rules."""

from functools import partial
from typing import Any

from torch.distributed.tensor import Placement, Replicate

from torchparity.calls.signature import Signature, signature
from torchparity.sharding.rules import extremes, indexing, masks, moving, slices, torch_internals, training
from torchparity.sharding.rules.handlers import handler
from torchparity.sharding.rules.rule import Rules, applicable, bind, operands

# The functional overload first, and then its in-place and `out=` forms.
_FAMILIES: dict[str, Rules] = {
    "index.Tensor index.Tensor_out": indexing.index,
    "index_put.default index_put_.default _index_put_impl_.default index_put.out": indexing.index_put,
    "index_select.default index_select.out": slices.index_select,
    "index_add.default index_add_.default index_add.out": slices.index_add,
    "index_copy.default index_copy_.default index_copy.out": slices.index_copy,
    "index_fill.int_Scalar index_fill_.int_Scalar index_fill.int_Scalar_out": slices.index_fill,
    "index_fill.int_Tensor index_fill_.int_Tensor index_fill.int_Tensor_out": slices.index_fill,
    "masked_fill.Scalar masked_fill_.Scalar masked_fill.Scalar_out": masks.masked_fill,
    "masked_fill.Tensor masked_fill_.Tensor masked_fill.Tensor_out": masks.masked_fill,
    "masked_select.default masked_select.out": masks.masked_select,
    "masked_scatter.default masked_scatter_.default masked_scatter.out": masks.masked_scatter,
    "masked_scatter_backward.default": masks.masked_scatter_backward,
    "nonzero.default nonzero.out": masks.nonzero,
    "flip.default flip.out": moving.flip,
    "constant_pad_nd.default constant_pad_nd.out": moving.constant_pad,
    "max.dim max.dim_max": extremes.extreme,
    "min.dim min.dim_min": extremes.extreme,
    "embedding_dense_backward.default embedding_dense_backward.out": training.embedding_backward,
    "nll_loss_forward.default nll_loss_forward.output": training.nll_loss,
    "nll_loss2d_forward.default nll_loss2d_forward.output": training.nll_loss,
    "nll_loss_backward.default nll_loss_backward.grad_input": training.nll_loss_backward,
    "nll_loss2d_backward.default nll_loss2d_backward.grad_input": training.nll_loss_backward,
    "native_layer_norm.default native_layer_norm.out": training.layer_norm,
    "native_layer_norm_backward.default native_layer_norm_backward.out": training.layer_norm_backward,
    # The gradient of `index_fill`'s value takes this of the index, which it then needs whole.
    "_unique.default": lambda arguments: (),
}
# DTensor runs these rightly, and faster than a handler could.
_LEFT_TO_TORCH = frozenset({"flip.default"})
# DTensor's registered rule for these and their `out=` forms is wrong or absent, and is replaced. It stays for the
# others, whose handlers allow all that it does. Decompositions read these rules, and `torchparity sharding` tests them.
_REPLACED_RULES = """
    index.Tensor index_put.default index_put_.default _index_put_impl_.default index_select.default
    index_add.default index_add_.default index_copy.default index_copy_.default
    masked_fill.Scalar masked_fill.Tensor masked_fill_.Tensor embedding_dense_backward.default
    nll_loss_forward.default nll_loss2d_forward.default nll_loss_backward.default nll_loss2d_backward.default
""".split()


def register() -> None:
    handlers = {}
    for family, rules in _FAMILIES.items():
        names = family.split()
        for name in names:
            schema = signature(f"aten.{name}")
            if name not in _LEFT_TO_TORCH:
                handlers[schema.operator] = handler(schema, rules, signature(f"aten.{names[0]}").operator)
            if (names[0] if schema.outs else name) in _REPLACED_RULES:
                torch_internals.set_strategy(schema.operator, partial(_rows, schema, rules))
    torch_internals.set_handlers(handlers)


def _rows(schema: Signature, rules: Rules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[Placement]]:
    arguments, outs = bind(schema.parameters, args, kwargs), [p.name for p in schema.parameters if p.is_out]
    rows = []
    for rule in applicable(rules, arguments):
        if rule.kernel is None:
            placements = rule.inputs | dict(zip(outs, rule.outputs))
            rows.append([*rule.outputs, *(placements.get(key, Replicate()) for key in operands(arguments))])
    return rows
