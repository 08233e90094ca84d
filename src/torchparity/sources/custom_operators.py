"""The private torch APIs that a user's own operators need, each behind a name."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves

from torchparity.calls.torch_internals import Operator
from torchparity.sources.catalogue import GivenSeeds

# A library takes its definitions with it when it is collected.
_declared: dict[str, torch.library.Library] = {}


def overloads_of(op: Any) -> list[Operator]:
    """Empty for anything that is not an operator."""
    op = getattr(op, "_opoverload", op) if not isinstance(op, OpOverloadPacket) else op  # from `custom_op`
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def declare(given: GivenSeeds) -> None:
    """Make the operator's schema known to a process that must not load the user's code. It gets no kernel."""
    namespace, base, overload = given.op.split(".")
    if not hasattr(getattr(getattr(torch.ops, namespace), base, None), overload):
        library = _declared[given.op] = torch.library.Library(namespace, "FRAGMENT")
        tags = tuple(getattr(torch.Tag, name) for name in given.tags)
        library.define(given.schema.partition("::")[2], tags=tags)
