"""Small programs that reach the operators for which OpInfo has no samples. Each runs under the tracer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

Program = Callable[[], Any]


def programs() -> Iterator[tuple[str, Program]]:
    """Pairs of a public name and something to run."""
    for optimiser, variants in _OPTIMISERS.items():
        for options in variants:
            for route in ("fused", "foreach"):
                yield f"optim.{optimiser}", partial(_train, optimiser, {route: True, **options})
    for layer in ("RNN", "GRU", "LSTM"):
        yield f"nn.{layer}Cell", partial(_recurrent_cell, f"{layer}Cell")
        for options in ({}, {"bidirectional": True, "batch_first": True}, {"num_layers": 2, "bias": False}):
            yield f"nn.{layer}", partial(_recurrent, layer, options)
    yield "nn.RNN", partial(_recurrent, "RNN", {"nonlinearity": "relu"})
    yield "nn.RNNCell", partial(_recurrent_cell, "RNNCell", nonlinearity="relu")
    yield "amp.GradScaler", _scale_loss
    for name, arguments in _direct_calls():
        yield name.split(".")[0], partial(_call, name, arguments)


_OPTIMISERS: dict[str, tuple[dict[str, Any], ...]] = {
    "SGD": ({}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "Adam": ({}, {"amsgrad": True, "weight_decay": 0.1}),
    "AdamW": ({}, {"amsgrad": True, "maximize": True}),
    "Adagrad": ({}, {"lr_decay": 0.1, "weight_decay": 0.1}),
    "RMSprop": ({"centered": True},),
}


def _parameters() -> list[torch.Tensor]:
    parameters = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (5,))]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _train(optimiser: str, options: dict[str, Any]) -> None:
    instance = getattr(torch.optim, optimiser)(_parameters(), lr=0.1, **options)
    instance.step()
    instance.step()


def _scale_loss() -> None:
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    optimiser = torch.optim.SGD(_parameters(), lr=0.1)
    for _ in range(2):
        scaler.scale(torch.ones(()))
        scaler.step(optimiser)
        scaler.update()


def _recurrent(layer: str, options: dict[str, Any]) -> None:
    module = getattr(nn, layer)(3, 4, **options)
    state = torch.randn(module.num_layers * (1 + module.bidirectional), 5 if module.batch_first else 2, 4)
    module(torch.randn(5, 2, 3), (state, state.flip(-1)) if layer == "LSTM" else state)
    packed, _ = module(nn.utils.rnn.pack_padded_sequence(torch.randn(5, 2, 3), [5, 3]))
    nn.utils.rnn.pad_packed_sequence(packed)


def _recurrent_cell(layer: str, **options: Any) -> None:
    state = torch.randn(2, 4)
    getattr(nn, layer)(3, 4, **options)(torch.randn(2, 3), (state, state.flip(-1)) if layer == "LSTMCell" else state)


def _call(name: str, arguments: tuple[Any, ...]) -> None:
    packet, _, overload = name.partition(".")
    getattr(getattr(torch.ops.aten, packet), overload or "default")(*arguments)


def _direct_calls() -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Operators that no public function shows to a tracer, and whose arguments can't be guessed from the schema."""
    matrix, row, image = torch.randn(3, 4), torch.randn(4), torch.randn(2, 3, 4, 5)
    yield "copy_", (matrix.clone(), row)
    yield "copy_", (matrix.clone(), torch.randn(3, 4))
    yield "fill_.Tensor", (matrix.clone(), torch.randn(()))
    yield "flip", (torch.randn(2, 3, 4), [0, 2])
    yield "_local_scalar_dense", (torch.randn(()),)
    yield "sym_size.int", (matrix, 1)
    yield "sym_stride.int", (matrix, 0)
    yield "randperm", (9,)
    yield "rand", ([3, 4],)
    yield "rand_like", (matrix,)
    yield "random_.from", (matrix.clone(), 2, 9)
    yield "poisson", (matrix.abs() * 5,)
    yield "_standard_gamma", (matrix.abs() + 1,)
    yield "native_dropout", (matrix, 0.25, True)
    yield "_weight_norm", (matrix, torch.randn(3, 1), 0)
    yield "_int_mm", (torch.randint(-9, 9, (3, 4), dtype=torch.int8), torch.randint(-9, 9, (4, 5), dtype=torch.int8))
    yield "_native_batch_norm_legit_no_training", (image, *torch.rand(4, 3).unbind(), 0.1, 1e-5)
    yield "_pdist_forward", (matrix, 2.0)
    yield "affine_grid_generator", (torch.randn(2, 2, 3), [2, 3, 4, 5], False)
    yield "col2im", (torch.randn(2, 12, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1])
    yield "fake_quantize_per_tensor_affine", (matrix, 0.1, 3, -16, 15)
    yield "linalg_matrix_exp", (torch.randn(2, 3, 3),)
    classes = torch.tensor([1, 0, 3])
    for reduction in (0, 1, 2):
        yield "nll_loss", (matrix, classes, row.abs() if reduction else None, reduction)
        yield "nll_loss2d", (image, torch.randint(3, (2, 4, 5)), torch.rand(3) if reduction else None, reduction)
    for name in ("_foreach_addcdiv.Tensor", "_foreach_addcmul.Tensor"):
        yield name, (*([torch.randn(3, 4), torch.randn(5)] for _ in range(3)), torch.tensor([0.5, -2.0]))
    yield "embedding_renorm_", (torch.randn(4, 3), classes, 0.5, 2.0)
    yield "conv_tbc", (torch.randn(5, 2, 3), torch.randn(2, 3, 4), row, 1)
    yield "batch_norm_update_stats", (image, torch.randn(3), torch.rand(3), 0.1)
    yield "slogdet", (torch.randn(2, 3, 3),)
    yield "movedim.int", (image, 1, 3)
    yield "fft_fftfreq", (9, 0.5)
    yield "fft_rfftfreq", (9, 0.5)
    yield "pad_sequence", ([matrix, torch.randn(2, 4)], True, 0.5)
    yield "_addmm_activation", (row, torch.randn(3, 5), torch.randn(5, 4))
    yield "_masked_softmax", (matrix, torch.eye(3, 4, dtype=torch.bool), 1, 2)
    yield "_fused_rms_norm", (matrix, [4], row, 1e-5)
    yield "_weight_int8pack_mm", (torch.randn(3, 32), torch.randint(-9, 9, (4, 32), dtype=torch.int8), row)
    yield "_upsample_bicubic2d_aa", (image, [3, 7], False)
    yield "_adaptive_avg_pool3d", (image, [2, 3, 2])
    for window in ("hann", "hamming", "blackman", "bartlett", "kaiser"):
        yield f"{window}_window", (9,)
