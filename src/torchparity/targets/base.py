"""The target protocol."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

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

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the operator would, after any queued work has finished."""
        return op(*args, **kwargs)

    def script(self) -> Script | None:
        """How scripts reach the target. With None they import this class and call its methods."""
        return None

    def _gradients(self, result: Any, inputs: list[torch.Tensor]) -> Any:
        """Of a program's or a model's inputs."""
        return gradients(result, inputs, by_backward)
