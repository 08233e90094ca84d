"""The shipped DTensor rules, on real ranks: what they compute, and what they send."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from gloo_ranks import Ranks, collectives
from torch import tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import loss_parallel
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

from torchparity.calls.placement import Placement, local_part
from torchparity.calls.signature import signature

pytestmark = pytest.mark.xdist_group("shipped rules")
aten = torch.ops.aten
R, S, P = Replicate(), Shard, Partial
NAN = float("nan")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def ramp(*shape):
    """Small whole numbers in no order, so that sums are exact."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % 23 - 11.0).view(shape)


def place(whole, mesh, *placements):
    placements = placements * mesh.ndim if len(placements) == 1 else placements
    if not any(placement.is_partial() for placement in placements):
        return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
    ours = [
        Placement(n, getattr(p, "dim", None), getattr(p, "reduce_op", None)) for n, p in zip(mesh.shape, placements)
    ]
    part = local_part(whole, ours, mesh.get_coordinate())
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


def set_items(x, index, values):
    x[:, index] = values
    return x


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def assert_same(distributed, expected):
    for got, want in zip(as_tuple(distributed), as_tuple(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert_close(got.full_tensor(), want, equal_nan=True)


X, INDEX, MASK = ramp(5, 4, 7), tensor([3, 0, 2]), ramp(5, 4, 7) > 0
SCORES, TARGET, WEIGHT = ramp(5, 4), tensor([0, 3, -100, -100, 1]), tensor([1.0, 2.0, 0.5, 4.0])
TOKENS = tensor([[1, 1], [2, 1], [0, 4], [1, 2], [1, 1]])

# name: a function, its tensors with their placements, and the placement of its first result.
UNTOUCHED = {
    "index": (lambda x, i: x[:, i], [(X, S(2)), (INDEX, R)], S(2)),
    "index, apart": (lambda x, i: x[i, :, i], [(X, S(1)), (INDEX, R)], S(1)),
    "index, 2-d mask": (lambda x, m: x[m], [(X, S(2)), (MASK[..., 0], R)], S(1)),
    "index, sharded index": (lambda x, i: x[:, i], [(X, R), (INDEX, S(0))], S(1)),
    "index_put": (lambda x, i, v: x.index_put((i,), v), [(X, S(2)), (INDEX, R), (ramp(3, 4, 7), S(2))], S(2)),
    "index_put, 2-d mask": (lambda x, m: x.index_put((m,), tensor(2.0)), [(X, S(2)), (MASK[..., 0], R)], S(2)),
    "index_put, one value a rank": (
        lambda x, m, v: x.detach().index_put((m,), v.detach()),
        [(X[:, 0, :2], S(1)), (MASK[:, 0, 0].byte(), R), (ramp(2), S(0))],
        S(1),
    ),
    "index_put_": (lambda x, i, v: x.clone().index_put_((i,), v, True), [(X, S(1)), (INDEX, R), (X[0], S(0))], S(1)),
    "setitem": (lambda x, i, v: set_items(x.clone(), i, v), [(X, S(2)), (INDEX, R), (X[:, :3], S(2))], S(2)),
    "index_select": (lambda x, i: x.index_select(-2, i), [(X, S(0)), (INDEX, R)], S(0)),
    "index_select, sharded index": (lambda x, i: x.index_select(1, i), [(X, R), (INDEX, S(0))], S(1)),
    "index_add": (lambda x, i, s: x.index_add(1, i, s, alpha=2), [(X, S(0)), (INDEX, R), (X[:, :3], S(0))], S(0)),
    "index_add_": (lambda x, i, s: x.clone().index_add_(0, i, s), [(X, S(2)), (INDEX, R), (X[:3], S(2))], S(2)),
    "index_copy": (lambda x, i, s: x.index_copy(-1, i, s), [(X, S(1)), (INDEX, R), (X[..., :3], S(1))], S(1)),
    "index_fill": (lambda x, i: x.index_fill(1, i, 2), [(X, S(2)), (INDEX, R)], S(2)),
    "index_fill, tensor": (lambda x, i, v: x.index_fill(1, i, v), [(X, S(0)), (INDEX, R), (tensor(2.0), R)], S(0)),
    "masked_fill": (lambda x, m: x.masked_fill(m, 2), [(X, S(0)), (MASK[0], R)], S(0)),
    "masked_fill, tensor": (lambda x, m, v: x.masked_fill(m, v), [(X, S(1)), (MASK, S(1)), (tensor(2.0), R)], S(1)),
    "flip": (lambda x: x.flip(0, -1), [(X, S(1))], S(1)),
    "pad": (lambda x: F.pad(x, (1, -2, 0, 0, 2, 0), value=3), [(X, S(1))], S(1)),
    "max": (lambda x: x.max(1), [(X, S(2))], S(1)),
    "min": (lambda x: x.min(-1, keepdim=True), [(X, S(0))], S(0)),
    "embedding": (lambda w, i: F.embedding(i, w, scale_grad_by_freq=True), [(SCORES, S(1)), (TOKENS, R)], S(2)),
    "embedding, batch": (lambda w, i: F.embedding(i, w, padding_idx=2), [(SCORES, R), (TOKENS, S(0))], S(0)),
    "nll_loss": (lambda x, t: F.nll_loss(x, t, reduction="none"), [(SCORES, S(0)), (TARGET, S(0))], S(0)),
    "nll_loss, sum": (lambda x, t: F.nll_loss(x, t, reduction="sum"), [(SCORES, S(0)), (TARGET, S(0))], P()),
    "layer norm": (lambda x, w: torch.native_layer_norm(x, [7], w, w, 1e-5), [(X, S(0)), (ramp(7), R)], S(0)),
}

# The same, and how many collectives it takes on one dimension of a mesh.
TOUCHED = {
    "index_add_": (lambda x, i, s: x.clone().index_add_(0, i, s), [(X, S(0)), (INDEX, R), (X[:3], R)], S(0), 0),
    "index_copy": (lambda x, i, s: x.index_copy(0, i, s), [(X, S(0)), (INDEX, R), (X[2:], R)], S(0), 0),
    "index_fill": (lambda x, i: x.index_fill(2, i - 3, 1), [(X, S(2)), (INDEX, R)], S(2), 0),
    "index_put": (lambda x, i, v: x.index_put((i, -i), v), [(X, S(1)), (INDEX, R), (ramp(7), R)], S(1), 0),
    "masked_scatter": (torch.masked_scatter, [(X, S(1)), (MASK, R), (ramp(99), R)], S(1), 0),
    "masked_scatter, sharded mask": (torch.masked_scatter, [(X, S(2)), (MASK, S(2)), (ramp(99), R)], S(2), 1),
    "masked_select": (torch.masked_select, [(X, S(1)), (MASK[0], S(0))], R, 2),
    "nonzero": (torch.nonzero, [(MASK, S(2))], R, 2),
    "max": (lambda x: x.max(0), [(X.clamp(max=3), S(0))], R, 2),
    "min, NaN": (lambda x: x.min(-1, keepdim=True), [(X.where(X < 9, NAN), S(2))], R, 2),
    "max, empty shard": (lambda x: x.max(1), [(-X.abs()[:, :1], S(1))], R, 2),
    "nll_loss, mean": (lambda x, t, w: F.nll_loss(x, t, w), [(SCORES, S(0)), (TARGET, S(0)), (WEIGHT, R)], R, 1),
    "nll_loss, images": (F.nll_loss, [(ramp(1, 4, 5, 1), S(2)), (TARGET.view(1, 5, 1), S(1))], R, 1),
    "pad with 0": (lambda x: F.pad(x, (1, 1)), [(X, P())], P(), 0),
    "pad with 1": (lambda x: F.pad(x, (1, 1), value=1), [(X, P())], R, 1),
    "pad a maximum": (lambda x: F.pad(x, (1, 1), value=1), [(X, P("max"))], P("max"), 0),
    "embedding_dense_backward": (
        lambda g, i: aten.embedding_dense_backward(g.detach(), i, 5, -1, True),
        [(ramp(5, 2, 3), S(0)), (TOKENS, S(0))],
        P(),
        1,
    ),
}


def forward_and_backward(function, tensors):
    """The results, the gradients of the first, and what each pass sent."""
    leaves = [t.requires_grad_() for t in tensors if t.is_floating_point() and t.shape != WEIGHT.shape]
    with collectives() as forward:
        results = as_tuple(function(*tensors))
    if not results[0].requires_grad:
        return results, (), forward, []
    incoming = ramp(*results[0].shape)
    if isinstance(results[0], DTensor):
        incoming = place(incoming, results[0].device_mesh, *(R if p.is_partial() else p for p in results[0].placements))
    with collectives() as backward:
        gradients = torch.autograd.grad(results[0], leaves, incoming)
    return results, gradients, forward, backward


def compared_with_eager(mesh, function, placed):
    want_results, want_gradients, _, _ = forward_and_backward(function, [whole.clone() for whole, *_ in placed])
    tensors = [place(whole, mesh, *rest) for whole, *rest in placed]
    results, gradients, *sent = forward_and_backward(function, tensors)
    assert_same((*results, *gradients, *tensors), (*want_results, *want_gradients, *(whole for whole, *_ in placed)))
    return results, *sent


def costs_nothing(mesh, name):
    function, placed, placement = UNTOUCHED[name]
    results, forward, backward = compared_with_eager(mesh, function, placed)
    assert (forward, backward) == ([], [])
    assert results[0].placements == (placement,) * mesh.ndim


@pytest.mark.parametrize("mesh", ["2", "3", "2x2"])
@pytest.mark.parametrize("name", UNTOUCHED)
def test_a_shard_on_an_untouched_dimension_costs_nothing_forward_or_backward(ranks, name, mesh):
    ranks.run(costs_nothing, mesh, name)


def costs_as_listed(mesh, name):
    function, placed, placement, count = TOUCHED[name]
    if mesh.ndim > 1 and placed[0][1].is_partial():
        placed, count = [(placed[0][0], placed[0][1], R)], count / 2
    results, forward, _ = compared_with_eager(mesh, function, placed)
    assert len(forward) == count * mesh.ndim
    assert results[0].placements[0] == placement


@pytest.mark.parametrize("mesh", ["2", "3", "2x2"])
@pytest.mark.parametrize("name", TOUCHED)
def test_a_touched_dimension_costs_as_documented(ranks, name, mesh):
    ranks.run(costs_as_listed, mesh, name)


def sends_only_results(mesh):
    x = place(torch.arange(6000.0).view(3, 2000), mesh, S(1))
    few = place(torch.arange(6000).view(3, 2000) % 2000 == 0, mesh, S(1))
    for function in (torch.max, torch.min):
        with collectives() as sent:
            function(x, 1)
        assert sent == [3 * 4, 3 * 8]
    with collectives() as sent:
        x.masked_select(few), few.nonzero()
    assert sent == [8, 3 * (8 + 4), 8, 3 * 8]
    with CommDebugMode() as torchs_count:
        x.max(1)
    assert torchs_count.get_total_counts() == 2


@pytest.mark.parametrize("mesh", ["2", "3"])
def test_the_input_of_a_search_never_travels(ranks, mesh):
    ranks.run(sends_only_results, mesh)


def agrees_under_any_placement(mesh, seed):
    rng = random.Random(seed)
    for name, (function, placed, *_) in itertools.chain(UNTOUCHED.items(), TOUCHED.items()):
        if name.startswith("embedding") and name != "embedding_dense_backward":
            continue  # its forward is torch's own
        mixed = []
        for whole, _ in placed:
            chosen = [rng.choice([R, *map(S, range(whole.dim()))]) for _ in range(mesh.ndim)]
            if whole.is_floating_point() and not whole.isnan().any() and rng.random() < 0.4:
                chosen[rng.randrange(mesh.ndim)] = P(rng.choice(["sum", "max", "min"]))
            mixed.append((whole, *chosen))
        try:
            compared_with_eager(mesh, function, mixed)
        except Exception as error:
            raise AssertionError(f"{name} with {[rest for _, *rest in mixed]}") from error


@pytest.mark.parametrize(("mesh", "seed"), [("3", 0), ("2x2", 1)])
def test_random_placements_give_eagers_results_and_gradients_and_leave_the_inputs_alone(ranks, mesh, seed):
    ranks.run(agrees_under_any_placement, mesh, seed)


def covers_torchs_rules(mesh):
    from torchparity.sharding.rules import extremes, moving, registration, slices, training

    def meta(*shape, dtype=torch.float32):
        return TensorMeta(torch.Size(shape), torch.empty(shape).stride(), dtype)

    x, index = meta(5, 4, 7), meta(3, dtype=torch.int64)
    for op, rules, args in [
        (aten.flip.default, moving.flip, (x, [-1])),
        (aten.constant_pad_nd.default, moving.constant_pad, (x, [1, 1], 0)),
        (aten.constant_pad_nd.default, moving.constant_pad, (x, [0, 0, 1, -1], 2)),
        (aten.index_fill.int_Scalar, slices.index_fill, (x, 1, index, 2)),
        (aten.index_fill.int_Tensor, slices.index_fill, (x, 1, index, meta())),
        (aten.max.dim, extremes.extreme, (x, 1)),
        (aten.native_layer_norm.default, training.layer_norm, (x, [7], meta(7), None, 1e-5)),
    ]:
        registered = DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs[op].func
        assert registered.__module__.startswith("torch.distributed")
        theirs = {tuple(S(p.dim) if hasattr(p, "dim") else p for p in row) for row in registered(op, args, {})}
        assert theirs and theirs <= set(map(tuple, registration._rows(signature(str(op)), rules, args, {}))), op


def test_torchs_sound_rules_stay_registered_and_the_handlers_allow_all_that_they_do(ranks):
    ranks.run(covers_torchs_rules, "2")


def gathers_statistics_densely(mesh):
    x = ramp(4, 1)
    arguments = x, x, [1], x, x.abs(), None, None, [True, False, False]
    distributed = [place(a, mesh, S(1)) if isinstance(a, torch.Tensor) else a for a in arguments]
    assert_same(aten.native_layer_norm_backward(*distributed)[0], aten.native_layer_norm_backward(*arguments)[0])


def test_unevenly_sharded_statistics_reach_layer_norm_without_gaps(ranks):
    ranks.run(gathers_statistics_densely, "3")


def updates_through_a_view(mesh):
    for placement in (R, S(0), S(1), S(2), P(), P("max")):
        x = place(X, mesh, placement)
        view = x.detach()
        assert x.index_add_(0, place(INDEX, mesh, S(0)), place(X[:3], mesh, S(2))) is x
        assert x.placements == (placement,)
        assert_same(view, X.index_add(0, INDEX, X[:3]))


def test_an_update_in_place_keeps_the_placement_and_the_storage(ranks):
    ranks.run(updates_through_a_view, "3")


def raises_everywhere(mesh):
    x, source, bad = place(X, mesh, S(0)), place(X[:3], mesh, R), place(tensor([0, 1, 5]), mesh, S(0))
    with pytest.raises(RuntimeError, match="out of bounds for dimension 0 with size 5"):
        x.index_add_(0, bad, source)
    assert_same(x, X)
    with pytest.raises(RuntimeError, match="out of bounds for 4 classes"):
        F.nll_loss(place(SCORES, mesh, S(0)), place(tensor([0, 1, 2, 3, 4]), mesh, S(0)))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        torch.index_select(place(X, mesh, R), 0, bad, out=source)
    with pytest.raises(RuntimeError, match="must match"):
        x.index_add(1, place(INDEX, mesh, R), place(ramp(6, 3, 7), mesh, S(0)))
    with pytest.raises(RuntimeError, match="the mask selects"):
        x.masked_scatter(place(MASK, mesh, R), place(ramp(60), mesh, R))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        x.index_select(0, INDEX)
    with pytest.raises(RuntimeError, match="cannot be resized"):
        torch.nonzero(x, out=bad)


@pytest.mark.parametrize("mesh", ["2", "3"])
def test_ranks_that_communicate_raise_alike(ranks, mesh):
    ranks.run(raises_everywhere, mesh)


def keeps_strided_shards(mesh):
    whole, placements = ramp(8, 4), (_StridedShard(0, split_factor=2), S(0))
    x, index = place(whole, mesh, *placements), place(INDEX, mesh, R)
    with collectives() as sent:
        selected, (largest, _) = x.index_select(1, index), x.max(1)
    assert (sent, selected.placements, largest.placements) == ([], placements, placements)
    assert_same((selected, *x.max(0)), (whole.index_select(1, INDEX), *whole.max(0)))
    assert_same(x.index_fill_(0, index, 1), whole.index_fill(0, INDEX, 1))


def test_the_strided_shards_of_fsdp_with_tensor_parallelism_pass_through(ranks):
    ranks.run(keeps_strided_shards, "2x2")


def knows_shapes_outside_the_mesh(mesh):
    x, index = place(X, mesh, S(0)), place(INDEX, mesh, R)
    assert x.index_select(1, index).shape == (5, 3, 7)
    assert x.max(0).indices.shape == (4, 7)
    assert x.index_fill_(0, index, 1) is x


def test_a_rank_outside_the_mesh_gets_the_shapes(ranks):
    ranks.run(knows_shapes_outside_the_mesh, "3", everywhere=True)


def outlives_loss_parallel(mesh):
    expected = F.cross_entropy(SCORES, TARGET)
    with loss_parallel():
        assert_same(F.cross_entropy(place(SCORES, mesh, S(1)), TARGET), expected)
    assert_same(F.cross_entropy(place(SCORES, mesh, S(0)), place(TARGET, mesh, S(0))), expected)


def test_loss_parallel_works_and_leaves_the_rules_in_place(ranks):
    ranks.run(outlives_loss_parallel, "2")


def compiles(mesh):
    def step(x, index, target):
        x = x.index_add(0, index, x.index_select(0, index))
        return F.nll_loss(x, target) + x.max(0).values.sum()

    whole = SCORES.clone().requires_grad_()
    x = place(SCORES, mesh, S(0)).requires_grad_()
    loss = torch.compile(step, backend="aot_eager", fullgraph=True)(x, place(INDEX, mesh, R), place(TARGET, mesh, S(0)))
    expected = step(whole, INDEX, TARGET)
    assert_same((loss, *torch.autograd.grad(loss, x)), (expected, *torch.autograd.grad(expected, whole)))


def test_handlers_can_be_compiled(ranks):
    ranks.run(compiles, "2")


def test_the_checker_finds_nothing_where_torch_has_known_bugs(check):
    ops = "aten.index_add_.default,aten.nll_loss_forward.default,aten.embedding_dense_backward.default,max.dim"
    run = check("dtensor", "--import", "torchparity.sharding.rules", "--op", ops, "--effort", "quick", "--jobs", 1)
    assert (run.status, run.findings) == (0, [])
    assert all(counts["passed"] == counts["cases"] > 30 for counts in run.results["ops"].values())
