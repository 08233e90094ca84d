"""Makes each call of a program, and adds to its result a random error as large as a right kernel's may be.

The error is what the rules for one call allow: a few ULPs, more for a long sum, and a few times the distance between
the CPU's result and the same call in float64 on inputs that are nudged by a rounding. That distance holds both the
call's conditioning and the CPU's own error. Later calls carry the error on, or amplify it, as they would a target's.

Nothing here lists the operators that round. One that only moves, selects or casts is told by its behaviour.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch

from torchparity.calls import operators, roles
from torchparity.calls.signature import signature
from torchparity.calls.torch_internals import Operator, map_tensors, run_and_watch_rng, tensors_in
from torchparity.judge.rounding import ULPS

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
_TIMES_THE_CPUS_ERROR = 3
# How many times larger than an element, or than 1, its neighbours may be and still pass on their rounding error.
_NEIGHBOURS = 1024
# Two floats this many roundings apart may be equal on a target.
_NEARLY_EQUAL = 32
# A call with this many results has shown beyond chance whether it rounds, and is too costly to ask twice.
_SURE = 4096
# A large call is not repeated in float64, and its nudges repeat from row to row. A huge pointwise one is not repeated.
_LARGE, _HUGE = 2**16, 2**21
# A pointwise operator shows on so many elements whether it rounds.
_FEW = 32
_known_to_round: dict[str, bool] = {}


def _is_float(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and (tensor.is_floating_point() or tensor.is_complex())


def _eps(tensor: torch.Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if _is_float(tensor) else _FLOAT32_EPS


def outputs_of(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """The tensors that a call returned, and then the others that it wrote."""
    parameters = signature(str(op)).parameters
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [given.get(p.name) for p in parameters if p.written or p.name in operators.RUNNING_STATISTICS]
    is_training = given.get("training", any(parameter.written for parameter in parameters))
    return list({id(tensor): tensor for tensor in tensors_in([result, written if is_training else []])}.values())


class RoundingNoise:
    def __init__(
        self, number: int, generator: torch.Generator, with_casts: bool, on_ranks: bool, backward_eps: float = 0.0
    ) -> None:
        """`on_ranks`, any value may be a sum of parts that are larger than it, each of which is rounded.

        The backward pass rounds at least as coarsely as `backward_eps`.
        """
        self._backward_eps = backward_eps
        self._generator, self._with_casts, self._on_ranks = generator, with_casts, on_ranks
        # The errors of one call may be independent, or share a cause such as a mean. Some favour whole numbers.
        self._is_coherent, self._snaps = number % 4 == 3, number % 4 == 2
        self._has_rounded = self._has_cast = False

    @property
    def has_varied(self) -> bool:
        return self._has_cast if self._with_casts else self._has_rounded

    def __call__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(op)
        if operators.why_never_run(name) or operators.is_in(name, operators.UNINITIALISED | operators.UNDECLARED_VIEWS):
            return op(*args, **kwargs)
        form = signature(name)
        if form.is_view or "inplace_view" in form.tags:
            return op(*args, **kwargs)
        written = {id(tensor) for tensor in outputs_of(op, args, kwargs, None)}
        before = (
            map_tensors(lambda x: x.clone() if id(x) in written else x, (args, kwargs)) if written else (args, kwargs)
        )
        result, is_random = run_and_watch_rng(op, args, kwargs)
        outputs = [] if is_random else outputs_of(op, args, kwargs, result)
        if operators.is_in(name, operators.EQUALITY):
            self._let_near_values_be_equal(name, before[0][0], before[0][1], outputs)
        elif any(_is_float(y) and y.numel() and 0 not in y.stride() for y in outputs):
            self._vary(op, before, outputs)
        return result

    def _vary(self, op: Operator, arguments: Any, outputs: list[torch.Tensor]) -> None:
        inputs, floats = tensors_in(arguments), [y for y in outputs if _is_float(y)]
        narrows = (self._with_casts or self._on_ranks) and max(map(_eps, floats)) > min(map(_eps, inputs), default=1)
        if not (narrows or self._rounds(op, arguments, outputs)):
            for output in floats:
                self._vary_signs_of_zeros(output)
            return
        self._has_rounded, self._has_cast = True, self._has_cast or narrows
        eps = max(_eps(tensor) for tensor in (*floats, *filter(_is_float, inputs)))
        eps = eps if torch.is_grad_enabled() else max(eps, self._backward_eps)
        accumulator = min(eps, _FLOAT32_EPS)  # half-precision kernels accumulate in float32
        summing = accumulator * math.sqrt(_terms(op, inputs, outputs)) / 4
        nudge, is_pointwise = eps / 2 + accumulator / 2 + summing, signature(str(op)).pointwise
        size = max(tensor.numel() for tensor in (*inputs, *outputs))
        if size <= _LARGE:
            others = _again(op, arguments, lambda x: self._nudged(_in_float64(x), nudge), outputs, is_wide=True)
        elif is_pointwise and size > _HUGE:
            others = None
        else:
            others = self._nudged_as_it_is(op, arguments, outputs, max(nudge, eps))
        relative = eps + (ULPS - 1) * accumulator + summing
        for output, other in itertools.zip_longest(outputs, others or ()):
            if _is_float(output) and output.numel() and 0 not in output.stride():
                shared = 0 if is_pointwise and other is not None and size <= _LARGE else ULPS * accumulator / 2
                shared += ULPS * eps if self._on_ranks else 0
                coherent = self._draws(torch.Size()) if self._is_coherent else None
                for part, other_part in _parts(output, output if other is None else other):
                    is_plain = output.numel() > _LARGE and part.numel() <= _LARGE and _is_moderate(part, other_part)
                    noisy = self._noisy_in_few_passes if is_plain else self._noisy
                    part.copy_(noisy(part, other_part, relative, shared, coherent))

    def _nudged_as_it_is(
        self, op: Operator, arguments: Any, outputs: list[torch.Tensor], size: float
    ) -> list[torch.Tensor] | None:
        """For a large call, in its own dtype: the CPU then errs differently. The largest of several is spared."""
        floats = [x for x in tensors_in(arguments) if _is_float(x)]
        args, kwargs = arguments
        spared = max(floats, key=torch.numel) if len(floats) > 1 and not outputs_of(op, args, kwargs, None) else None
        return _again(op, arguments, lambda x: x if x is spared else self._nudged(x.clone(), size), outputs, False)

    def _rounds(self, op: Operator, arguments: Any, outputs: list[torch.Tensor]) -> bool:
        """Arithmetic on arbitrary float32 numbers gives, in float64, numbers that float32 can't hold."""
        inputs, key = tensors_in(arguments), ""
        if signature(str(op)).pointwise and not operators.is_foreach(str(op)):
            arguments = map_tensors(_few_elements, arguments)
            outputs = [output.new_empty(_FEW) for output in outputs]
        elif sum(map(_is_float, inputs)) > 1 and max(x.numel() for x in (*inputs, *outputs)) > _HUGE:
            return True  # nearly always a matrix product
        elif outputs[0].numel() >= _SURE:
            key = f"{op}{map_tensors(lambda x: (x.shape, x.dtype), arguments)}"
        if key in _known_to_round:
            return _known_to_round[key]
        probes = _again(op, arguments, self._arbitrary, outputs, is_wide=True)
        narrow = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        rounds = probes is None or any(
            bool((probe.to(narrow[probe.dtype]) != probe).any()) for probe in probes if probe.dtype in narrow
        )
        return _known_to_round.setdefault(key, rounds) if key else rounds

    def _draws(self, shape: torch.Size) -> torch.Tensor:
        """Between 1/2 and 1, of either sign."""
        draws = torch.rand(shape, dtype=torch.float32, generator=self._generator).sub_(0.5)
        return draws.add_(draws.sign(), alpha=0.5)

    def _few_draws(self, like: torch.Tensor) -> torch.Tensor:
        return self._draws(like.shape if like.numel() <= _LARGE else like.shape[-1:])

    def _arbitrary(self, tensor: torch.Tensor) -> torch.Tensor:
        """In float64, finite float32 numbers of the same signs that use every bit."""
        factors = self._few_draws(tensor).abs_().pow_(6)
        narrow = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32, copy=True).nan_to_num_(1, 1, -1)
        return _in_float64(narrow.masked_fill_(narrow == 0, 1).mul_(factors))

    def _nudged(self, copy: torch.Tensor, size: float) -> torch.Tensor:
        return copy.addcmul_(copy, self._few_draws(copy).to(copy.dtype), value=max(size, _FLOAT64_EPS))

    def _noisy(
        self, output: torch.Tensor, other: torch.Tensor, relative: float, shared: float, draw: torch.Tensor | None
    ) -> torch.Tensor:
        """`other` is the result on nudged inputs.

        `relative` is the error in proportion to each element, and `shared` that in proportion to a typical one.
        """
        facts = torch.finfo(output.dtype)
        values = output.to(torch.promote_types(output.dtype, torch.float32))
        size = values.abs().nan_to_num_(0, 0)
        # A mask's huge values absorb whatever is added to them, on any target.
        size.masked_fill_(is_mask := size > facts.max / 4, 0)
        spread = (other - values).abs().to(size.dtype).nan_to_num_(0, 0).mul_(_TIMES_THE_CPUS_ERROR)
        spread.add_(size, alpha=relative).add_(facts.tiny * facts.eps)
        if shared:
            spread.add_(size.clamp(min=1).mul_(_NEIGHBOURS).clamp_(max=size.mean()), alpha=shared)
        if facts.eps <= _FLOAT64_EPS:  # no wider dtype shows what the CPU loses to cancellation
            spread.add_(facts.eps)
        is_zero = other == 0
        spread.masked_fill_(is_mask | (is_zero & (values == 0)), 0)
        draws = self._draws(values.shape) if draw is None else draw
        noisy = values + spread * (draws * (1 + 1j) if values.is_complex() else draws)
        if not values.is_complex():
            if self._snaps:
                noisy = torch.where(((whole := values.round()) - values).abs() <= spread, whole, noisy)
            noisy = torch.where(noisy == 0, 0 * draws, noisy)
            if not values.isfinite().all():  # a target that keeps more bits need not overflow
                fits = other.isfinite() & ~values.isfinite() & (draws > 0)
                noisy = torch.where(fits, other.clamp(facts.min, facts.max).to(noisy.dtype), noisy)
        return noisy

    def _noisy_in_few_passes(
        self, output: torch.Tensor, other: torch.Tensor, relative: float, shared: float, draw: torch.Tensor | None
    ) -> torch.Tensor:
        """The same for part of a large tensor, without the costly care for special values."""
        values, start = output.float(), int(torch.randint(_LARGE, (), generator=self._generator))
        size = values.abs()
        spread = (other - values).abs_().mul_(_TIMES_THE_CPUS_ERROR).add_(size, alpha=relative)
        floor = shared * min(float(size.mean()), _NEIGHBOURS) + torch.finfo(output.dtype).tiny * _eps(output)
        spread.add_(size.sign_(), alpha=floor)
        draws = self._many_draws[start : start + values.numel()].view(values.shape) if draw is None else draw
        return spread.mul_(draws).add_(values)

    @cached_property
    def _many_draws(self) -> torch.Tensor:
        return self._draws(torch.Size([2 * _LARGE]))

    def _vary_signs_of_zeros(self, output: torch.Tensor) -> None:
        """A difference in them is only a warning for one call, though a later division turns it into infinities."""
        if output.is_floating_point() and output.numel() <= _LARGE and 0 not in output.stride():
            if (is_zero := output == 0).any():
                output.copy_(torch.where(is_zero, (0 * self._draws(output.shape)).to(output.dtype), output))
                self._has_rounded = True

    def _let_near_values_be_equal(self, op: str, first: Any, second: Any, outputs: list[torch.Tensor]) -> None:
        """Noise tells equal values apart, and hardly ever makes two values equal."""
        floats = [x for x in (first, second) if isinstance(x, torch.Tensor) and _is_float(x)]
        if self._has_rounded and floats and outputs:
            is_near = abs(first - second) <= _NEARLY_EQUAL * min(max(map(_eps, floats)), 2**-9) * abs(floats[0])
            outputs[0].masked_fill_(is_near & (self._draws(is_near.shape) > 0), operators.family_of(op) == "eq")


