"""The frame of a script for DTensor, which starts its own ranks."""

import itertools
import math
import re

from torchparity.calls import literals, source
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.gradients import differentiable
from torchparity.calls.placement import Placement, local_part
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.targets.script import Harness, Script, ScriptParts, indented

_DTENSOR_NAMES = ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor", "init_device_mesh")


def _placement(placement: Placement) -> str:
    if placement.reduce:
        return f"Partial({placement.reduce!r})"
    return "Replicate()" if placement.dim is None else f"Shard({placement.dim})"


def _distributed(name: str, spec: TensorSpec, mesh: tuple[int, ...]) -> str:
    placements = spec.placements or tuple(map(Placement, mesh))
    listed = f"[{', '.join(map(_placement, placements))}]"
    if not any(placement.reduce for placement in placements):
        return f"distribute_tensor({name}, mesh, {listed}, src_data_rank=None)"
    whole = build_tensor(spec)
    parts = (local_part(whole, placements, coordinate) for coordinate in itertools.product(*map(range, mesh)))
    sources = ", ".join(literals.dense_tensor(capture_tensor(part), None) for part in parts)
    is_sharded = any(placement.dim is not None for placement in placements)
    size = f", shape={name}.shape, stride={name}.stride()" if is_sharded else ""
    return f"DTensor.from_local([{sources}][mesh.get_rank()], mesh, {listed}{size})"


def _distribution(call: Call) -> list[str]:
    needs_gradient = differentiable(call) if call.grad else itertools.repeat(False)
    return [
        f"{name} = {_distributed(name, spec, call.mesh)}{'.requires_grad_()' if needs else ''}"
        for name, (_, spec), needs in zip(source.tensor_names(call), call.tensors(), needs_gradient)
    ]


def _gathering(*names: str) -> str:
    listed = ", ".join(names)
    return f"{listed} = tree_map_only(DTensor, DTensor.full_tensor, {f'({listed})' if len(names) > 1 else listed})"


class RanksHarness(Harness):
    def __init__(self, script: Script, device: str) -> None:
        super().__init__(script, device)
        self.target_arguments = "(op, mesh)"

    def for_programs(self) -> Harness:
        setup = (*self._script.setup, "from torch.distributed.tensor.experimental import implicit_replication")
        return RanksHarness(Script(setup, context="implicit_replication()"), self._device)

    def lines(self, parts: ScriptParts) -> list[str]:
        call, ranks = parts.call, math.prod(parts.call.mesh)
        start = [
            f'dist.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size={ranks})',
            f'mesh = init_device_mesh("cpu", {call.mesh})',
        ]
        main = [*parts.joined(start), *parts.setup, *self._prelude(parts), *source.op_statements(call)]
        rest = [
            *parts.helper_lines(),
            "",
            "def run(op, mesh=None):",
            *indented(self._run(parts)),
            "",
            "def main(rank, folder):",
            *indented([*main, *parts.on_cpu, *parts.on_target, "dist.barrier(); dist.destroy_process_group()"]),
            "",
            'if __name__ == "__main__":',
            '    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"',
            f"    with tempfile.TemporaryDirectory() as folder: torch.multiprocessing.spawn(main, (folder,), {ranks})",
        ]
        used = [name for name in _DTENSOR_NAMES if any(name in line for line in rest)]
        imports = [
            "import os, sys, tempfile, torch, torch.distributed as dist",
            f"from torch.distributed.tensor import {', '.join(used)}",
            "from torch.utils._pytree import tree_map_only",
            *self._script.setup,
        ]
        return [*parts.joined(imports), *rest]

    def _run(self, parts: ScriptParts) -> list[str]:
        call, probe, names = parts.call, parts.probe, source.tensor_names(parts.call)
        distribution = _distribution(call)
        lines = [*parts.joined(self._tensors(call))]
        lines += [f"if mesh: {'; '.join(distribution)}"] if parts.compact else ["if mesh:", *indented(distribution)]
        steps = [f"result = {self._expression(call)}"]
        if parts.kind in ("shape", "dtype") and not call.grad:
            steps.append(f"claimed = {probe}")  # a DTensor's own metadata can be wrong too
            probe = f"claimed, {probe}"
        written = {name for name, (slot, _) in zip(names, call.tensors()) if call.parameter(slot).written}
        looked_at = written | set(re.findall(r"\w+", probe))
        # Where the CPU refuses the call, so may some ranks, and gathering would wait for those.
        if parts.is_valid or parts.kind == "accepts":
            steps.append(_gathering("result", *(name for name in names if name in looked_at and not call.grad)))
        if call.grad:
            steps += [f"result = result, {source.gradients_expression(call)}", _gathering("result")]
        return [*lines, *parts.joined(steps), f"return {probe}"]

    def _prelude(self, parts: ScriptParts) -> list[str]:
        lines = []
        for earlier in parts.prelude:
            statements = [*self._tensors(earlier), *_distribution(earlier), *source.op_statements(earlier)]
            lines += [*parts.joined(statements), f"try: {self._expression(earlier)}", "except Exception: pass"]
        return lines
