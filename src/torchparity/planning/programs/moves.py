"""The ways in which a program grows. Each adds a step or a few, of a kind that compilers rewrite."""

from collections.abc import Callable, Sequence

from torchparity.calls.dtypes import is_inexact
from torchparity.calls.programs.program import INPUT, Step, Value
from torchparity.calls.signature import DEVICE, Symbol
from torchparity.planning.programs import vocabulary as words
from torchparity.planning.programs.draft import Draft

Move = Callable[[Draft], object]

_PAIRS_IN_A_CHAIN = 4


def _some_value(draft: Draft) -> Value:
    """Mostly the latest, which makes chains. Any other makes a shared subexpression."""
    return draft.latest if draft.rng.random() < 0.72 else draft.rng.choice(list(draft.values))


def _one_of(ops: Sequence[str]) -> Move:
    return lambda draft: draft.apply(draft.rng.choice(ops), _some_value(draft))


pointwise, view, copy = map(_one_of, (words.POINTWISE, words.VIEWS, words.COPIES))
cast, write = _one_of(words.CASTS), _one_of(words.WRITES)


def any_operator(draft: Draft) -> None:
    draft.apply(draft.rng.choice(list(draft.seeds)), _some_value(draft))


def _new_images(draft: Draft) -> Value | None:
    shape, dtype = (draft.rng.choice((1, 2)), *draft.rng.choices(draft.sizes, k=3)), draft.dtype_of(draft.latest)
    return draft.new_input(shape, dtype) if is_inexact(dtype) else None


def layer(draft: Draft) -> None:
    """On a batch of images of its own, if it takes none of the program's tensors."""
    rng, op = draft.rng, draft.rng.choice(words.LAYERS)
    if not draft.apply(op, _some_value(draft)) and (images := _new_images(draft)):
        draft.apply(op, images)
    if rng.random() < 0.5:  # compilers fold what follows into the layer
        draft.apply(rng.choice(words.ARITHMETIC), draft.latest)


def reduction(draft: Draft) -> None:
    """Often after pointwise work, which is fused into it."""
    if draft.rng.random() < 0.3:
        pointwise(draft)
    draft.apply(draft.rng.choice(words.REDUCTIONS), _some_value(draft))


def chain(draft: Draft, number: int, order: Sequence[str]) -> None:
    """Operators that feed each other. As `number` counts up, each of `order` comes to follow each other one."""
    stride, start = divmod(number * _PAIRS_IN_A_CHAIN, len(order))
    stride = 1 + stride % (len(order) - 1)
    for position in range(start, start + _PAIRS_IN_A_CHAIN + 1):
        op, operand = order[position * stride % len(order)], draft.latest
        if not (draft.apply(op, operand) or draft.apply(op, operand, is_picky=False)):
            # It doesn't take this rank or dtype, so the chain goes on from a matrix of its own.
            draft.apply(op, draft.new_input(tuple(draft.rng.choices(draft.sizes, k=2)), draft.dtype_of(Value(INPUT))))
        if position == start + _PAIRS_IN_A_CHAIN and draft.rng.random() < 0.6:
            twin(draft)


def twin(draft: Draft) -> None:
    """An operator again: on its own result, or on the same operand with other arguments or with the same."""
    if (step := draft.producer(first := draft.latest)) is None or not step.operands:
        return
    rng = draft.rng
    if rng.random() < 0.55:
        back = draft.dtype_of(step.operands[0]) if step.op in words.CASTS and rng.random() < 0.7 else None
        draft.apply(step.op, first, dtype=back, is_picky=False)
    elif rng.random() < 0.8:
        draft.apply(step.op, step.operands[0])
    elif second := draft.add(step):
        draft.apply(rng.choice((*words.ARITHMETIC * 3, *words.WRITES)), second, also=first, is_picky=False)


def twins(draft: Draft) -> None:
    if draft.rng.choice((pointwise, pointwise, view, view, copy, cast, _one_of(words.REDUCTIONS)))(draft):
        twin(draft)


def inverses(draft: Draft) -> None:
    """An operator, and then one that undoes it or folds into it, perhaps with the same second operand."""
    rng, operand = draft.rng, _some_value(draft)
    op = rng.choice(list(words.INVERSES))
    second = rng.choice(words.INVERSES[op])
    if any("2d" in name for name in (op, second)) and draft.values[operand].dim() < 3:
        operand = _new_images(draft) or operand
    if first := draft.apply(op, operand, also=operand if rng.random() < 0.15 else None, is_picky=False):
        _undo(draft, first, second)


