"""A user's model and its arguments as a call for the workers. This runs in the user's process, and only reads."""

import io
import marshal
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_layouts
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.user_model import ModelTensor, UserModel, leaves
from torchparity.errors import TorchparityError
from torchparity.results import MODEL
from torchparity.sources.user_modules import import_root, is_installed, own_folders

# Both sides' gradients, and a sample in float64, are held beside the tensors themselves.
MOST_BYTES = 2 << 30


class _KeepingFileNames(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the file names from code, and a finding names its lines."""

    def reducer_override(self, value: object) -> Any:
        if torch_internals.is_custom_op(value):
            return _reduce_custom_op(value)
        if name := torch_internals.name_under_ops(value):
            return pkgutil.resolve_name, (f"torch:{name}",)
        return (marshal.loads, (marshal.dumps(value),)) if type(value) is CodeType else super().reducer_override(value)


def _reduce_custom_op(op: Any) -> Any:
    """By name if importing its module defines it, as a function is."""
    function = torch_internals.custom_op_function(op)
    module, name = function.__module__, function.__name__
    if import_root(module) and getattr(sys.modules[module], name, None) is op:
        return pkgutil.resolve_name, (f"{module}:{name}",)
    return torch_internals.reduce_custom_op(op)


class _Pickler(_KeepingFileNames):
    """Leaves dense tensors out, and numbers them in `tensors`, by id."""

    def __init__(self, file: io.BytesIO, tensors: dict[int, tuple[int, torch.Tensor]]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: object) -> int | None:
        if not _is_dense(value):
            return None
        assert isinstance(value, torch.Tensor)
        return self._tensors.setdefault(id(value), (len(self._tensors), value))[0]


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not value.is_nested and elements.dtype_name(value.dtype) in DTYPES


def _users_modules() -> dict[str, str | None]:
    """The imported modules that are not installed, each with the folder that `import` finds it from, if one does."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    is_own = (
        name for name, file in files.items() if isinstance(file, str) and os.path.isabs(file) and not is_installed(file)
    )
    return {name: import_root(name) for name in is_own if name != "__main__"}


@contextmanager
def _by_value(names: list[str]) -> Iterator[None]:
    """The code of these modules travels in the pickle, as that of a script or a notebook always does."""
    known = cloudpickle.list_registry_pickle_by_value()
    added = {module for name in names if (module := sys.modules[name]).__name__ == name and name not in known}
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def pickled_whole(value: object) -> bytes:
    """With its tensors."""
    with _by_value([name for name, root in _users_modules().items() if root is None]):
        _KeepingFileNames(file := io.BytesIO()).dump(value)
    return file.getvalue()


def call_of_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], plan: Callable[..., Any] | None, dynamic: bool
) -> Call:
    numbered: dict[int, tuple[int, torch.Tensor]] = {}

    def pickled(what: str, value: object) -> bytes:
        try:
            _Pickler(file := io.BytesIO(), numbered).dump(value)
        except Exception as error:
            raise TorchparityError(
                f"Cannot send {what} to a worker process: {type(error).__name__}: {error}"
            ) from error
        return file.getvalue()

    model, modules = torch_internals.uncompiled(model), _users_modules()
    with _by_value([name for name, root in modules.items() if root is None]):
        arguments, argument_count = pickled("the arguments", (tuple(args), dict(kwargs))), len(numbered)
        pickles = pickled("the model", model), arguments, plan and pickled("`parallelize`", plan)
    tensors, names = [tensor for _, tensor in numbered.values()], _names(model, args, kwargs)
    described = tuple(
        ModelTensor(
            names.get(id(tensor), f"tensor {number}"),
            is_parameter=type(tensor) is torch.nn.Parameter,
            is_argument=number < argument_count,
            has_history=tensor.grad_fn is not None,
        )
        for number, tensor in enumerate(tensors)
    )
    _require_data(tensors, described)
    differentiable = tuple(tensor.requires_grad for tensor in tensors)
    search_path = tuple(own_folders(*filter(None, modules.values())))
    callee = UserModel(differentiable, described, *pickles, search_path, os.getcwd(), sys.version_info[:2])
    with torch.no_grad():
        specs = tuple(capture_layouts(tensors))
    return Call(MODEL, specs, grad=any(differentiable), dynamic=dynamic, private=True, callee=callee)


def _names(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, str]:
    owner = getattr(model, "__self__", model)  # of a method, such as `encode`
    state = [*owner.named_parameters(), *owner.named_buffers()] if isinstance(owner, torch.nn.Module) else []
    given = [*leaves(tuple(args), "args", with_numbers=False), *leaves(kwargs, "kwargs", with_numbers=False)]
    return {id(tensor): name for name, tensor in reversed([*given, *state])}


def _require_data(tensors: list[torch.Tensor], described: Sequence[ModelTensor]) -> None:
    if not tensors:
        raise TorchparityError(
            "The model and its arguments hold no dense tensor, so there is nothing to give a target."
        )
    for tensor, about in zip(tensors, described):
        if tensor.is_meta:
            raise TorchparityError(f"{about.name} is a meta tensor, and has no values to compute with.")
    if (size := sum(tensor.numel() * tensor.element_size() for tensor in tensors)) > MOST_BYTES:
        raise TorchparityError(
            f"The model and its arguments hold {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB. "
            "Check one block at a time, or a model with fewer layers."
        )
