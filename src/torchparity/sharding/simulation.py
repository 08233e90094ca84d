"""Running one call whole and on simulated ranks, and finding each result's placement."""

import enum
import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.calls.build import build_arguments, stored_values
from torchparity.calls.call import Call, Slot
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.elements import dtype_name, torch_dtype
from torchparity.calls.operators import RUNNING_STATISTICS
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.judge.observation import widen
from torchparity.sharding.dtensor_internals import leaves, strided_shards
from torchparity.sharding.notation import REPLICATED, UNPLACED, Placements, Rule, Survivors, is_partial, sharded_dim
from torchparity.sharding.splitting import Array, Splitter, reduced, spans, to_array
from torchparity.sources.siblings import functional_form

_IMPLIED_BY_REPLICAS = frozenset({REPLICATED, "P(avg)", "P(min)", "P(max)"})
_WIDER = {"float": "float64", "complex": "complex128"}


class Refused(Exception):
    """The call cannot serve as a sample. The message says why."""


class Invalid(Refused):
    """It is no valid call, which says nothing about the operator."""


class Fit(enum.IntEnum):
    RIGHT = 0
    # Wrong by so little that it may be rounding.
    NEAR = 1
    WRONG = 2
    MISSHAPEN = 3


def is_out(call: Call, slot: Slot) -> bool:
    return call.parameter(slot).is_out and functional_form(call.op) is not None


def inputs_of(call: Call) -> list[tuple[Slot, TensorSpec]]:
    """The tensors on the left of a rule. An `out=` argument has its result's placement, and is left out."""
    return [(slot, spec) for slot, spec in call.tensors() if not is_out(call, slot)]


class Kernel:
    """A call as a function of its tensors, so that each rank can run it on its own parts."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._call, self._device, inputs = call, device, inputs_of(call)
        self.hosts = [spec.host for _, spec in inputs]
        self._outs = [torch_dtype(spec.dtype) for slot, spec in call.tensors() if is_out(call, slot)]
        parameters = [call.parameter(slot) for slot, _ in inputs]
        # Positions among the inputs.
        self.written = [n for n, p in enumerate(parameters) if p.written or p.name in RUNNING_STATISTICS]

    def run(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """What the operator returns, and its tensor arguments afterwards: the inputs, and then those for `out=`."""
        tensors = [tensor.clone() if n in self.written else tensor for n, tensor in enumerate(inputs)]
        if self._device.type != "cpu":
            tensors = [tensor if host else tensor.to(self._device) for tensor, host in zip(tensors, self.hosts)]
        tensors += [torch.empty(0, dtype=dtype, device=self._device) for dtype in self._outs]
        args, kwargs = build_arguments(self._call, tensors, self._device)
        return self._call.signature.operator(*args, **kwargs), tensors


class Outcome(NamedTuple):
    """The ranks' inputs and results, for one placement of the inputs."""

    placements: Placements
    # By rank, and then by input.
    inputs: list[tuple[torch.Tensor, ...]]
    kernels: Sequence[Kernel]
    # By rank, and then by result. It stops before a rank that raised.
    results: list[list[Array]]
    error: Exception | None


