"""Short descriptions of numbers and tensors, for findings and scripts."""

import math
from typing import Any

from torchparity.calls.dtypes import DTYPES, REAL_PART
from torchparity.calls.elements import encode
from torchparity.judge.observation import Observation, Snapshot


def shortest(value: Any, dtype: str) -> Any:
    """The number with the fewest digits that is the same in `dtype`."""
    if dtype == "bool":
        return bool(value)
    if dtype in REAL_PART:
        return complex(shortest(value.real, REAL_PART[dtype]), shortest(value.imag, REAL_PART[dtype]))
    if not DTYPES[dtype].eps or dtype == "float64" or not math.isfinite(value) or (value % 1 == 0 and abs(value) < 1e9):
        return value
    exact = encode([value], dtype)
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    fitting = (candidate for candidate in candidates if abs(candidate) <= DTYPES[dtype].highest)
    return next((candidate for candidate in fitting if encode([candidate], dtype) == exact), value)


def describe_type(snapshot: Snapshot) -> str:
    return f"{snapshot.dtype}{list(snapshot.shape)}"


def describe_element(snapshot: Snapshot, position: int) -> str:
    """A short tensor whole, otherwise the one element."""
    if snapshot.numel <= 4 and len(snapshot.shape) <= 1:
        items = [shortest(value, snapshot.dtype) for value in snapshot.flat().tolist()]
        return str(items if snapshot.shape else items[0])
    value = shortest(snapshot.flat(slice(position, position + 1)).item(), snapshot.dtype)
    return f"{value} at {list(unravel(position, snapshot.shape))}"


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    index: tuple[int, ...] = ()
    for size in reversed(shape):
        position, last = divmod(position, size)
        index = (last, *index)
    return index


def describe_outcome(observation: Observation) -> str:
    if observation.returned:
        items = [describe_type(item) if isinstance(item, Snapshot) else repr(item) for item in observation.results]
        return ", ".join(items[:3]) + (", ..." if len(items) > 3 else "") or "nothing"
    return observation.message.partition("\n")[0]
