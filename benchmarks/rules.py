"""What the shipped rules' handlers cost a call, beside DTensor's own dispatch. One rank, so nothing is sent."""

import importlib
import os
import tempfile
import timeit

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from torchparity.targets.dtensor import loopback_interface


def microseconds(calls):
    return {name: min(timeit.repeat(call, number=50, repeat=10)) / 50 * 1e6 for name, call in calls.items()}


def main(folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    index = distribute_tensor(torch.arange(8), mesh, [Replicate()])
    calls = {}
    for rows in (8, 1024):
        x = distribute_tensor(torch.randn(rows, 1024), mesh, [Shard(0)])
        calls[f"index_select, {rows} x 1024"] = lambda x=x: x.index_select(1, index)
        calls[f"layer_norm, {rows} x 1024"] = lambda x=x: torch.nn.functional.layer_norm(x, [1024])
    theirs = microseconds(calls)
    importlib.import_module("torchparity.sharding.rules")
    for name, ours in microseconds(calls).items():
        print(f"{name:28} torch {theirs[name]:7.0f} us   handler {ours:7.0f} us   ratio {ours / theirs[name]:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
