"""Whether an operator only moves or selects its inputs, in which case its results must be exact."""

import torch

from torchparity.calls.call import Call
from torchparity.calls.dtypes import REAL_PART, is_inexact
from torchparity.judge.comparison import Comparison, rounded
from torchparity.judge.contents import chunks
from torchparity.judge.observation import USUAL, Conditions, Runner

# Fewer copied elements than this could be chance.
_EVIDENCE = 8


def is_copied(comparison: Comparison, values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Which elements are zero, not finite, or one of the call's inputs after a cast."""
    known = rounded(comparison.real_inputs, REAL_PART.get(dtype, dtype))
    return torch.isin(values.real, known) | (values.real == 0) | ~values.isfinite()


def moves_data(calls: list[Call], reference: Runner, conditions: Conditions = USUAL, evidence: int = _EVIDENCE) -> bool:
    """True if no call's result holds a float that was not in its inputs."""
    copied = 0
    for call, observation in zip(calls, reference.observe(calls, conditions)):
        comparison = Comparison(call, observation, observation, reference, bool)
        for _, snapshot, _ in comparison.pairs():
            for span in chunks(snapshot.numel) if is_inexact(snapshot.dtype) else ():
                values = snapshot.flat(span)
                if not is_copied(comparison, values, snapshot.dtype).all():
                    return False
                copied += len(values.real[values.real != 0].unique()) if copied < evidence else 0
    return copied >= evidence