def _undo(draft: Draft, first: Value, op: str) -> None:
    others = [value for value in draft.values if value.step == first.step != INPUT and value != first]
    others = others or draft.steps[first.step].operands
    also = draft.rng.choice(others) if others and draft.rng.random() < 0.6 else None
    draft.apply(op, first, also, is_picky=False)


def follow_up(draft: Draft) -> None:
    """After the latest step, one that a compiler may fold with it: its inverse if it has one, or its twin."""
    step = draft.producer(draft.latest)
    if step and step.op in words.INVERSES and draft.rng.random() < 0.6:
        _undo(draft, draft.latest, draft.rng.choice(words.INVERSES[step.op]))
    else:
        twin(draft)


def constant(draft: Draft) -> None:
    """A tensor that a compiler knows, perhaps worked on by itself, and then an operand."""
    rng, operand = draft.rng, _some_value(draft)
    shape, dtype = tuple(draft.values[operand].shape), Symbol(draft.dtype_of(operand))
    way = rng.choice(("like", "full", "range", "range"))
    if way == "like":
        made = draft.apply(rng.choice(words.LIKES), operand, is_picky=False)
    elif way == "full" or not shape:
        made = draft.call(
            "full.default",
            rng.choice((shape, shape[-1:], ())),
            rng.choice((0, 1, 1, 2, -1, 3)),
            dtype=dtype,
            device=DEVICE,
        )
    else:
        start, step = rng.choice((0, 0, 1, -2)), rng.choice((1, 1, 2, -1, 3))
        options = {"dtype": rng.choice((None, dtype)), "device": DEVICE}
        made = draft.call("arange.start_step", start, start + step * shape[-1], step, **options)
    if made and rng.random() < 0.15:
        made = draft.call("mul.Tensor", made, rng.choice((2**16, 10**9, 3 * 10**9)))
    for _ in range(rng.choice((0, 1, 1, 2))):
        made = made and (
            draft.apply(rng.choice((*words.POINTWISE, *words.COPIES, *words.CASTS * 12)), made, is_picky=False) or made
        )
    if made:
        draft.apply(rng.choice(words.ARITHMETIC), operand, also=made, is_picky=False)


def write_through_views(draft: Draft) -> None:
    """Perhaps with something computed from the base before the write, and read after it."""
    rng, base = draft.rng, _some_value(draft)
    before = draft.apply(rng.choice((*words.POINTWISE, *words.COPIES)), base) if rng.random() < 0.4 else None
    target = base
    for _ in range(rng.choice((0, 1, 1, 1, 2))):
        target = draft.apply(rng.choice(words.VIEWS), target) or target
    if draft.apply(rng.choice(words.WRITES), target, also=before) and rng.random() < 0.75:
        draft.latest = base
        if before and rng.random() < 0.5:
            draft.apply(rng.choice((*words.ARITHMETIC * 3, *words.WRITES)), base, also=before)


def scatter_back(draft: Draft) -> None:
    """A write through a view, spelt without writing. A compiler may turn it into one again."""
    rng, base = draft.rng, _some_value(draft)
    op = rng.choice(list(words.SCATTERS))
    if part := draft.apply(op, base):
        where, shape = draft.steps[part.step].args[1:], tuple(draft.values[part].shape)
        new = draft.apply(rng.choice(words.ARITHMETIC), part) if rng.random() < 0.5 else None
        merged = draft.add(
            Step.of(words.SCATTERS[op], base, new or draft.new_input(shape, draft.dtype_of(base)), *where)
        )
        if merged and rng.random() < 0.4:
            draft.call("copy_.default", base, merged)
            draft.latest = merged


def write_back(draft: Draft) -> None:
    """A result goes into a tensor that it came from, or into another, which is then written again."""
    rng, source = draft.rng, _some_value(draft)
    if rng.random() < 0.7:
        source = draft.apply(rng.choice((*words.COPIES, *words.ARITHMETIC * 3, "aten.clone.default")), source) or source
    alike = [value for value, x in draft.values.items() if x.shape == draft.values[source].shape and value != source]
    fresh = not alike or rng.random() < 0.25
    target = draft.new_input(tuple(draft.values[source].shape), draft.dtype_of(source)) if fresh else rng.choice(alike)
    if rng.random() < 0.25 and draft.values[target].dim():
        target = draft.call("slice.Tensor", target, 0, 0) or target
    draft.apply(rng.choice(("aten.copy_.default",) * 12 + words.WRITES), target, also=source)
    draft.latest = rng.choice((source, target))
    if rng.random() < 0.4:
        write(draft)