def _terms(op: Operator, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """How many terms a result may be the sum of. A matrix product's long sums show in the CPU's own error instead."""
    form = signature(str(op))
    if form.pointwise or not inputs:
        return 1
    per_result = max(x.numel() for x in inputs) // min((y.numel() for y in outputs if y.numel()), default=1)
    works_along_a_dim = not roles.DIMS.isdisjoint(form.position)
    return max(per_result, *(inputs[0].shape if works_along_a_dim else ()), 1)


def _is_moderate(*tensors: torch.Tensor) -> bool:
    """Real, no wider than float32, and far from overflow."""
    if any(x.is_complex() or x.dtype == torch.float64 for x in tensors):
        return False
    return all(abs(float(end)) < torch.finfo(x.dtype).max / 4 for x in tensors for end in x.aminmax())


def _few_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Of an argument of a pointwise operator, all in one shape."""
    return tensor[(0,) * tensor.dim()].expand(_FEW).clone()


def _parts(output: torch.Tensor, other: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Matching views of both, small enough to stay in the processor's cache while they are worked on."""
    if output.numel() <= _LARGE:
        return [(output, other)]
    order = sorted(range(output.dim()), key=output.stride, reverse=True)
    output, other = output.permute(order), other.permute(order)
    if not output.is_contiguous():
        return [(output, other)]
    return zip(output.view(-1).split(_LARGE), other.reshape(-1).split(_LARGE))


def _in_float64(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.to(wide, copy=True).resolve_conj().resolve_neg()


def _again(
    op: Operator,
    arguments: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    like: list[torch.Tensor],
    is_wide: bool,
) -> list[torch.Tensor] | None:
    """The call's outputs on changed copies of its floats. None if there is no such kernel, or it gives other shapes."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [convert(item) for item in value]
        if is_wide and isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return torch.complex128 if value.is_complex else torch.float64
        if not isinstance(value, torch.Tensor):
            return value
        return change(value) if _is_float(value) else value.clone()

    torch.set_default_dtype(torch.float64 if is_wide else torch.float32)
    try:
        args, kwargs = tuple(convert(arguments[0])), {name: convert(value) for name, value in arguments[1].items()}
        outputs = outputs_of(op, args, kwargs, op(*args, **kwargs))
    except Exception:
        return None
    finally:
        torch.set_default_dtype(torch.float32)
    return outputs if [y.shape for y in outputs] == [y.shape for y in like] else None
