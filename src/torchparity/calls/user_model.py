"""A user's module or function with its arguments, as a callee.

It is pickled without its tensors. Those are the arguments of its call, so they are placed on a device or on ranks,
compared afterwards and differentiated as any call's are.
"""

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F

from torchparity.calls.callee import Callee

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class CannotLoad(NotImplementedError):
    """This process lacks something that the pickle names."""


class ModelTensor(NamedTuple):
    # Such as `blocks.0.bias`, `args[0]` or `kwargs['mask']`.
    name: str
    is_parameter: bool = False
    is_argument: bool = False
    # A copy of it may be written although it requires grad.
    has_history: bool = False


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]

    def load(self) -> Any:
        loaded = super().load()
        for function in self.memo.copy().values():
            if isinstance(function, FunctionType):
                _give_a_module(function.__globals__)
        return loaded


def _give_a_module(names: dict[str, Any]) -> None:
    """Dynamo looks a function's globals up in its module, and one that was pickled by value has only a dict."""
    name = names.get("__name__", "")
    if names is not getattr(sys.modules.get(name), "__dict__", None):
        names["__name__"] = name = name.replace(".", "_").removesuffix("_as_sent") + "_as_sent"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


@dataclasses.dataclass(frozen=True)
class UserModel(Callee):
    tensors: tuple[ModelTensor, ...]
    # Pickles: of the model, of `(args, kwargs)`, and of the function that parallelizes it, if there is one.
    model: bytes = dataclasses.field(repr=False)
    arguments: bytes = dataclasses.field(repr=False)
    plan: bytes | None = dataclasses.field(repr=False)
    # Where the user's modules are, and the folder that source lines are named from.
    search_path: tuple[str, ...]
    folder: str
    # Code that is pickled by value runs only in this version.
    python: tuple[int, int]
    writes: frozenset[int] = frozenset()
    has_dropout_off: bool = False
    # Under a plan, return the first call that goes astray in the place of the outputs.
    locates: bool = False

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return list(self.run(self.load(self.model, tensors), tensors).values())

    def load(self, pickled: bytes, tensors: Sequence[torch.Tensor]) -> Any:
        """One of its pickles, holding these tensors."""
        if self.python != sys.version_info[:2]:
            raise CannotLoad("it was pickled in another version of Python")
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        try:
            return _Unpickler(pickled, tensors).load()
        except Exception as error:
            raise CannotLoad(f"{type(error).__name__}: {error}") from error

    def run(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Call the loaded model, or what a target made of it. Returns the outputs by name, numbers as tensors."""
        given = [x.clone() if about.has_history else x for x, about in zip(tensors, self.tensors)]
        args, kwargs = self.load(self.arguments, given)
        with _dropout_off() if self.has_dropout_off else ExitStack():
            result = function(*args, **kwargs)
        return {name: _as_tensor(leaf, tensors[0].device) for name, leaf in leaves(result, "output")}

    @cached_property
    def key(self) -> object:
        return self.model, self.arguments, self.plan, self.writes, self.has_dropout_off, self.locates

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors)

    @property
    def written(self) -> frozenset[int]:
        return self.writes

    @property
    def tags(self) -> frozenset[str]:
        return frozenset({"nondeterministic_seeded"})

    def as_input(self, number: int, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
        if self.tensors[number].is_parameter:
            return torch.nn.Parameter(tensor.detach(), requires_grad)
        return super().as_input(number, tensor, requires_grad)


def _as_tensor(leaf: Any, device: torch.device) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    dtype = torch.float64 if isinstance(leaf, float | torch.SymFloat) else torch.int64
    return torch.scalar_tensor(leaf, dtype=dtype, device=device)


def leaves(value: Any, name: str, with_numbers: bool = True, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in containers and dataclasses, and the tensors in other objects, such as a cache."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        yield from [(name, value)] if with_numbers else []
    elif id(value) not in above and not (callable(value) or isinstance(value, ModuleType)):
        if dataclasses.is_dataclass(value):
            items = [(f"{name}.{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        elif isinstance(value, Mapping):
            items = [(f"{name}[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, tuple | list):
            items = [(f"{name}[{number}]", item) for number, item in enumerate(value)]
        else:
            items = [(f"{name}.{key}", item) for key, item in sorted(getattr(value, "__dict__", {}).items())]
            with_numbers = False
        for label, item in items:
            yield from leaves(item, label, with_numbers, (*above, id(value)))


@contextmanager
def _dropout_off() -> Iterator[None]:
    """Each target draws its own masks. The rest of training mode stays as it is."""
    attention = F.scaled_dot_product_attention

    @wraps(attention)
    def attention_without_dropout(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    with ExitStack() as stack:
        for owner, name in (*((F, name) for name in _DROPOUTS), (torch, "dropout")):
            stack.enter_context(patch.object(owner, name, _unchanged))
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", attention_without_dropout))
        yield


def _unchanged(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input
