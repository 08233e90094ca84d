"""Builds the catalogue of seeds. Runs in a process of its own, because importing OpInfo changes torch's state."""

import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture
from torchparity.calls.codec import to_json
from torchparity.calls.operators import UNINITIALISED, family_of, is_backward, is_in, why_never_run
from torchparity.calls.roles import has_unchecked_preconditions
from torchparity.calls.signature import signature
from torchparity.sources import siblings
from torchparity.sources.backward import backward_calls
from torchparity.sources.catalogue import write_catalogue
from torchparity.sources.given import describe
from torchparity.sources.programs import programs
from torchparity.sources.selection import select

_SAMPLES_PER_ENTRY = 48
_LARGEST_SEED = 40_000
_NUMBER_TYPES = frozenset({"int", "float", "bool", "complex", "number"})


@cache
def _wanted(op: str) -> bool:
    return op.startswith("aten.") and not why_never_run(op)


class Trace:
    """The distinct calls that programs make, and which public name led to which operator."""

    def __init__(self) -> None:
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.reached: dict[str, set[str]] = defaultdict(set)
        self._seen: set[Any] = set()

    def run(self, name: str, program: Callable[[], Any], inference: bool) -> None:
        """In inference mode the tracer sees composite operators whole; otherwise it sees what they call."""
        calls: list[tuple[Any, Call]] = []
        reached = set()

        def listen(operator: torch_internals.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if _wanted(op := str(operator)):
                reached.add(op)
                outline = (op, _outline(args), _outline(tuple(kwargs.items())))
                if outline not in self._seen and _largest(args) <= _LARGEST_SEED:
                    with suppress(NotPlainData):
                        calls.append((outline, capture(op, args, kwargs)))
            result = operator(*args, **kwargs)
            return _initialised(result) if is_in(op, UNINITIALISED) else result

        try:
            with torch.inference_mode(inference), torch_internals.Interceptor(listen):
                program()
        except Exception:
            return  # not a valid sample on this build
        self.reached[name] |= reached
        for outline, call in calls:
            self._seen.add(outline)
            self.calls[call.op].append(call)


def _initialised(tensor: torch.Tensor) -> torch.Tensor:
    """Later calls capture a fresh tensor's values. What the memory last held would make each trace different."""
    if tensor.layout == torch.strided:
        storage = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        storage.copy_(torch.arange(len(storage)) % 7 * 0.75 + 1)
    return tensor


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else (tuple(value.shape), value.dtype)
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else repr(value)


def _largest(value: Any) -> int:
    if isinstance(value, list | tuple):
        return max(map(_largest, value), default=0)
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _samples(entry: Any) -> Iterator[Any]:
    supported = entry.supported_dtypes("cpu")
    main = next((dtype for dtype in (torch.float32, torch.int64, torch.bool) if dtype in supported), None)
    for dtype, most in ((main, _SAMPLES_PER_ENTRY), (torch.complex64, 2 if main else _SAMPLES_PER_ENTRY)):
        if dtype is None or dtype not in supported:
            continue
        samples: list[Any] = []
        with suppress(Exception):
            torch.manual_seed(0)
            needs_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
            sizes = {"num_input_tensors": [2]} if entry.name.startswith("_foreach") else {}
            stream = entry.sample_inputs(
                "cpu", dtype, requires_grad=bool(needs_grad and dtype.is_floating_point), **sizes
            )
            samples.extend(itertools.islice(stream, 8 * most))
        yield from samples[:: max(1, len(samples) // most) | 1]


def _trace_everything() -> Trace:
    trace = Trace()
    for entry in torch_internals.opinfo_entries() + torch_internals.foreach_entries():
        for count, sample in enumerate(_samples(entry)):
            kwargs = {key: value for key, value in sample.kwargs.items() if key not in _FOREACH_TEST_OPTIONS}
            variants = [(entry.name, entry.op or entry.method_variant)]
            variants += [(alias.name, alias.op) for alias in entry.aliases or () if count < 12]
            for (name, function), inference in itertools.product(variants, (False, True)):
                trace.run(name, partial(function, sample.input, *sample.args, **kwargs), inference)
    torch.manual_seed(0)
    for (name, program), inference in itertools.product(list(programs()), (False, True)):
        trace.run(name, program, inference)
    return trace


_FOREACH_TEST_OPTIONS = ("disable_fastpath", "zero_size")


def _with_backward(seeds: dict[str, list[Call]]) -> dict[str, set[str]]:
    """Add the seeds that gradients lead to. Returns the backward operators of each forward one."""
    found: dict[str, list[Call]] = defaultdict(list)
    backward_of: dict[str, set[str]] = defaultdict(set)
    for op, calls in seeds.items():
        for forward in calls:
            for call in backward_calls(
                forward, lambda name: _wanted(name) and (is_backward(name) or name not in seeds)
            ):
                unchecked = has_unchecked_preconditions(call)
                if is_backward(call.op):
                    backward_of[op].add(call.op)
                if call.numel <= _LARGEST_SEED:
                    found[call.op].append(call if unchecked else call._replace(origin=None))
    for op, calls in found.items():
        # The operator's own forward leaves more to vary than a composite that happens to use it.
        own = [call for call in calls if call.origin and _is_own_forward(call.origin.op, op)]
        seeds[op] = select(own or (calls if calls[0].origin else calls + seeds.get(op, [])))
    return backward_of


def _is_own_forward(forward: str, backward: str) -> bool:
    name = family_of(forward).removesuffix("_forward").strip("_")
    return name in backward and not torch_internals.is_composite(signature(forward).operator)


def _is_python_scalar_overload(op: str, schema: Any) -> bool:
    types = [str(item.type) for item in (*schema.arguments, *schema.returns)]
    name = op.split(".")[1]
    return bool(schema.arguments) and set(types) <= _NUMBER_TYPES and name.islower() and not name.startswith("_")


def _with_siblings(seeds: dict[str, list[Call]]) -> None:
    others = []
    for op, schema in sorted(torch_internals.aten_schemas().items()):
        with suppress(AttributeError, KeyError):  # a schema that `torch.ops` doesn't expose
            if op not in seeds and _wanted(op) and signature(op):
                if not signature(op).is_scalar:
                    others.append(op)
                elif _is_python_scalar_overload(op, schema):
                    seeds[op] = list(siblings.guessed(op))
    # Functional forms go first, so that their in-place and out= forms can take after them.
    for op in sorted(others, key=lambda op: any(parameter.written for parameter in signature(op).parameters)):
        stem = siblings.stem(op)
        donors = {
            name: calls
            for name, calls in seeds.items()
            if siblings.stem(name) == stem and not signature(name).is_scalar
        }
        is_public = not op.split(".")[1].startswith("_") and not is_backward(op)
        calls = siblings.from_donors(op, donors)
        if not calls and (is_public or signature(op).pointwise):
            calls = list(siblings.guessed(op))
        if calls:
            seeds[op] = calls


def main(path: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    trace = _trace_everything()
    seeds = {op: select(calls) for op, calls in sorted(trace.calls.items()) if not signature(op).is_scalar}
    # From here on torch fills new memory, such as the padding of a workspace that a forward kernel saves.
    torch.use_deterministic_algorithms(True, warn_only=True)
    backward_of = _with_backward(seeds)
    _with_siblings(seeds)
    names = {
        name: sorted(op for op in ops.union(*(backward_of.get(op, ()) for op in ops)) if op in seeds)
        for name, ops in trace.reached.items()
    }
    known = {op for op in torch_internals.aten_schemas() if _is_tensor_operator(op)}
    index = {
        "ops": {op: describe(op) for op in sorted(seeds)},
        "names": names,
        "unreached": {op: why_never_run(op) or "no sample reaches it" for op in sorted(known - set(seeds))},
    }
    write_catalogue(path, index, {op: [to_json(call) for call in calls] for op, calls in seeds.items()})


def _is_tensor_operator(op: str) -> bool:
    try:
        return torch_internals.is_dispatched(torch_internals.find_operator(op))
    except AttributeError:
        return False


if __name__ == "__main__":
    main(Path(sys.argv[1]))