class Trial:
    """One call with its values. Its results are the rule's outputs, and then other arguments that it writes."""

    def __init__(self, call: Call, kernel: Kernel, inputs: list[torch.Tensor] | None = None) -> None:
        self.call, self.kernel = call, kernel
        self.inputs = inputs or [stored_values(spec).view(spec.shape) for _, spec in inputs_of(call)]
        try:
            self.returned, self.afterwards = kernel.run(self.inputs)
        except Exception as error:
            raise Invalid(f"it raises {describe_error(error)}") from None
        returned = leaves(self.returned)
        unreturned = [n for n in kernel.written if all(self.afterwards[n] is not leaf for leaf in returned)]
        # Positions among the returned values.
        self.returned_outputs = [n for n, leaf in enumerate(returned) if isinstance(leaf, torch.Tensor)]
        # Positions among the tensor arguments. Without a returned tensor, as in `_foreach_add_`, they are the outputs.
        written = unreturned if self.returned_outputs else [*unreturned, *range(len(self.inputs), len(self.afterwards))]
        self.kept, self.written_outputs = (written, []) if self.returned_outputs else ([], written)
        self._returned_count, self._written = len(returned), written
        self.results = self._results_among(self.returned, self.afterwards)
        if not self.results:
            raise Refused("it returns no tensor")
        if any(result.layout != torch.strided for result in self.results):
            raise Refused("it returns a sparse tensor")
        if any(size < 0 for result in self.results for size in result.shape):
            raise Invalid("a result has a negative size")
        self.expected = [to_array(result) for result in self.results]
        self.output_count = len(self.results) - len(self.kept)
        # For the look-ups of its rules on any number of ranks.
        self.traces: dict[Any, Any] = {}
        self._splitters = [cache(Splitter(tensor).split) for tensor in self.inputs]

    def _results_among(self, returned: Any, afterwards: list[torch.Tensor]) -> list[torch.Tensor]:
        if len(items := leaves(returned)) != self._returned_count:
            raise ValueError(f"the number of results is {len(items)}")
        return [items[n] for n in self.returned_outputs] + [afterwards[n] for n in self._written]

    def can_be_placed(self, placements: Placements) -> bool:
        """False if it splits an argument that kernels read on the host, such as a list of scalars."""
        return all(placement == REPLICATED for placement, host in zip(placements, self.kernel.hosts) if host)

    def split(
        self, placements: Placements, ranks: int, seed: int, simple: bool = False
    ) -> list[tuple[torch.Tensor, ...]] | None:
        """Each rank's inputs, or None if they can't be placed so. The same arguments give the same split."""
        splitters = enumerate(zip(self._splitters, placements))
        columns: list[Any] = [split(placement, ranks, seed * 64 + n, simple) for n, (split, placement) in splitters]
        return None if None in columns else list(zip(*columns))

    def run(
        self, placements: Placements, ranks: int, seed: int, kernels: Sequence[Kernel] = (), simple: bool = False
    ) -> Outcome | None:
        inputs = self.split(placements, ranks, seed, simple)
        return self._run_ranks(placements, inputs, kernels or [self.kernel] * ranks) if inputs else None

    def _run_ranks(
        self, placements: Placements, inputs: list[tuple[torch.Tensor, ...]], kernels: Sequence[Kernel]
    ) -> Outcome:
        results: list[list[Array]] = []
        try:
            for tensors, kernel in zip(inputs, kernels):
                results.append([to_array(result) for result in self._results_among(*kernel.run(tensors))])
        except Exception as error:
            return Outcome(placements, inputs, kernels, results, error.with_traceback(None))
        return Outcome(placements, inputs, kernels, results, None)

    def survivors(self, outcome: Outcome, before: Survivors, claims: list[Rule]) -> Survivors:
        """Those placements of `before` that the outputs have. If one output has none, neither have the others."""
        nothing, kept = (frozenset[str](),) * len(before), enumerate(self.kept, self.output_count)
        if outcome.error or not all(self.holds(outcome, n, outcome.placements[at], bool(claims)) for n, at in kept):
            return nothing
        after = []
        for number, placements in enumerate(before):
            after.append(self._holding(outcome, number, placements, [rule.outputs[number] for rule in claims]))
            if not after[-1]:
                return nothing
        return tuple(after)

    def _holding(self, outcome: Outcome, number: int, placements: frozenset[str], claimed: list[str]) -> frozenset[str]:
        """Those of `placements` that result `number` has. Those that are `claimed` are checked thoroughly."""
        is_replicated = REPLICATED in placements and self.holds(outcome, number, REPLICATED, REPLICATED in claimed)
        implied = placements & _IMPLIED_BY_REPLICAS if is_replicated else frozenset()
        return implied | {
            p for p in placements - implied - {REPLICATED} if self.holds(outcome, number, p, p in claimed)
        }

    def holds(self, outcome: Outcome, number: int, placement: str, thorough: bool) -> bool:
        """Whether result `number` has this placement. `thorough` rules out rounding even for a large error."""
        fit = self.fit(outcome, number, placement)
        if fit is Fit.NEAR or (fit is Fit.WRONG and thorough and self.expected[number].dtype.kind in "fc"):
            return self._is_rounding(outcome, number, placement, fit)
        return fit is Fit.RIGHT

    def _is_rounding(self, outcome: Outcome, number: int, placement: str, fit: Fit) -> bool:
        """Whether a mismatch is only rounding. That shrinks in float64, and a wrong rule's error stays."""
        if wide := self._widened:
            inputs = [tuple(map(_widen, tensors)) for tensors in outcome.inputs]
            kernels = [wide.kernel if kernel is self.kernel else kernel for kernel in outcome.kernels]
            again = wide._run_ranks(outcome.placements, inputs, kernels)
            if again.error is None:
                eps = DTYPES[dtype_name(wide.results[number].dtype)].eps
                return wide.fit(again, number, placement, max(1e-6, 8 * eps)) is Fit.RIGHT
        eps = DTYPES[dtype_name(self.results[number].dtype)].eps
        return fit is Fit.NEAR and self.fit(outcome, number, placement, eps**0.5) is Fit.RIGHT

    @cached_property
    def _widened(self) -> "Trial | None":
        call = self.call.map_tensors(lambda spec: spec._replace(dtype=_WIDER.get(spec.kind, spec.dtype)))
        try:
            return Trial(call, Kernel(call, torch.device("cpu")), [_widen(tensor) for tensor in self.inputs])
        except Refused:
            return None

    def fit(self, outcome: Outcome, number: int, placement: str, tolerance: float = 0) -> Fit:
        """How well result `number` fits a placement. `tolerance` is relative to its largest element."""
        if placement == UNPLACED:
            return Fit.RIGHT
        parts = [results[number] for results in outcome.results]
        if (wanted := self._shares(number, placement, len(parts))) is None:
            return Fit.MISSHAPEN
        if any(part.shape != goal.shape and (part.size or goal.size) for part, goal in zip(parts, wanted)):
            return Fit.MISSHAPEN
        if not self.expected[number].size:
            return Fit.RIGHT
        is_additive = "P(sum)" in outcome.placements or "P(avg)" in outcome.placements
        if is_partial(placement):
            try:
                return _compare(reduced(placement, parts), wanted[0], parts, is_additive, tolerance)
            except TypeError:  # bitwise on floats
                return Fit.WRONG
        worst = Fit.RIGHT
        for part, goal in zip(parts, wanted):
            if goal.size and (worst := max(worst, _compare(part, goal, (), is_additive, tolerance))) is Fit.WRONG:
                break
        return worst

    def _shares(self, number: int, placement: str, ranks: int) -> list[Array] | None:
        """Each rank's share of a result, or all of it. None if it has no such dimension."""
        whole = self.expected[number]
        if placement.startswith("_S("):
            return list(map(to_array, strided_shards(self.results[number].cpu(), placement, ranks)))
        if (dim := sharded_dim(placement)) is None:
            return [whole] * ranks
        if not 0 <= dim < whole.ndim:
            return None
        before = (slice(None),) * dim
        return [whole[(*before, slice(start, start + length))] for start, length in spans(whole.shape[dim], ranks)]


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor) if tensor.is_floating_point() or tensor.is_complex() else tensor


