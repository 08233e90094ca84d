import json
import math

import pytest
import torch

from torchparity.errors import TorchparityError
from torchparity.sources import catalogue as cache
from torchparity.sources.patterns import select_ops
from torchparity.sources.tracer import Trace


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("aten.max.dim", "max.dim"),
        ("torch.ops.aten.max.dim", "max.dim"),
        ("aten::max.dim", "max.dim"),
        ("index_add", "index_add.default index_add.out index_add_.default"),
        ("index_add_", "index_add_.default"),
        ("torch.flip", "flip.default flip.out"),
        ("aten.tri?.default", "tril.default triu.default"),
        ("a*where", "argwhere.default"),
        ("aten.max.dim, aten.ceil.float", "ceil.float max.dim"),
    ],
)
def test_patterns(catalogue, pattern, expected):
    assert select_ops(catalogue, [pattern]) == [f"aten.{name}" for name in expected.split()]


@pytest.mark.parametrize(
    ("name", "included"),
    [
        ("nn.functional.nll_loss", "nll_loss_nd.default nll_loss_forward.default nll_loss_backward.default"),
        ("nn.functional.conv2d", "conv2d.default convolution.default convolution_backward.default"),
        ("softmax", "softmax.int _softmax.default _softmax_backward_data.default"),
        ("ceil", "ceil.default ceil_.default ceil.out ceil.float"),
        ("optim.AdamW", "_fused_adamw_.default _foreach_lerp_.Scalar"),
    ],
)
def test_a_name_has_all_its_forms(catalogue, name, included):
    assert {f"aten.{op}" for op in included.split()} <= set(select_ops(catalogue, [name]))


def test_operators_with_side_effects_say_why_they_are_left_out(catalogue):
    with pytest.raises(TorchparityError, match="side effects"):
        select_ops(catalogue, ["from_file"])


def test_backward_seeds_know_their_forward(catalogue):
    seeds = json.loads(catalogue.seeds("aten.embedding_dense_backward.default"))
    assert {seed["origin"]["op"] for seed in seeds} == {"aten.embedding.default"}


@pytest.mark.parametrize(
    "program",
    [lambda: torch.empty(3, 2).fill_(2), lambda: torch.nn.functional.pad(torch.ones(1, 2, 3), (1, 1), mode="circular")],
)
def test_no_seed_holds_uninitialised_memory(program):
    trace = Trace()
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        trace.run("program", program, inference=False)
    finally:
        torch.use_deterministic_algorithms(False)
    tensors = [tensor for calls in trace.calls.values() for call in calls for _, tensor in call.tensors()]
    assert tensors
    assert not any(math.isnan(value) for tensor in tensors for value in tensor.values)


@pytest.mark.parametrize(
    "damage", [lambda good: b"", lambda good: good[:-999], lambda good: good[:5000] + b"x" * 8 + good[5008:]]
)
def test_a_damaged_cache_is_rebuilt(damage, tmp_path, monkeypatch):
    good = cache.catalogue_path().read_bytes()
    monkeypatch.setenv("TORCHPARITY_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_trace", lambda path: good)  # the real trace, made when the session began
    cache.catalogue_path().write_bytes(damage(good))
    assert "aten.flip.default" in cache.load_catalogue().ops
    assert cache.catalogue_path().read_bytes() == good
