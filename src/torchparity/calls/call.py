"""One call: of an operator, or of a program or model that stands in its place."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torchparity.calls.callee import Callee
from torchparity.calls.signature import Parameter, Signature, signature
from torchparity.calls.tensor_spec import TensorSpec

# An argument's position in the schema and, inside a list, the item's (otherwise -1).
Slot = tuple[int, int]


class Call(NamedTuple):
    op: str
    # One value for each parameter of the schema: None, a number, a string, a Symbol, a TensorSpec or a tuple of them.
    args: tuple[Any, ...]
    # Also compute the gradients of the inputs.
    grad: bool = False
    # For a backward operator, the forward call whose gradient made this one.
    origin: "Call | None" = None
    # A compiler builds it for any size, from an example of other sizes.
    dynamic: bool = False
    # Its tensors hold a user's real values, which no report may show.
    private: bool = False
    # What runs, if `op` names no operator. Then `args` are its input tensors.
    callee: Callee | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__new__, (Call, tuple(self))  # unpickles without running Python code

    @classmethod
    def of(cls, op: str, *args: Any, **named: Any) -> "Call":
        """Fill in the schema's defaults. Raises KeyError for a missing argument."""
        parameters = signature(op).parameters
        given = dict(zip((parameter.name for parameter in parameters), args)) | named
        return cls(op, tuple(given.get(p.name, p.default) if p.has_default else given[p.name] for p in parameters))

    @property
    def signature(self) -> Signature:
        return signature(self.op) if self.callee is None else self.callee.signature

    def key(self) -> tuple[Any, ...]:
        """Equal for equal calls only, which `==` is not: it takes 1 for 1.0."""
        args = [value if type(value) is TensorSpec else _exact(value) for value in self.args]
        return (self.callee.key if self.callee else self.op, self.grad, self.dynamic, *args)

    def named(self) -> Iterator[tuple[int, Parameter, Any]]:
        return zip(itertools.count(), self.signature.parameters, self.args)

    def get(self, name: str, default: Any = None) -> Any:
        position = self.signature.position.get(name)
        return default if position is None else self.args[position]

    def parameter(self, slot: Slot) -> Parameter:
        return self.signature.parameters[slot[0]]

    def label(self, slot: Slot) -> str:
        name = self.parameter(slot).name
        return name if slot[1] < 0 else f"{name}[{slot[1]}]"

    def tensors(self) -> list[tuple[Slot, TensorSpec]]:
        found = []
        for position, value in enumerate(self.args):
            if type(value) is TensorSpec:
                found.append(((position, -1), value))
            elif type(value) is tuple:
                found += [((position, item), spec) for item, spec in enumerate(value) if type(spec) is TensorSpec]
        return found

    def replace(self, slot: Slot, value: Any) -> "Call":
        return self.replace_all({slot: value})

    def replace_all(self, changes: Mapping[Slot, Any]) -> "Call":
        args = list(self.args)
        for (position, item), value in changes.items():
            args[position] = value if item < 0 else (*args[position][:item], value, *args[position][item + 1 :])
        return Call(self.op, tuple(args), self.grad, self.origin, self.dynamic, self.private, self.callee)

    def set(self, /, **named: Any) -> "Call":
        position = self.signature.position
        return self.replace_all({(position[name], -1): value for name, value in named.items()})

    def map_tensors(self, change: Callable[[TensorSpec], TensorSpec]) -> "Call":
        return self.replace_all({slot: change(tensor) for slot, tensor in self.tensors()})

    @property
    def mesh(self) -> tuple[int, ...]:
        """The shape of the device mesh that the tensors are placed on. Empty if they aren't."""
        return next((tuple(p.ranks for p in t.placements) for _, t in self.tensors() if t.placements), ())

    @property
    def dtypes(self) -> frozenset[str]:
        """Of all its tensors, and those that its arguments name."""
        named = (value.name for _, parameter, value in self.named() if parameter.type == "ScalarType" and value)
        return frozenset((*named, *(tensor.dtype for _, tensor in self.tensors())))

    @property
    def numel(self) -> int:
        """Of the largest tensor."""
        largest = 0
        for value in self.args:
            for item in value if type(value) is tuple else (value,):
                if type(item) is TensorSpec and (count := math.prod(item.shape)) > largest:
                    largest = count
        return largest


def _exact(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_exact, value))
    return repr(value) if type(value) in (float, complex, bool) else value
