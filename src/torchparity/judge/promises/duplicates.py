"""Several writes to one element: any of them may win."""

import torch

from torchparity.calls import operators
from torchparity.calls.build import build_arguments
from torchparity.judge.comparison import Comparison, rounded, same
from torchparity.judge.contents import CHUNK
from torchparity.judge.observation import Snapshot, widen
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element, element_probe

_MASKS = ("bool", "uint8")


def _positions_at(shape: tuple[int, ...], indices: list[torch.Tensor | None]) -> torch.Tensor:
    """`torch.arange(numel).view(shape)[indices]`, without listing the positions that no index names."""
    coordinates = [torch.arange(size) if size <= CHUNK else None for size in shape]
    renumbered: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        for part in index.nonzero().unbind(1) if index is not None and is_mask else [index]:
            if part is not None:
                coordinates[len(renumbered)], part = (part.long() % shape[len(renumbered)]).unique(return_inverse=True)
            renumbered.append(part)
    positions = torch.zeros((), dtype=torch.int64)
    for size, along in zip(shape, coordinates):
        positions = positions[..., None] * size + (torch.arange(size) if along is None else along)
    found: torch.Tensor = torch.ops.aten.index(positions, renumbered) if renumbered else positions
    return found


def _writes(comparison: Comparison, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each source element goes, and its value."""
    call = comparison.call
    args, kwargs = build_arguments(call, list(comparison.tensors.values()), torch.device("cpu"))
    given = dict(zip(call.signature.position, args)) | kwargs
    count, at_least_1d = torch.Size(shape).numel(), shape or (1,)
    if operators.is_in(call.op, operators.UNPOOLING):
        source, plane = given["self"], torch.Size(given["output_size"]).numel()
        rows = given["indices"].reshape(count // plane, -1)
        destination = rows + plane * torch.arange(len(rows))[:, None]
    elif "values" in given:
        destination = _positions_at(shape, given["indices"])
        source = given["values"].reshape(given["values"].shape[-destination.dim() or given["values"].dim() :])
        source = source.expand(destination.shape)
    elif "src" in given:
        index = torch.atleast_1d(given["index"])
        indices = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
        indices[given["dim"]] = index.long()
        destination = _positions_at(at_least_1d, [*indices])
        source = torch.atleast_1d(given["src"])[tuple(slice(size) for size in index.shape)]
    elif "dim" in given:
        before = [None] * (given["dim"] % len(at_least_1d))
        destination, source = _positions_at(at_least_1d, [*before, given["index"].flatten()]), given["source"]
    else:
        destination, source = given["index"] % count, given["source"]
    return destination.flatten(), widen(source).flatten()


def _elements_at(snapshot: Snapshot, ascending: torch.Tensor) -> torch.Tensor:
    numbers, counts = (ascending // CHUNK).unique_consecutive(return_counts=True)
    parts = zip(numbers.tolist(), ascending.split(counts.tolist()))
    return torch.cat([snapshot.flat(slice(n * CHUNK, (n + 1) * CHUNK))[part % CHUNK] for n, part in parts])


def one_of_the_writes_wins(comparison: Comparison) -> Difference | None:
    call, want, got = comparison.call, comparison.expected.results[0], comparison.actual.results[0]
    has_empty_input = any(not tensor.numel and not call.parameter(slot).is_out for slot, tensor in call.tensors())
    if not comparison.can_compare(0) or not want.numel or has_empty_input:
        return None
    if type(indices := call.get("indices")) is tuple and all(not i or i.dtype in _MASKS for i in indices):
        return None  # masks name no element twice
    destination, source = _writes(comparison, want.shape)
    source = rounded(source, want.dtype)
    positions, which, writes = destination.unique(return_inverse=True, return_counts=True)
    won = torch.zeros(len(positions), dtype=torch.bool)
    won[which[same(_elements_at(got, positions)[which], source)]] = True
    contested = torch.zeros(want.numel, dtype=torch.bool)
    contested[positions[writes > 1]] = True
    comparison.accept(0, contested)
    if not (lost := (writes > 1) & ~won).any():
        return None
    position = int(positions[lost][0])
    written = sorted({str(value) for value in source[destination == position].to(getattr(torch, want.dtype)).tolist()})
    return Difference(
        "value",
        f"one of the {len(written)} values written there",
        describe_element(got, position),
        place=Place(False, 0),
        probe=element_probe(position),
        condition=f"str(actual) in {written!r}",
    )
