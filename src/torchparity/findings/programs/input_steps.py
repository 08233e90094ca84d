"""Steps towards smaller and plainer inputs of a program, and towards inputs that hold nothing of a user's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from torchparity.calls import elements, roles
from torchparity.calls.build import stored_values
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES, is_inexact
from torchparity.calls.programs.program import Step, call_of, program_of
from torchparity.calls.tensor_spec import Shape, TensorSpec
from torchparity.planning.traits import SMALL
from torchparity.variations.arguments import CHOICES

_MOST_SIZES_TRIED, _SHORT_ENOUGH = 6, 64
# No two are alike, and their count is a prime, so that no two rows are either.
_ARBITRARY = [value / 8 for value in Random(0).sample(range(-15, 16), 29)]


def _cropped(tensor: TensorSpec, shape: Shape, from_end: bool) -> TensorSpec:
    if shape == tensor.shape or not tensor.numel:
        return tensor.with_shape(shape)
    if len(tensor.data) <= len(_ARBITRARY) * DTYPES[tensor.dtype].size and math.prod(shape) > len(_ARBITRARY):
        return tensor.with_shape(shape)  # a short pattern stays one
    values = stored_values(tensor).view(tensor.stored_shape).expand(tensor.shape)
    window = tuple(slice(old - new, old) if from_end else slice(new) for old, new in zip(tensor.shape, shape))
    return tensor.with_shape(shape).with_data(elements.to_bytes(values[window]))


def _with_sizes(step: Step, resize: Callable[[int], int]) -> Step:
    def convert(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(convert, value))
        return resize(value) if type(value) is int and value > 1 else value

    args = (
        convert(value)
        if p.type in ("int", "List[int]") and p.name not in roles.DIMS and (p.name, p.type) not in CHOICES
        else value
        for _, p, value in step.call.named()
    )
    return step._replace(args=tuple(args))


def _resized(call: Call, resize: Callable[[int], int]) -> Iterator[Call]:
    """Each size goes through `resize`, in the inputs and, unless those are no sizes, in the steps' integers."""
    program = program_of(call)
    shapes = [tuple(resize(size) if size > 1 else size for size in tensor.shape) for tensor in call.args]
    if shapes == [tensor.shape for tensor in call.args]:
        return
    resized = replace(program, steps=tuple(_with_sizes(step, resize) for step in program.steps))
    for version in (resized, program):
        for from_end in (False, True):
            inputs = [_cropped(tensor, shape, from_end) for tensor, shape in zip(call.args, shapes)]
            yield call_of(version, inputs, call)
        # Integers may be indices, which the smaller sizes have put out of range.
        yield call_of(version, [x.with_values([0, 1]) if x.kind == "int" else x for x in inputs], call)


def _sizes(call: Call) -> list[int]:
    return sorted({size for tensor in call.args for size in tensor.shape if size > 1}, reverse=True)


def smallest_shapes(call: Call) -> Iterator[Call]:
    """All sizes small at once. Those that differ still differ."""
    sizes = _sizes(call) if call.numel > 2 * SMALL else []
    for smallest in (2, 17):  # the second is longer than a vector
        ladder = {size: min(size, smallest + rung) for rung, size in enumerate(reversed(sizes))}
        yield from _resized(call, lambda size: ladder.get(size, size))  # noqa: B023


def smaller_shapes(call: Call) -> Iterator[Call]:
    """One size at a time, by itself and with its multiples, such as a width that is heads times their size."""

    def scaled(old: int, new: int, size: int) -> int:
        return size // old * new if size % old == 0 else size

    sizes = _sizes(call)[:_MOST_SIZES_TRIED] if call.numel > _SHORT_ENOUGH else []
    for target in (lambda size: 2, lambda size: size // 2):
        for old in (size for size in sizes if size > SMALL // 2):
            new = target(old)
            yield from _resized(call, partial(scaled, old, new))
            yield from _resized(call, lambda size: new if size == old else size)  # noqa: B023


def plainer_dtypes(call: Call) -> Iterator[Call]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in call.args if tensor.dtype not in ("float32", "bool")):
        for plainer in ("float32",) if is_inexact(dtype) or dtype == "int64" else ("float32", "int64"):
            inputs = [tensor.with_dtype(plainer) if tensor.dtype == dtype else tensor for tensor in call.args]
            yield call_of(program_of(call), inputs, call)


def _patterns(tensor: TensorSpec) -> list[list[Any]]:
    """Values to put in the place of a tensor's, the plainest first. At most their order of magnitude is its own."""
    facts = DTYPES[tensor.dtype]
    if facts.kind == "bool":
        return [[True], [False], [True, False, False]]
    counting = list(range(1, SMALL))
    if facts.kind == "int":
        return [counting, list(range(min(tensor.numel, 64))) or [0], [0, 1], [0], [facts.highest, 1]]
    values = elements.from_bytes(tensor.data[: 4096 * facts.size], tensor.dtype)
    largest = float(values.to(elements.torch_dtype("complex128")).abs().nan_to_num(0, 0).max()) if len(values) else 0
    scale = 10.0 ** round(math.log10(largest)) if 1e-30 < largest < 1e30 else 1
    scaled = [[scale * value for value in _ARBITRARY], [scale * (abs(value) + 0.125) for value in _ARBITRARY]]
    special = [0, facts.lowest, -math.inf, math.inf, math.nan]
    inexact = [scale * value / 3 for value in _ARBITRARY]
    return [counting, _ARBITRARY, *scaled, inexact, *([value] for value in special), *([1, value] for value in special)]


class MadeUpValues:
    """Puts plain patterns in the inputs. Once all inputs have one, the program is no longer private."""

    def __init__(self) -> None:
        self._made_up: set[bytes] = set()

    def _is_made_up(self, tensor: TensorSpec) -> bool:
        return not tensor.numel or any(data.startswith(tensor.data) for data in self._made_up)

    def _with(self, call: Call, patterns: dict[int, list[Any]]) -> Call:
        inputs = list(call.args)
        for number, pattern in patterns.items():
            shift = number % len(pattern) if len(pattern) > 3 else 0  # so that two inputs differ
            inputs[number] = inputs[number].with_values(pattern[shift:] + pattern[:shift])
            self._made_up.add(inputs[number].data)
        return call._replace(args=tuple(inputs), private=call.private and not all(map(self._is_made_up, inputs)))

    def __call__(self, call: Call) -> Iterator[Call]:
        patterns = {number: _patterns(x) for number, x in enumerate(call.args) if not self._is_made_up(x)}
        for turn in range(3) if len(patterns) > 1 else ():
            yield self._with(call, {number: choices[turn] for number, choices in patterns.items()})
        for number, choices in patterns.items():
            yield from (self._with(call, {number: pattern}) for pattern in choices)

    def disclosed(self, call: Call) -> Call:
        """No longer private, if all its values are known to be made up."""
        return self._with(call, {})
