"""Short descriptions of numbers and tensors, for findings and scripts."""

from torchparity.calls.literals import shortest
from torchparity.judge.observation import Observation, Snapshot


def describe_type(snapshot: Snapshot) -> str:
    return f"{snapshot.dtype}{list(snapshot.shape)}"


def describe_element(snapshot: Snapshot, position: int) -> str:
    """A short tensor whole, otherwise the one element."""
    if snapshot.numel <= 4 and len(snapshot.shape) <= 1:
        items = [shortest(value, snapshot.dtype) for value in snapshot.flat().tolist()]
        return str(items if snapshot.shape else items[0])
    value = shortest(snapshot.flat(slice(position, position + 1)).item(), snapshot.dtype)
    return f"{value} at {list(unravel(position, snapshot.shape))}"


def element_probe(position: int) -> str:
    """A `Difference.probe` that reads one element."""
    return f"{{}}.cpu().flatten()[{position}].item()"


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
