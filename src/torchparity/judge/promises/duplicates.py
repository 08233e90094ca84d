"""Several writes to one element: any of them may win."""

import torch

from torchparity.calls.build import build_arguments, build_tensors
from torchparity.judge.comparison import Comparison, same
from torchparity.judge.observation import widen
from torchparity.judge.rounding import rounded
from torchparity.judge.verdict import Difference, Place
from torchparity.judge.wording import describe_element

_MASKS = ("bool", "uint8")


def _writes(comparison: Comparison, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each source element goes, found by reading positions with the operator's inverse."""
    call = comparison.call
    args, kwargs = build_arguments(call, build_tensors(call), torch.device("cpu"))
    given = dict(zip(call.signature.position, args)) | kwargs
    positions = torch.arange(shape.numel()).view(shape)
    if "unpool" in call.op:
        source, plane = given["self"], torch.Size(given["output_size"]).numel()
        rows = given["indices"].reshape(shape.numel() // plane, -1)
        destination = rows + plane * torch.arange(len(rows))[:, None]
    elif "values" in given:
        destination = torch.ops.aten.index(positions, given["indices"])
        source = given["values"].reshape(given["values"].shape[-destination.dim() or given["values"].dim() :])
        source = source.expand(destination.shape)
    elif "src" in given:
        index = torch.atleast_1d(given["index"])
        destination = torch.atleast_1d(positions).gather(given["dim"], index.long())
        source = torch.atleast_1d(given["src"])[tuple(slice(size) for size in index.shape)]
    elif "dim" in given:
        destination, source = torch.atleast_1d(positions).index_select(given["dim"], given["index"]), given["source"]
    else:
        destination, source = positions.take(given["index"]), given["source"]
    return destination.flatten(), widen(source.resolve_conj().resolve_neg()).flatten()


def one_of_the_writes_wins(comparison: Comparison) -> Difference | None:
    expected, actual = comparison.result()
    want = comparison.expected.results[0]
    if not expected.numel() or not comparison.call.numel:
        return None
    if any(tensor.numel == 0 for _, tensor in comparison.call.tensors()[1:3]):
        return None
    if type(indices := comparison.call.get("indices")) is tuple and all(not i or i.dtype in _MASKS for i in indices):
        return None  # masks name no element twice
    destination, source = _writes(comparison, expected.shape)
    source = rounded(source, want.dtype)
    expected, actual = expected.flatten(), actual.flatten()
    contested = torch.bincount(destination, minlength=len(actual)) > 1
    won = torch.zeros(len(actual), dtype=torch.bool)
    won[destination[same(actual[destination], source)]] = True
    comparison.free(0, contested)
    if not (lost := contested & ~won).any():
        return None
    position = int(lost.nonzero()[0])
    written = sorted({str(value) for value in source[destination == position].to(getattr(torch, want.dtype)).tolist()})
    return Difference(
        "value",
        f"one of the {len(written)} values written there",
        describe_element(want, actual, position),
        place=Place(False, 0),
        probe=f"{{}}.cpu().flatten()[{position}].item()",
        condition=f"str(actual) in {written!r}",
    )
