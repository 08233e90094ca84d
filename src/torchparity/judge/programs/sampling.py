"""Running a program on the CPU with each call's result moved as a right target might move it. Runs inside a worker."""

import torch

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.judge.observation import Conditions, Freedom, Observation
from torchparity.judge.observe import observe
from torchparity.judge.programs.open_elements import OpenElements
from torchparity.judge.programs.rounding_noise import RoundingNoise
from torchparity.targets.cpu import Cpu


def observe_varied(call: Call, conditions: Conditions) -> Observation:
    """One sample. `conditions` has what to vary, and the sample's number as its random seed."""
    if conditions.freedom is Freedom.NOTHING:
        return observe(Cpu(), call, conditions, lambda op, args, kwargs: op(*args, **kwargs))
    number = conditions.random_seed
    generator = torch.Generator().manual_seed(number)
    # A kernel may take an input's gradient along other paths, and autograd rounds each to the input's dtype.
    backward_eps = max(DTYPES[name].eps for name in call.dtypes) if call.grad and not call.callee else 0
    vary = (
        OpenElements(number, generator)
        if conditions.freedom is Freedom.OPEN_ELEMENTS
        else RoundingNoise(
            number, generator, conditions.freedom is Freedom.ROUNDING_AND_CASTS, bool(call.mesh), backward_eps
        )
    )
    return observe(Cpu(), call, conditions, vary)._replace(was_varied=vary.has_varied)