def _some_floats(draft: Draft) -> Value | None:
    value = _some_value(draft)
    return value if is_inexact(draft.dtype_of(value)) and draft.values[value].dim() else None


def normalisation(draft: Draft) -> None:
    """Layer norm, RMS norm or softmax, spelt out. Now and then one reduction works along another dimension."""
    if not (x := _some_floats(draft)):
        return
    rng, call, rank = draft.rng, draft.call, draft.values[x].dim()
    usual = rng.choice((-1, -1, rng.randrange(rank)))

    def reduced(op: str, value: Value | None) -> Value | None:
        return call(op, value, (usual if rng.random() < 0.85 else rng.randrange(rank),), True)

    if rng.random() < 0.35:
        powers = call("exp.default", call("sub.Tensor", x, reduced("amax.default", x)))
        call("div.Tensor", powers, reduced("sum.dim_IntList", powers))
        return
    centred = call("sub.Tensor", x, reduced("mean.dim", x)) if rng.random() < 0.5 else x
    squares = call("pow.Tensor_Scalar", centred, 2) if rng.random() < 0.6 else call("mul.Tensor", centred, centred)
    variance = call("add.Tensor", reduced("mean.dim", squares), rng.choice((1e-5, 1e-6, 0.1)))
    if rng.random() < 0.6:
        call("mul.Tensor", centred, call("rsqrt.default", variance))
    else:
        call("div.Tensor", centred, call("sqrt.default", variance))


def attention(draft: Draft) -> None:
    """Spelt out, with its heads laid out in the usual ways and in others."""
    rng, call = draft.rng, draft.call
    if not is_inexact(dtype := draft.dtype_of(draft.latest)):
        return
    shape = (rng.choice((1, 2)), *rng.choices(draft.sizes, k=2), rng.choice((4, 8)))
    query, key, value = (draft.new_input(shape, dtype) for _ in range(3))
    heads_first = rng.random() < 0.4

    def by_head(x: Value) -> Value | None:
        if heads_first:
            return x
        return call("transpose.int", x, 1, 2) if rng.random() < 0.5 else call("permute.default", x, (0, 2, 1, 3))

    if heads_first or rng.random() < 0.5:
        keys = call("transpose.int", by_head(key), -2, -1)
    else:
        keys = call("permute.default", key, (0, 2, 3, 1))
    scores = call("matmul.default", by_head(query), keys)
    scores = call(*rng.choice((("div.Tensor", scores, 2.0), ("div.Tensor", scores, 3.0), ("mul.Tensor", scores, 0.3))))
    if scores and rng.random() < 0.5:
        mask_shape = tuple(draft.values[scores].shape[rng.choice((0, 2, 3)) :])
        if rng.random() < 0.5:
            scores = call("add.Tensor", scores, draft.new_input(mask_shape, dtype))
        else:
            scores = call(
                "masked_fill.Scalar", scores, draft.new_input(mask_shape, "bool"), rng.choice((-1e4, -float("inf")))
            )
    call("matmul.default", call("softmax.int", scores, -1 if rng.random() < 0.85 else -2), by_head(value))


# A program has one theme, which says how often it makes each move.
GENERAL: dict[Move, float] = {
    pointwise: 10,
    view: 7,
    copy: 6,
    reduction: 8,
    layer: 6,
    cast: 2,
    twin: 7,
    twins: 14,
    inverses: 18,
    constant: 7,
    write_through_views: 2,
    scatter_back: 1,
    any_operator: 4,
}
WRITING: dict[Move, float] = {
    write_through_views: 8,
    write_back: 8,
    scatter_back: 3,
    write: 2,
    view: 3,
    copy: 3,
    pointwise: 3,
    reduction: 1,
    twin: 1,
    constant: 1,
}
LAYERED: dict[Move, float] = {
    attention: 3,
    normalisation: 4,
    layer: 8,
    pointwise: 6,
    view: 4,
    inverses: 2,
    copy: 2,
    cast: 1,
}
