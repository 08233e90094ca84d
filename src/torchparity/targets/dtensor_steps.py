"""Where a model first goes astray under a plan. One rank runs it plainly, then in parallel, and compares each call.

This only locates a difference that the judge has found already, so its tolerance is rough.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchparity.calls.placement import Placement
from torchparity.calls.torch_internals import tensors_in
from torchparity.sources.stacks import Stacks
from torchparity.targets.dtensor import whole

# A function's name, its source lines, and how often it was called there before.
Key = tuple[str, tuple[str, ...], int]


class CallLog(TorchFunctionMode):
    """Hands the float results of each call of a torch function to `listener`."""

    def __init__(self, folder: str, listener: Callable[[Key, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._stacks, self._listener = Stacks(folder), listener
        self._outside, self._calls = set(self._stacks.current()), Counter[tuple[str, tuple[str, ...]]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if floats := [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]:
            stack = tuple(frame for frame in self._stacks.current() if frame not in self._outside)
            place = getattr(func, "__name__", "").strip("_"), self._stacks.sites(stack)
            self._listener((*place, self._calls[place]), floats)
            self._calls[place] += 1
        return result


class Comparer:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._expected: dict[Key, list[torch.Tensor]] = {}
        self.first_astray: Key | None = None

    def remember(self, key: Key, results: list[torch.Tensor]) -> None:
        self._expected[key] = [result.clone() for result in results]

    def compare(self, key: Key, results: list[torch.Tensor]) -> None:
        # Every rank gathers at every call, whatever it has found, so that they stay in step.
        pairs = [(want, whole(got)) for want, got in zip(self._expected.get(key, ()), results)]
        if self.first_astray is None and not all(self._is_part_of(*pair) for pair in pairs):
            self.first_astray = key

    def _is_part_of(self, want: torch.Tensor, got: torch.Tensor) -> bool:
        """The whole of it, or this rank's shard along some dimension."""
        shards = (want.narrow(d, *Placement(self._ranks).span(n, self._rank)) for d, n in enumerate(want.shape))
        size = float(want.abs().nan_to_num(0, 0).max()) if want.numel() else 0.0
        tolerance = max(16 * torch.finfo(want.dtype).eps, 1e-4) * size
        alike = (part for part in (want, *shards) if part.shape == got.shape)
        return any(torch.allclose(got.to(part), part, 0, tolerance, equal_nan=True) for part in alike)
