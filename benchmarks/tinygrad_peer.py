"""The models of `ocl_models.py` in tinygrad, with the same weights, on the OpenCL runtime that ocl has loaded."""

import os
from collections.abc import Callable
from functools import reduce
from pathlib import Path

import pyopencl
import torch
from torch import nn

# tinygrad reads these when it is imported. With pyopencl's loader it sees the same platforms as ocl.
(_LOADER,) = Path(pyopencl.__file__).parent.glob(".libs/libOpenCL*")
os.environ |= {"DEV": "CL", "OPENCL_PATH": str(_LOADER)}

from tinygrad import Context, Tensor, TinyJit  # noqa: E402
from tinygrad.nn import optim  # noqa: E402


class Translation:
    """Runs a torch module's layers on tinygrad's copies of its parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {each: Tensor(each.detach().numpy().copy()).realize() for each in model.parameters()}

    def __call__(self, layer: nn.Module, x: Tensor) -> Tensor:
        weight, bias = (self.parameters.get(getattr(layer, name, None)) for name in ("weight", "bias"))
        match type(layer).__name__:
            case "Sequential":
                return reduce(lambda value, inner: self(inner, value), layer, x)
            case "Linear":
                return x.linear(weight.T, bias)
            case "LayerNorm":
                return x.layernorm() * weight + bias
            case "GELU":
                return x.gelu()
            case "DecoderLayer":
                parts = self(layer.project, x).chunk(3, 2)
                query, key, value = (part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in parts)
                attended = query.scaled_dot_product_attention(key, value, is_causal=True)
                x = x + self(layer.merge, attended.transpose(1, 2).flatten(2))
                return x + self(layer.mix, x)
            case "Decoder":
                words, places = self.parameters[layer.words], self.parameters[layer.places]
                return self(layer.layers, words[x] + places).linear(words.T).flatten(0, 1)
            case "Conv2d":
                return x.conv2d(weight, stride=layer.stride, padding=layer.padding)
            case "BatchNorm2d":  # without the running statistics, which only spares it work
                mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
                return x.batchnorm(weight, bias, mean, (variance + layer.eps).rsqrt())
            case "ReLU":
                return x.relu()
            case "MaxPool2d":
                return x.max_pool2d(layer.kernel_size, layer.stride, padding=layer.padding)
            case "Residual":
                return (self(layer.path, x) + self(layer.shortcut, x)).relu()
            case "AdaptiveAvgPool2d":
                return x.mean((2, 3))
            case "Flatten":
                return x.flatten(1)
        raise NotImplementedError(type(layer).__name__)


def training_step(name: str, model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> Callable[[], float]:
    forward = Translation(model)
    parameters = list(forward.parameters.values())
    optimizer = optim.AdamW(parameters) if name == "gpt" else optim.SGD(parameters, 0.01, 0.9, weight_decay=1e-4)
    batch, answers = (Tensor((each if each.is_floating_point() else each.int()).numpy()) for each in (inputs, labels))

    @TinyJit
    def step() -> Tensor:
        with Context(TRAINING=1):
            optimizer.zero_grad()
            loss = forward(model, batch).sparse_categorical_crossentropy(answers).backward()
            if name == "gpt":
                norm = sum(each.grad.square().sum() for each in parameters).sqrt()
                scale = (1 / (norm + 1e-6)).minimum(1).contiguous()
                for each in parameters:
                    each.grad = each.grad * scale
            return loss.realize(*optimizer.schedule_step())

    return lambda: step().item()
