"""A finding on DTensor as a script that starts its own ranks."""

import itertools
import math
import re

from torchparity.calls import literals
from torchparity.calls.build import build_tensor
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor
from torchparity.calls.gradients import differentiable, gradients
from torchparity.calls.placement import Placement, local_part
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.confirmation import Example
from torchparity.scripts.writer import Body, Writer, fitted, helper_source, indented, operator_source
from torchparity.targets.loading import TargetFacts

_TENSOR_NAMES = ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor", "init_device_mesh")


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
    size = f", shape={name}.shape, stride={name}.stride()" * any(p.dim is not None for p in placements)
    return f"DTensor.from_local([{sources}][mesh.get_rank()], mesh, {listed}{size})"


def _distribution(call: Call, body: Body) -> list[str]:
    needs_gradient = differentiable(call) if call.grad else itertools.repeat(False)
    return [
        f"{name} = {_distributed(name, spec, call.mesh)}" + ".requires_grad_()" * needs
        for name, (_, spec), needs in zip(body.names, call.tensors(), needs_gradient)
    ]


def _gathering(*names: str) -> str:
    listed = ", ".join(names)
    return f"{listed} = tree_map_only(DTensor, DTensor.full_tensor, {f'({listed})' if len(names) > 1 else listed})"


class RanksWriter(Writer):
    def __init__(self, example: Example, facts: TargetFacts, timeout: float) -> None:
        super().__init__(example, facts, timeout)
        self._on_target = "(op, mesh)"

    def lines(self, compact: bool) -> list[str]:
        call = self._trial.call
        body = Body(call, self._facts)
        returned, on_cpu, on_target = self._checks(body)
        helpers = [
            function for function in (gradients if call.grad else None, self._trial.difference.helper) if function
        ]
        ranks = math.prod(call.mesh)
        start = [
            f'dist.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size={ranks})',
            f'mesh = init_device_mesh("cpu", {call.mesh})',
        ]
        calls = [*self._safeguards(), *self._prelude(compact), f"op = {operator_source(call.op)}", *on_cpu]
        gap = [] if compact else [""]
        rest = [
            *(line for helper in helpers for line in (*gap, *helper_source(helper))),
            *gap,
            "def run(op, mesh=None):",
            *indented(self._run(body, returned, compact)),
            *gap,
            "def main(rank, folder):",
            *indented([*fitted(start, compact), *calls, *self._repeated(on_target)]),
            "    dist.barrier(); dist.destroy_process_group()",
            *gap,
            'if __name__ == "__main__":',
            '    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"',
            f"    with tempfile.TemporaryDirectory() as folder: torch.multiprocessing.spawn(main, (folder,), {ranks})",
        ]
        used = [name for name in _TENSOR_NAMES if any(name in line for line in rest)]
        imports = [
            "import os, sys, tempfile, torch, torch.distributed as dist",
            f"from torch.distributed.tensor import {', '.join(used)}",
            "from torch.utils._pytree import tree_map_only",
            *self._facts.script.setup,
        ]
        return [*fitted(imports, compact), *rest]

    def _run(self, body: Body, returned: str, compact: bool) -> list[str]:
        call, difference = self._trial.call, self._trial.difference
        distribution = _distribution(call, body)
        lines = [*fitted(body.lines, compact)]
        lines += [f"if mesh: {'; '.join(distribution)}"] if compact else ["if mesh:", *indented(distribution)]
        steps = [f"result = {body.expression}"]
        if difference.kind in ("shape", "dtype") and not call.grad:
            steps.append(f"claimed = {returned}")  # a DTensor's own metadata can be wrong too
            returned = f"claimed, {returned}"
        written = {name for name, (slot, _) in zip(body.names, call.tensors()) if call.parameter(slot).written}
        looked_at = written | set(re.findall(r"\w+", returned))
        # Where the CPU refuses the call, so may some ranks, and gathering would wait for those.
        if self._trial.expected.returned or difference.kind == "accepts":
            steps.append(_gathering("result", *(name for name in body.names if name in looked_at and not call.grad)))
        if call.grad:
            steps += [f"result = result, {body.with_gradients()}", _gathering("result")]
        return [*lines, *fitted(steps, compact), f"return {returned}"]

    def _prelude(self, compact: bool) -> list[str]:
        lines = []
        for earlier in self._example.prelude:
            body = Body(earlier, self._facts)
            statements = [*body.lines, *_distribution(earlier, body), f"op = {operator_source(earlier.op)}"]
            lines += [*fitted(statements, compact), f"try: {body.expression}", "except Exception: pass"]
        return lines
