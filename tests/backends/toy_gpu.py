"""Importing this registers "toy" with the habits of a GPU, and three of it: two of one model, and one of another.

Each process that opens it adds a line to the file TOY_LOG. With TOY_FAILING=J,N, job J can open it only N times.
"""

import os
import warnings
from pathlib import Path

import torch
import toy_device

aten = torch.ops.aten
LOG = Path(os.environ["TOY_LOG"])
state = {"device": 0, "is_open": False, "error": None, "seed": None}


def note(line):
    with LOG.open("a") as log:
        print(line, file=log)


def open_device():
    state["is_open"] = True
    note(f"opened {state['device']}")
    job, _, most = os.environ.get("TOY_FAILING", "").partition(",")
    if job == os.environ.get("TORCHPARITY_JOB"):
        note("tried")
        if LOG.read_text().count("tried") > int(most):
            raise RuntimeError("toy error: out of memory")


def like_a_gpu(op, args):
    if not state["is_open"]:
        open_device()
    if op in (aten.index_select.default, aten.take.default) and args[0].dim() and not state["error"]:
        bound = args[0].numel() if op is aten.take.default else args[0].size(args[1])
        if (args[-1].cpu() >= bound).any():
            fault = "an illegal memory access was encountered" if op is aten.take.default else "device-side assert"
            state["error"] = f"toy error: {fault}"
            note(fault)
    if state["error"]:  # from now on, whatever the call
        raise RuntimeError(state["error"])
    if op is aten.sub.Tensor and args[0].is_cpu:  # it moves a CPU scalar to the right, and forgets to negate
        return (args[1], args[0])
    if op is aten.tril.default:
        warnings.warn(
            f"The operator '{op}' is not supported on toy and will fall back to run on the CPU.", stacklevel=1
        )
    if op is aten.neg.default and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") != "1":
        raise NotImplementedError("set PYTORCH_ENABLE_MPS_FALLBACK=1 to use the CPU for this operator")
    if op is aten.rand_like.default and state["seed"] is None:
        raise RuntimeError("its own generator was never seeded")
    return args


toy_device.module.device_count = lambda: 3
toy_device.module.get_device_name = lambda number=0: "another model" if number == 1 else "toy"
toy_device.module.set_device = lambda number: state.update(device=number)
toy_device.module.manual_seed_all = lambda seed: state.update(seed=seed)
toy_device.BEFORE_EACH_CALL.append(like_a_gpu)
