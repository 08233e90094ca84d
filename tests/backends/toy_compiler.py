"""A compiler that only interprets its graphs, with one fault for each way in which a pack can go wrong."""

import os
import signal
import time

import torch

import torchparity
from torchparity.targets.compilers.facts import Costs

# These compile at once, so only a high nominal cost keeps their plans short.
FEW_GRAPHS = Costs(lowering=400, pack=0, member=0, most_graphs=8)


def _dtypes(graph):
    return {node.meta["val"].dtype for node in graph.graph.find_nodes(op="placeholder")}


class Sound(torchparity.Compiler):
    _costs = FEW_GRAPHS

    def compile(self, graph, inputs):
        return graph


class Faulty(torchparity.Compiler):
    _costs = Costs(lowering=15, pack=40, member=1, most_graphs=16)
    missing_dtypes = ("complex128",)
    no_lowering = "no pattern for"

    def compile(self, graph, inputs):
        dtypes = _dtypes(graph)
        if torch.int16 in dtypes:
            os.kill(os.getpid(), signal.SIGSEGV)
        if torch.int8 in dtypes:
            raise RuntimeError("the register allocator gave up")
        if torch.bfloat16 in dtypes:
            raise RuntimeError("no pattern for bf16")

        def run(*inputs):
            if any(x.dtype == torch.uint8 for x in inputs):  # whatever the values, and so for its whole pack
                os.abort()
            return [y.nan_to_num(0, torch.inf, -torch.inf) if y.dtype == torch.float64 else y for y in graph(*inputs)]

        return run


class Stalling(torchparity.Compiler):
    _costs = FEW_GRAPHS

    def compile(self, graph, inputs):
        while graph.graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
            time.sleep(1)

        def run(*inputs):
            while any(x.isnan().any() for x in inputs):
                time.sleep(1)
            return graph(*inputs)

        return run


class WrongInPacks(torchparity.Compiler):
    """Wrong on the checker's own route. Its public route is sound for `neg`, and broken for anything else."""

    _costs = FEW_GRAPHS

    def compile(self, graph, inputs):
        return lambda *inputs: [y * 2 for y in graph(*inputs)]

    def compile_module(self, model, inputs, symbolic=False):
        if (model(torch.ones(()))[0] != -1).all():
            raise RuntimeError("no exporter")
        return model


class Specialising(torchparity.Compiler):
    """Bakes in the length that it was compiled for."""

    def compile(self, graph, inputs):
        lengths = [len(y) if y.dim() else None for y in graph(*inputs)]
        return lambda *inputs: [y if n is None else y[:n] for y, n in zip(graph(*inputs), lengths)]
