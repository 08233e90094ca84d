"""What a call can run in place of one operator: a program, or a user's model.

Either is a function from tensors to a list of tensors. It has a signature as an operator does, so that its calls are
observed, shrunk, confirmed and scripted by the code that serves all calls.
"""

import dataclasses
from functools import cached_property
from typing import Any, cast

import torch

from torchparity.calls.signature import Parameter, Signature


@dataclasses.dataclass(frozen=True)
class Callee:
    #: For each input, whether it gets a gradient when the call asks for gradients.
    differentiable: tuple[bool, ...]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def key(self) -> object:
        """Equal for callees that compute the same."""
        raise NotImplementedError

    @property
    def input_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def written(self) -> frozenset[int]:
        """The inputs that it may write to."""
        raise NotImplementedError

    @property
    def tags(self) -> frozenset[str]:
        """As an operator's."""
        return frozenset()

    def as_input(self, number: int, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
        return tensor.detach().requires_grad_(requires_grad)

    @cached_property
    def signature(self) -> Signature:
        parameters = tuple(
            Parameter(name, "Tensor", False, False, False, None, written=number in self.written, is_out=False)
            for number, name in enumerate(self.input_names)
        )
        return Signature(
            operator=cast(Any, self),
            family="forward",
            parameters=parameters,
            position={name: number for number, name in enumerate(self.input_names)},
            outs=(),
            tags=self.tags,
            pointwise=False,
            is_view=False,
            is_scalar=False,
        )
