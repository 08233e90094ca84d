"""A tensor's elements as bytes, in a form that is cheap to send and to compare at any size."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torchparity.calls import elements

# Contents of more bytes than this are kept as blocks.
WHOLE_UP_TO = 2**24
_BLOCK_SIZE = 2**16
# How many elements are compared at a time.
CHUNK = 2**18


@dataclass(frozen=True, repr=False)
class Blocks:
    """Bytes in blocks, of which equal ones are one object, in memory and in a pickle.

    The tensors of the largest cases repeat a pattern, so gigabytes of them take a few megabytes.
    """

    blocks: tuple[bytes, ...]

    def __len__(self) -> int:
        return (len(self.blocks) - 1) * _BLOCK_SIZE + len(self.blocks[-1])

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        first, skipped = divmod(start, _BLOCK_SIZE)
        return b"".join(self.blocks[first : -(-stop // _BLOCK_SIZE)])[skipped : skipped + stop - start]

    def __repr__(self) -> str:
        return f"Blocks({len(self)} bytes, hash {hash(self)})"


Contents = bytes | Blocks


def read_memory(address: int, length: int) -> Contents:
    if length <= WHOLE_UP_TO:
        return elements.bytes_at(address, length)
    distinct: dict[bytes, bytes] = {}
    starts = range(0, length, _BLOCK_SIZE)
    blocks = (elements.bytes_at(address + start, min(_BLOCK_SIZE, length - start)) for start in starts)
    return Blocks(tuple(distinct.setdefault(block, block) for block in blocks))


def contents_of(tensor: torch.Tensor) -> Contents:
    """The elements of a CPU tensor in row-major order."""
    if tensor.nbytes <= WHOLE_UP_TO:
        return elements.to_bytes(tensor)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return read_memory(tensor.data_ptr(), tensor.nbytes)


def chunks(count: int) -> Iterator[slice]:
    """Ranges of about equal length that cover `count` elements."""
    parts = -(-count // CHUNK)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


def differing_bits(first: bytes, second: bytes, element_size: int) -> torch.Tensor:
    word = {1: "uint8", 2: "int16", 4: "int32"}.get(element_size, "int64")
    differs = elements.from_bytes(first, word) != elements.from_bytes(second, word)
    return differs.view(-1, element_size // 8).any(1) if element_size > 8 else differs


def differing_positions(first: Contents, second: Contents, element_size: int) -> Iterator[torch.Tensor]:
    """The positions of the elements whose bits differ, a chunk at a time, as far as both reach."""
    for span in chunks(min(len(first), len(second)) // element_size):
        ours, theirs = (side[span.start * element_size : span.stop * element_size] for side in (first, second))
        if ours != theirs:
            yield differing_bits(ours, theirs, element_size).nonzero().flatten() + span.start
