"""The target protocol."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.gradients import by_backward, gradients
from torchparity.calls.torch_internals import Operator
from torchparity.targets.script import Harness, Script


class Target:
    """Something that runs PyTorch's operators. The defaults describe CPU eager; override what differs.

    An instance is made in a disposable process, without arguments. Raise NotImplementedError from any method to say
    that a case is unsupported.
    """

    #: Where the target's tensors live.
    device: str = "cpu"
    #: False if it computes only shapes, dtypes and strides.
    has_data: bool = True
    #: Whether autograd works through `run`.
    has_gradients: bool = True
    #: True if it promises the CPU's strides, which makes a difference an error instead of a warning.
    exact_strides: bool = False
    #: False if its tensors have no strides, offsets or shared storage. Then `place` gets each argument whole.
    has_layouts: bool = True
    #: True if it promises the CPU's dtypes. Otherwise an operator that refuses every call in one doesn't support it.
    has_every_dtype: bool = False
    # How many devices the jobs of a run can be spread over.
    _devices = 1
    _has_placements = False
    _compiles = False
    # Whether `run` takes a program in the place of an operator. If not, it is given each of the program's operators.
    _runs_programs = False
    # Whether a program's gradients can be compared although a call's can't.
    _trains = False
    _harness: type[Harness] = Harness

    def supports(self, op: Operator) -> bool:
        """False saves planning the operator's cases."""
        return True

    def context(self) -> AbstractContextManager[Any]:
        """Entered around each case, from `place` to the last look at its results."""
        return nullcontext()

    def place(self, storage: torch.Tensor) -> torch.Tensor:
        """Move a one-dimensional CPU tensor to the target. The case's arguments will be views of the result."""
        return storage

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reverse of `place`: a plain CPU tensor with the same shape and elements."""
        if not torch_internals.is_wrapper(tensor):
            return tensor.cpu()
        plain = torch.empty(tensor.shape, dtype=tensor.dtype)
        plain.copy_(tensor.detach())
        return plain

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the operator would, after any queued work has finished."""
        return op(*args, **kwargs)

    def script(self) -> Script | None:
        """How scripts reach the target. With None they import this class and call its methods."""
        return None

    def _gradients(self, result: Any, inputs: list[torch.Tensor]) -> Any:
        """Of a program's or a model's inputs."""
        return gradients(result, inputs, by_backward)
