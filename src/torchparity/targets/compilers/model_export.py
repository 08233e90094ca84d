"""A user's model as a module that an exporter takes: from tensors to a list of tensors, writing to none of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchparity.calls.user_model import UserModel


class ExportableModel:
    def __init__(self, model: UserModel, tensors: list[torch.Tensor], keeps_weights: bool) -> None:
        """With `keeps_weights` the exporter finds them in the module, and may fold them as it does for users."""
        self._model, self._tensors, self._written = model, tensors, sorted(model.written)
        arguments = [number for number, tensor in enumerate(model.tensors) if tensor.is_argument]
        keeps_weights = keeps_weights and model.written.issubset(arguments)
        self._inputs = arguments if keeps_weights else list(range(len(tensors)))
        self.example = [tensors[number].detach() for number in self._inputs]
        # Exporters want a named parameter for each input.
        names = "".join(f"x{number}, " for number in self._inputs)
        forward = eval(f"lambda self, {names}: run(self.model, [{names}])", {"run": self._forward})
        self.module: torch.nn.Module = type("Exported", (torch.nn.Module,), {"forward": forward})()
        self.module.model = model.load(model.model, tensors) if keeps_weights else None

    def _forward(self, loaded: Any, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        model, tensors = self._model, list(self._tensors)
        for number, tensor in zip(self._inputs, inputs):
            tensors[number] = tensor.clone() if number in self._written else tensor
        outputs = model.run(model.load(model.model, tensors) if loaded is None else loaded, tensors)
        return [*outputs.values(), *(tensors[number] for number in self._written)]

    def invoke(self, compiled: Callable[..., Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        """Do with the compiled module what the model would do."""
        outputs = list(compiled(*self.example))
        split = len(outputs) - len(self._written)
        for number, new in zip(self._written, outputs[split:]):
            self._tensors[number].copy_(new)
        return outputs[:split]
