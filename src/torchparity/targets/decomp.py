"""PyTorch's registered decompositions, run on the CPU."""

from typing import Any

from torchparity.calls import torch_internals
from torchparity.calls.torch_internals import Operator
from torchparity.targets.base import Target
from torchparity.targets.script import Script


class Decomp(Target):
    has_gradients = False
    _trains = True

    def __init__(self) -> None:
        torch_internals.load_lazy_modules()
        self._table = torch_internals.decompositions()

    def supports(self, op: Operator) -> bool:
        return op in self._table

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._table[op](*args, **kwargs)
        if result is NotImplemented:  # how a decomposition declines
            raise NotImplementedError(f"the decomposition of {op} declines this call")
        return result

    def script(self) -> Script:
        return Script(setup=("from torch._decomp import decomposition_table",), function="decomposition_table[op]")