def _compare(got: Array, goal: Array, parts: Sequence[Array], is_additive: bool, tolerance: float) -> Fit:
    if got.dtype == goal.dtype and got.tobytes() == goal.tobytes():
        return Fit.RIGHT
    if goal.dtype.kind not in "fc":
        return Fit.RIGHT if (got == goal).all() else Fit.WRONG
    first = goal.item(0)
    if not tolerance and abs(got.item(0) - first) > 0.5 + abs(first) and abs(first) < math.inf:
        return Fit.WRONG  # most placements that are tried end here
    error, size = np.abs(got - goal), np.abs(goal)
    if not np.isfinite(largest := error.max()):
        # With parts of either sign, one rank's infinity meets another's, whatever the rule.
        any_kind_matches = is_additive or goal.dtype.kind == "c"
        alike = ~np.isfinite(got) if any_kind_matches else (got == goal) | np.isnan(got) & np.isnan(goal)
        finite = np.isfinite(goal)
        if not np.where(finite, np.isfinite(error), alike).all():
            return Fit.WRONG
        error, size = np.where(finite, error, 0), np.where(finite, size, 0)
        parts, largest = (), error.max()
    scale = max(size.max(), 1)
    if largest <= tolerance * scale or largest == 0:
        return Fit.RIGHT
    if largest > 0.05 * scale:
        return Fit.WRONG
    for part in parts:
        size = size + np.abs(part)
    return Fit.RIGHT if (error <= 2e-6 * size).all() else Fit.NEAR


def describe_error(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:200]}"
