"""The CPU's refusal to write over an input. A dry run can't show it, since its tensors share no memory."""

import torch

from torchparity.ocl.layout import layout_of


def refuse_overlap(written: torch.Tensor, *inputs: torch.Tensor | None, same_is_fine: bool = False) -> None:
    """Raises if `written` shares memory with an input. As on the CPU, only dense tensors are compared."""
    storage = written.untyped_storage()
    for other in inputs:
        if other is None or other.untyped_storage() is not storage or not (written.numel() and other.numel()):
            continue
        if not (layout_of(written).is_dense() and layout_of(other).is_dense()):
            continue
        (start, end), (other_start, other_end) = ((t.data_ptr(), t.data_ptr() + t.nbytes) for t in (written, other))
        is_same = (start, end, written.stride()) == (other_start, other_end, other.stride())
        if start < other_end and other_start < end and not (is_same and same_is_fine):
            raise RuntimeError(
                "unsupported operation: an input and the tensor that is written share memory. Please clone() the input."
            )
