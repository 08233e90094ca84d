"""Whether an operator only moves or selects its inputs, in which case its results must be exact."""

import torch

from torchparity.calls.call import Call
from torchparity.calls.dtypes import REAL_PART, is_inexact
from torchparity.judge.comparison import Comparison, snapshot_at
from torchparity.judge.observation import Runner
from torchparity.judge.rounding import rounded

# Fewer copied elements than this could be chance.
_EVIDENCE = 8


def is_copied(comparison: Comparison, values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Which elements are zero, not finite, or one of the call's inputs after a cast."""
    inputs = [operand for _, operand in comparison.operands] + [
        torch.tensor(comparison.numbers, dtype=torch.complex128)
    ]
    known = rounded(torch.cat([part.real.double() for part in inputs]), REAL_PART.get(dtype, dtype))
    return torch.isin(values.real, known) | (values.real == 0) | ~values.isfinite()


def moves_data(seeds: list[Call], reference: Runner) -> bool:
    """True if no seed's result holds a float that was not in its inputs."""
    copied = 0
    for call, observation in zip(seeds, reference.observe(seeds)):
        comparison = Comparison(call, observation, observation, reference, bool)
        for place in comparison.places():
            snapshot = snapshot_at(observation, place)
            if snapshot and is_inexact(snapshot.dtype):
                values = snapshot.flat()
                if not is_copied(comparison, values, snapshot.dtype).all():
                    return False
                copied += len(values.real[values.real != 0].unique())
    return copied >= _EVIDENCE
