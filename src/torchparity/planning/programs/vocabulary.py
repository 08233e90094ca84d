"""The operators that programs are mostly made of: those that models use and compilers rewrite. Imports no torch.

These are preferences, and no rules. How an operator is called comes from its seeds.
"""

from collections.abc import Mapping
from typing import Any

from torchparity.calls import operators


def _overloads(text: str) -> tuple[str, ...]:
    """`mul.Tensor*3` is drawn three times as often as the others, and `neg` stands for `neg.default`."""
    found: list[str] = []
    for word in text.split():
        name, _, times = word.partition("*")
        found += [f"aten.{name}" if "." in name else f"aten.{name}.default"] * int(times or 1)
    return tuple(found)


POINTWISE = _overloads("""
    add.Tensor*7 sub.Tensor*6 mul.Tensor*7 div.Tensor*5 neg*3 abs*3 exp*2 log*2 sqrt*2 rsqrt reciprocal*2 relu*3
    pow.Tensor_Scalar*3 sigmoid tanh gelu silu sin cos clamp*3 clamp_min clamp_max maximum*2 minimum*2 where.self*3
    masked_fill.Scalar*2 gt.Tensor gt.Scalar lt.Tensor le.Scalar ge.Tensor eq.Tensor ne.Scalar floor ceil round trunc
    sign remainder.Scalar fmod.Scalar floor_divide div.Tensor_mode rsub.Scalar lerp.Scalar addcmul erf log1p expm1
    logical_not logical_and bitwise_and.Tensor bitwise_not hardtanh leaky_relu softplus clone
""")
ARITHMETIC = _overloads("add.Tensor*2 sub.Tensor*2 mul.Tensor*2 div.Tensor maximum")
VIEWS = _overloads("""
    slice.Tensor*7 select.int*3 transpose.int*4 t*2 permute*4 view*4 reshape*3 unsqueeze*2 squeeze.dim expand*4
    flatten.using_ints*2 narrow diagonal*2 unfold*2 split.Tensor*2 chunk unbind.int contiguous detach
""")
COPIES = _overloads("""
    cat*6 stack*2 flip*4 roll*2 repeat*2 constant_pad_nd*4 index_select*2 gather index.Tensor*2 tril triu embedding
    slice_scatter*2 select_scatter diagonal_scatter repeat_interleave.self_int*2 scatter.src scatter_add index_add
    index_put index_copy
""")
REDUCTIONS = _overloads("""
    sum.dim_IntList*7 sum*2 mean.dim*4 mean amax*3 amin*2 max.dim min.dim max argmax*2 argmin prod.dim_int cumsum*3
    var.correction std.correction softmax.int*3 log_softmax.int logsumexp linalg_vector_norm any.dim all.dim cumprod
    sort topk
""")
LAYERS = _overloads("""
    mm*5 matmul*4 bmm*2 addmm*2 linear*3 conv1d conv2d*2 layer_norm*2 batch_norm group_norm rms_norm avg_pool2d
    max_pool2d adaptive_avg_pool2d upsample_nearest2d.vec upsample_bilinear2d.vec scaled_dot_product_attention
""")
WRITES = _overloads("""
    add_.Tensor*4 mul_.Tensor*3 sub_.Tensor*2 div_.Tensor copy_*6 fill_.Scalar zero_ neg_ relu_ clamp_ tril_
    masked_fill_.Scalar index_put_*3 index_add_ index_copy_ index_fill_.int_Scalar scatter_.src scatter_add_ cumsum_
""")
CASTS = _overloads("to.dtype")
LIKES = _overloads("zeros_like ones_like full_like*2")
FACTORIES = _overloads("full arange.start_step")

# A run goes through every ordered pair of these. Their number is a prime, which `moves.chain` relies on.
PAIRED = _overloads("""
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg abs exp log sqrt reciprocal relu sigmoid pow.Tensor_Scalar clamp
    maximum where.self masked_fill.Scalar gt.Tensor floor to.dtype slice.Tensor select.int transpose.int permute reshape
    expand unsqueeze split.Tensor cat stack flip roll repeat constant_pad_nd index_select tril sum.dim_IntList mean.dim
    amax argmax cumsum softmax.int var.correction mm matmul linear layer_norm
""")

# After the first of these, a compiler may cancel one of the second.
INVERSES = {
    _overloads(first)[0]: _overloads(second)
    for first, second in {
        "exp": "log",
        "log": "exp",
        "expm1": "log1p",
        "sqrt": "pow.Tensor_Scalar reciprocal mul.Tensor",
        "pow.Tensor_Scalar": "sqrt",
        "neg": "abs relu amax add.Tensor",
        "add.Tensor": "sub.Tensor mul.Tensor",
        "sub.Tensor": "add.Tensor neg",
        "mul.Tensor": "div.Tensor add.Tensor sqrt",
        "div.Tensor": "mul.Tensor",
        "softmax.int": "log sum.dim_IntList",
        "cat": "slice.Tensor*2 split.Tensor select.int",
        "stack": "unbind.int select.int",
        "split.Tensor": "cat",
        "chunk": "cat",
        "unbind.int": "stack",
        "slice.Tensor": "constant_pad_nd cat",
        "constant_pad_nd": "slice.Tensor*2 max_pool2d avg_pool2d conv1d conv2d",
        "unsqueeze": "squeeze.dim expand",
        "squeeze.dim": "unsqueeze",
        "expand": "sum.dim_IntList sum mean.dim",
        "repeat": "sum.dim_IntList slice.Tensor",
        "sum.dim_IntList": "expand div.Tensor",
        "transpose.int": "permute reshape mm",
        "t": "reshape mm",
        "cumsum": "flip select.int",
        "tril": "triu",
        "mm": "add.Tensor sub.Tensor mul.Tensor t relu",
        "addmm": "relu gelu add.Tensor",
        "conv2d": "batch_norm relu add.Tensor mul.Tensor",
        "gt.Tensor": "where.self logical_not",
        "floor_divide": "mul.Tensor floor_divide remainder.Scalar",
        "clone": "add_.Tensor mul_.Tensor",
        "matmul": "add.Tensor sub.Tensor mul.Tensor",
        "clamp": "relu",
        "relu": "clamp",
    }.items()
}
SCATTERS = dict(
    zip(_overloads("slice.Tensor select.int diagonal"), _overloads("slice_scatter select_scatter diagonal_scatter"))
)
FAVOURITES = frozenset((*POINTWISE, *VIEWS, *COPIES, *REDUCTIONS, *LAYERS, *WRITES, *CASTS, *LIKES, *FACTORIES))

# Their results are open, or depend on how a compiler lays out memory. A program has one only if the user asks for it.
_LEFT_OUT = (
    operators.UNINITIALISED
    | operators.STORAGE_READERS
    | operators.NORMS_WITH_STATISTICS
    | operators.ITEM
    | operators.RANDOM_WHOLE
    | operators.RANDOM_UNIFORM
    | operators.RANDOM_NORMAL
    | operators.DROPOUTS
).union(operators.SCRATCH_RESULTS)


def other_operators(facts: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The rest of the core operators, which every compiler should have. `facts` are the catalogue's."""
    core = (op for op, about in facts.items() if about["core"] and about["tensors"] and op not in FAVOURITES)
    return sorted(op for op in core if not operators.is_backward(op) and not operators.is_in(op, _LEFT_OUT))
