"""Makes each call of a program, and puts arbitrary values in the elements that PyTorch leaves open.

Which those are comes from the table that serves single calls. An output that then changes depends on one of them.
"""

import math
from contextlib import suppress
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.call import Call
from torchparity.calls.capture import NotPlainData, capture_with_layouts
from torchparity.calls.dtypes import is_inexact
from torchparity.calls.signature import signature
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.calls.torch_internals import Operator, run_and_watch_rng, storage_identity, tensors_in
from torchparity.judge.comparison import Chunk, Comparison
from torchparity.judge.observation import EVERYTHING, USUAL, Conditions, Observation
from torchparity.judge.observe import observe
from torchparity.judge.programs.rounding_noise import outputs_of
from torchparity.judge.unspecified import entries_for, own_entries
from torchparity.targets.cpu import Cpu

# Below this no sum or square of a real call leaves its dtype's range.
_MODERATE = {torch.float16: 16.0}
_MODERATE_IF_WIDE = 1e12
_SMALL = 2**12
# Some results, such as `0 / x` and `x != 0`, change for no other value, and chance seldom draws it.
_SAMPLE_OF_ZEROS = 4


class _ThisProcess:
    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]:
        torch.set_default_dtype(torch.float64 if conditions.wide else torch.float32)
        try:
            return [observe(Cpu(), call, conditions) for call in calls]
        finally:
            torch.set_default_dtype(torch.float32)


def _open_masks(call: Call) -> list[torch.Tensor] | None:
    """For each tensor that the call returns, the elements that may be anything, flat. None if all may."""
    reference = _ThisProcess()
    (expected,) = reference.observe([call])
    comparison, entries = Comparison(call, expected, expected, reference, bool), entries_for(call)
    for entry in entries:
        if entry.prepare:
            entry.prepare(comparison)
        if entry.promise and not comparison.unchecked:
            entry.promise(comparison)
    if comparison.unchecked:
        return None
    masks = []
    for place in (place for place in comparison.places() if not place.is_input):
        want = expected.results[place.number]
        mask = torch.zeros(want.numel, dtype=torch.bool)
        if want.numel and place not in comparison.ignored:  # scratch results go to the CPU's own backward kernel
            values = want.flat()
            wrong = Chunk.between(place, want, EVERYTHING, values * math.nan if is_inexact(want.dtype) else values + 1)
            for part in [entry.frees(comparison, wrong) for entry in entries if entry.frees]:
                mask |= part
            for part, _ in comparison.settled(place):
                mask |= part
        masks.append(mask)
    return masks


def _is_moderate(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return not tensor.is_complex()
    return bool(tensor.abs().max() < _MODERATE.get(tensor.dtype, _MODERATE_IF_WIDE))


def _may_be_open(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A quick look, since asking the table takes many runs of the call."""
    form, tensors = signature(op), tensors_in((args, kwargs))
    if not all(map(_is_moderate, tensors)):
        return True
    if any(parameter.written for parameter in form.parameters):
        specs = [TensorSpec(tuple(x.shape), "", b"", x.stride()) for x in tensors]
        if len(set(map(storage_identity, tensors))) < len(tensors) or any(spec.overlaps_itself for spec in specs):
            return True
    dtypes = [x.dtype for x in tensors] + [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
    may_cast = operators.is_in(op, operators.CONVERTING) or "dtype" in form.position
    if may_cast and any(not dtype.is_floating_point or dtype.itemsize == 1 for dtype in dtypes):
        return True
    # For a large call of moderate values, the other entries leave only its last digits open.
    is_small = all(tensor.numel() <= _SMALL for tensor in tensors)
    is_wholly_open = operators.is_in(op, operators.UNINITIALISED | operators.SEARCHES)
    return is_wholly_open or any(is_small or entry.promise for entry in own_entries(op))


class OpenElements:
    def __init__(self, number: int, generator: torch.Generator) -> None:
        self._number, self._generator = number, generator
        self.has_varied = False

    def __call__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(op)
        if operators.why_never_run(name) or signature(name).is_view or "inplace_view" in signature(name).tags:
            return op(*args, **kwargs)
        if self._chooses_among_ties(op, args, kwargs):
            return self._with_other_choices(op, args, kwargs)
        masks: list[torch.Tensor] | None = []
        may_draw = "nondeterministic_seeded" in signature(name).tags  # observing it again would reset the generator
        if not may_draw and _may_be_open(name, args, kwargs):
            with suppress(NotPlainData):  # the table knows nothing of sparse tensors
                masks = _open_masks(capture_with_layouts(name, args, kwargs))
        result, is_random = run_and_watch_rng(op, args, kwargs)
        masks = None if is_random else masks
        outputs = outputs_of(op, args, kwargs, result)
        for output, mask in zip(outputs, [torch.tensor(True)] * len(outputs) if masks is None else masks):
            if output.numel() and mask.any() and 0 not in output.stride():
                output.copy_(torch.where(mask.view(output.shape) if mask.dim() else mask, self._any(output), output))
                self.has_varied = True
        return result

    def _chooses_among_ties(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """And only its indices are open, which must stay valid."""
        name = str(op)
        given = dict(zip(signature(name).position, args)) | kwargs
        is_ordered = not (given.get("stable") or given.get("sorted") is False or operators.is_in(name, operators.MODE))
        return operators.is_in(name, operators.CHOOSING_AMONG_TIES) and is_ordered and not signature(name).outs

    def _with_other_choices(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The indices that the call gives when its ties are broken at random."""
        result = op(*args, **kwargs)
        values = args[0].double().nan_to_num(1e300, 1e299, -1e299)
        draws = torch.rand(values.shape, dtype=torch.float64, generator=self._generator)
        untied = op(values + draws * (values.abs() * 2**-40 + 1e-290), *args[1:], **kwargs)
        for own, other in list(zip(tensors_in(result), tensors_in(untied)))[1:]:
            self.has_varied |= not torch.equal(own, other)
            own.copy_(other)
        return result

    def _any(self, like: torch.Tensor) -> torch.Tensor:
        """Integers are now small, so that they may serve as indices, and now extreme."""
        shape, generator = like.shape, self._generator
        if self._number == _SAMPLE_OF_ZEROS:
            return torch.zeros_like(like)
        if like.is_floating_point() or like.is_complex():
            scale = math.nan if self._number % 4 == 3 else 10.0 ** (self._number % 4)
            return (scale * torch.randn(shape, generator=generator)).to(like.dtype)
        if like.dtype == torch.bool:
            return torch.rand(shape, generator=generator) < 0.5
        if self._number % 2:
            limits = torch.iinfo(like.dtype)
            return torch.tensor([limits.min, limits.max], dtype=like.dtype)[
                torch.randint(2, shape, generator=generator)
            ]
        return torch.randint(min(max(int(like.max()), 1), 2**31) + 1, shape, generator=generator).to(like.dtype)
