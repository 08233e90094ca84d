"""Arguments that break what the caller promises: a sorted sequence, unique elements, indices in range."""

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.comparison import Chunk, Comparison


def _unsorted_rows(call: Call) -> torch.Tensor:
    sequence = call.get("sorted_sequence") or call.get("boundaries") or call.get("bins")
    if type(sequence) is not TensorSpec or not sequence.rank or sequence.kind == "complex":
        return torch.tensor(False)
    values = build_tensor(sequence)
    values = values if sequence.dtype == "uint8" else values.double()
    if sorter := call.get("sorter"):
        if sorter.shape != sequence.shape or not all(0 <= index < sequence.shape[-1] for index in sorter.values):
            return torch.tensor(False)
        values = values.gather(-1, build_tensor(sorter).long())
    return ~(values[..., 1:] >= values[..., :-1]).all(-1) | values.isnan().any(-1)


def is_unsorted(call: Call) -> bool:
    return bool(_unsorted_rows(call).any())


def searched_in_an_unsorted_row(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """A position must still lie in the row."""
    call, rows = comparison.call, _unsorted_rows(comparison.call)
    if sequence := call.get("sorted_sequence") or call.get("boundaries"):
        in_row: torch.Tensor = (chunk.actual >= 0) & (chunk.actual <= sequence.shape[-1])
        return in_row & (chunk.part(rows[..., None]) if rows.dim() else rows)
    return torch.tensor(comparison.copies_of(0).count(chunk.place) > 0)  # a histogram's counts, and not its edges


def has_repeats(call: Call) -> bool:
    return bool(call.get("assume_unique")) and any(len(set(t.values)) < t.numel for _, t in call.tensors())


def is_repeated(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    asked = torch.as_tensor(comparison.argument("elements", "element")).flatten()
    repeated = torch.tensor(False)
    for tensor in (asked, torch.as_tensor(comparison.argument("test_elements", "test_element"))):
        distinct, counts = tensor.unique(return_counts=True)
        repeated = repeated | torch.isin(asked[chunk.span].double(), distinct[counts > 1].double())
    return repeated


def read_out_of_range(comparison: Comparison, chunk: Chunk) -> torch.Tensor:
    """Found by reading from a tensor of zeros with a border of ones, to which each bad index is sent."""
    call = comparison.call
    source = call.get("self")
    probe, changes = torch.zeros(source.shape, dtype=torch.bool), {}
    for slot, _ in roles.with_role(call, Role.INDEX):
        index, dim = comparison.tensors[slot], slot[1]
        changes[slot] = capture_tensor(index.where((index >= 0) & (index < source.shape[dim]), source.shape[dim]))
        probe = torch.cat([probe, probe.new_ones((*probe.shape[:dim], 1, *probe.shape[dim + 1 :]))], dim)
    probed = call.replace_all(changes).set(self=capture_tensor(probe))._replace(grad=False)
    answer = comparison.run(probed.set(fill=False) if "fill" in call.signature.position else probed)
    if not answer.returned or chunk.place not in comparison.copies_of(0) or answer.results[0].shape != chunk.want.shape:
        return torch.tensor(True)
    is_bad: torch.Tensor = answer.results[0].flat(chunk.span) != 0
    return is_bad
