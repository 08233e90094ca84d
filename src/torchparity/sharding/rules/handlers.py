"""Running a call by its rules: redistribute the arguments, run on each rank, and wrap or write the results.

DTensor's own dispatcher can't do this for us. It refuses to update a tensor in place unless a rule fits its placement,
has no way to run other code than the operator, and takes shapes from meta kernels, which don't see values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from torchparity.calls.signature import Signature
from torchparity.calls.torch_internals import Operator
from torchparity.sharding.rules import torch_internals
from torchparity.sharding.rules.choice import Chooser
from torchparity.sharding.rules.rank import Rank
from torchparity.sharding.rules.rule import ANY_PARTIAL, NEUTRAL, Arguments, Rule, Rules, bind, operands, with_operands
from torchparity.sharding.rules.torch_internals import Handler, Spec, local_of, placed, sharded_dim


def handler(schema: Signature, rules: Rules, functional: Operator) -> Handler:
    """A DTensor handler for one overload. An `out=` overload runs as `functional`, and its results are copied."""
    op, outs = schema.operator, [p.name for p in schema.parameters if p.is_out]
    updated = [p.name for p in schema.parameters if p.written and not p.is_out]
    chooser = Chooser(rules)

    def handle(_: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = bind(schema.parameters, args, kwargs)
        mesh = _mesh_of(op, operands(arguments))
        written = [arguments.pop(name) for name in outs] + [arguments[name] for name in updated]
        destinations = [_destination(op, tensor, mesh) for tensor in written]
        specs = {key: torch_internals.spec_of(op, tensor, mesh) for key, tensor in operands(arguments).items()}
        chosen = chooser.choose(arguments, specs, destinations)
        results = _run(functional if outs else op, arguments, specs, chosen, mesh)
        for tensor, destination, result in zip(written, destinations, results):
            if result is None:
                raise RuntimeError(f"{op} has an out tensor for a result that it was told not to compute.")
            _write(op, tensor, destination, *result)
        tensors = written or [result and torch_internals.wrap(result[0].contiguous(), result[1]) for result in results]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    return handle


def _mesh_of(op: Operator, tensors: dict[str, torch.Tensor]) -> DeviceMesh:
    first, *others = (tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    if other := next((mesh for mesh in others if mesh != first), None):
        raise ValueError(f"{op} needs all its tensors on one mesh, but got {first} and {other}.")
    return first


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """`nll_loss(out=)` makes an empty plain tensor for the output that it doesn't return."""
    return not isinstance(tensor, DTensor) and tensor.numel() == 0


def _destination(op: Operator, tensor: torch.Tensor, mesh: DeviceMesh) -> Spec:
    if _is_placeholder(tensor):
        return torch_internals.new_spec(mesh, [Replicate()] * mesh.ndim, tensor.shape, tensor.dtype)
    return torch_internals.spec_of(op, tensor, mesh)


def _run(
    op: Operator, arguments: Arguments, specs: dict[str, Spec], chosen: list[Rule], mesh: DeviceMesh
) -> list[tuple[torch.Tensor, Spec] | None]:
    """This rank's part of each output, and how the whole lies on the mesh."""
    tensors = operands(arguments)
    is_member = mesh.get_coordinate() is not None
    if is_member:
        wanted = {key: placed(spec, _wanted(key, spec, chosen)) for key, spec in specs.items()}
        parts = {key: _moved(op, local_of(tensor), specs[key], wanted[key]) for key, tensor in tensors.items()}
        special = {mesh_dim: rule.kernel for mesh_dim, rule in enumerate(chosen) if rule.kernel}
        rank = Rank(op, with_operands(arguments, parts), wanted, mesh, list(special))
        result = next(iter(special.values()), Rank.run)(rank)
    else:  # a rank outside the mesh holds nothing, and needs only the shapes
        shapes = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in tensors.items()}
        result = op(**with_operands(arguments, shapes))
    outputs: list[tuple[torch.Tensor, Spec] | None] = []
    for number, part in enumerate(result if isinstance(result, tuple) else [result]):
        if part is None:
            outputs.append(None)
            continue
        placements = [rule.outputs[number] if rule.outputs else Replicate() for rule in chosen]
        spec = torch_internals.new_spec(mesh, placements, _whole_shape(part, placements, chosen, specs), part.dtype)
        outputs.append((part if is_member else torch.empty(0, dtype=part.dtype, device=mesh.device_type), spec))
    return outputs


def _wanted(key: str, spec: Spec, chosen: list[Rule]) -> list[Placement]:
    pairs = zip(chosen, spec.placements)
    return [now if key in rule.unread else rule.inputs.get(key, Replicate()) for rule, now in pairs]


def _whole_shape(
    part: torch.Tensor, placements: Sequence[Placement], chosen: list[Rule], specs: dict[str, Spec]
) -> list[int]:
    """All the dimensions that one rule shards are equally long."""
    shape = list(part.shape)
    for placement, rule in zip(placements, chosen):
        if (dim := sharded_dim(placement)) is not None:
            shape[dim] = next(
                specs[key].shape[d] for key, p in rule.inputs.items() if (d := sharded_dim(p)) is not None
            )
    return shape


def _moved(op: Operator, part: torch.Tensor, source: Spec, target: Spec) -> torch.Tensor:
    """Redistributes a part. For a partial sum one rank keeps the value, where DTensor would divide it, and round."""
    if torch_internals.is_same_layout(source, target):
        return part
    pairs = list(enumerate(zip(source.placements, target.placements)))
    to_split = [mesh_dim for mesh_dim, (old, new) in pairs if new != old and new in ANY_PARTIAL]
    if to_split:
        whole = placed(target, [Replicate() if mesh_dim in to_split else new for mesh_dim, (_, new) in pairs])
        part = _moved(op, part, source, whole)
        spare = [new for d in to_split if (new := target.placements[d]) in NEUTRAL and target.mesh.get_local_rank(d)]
        return torch.full_like(part, NEUTRAL[spare[0]]) if spare else part
    return torch_internals.redistribute(part, source, target, op)


def _write(op: Operator, tensor: torch.Tensor, destination: Spec, part: torch.Tensor, spec: Spec) -> None:
    if part.dtype != tensor.dtype:
        raise RuntimeError(f"{op} gives {part.dtype}, but its out tensor has {tensor.dtype}.")
    if _is_placeholder(tensor):
        tensor.resize_(part.shape).copy_(part)
    elif spec.shape != tensor.shape:
        raise RuntimeError(
            f"{op} gives shape {list(spec.shape)}, but its out tensor has {list(tensor.shape)}, "
            "and a DTensor cannot be resized."
        )
    elif spec.mesh.get_coordinate() is not None:
        if (part := _moved(op, part, spec, destination)) is not local_of(tensor):
            local_of(tensor).copy_(part)
