"""Give each counterexample in a results.json to DTensor itself, one rank at a time. No rank needs another.

Usage: python replay_counterexamples.py RESULTS [FILE_TO_IMPORT]... It prints how each one went, as JSON.
"""

import json
import re
import runpy
import sys
import warnings
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from torchparity.calls.signature import signature


def tensor(text, like=None):
    """None for one that was too large to be written out."""
    if found := re.fullmatch(r"(\w+)\[([\d, ]*)\]", text):
        empty = torch.empty([int(size) for size in found[2].split(",")], dtype=getattr(torch, found[1]))
        return None if empty.numel() else empty
    dtype, values = found.groups() if (found := re.fullmatch(r"(\w+\d)\((.*)\)", text)) else (None, text)
    names = {"nan": torch.nan, "inf": torch.inf}
    return torch.tensor(eval(values, names), dtype=like.dtype if like is not None else dtype and getattr(torch, dtype))


def placement(text):
    return Replicate() if text == "R" else Shard(int(text[2:-1])) if text[0] == "S" else Partial(text[2:-1])


def run_rank(rule, rank):
    example = rule["counterexample"]
    mesh = DeviceMesh("cpu", list(range(example["world_size"])), _init_backend=False, _rank=rank)
    names = defaultdict(dict, torch=torch, device="cpu")
    for (name, text), placed in zip(example["inputs"].items(), rule["rule"].partition(" -> ")[0].split(", ")):
        whole = tensor(text)
        local = tensor(example["ranks"][rank]["inputs"][name], whole)
        value = DTensor.from_local(local, mesh, [placement(placed)], shape=whole.shape, stride=whole.stride())
        if item := re.fullmatch(r"(\w+)\[(\d+)\]", name):
            names[item[1]][int(item[2])] = value
        else:
            names[name] = value
    arguments = re.sub(r"(?<=[(,]) ?(\w+)(?=[,)])(?![^\[]*\])", r"\1=\1", "(" + example["call"].partition("(")[2])
    _clear_sharding_prop_cache()
    result = eval(f"torch.ops.{rule['op']}{arguments}", dict(names))
    return [item for item in (result if isinstance(result, list | tuple) else [result]) if item is not None]


def replay(rule):
    """Says "same" if DTensor places the outputs as the rule says, and each rank computes or raises what was shown."""
    example = rule["counterexample"]
    if any(tensor(text) is None for text in example["inputs"].values()) or "lost" in example["problem"]:
        return "not replayed"
    for rank, shown in enumerate(example["ranks"]):
        try:
            outputs = run_rank(rule, rank)
        except Exception as error:
            is_same = shown["error"] and shown["error"].partition(": ")[2][:40] in str(error)
            return "same" if is_same else f"raises {error}"[:200]
        if shown["error"]:
            return "does not raise"
        placed = ", ".join(str(output.placements[0]) for output in outputs)
        if outputs and rule["rule"].partition(" -> ")[2] not in (placed, f"({placed})"):
            return f"places its outputs as {placed}"
        for output, text in zip(outputs, shown["outputs"]):
            local, expected = output.to_local(), tensor(text, output)
            if expected is not None and not torch.allclose(local, expected, atol=1e-4, rtol=1e-3, equal_nan=True):
                return f"computes {local.tolist()}"
    return "same"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("fake", rank=0, world_size=8)
    for path in sys.argv[2:]:
        runpy.run_path(path)
    with open(sys.argv[1]) as file:
        rules = [rule for rule in json.load(file)["rules"] if rule["verdict"] == "incorrect"]
    # A counterexample leaves out the `out=` arguments.
    functional = [rule for rule in rules if not signature(rule["op"]).outs]
    print(json.dumps({f"{rule['op']}: {rule['rule']}": replay(rule) for rule in functional}, indent=1))
