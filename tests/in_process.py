"""The judge and the shrinker without worker processes, for targets that don't crash."""

import json

import torch

from torchparity.calls.codec import from_json
from torchparity.judge.judge import Judge
from torchparity.judge.observation import USUAL
from torchparity.judge.observe import observe
from torchparity.judge.programs.sampling import observe_varied
from torchparity.sources.catalogue import load_catalogue
from torchparity.targets.base import Script
from torchparity.targets.cpu import Cpu
from torchparity.targets.function import Function
from torchparity.targets.loading import TargetFacts

CATALOGUE = load_catalogue()
FACTS = TargetFacts("function", "cpu", has_data=True, has_gradients=True, exact_strides=False, script=Script())


class InProcess:
    def __init__(self, function=None):
        self.target = Function(lambda op, args, kwargs: function(op, *args, **kwargs), ()) if function else Cpu()

    def observe(self, calls, conditions=USUAL):
        torch.set_default_dtype(torch.float64 if conditions.wide else torch.float32)
        try:
            with torch.random.fork_rng():
                if conditions.freedom:
                    return [observe_varied(call, conditions) for call in calls]
                return [observe(self.target, call, conditions) for call in calls]
        finally:
            torch.set_default_dtype(torch.float32)


def judge_for(op):
    return Judge(FACTS, InProcess(), [from_json(seed) for seed in json.loads(CATALOGUE.seeds(op))])


def verdict(call, function):
    return judge_for(call.op)(call, *InProcess().observe([call]), *InProcess(function).observe([call]))
