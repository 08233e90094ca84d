"""From a function's example calls to a schema, the facts that planning needs, and the calls as plain data."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchparity.calls import elements, torch_internals
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture_layouts
from torchparity.calls.custom import FUNCTION, CustomFacts
from torchparity.calls.dtypes import DTYPES, FLOATS
from torchparity.calls.signature import Symbol
from torchparity.errors import TorchparityError

MOST_ELEMENTS = 2**22
_TYPES = {torch.Tensor: "Tensor", bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}
_LOWEST_ORDINARY = -1e4

Arguments = Sequence[Any]


class Examples(NamedTuple):
    # The operator's parameters, as its schema spells them.
    parameters: str
    facts: CustomFacts
    calls: list[Call]


def read_examples(
    function: Callable[..., Any], reference: Callable[..., Any] | None, examples: Sequence[Arguments], device: str
) -> Examples:
    """This runs the reference on copies of the examples, or the function itself if there is no reference."""
    names = _names(function, reference, len(examples[0]))
    kinds = [_type_of(name, [example[number] for example in examples]) for number, name in enumerate(names)]
    _require_ordinary_tensors(examples)
    probe = _Probe(reference or function, "cpu" if reference else device, "reference" if reference else "function")
    written = {number for example in examples for number in probe.written(example)}
    optional = _optional(function) & _optional(reference or function)
    spelt = []
    for number, (name, kind) in enumerate(zip(names, kinds)):
        kind = kind.replace("Tensor", f"Tensor(a{number}!)") if number in written else kind
        is_optional = number in optional or any(example[number] is None for example in examples)
        spelt.append(f"{kind}{'?' * is_optional} {name}")
    tensors = [(name, x) for example in examples for name, value in zip(names, example) for x in _tensors(value)]
    floats = {name for name, x in tensors if x.is_floating_point() or x.is_complex()}
    integers = {name for name, x in tensors if floats and name not in floats and x.dtype != torch.bool}
    bounds = probe.bounds(names, examples[0], integers) if reference else {}
    facts = CustomFacts(
        gradients=frozenset(name for name, x in tensors if x.requires_grad),
        has_reference=reference is not None,
        precision=probe.precision(examples[0]) if reference else "float32",
        bounds=bounds,
        structures=frozenset(integers - bounds.keys()),
        masks=frozenset(name for name, x in tensors if name in floats and _may_be_a_mask(name, x, len(floats))),
    )
    return Examples(", ".join(spelt), facts, [_call(example, kinds) for example in examples])


def _tensors(value: Any) -> list[torch.Tensor]:
    return torch_internals.tensors_in(value)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The positional ones, as far as they can be told."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        found = _parameters(owner.forward)
        return found if owner.setup_context is not torch.autograd.Function.setup_context else found[1:]
    try:
        parameters = inspect.signature(torch_internals.custom_op_function(function) or function).parameters.values()
    except (TypeError, ValueError):
        return []
    return list(itertools.takewhile(lambda parameter: parameter.kind <= parameter.POSITIONAL_OR_KEYWORD, parameters))


def _names(function: Callable[..., Any], reference: Callable[..., Any] | None, count: int) -> list[str]:
    for candidate in filter(None, (reference, function)):
        names = [parameter.name for parameter in _parameters(candidate)][:count]
        if len(names) == count and all(name.isascii() for name in names):
            return names
    return [f"arg{number}" for number in range(count)]


def _optional(function: Callable[..., Any]) -> set[int]:
    return {number for number, parameter in enumerate(_parameters(function)) if parameter.default is None}


def _type_of(name: str, values: list[Any]) -> str:
    def spelling(value: Any) -> str | None:
        return next((word for kind, word in _TYPES.items() if isinstance(value, kind)), None)

    given = [value for value in values if value is not None]
    is_list = [isinstance(value, tuple | list) for value in given]
    items = [item for value, listed in zip(given, is_list) for item in (value if listed else [value])]
    if odd := [item for item in items if not spelling(item)]:
        raise TorchparityError(
            f"The argument {name} holds a {type(odd[0]).__name__}. An example may hold tensors, numbers, strings, "
            "dtypes, None, and lists of those. Bind anything else with functools.partial or a lambda."
        )
    kinds = {spelling(item) or "" for item in items} or {"int" if given else "Tensor"}
    kinds -= {"int"} if "float" in kinds else set()
    if len(kinds) > 1 or len(set(is_list)) > 1:
        raise TorchparityError(f"The argument {name} must be of one type in all examples, and in all its items.")
    return kinds.pop() + "[]" * any(is_list)


def _require_ordinary_tensors(examples: Sequence[Arguments]) -> None:
    for example in examples:
        if not (tensors := _tensors(example)):
            raise TorchparityError("An example holds no tensor, so there is nothing to vary.")
        if (size := max(tensor.numel() for tensor in tensors)) > MOST_ELEMENTS:
            raise TorchparityError(
                f"An example has a tensor of {size:,} elements, and the limit is {MOST_ELEMENTS:,}. "
                "A small one will do: real sizes are tried anyway."
            )
        for tensor in tensors:
            is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
            if not is_dense or elements.dtype_name(tensor.dtype) not in DTYPES:
                raise TorchparityError(
                    f"An example holds a {tensor.layout} {tensor.dtype} tensor on {tensor.device}. "
                    "Only dense ones with values can be varied."
                )


def _may_be_a_mask(name: str, tensor: torch.Tensor, floats: int) -> bool:
    """Logits come alone, and a mask that is added to them is called so or looks it."""
    is_named = "mask" in name or ("bias" in name and tensor.dim() > 1)
    return floats == 1 or is_named or bool((tensor.detach().real <= _LOWEST_ORDINARY).any())


def _call(example: Arguments, kinds: list[str]) -> Call:
    try:
        specs = iter(capture_layouts(_tensors(example)))
    except NotPlainData as error:
        raise TorchparityError(f"An example holds {error}.") from None

    def plain(value: Any, kind: str) -> Any:
        if isinstance(value, tuple | list):
            return tuple(plain(item, kind) for item in value)
        if isinstance(value, torch.dtype):
            return Symbol(elements.dtype_name(value))
        if isinstance(value, torch.Tensor):
            return next(specs)
        return float(value) if value is not None and kind.startswith("float") else value

    return Call(FUNCTION, tuple(map(plain, example, kinds)))


class _Probe:
    """Learns about a function by running it on copies."""

    def __init__(self, function: Callable[..., Any], device: str, label: str) -> None:
        self._function, self._device, self._label = function, device, label

    def _copies(self, example: Arguments, dtype: torch.dtype | None = None) -> list[Any]:
        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(self._device, dtype if tensor.is_floating_point() else None, copy=True)

        return [torch_internals.map_tensors(copy, value) for value in example]

    def _takes(self, arguments: Arguments) -> bool:
        try:
            self._function(*arguments)
        except Exception:
            return False
        return True

    def written(self, example: Arguments) -> list[int]:
        """The arguments that it writes to. Raises if it refuses the example, or its result can't be compared."""
        with torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            try:
                before, copies = self._copies(example), self._copies(example)
                result = self._function(*copies)
            except Exception as error:
                raise TorchparityError(
                    f"The {self._label} refuses an example: {type(error).__name__}: {error}"
                ) from error
            if not torch.equal(state, torch.get_rng_state()):
                raise TorchparityError(f"The {self._label} draws random numbers. Pass them in as an argument.")
        written = [
            number
            for number, pair in enumerate(zip(before, copies))
            if any(
                torch_internals.was_written(new)
                or elements.to_bytes(old.cpu()) != elements.to_bytes(new.detach().cpu())
                for old, new in zip(*map(_tensors, pair))
            )
        ]
        items = [item for item in (result if isinstance(result, tuple | list) else [result]) if item is not None]
        if not all(isinstance(item, torch.Tensor) for item in items) or not (items or written):
            raise TorchparityError(
                f"The {self._label} must return a tensor or a tuple of them, or write to an argument. "
                f"It returned {type(result).__name__}."
            )
        return written

    def precision(self, example: Arguments) -> str:
        """The narrowest float that it computes in when it is given float64."""
        seen = {"float64"}

        def listen(op: torch_internals.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            seen.update(elements.dtype_name(tensor.dtype) for tensor in _tensors(result) if tensor.numel() > 1)
            return result

        copies = self._copies(example, torch.float64)
        with torch_internals.Interceptor(listen):
            self._takes(copies)
        return max(seen.intersection(FLOATS), key=lambda name: DTYPES[name].eps)

    def bounds(self, names: list[str], example: Arguments, integers: set[str]) -> dict[str, tuple[str, int]]:
        """An integer tensor indexes a dimension if the last position in that is accepted, and the next is not."""
        tensors = {name: value for name, value in zip(names, example) if isinstance(value, torch.Tensor)}
        dims = [
            (name, dim) for name, x in tensors.items() if name not in integers for dim in (-1, 0, 1, -2)[: 2 * x.dim()]
        ]
        found = {}
        for name in sorted(integers & tensors.keys()):

            def takes(value: int) -> bool:
                copies = self._copies(example)
                copies[names.index(name)].fill_(value)  # noqa: B023
                return self._takes(copies)

            for indexed, dim in dims if tensors[name].element_size() >= 4 else ():
                if takes((size := tensors[indexed].size(dim)) - 1) and not takes(size):
                    found[name] = indexed, dim
                    break
        return found
