"""Which rules DTensor has for one call."""

import itertools
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchparity.calls import operators
from torchparity.calls.build import build_arguments
from torchparity.calls.call import Call
from torchparity.calls.elements import dtype_name
from torchparity.calls.signature import signature
from torchparity.sharding import dtensor_internals as internals
from torchparity.sharding.notation import PARTIALS, REPLICATED, UNPLACED, Placements, Rule, shard, sharded_dim
from torchparity.sharding.results import Method
from torchparity.sharding.simulation import Kernel, Refused, Trial, describe_error
from torchparity.sharding.splitting import can_be_partial

_MOST_PROBES = 64
# Seconds for one look-up. A decomposition's, or a user's, may have to import a compiler.
_TIMEOUT, _VIEW_TIMEOUT = 20, 0.5


class LookupFailed(Refused):
    """DTensor raises for this call, however its inputs are placed."""


class _OutOfTime(BaseException):
    """The time limit was reached. No `except Exception` in DTensor stops this."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Limits a look-up's CPU time, since the rule for views loops for ever on some empty shapes."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    except _OutOfTime:
        raise LookupFailed(f"looking up its rules takes more than {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class Lookup:
    """The rules for one call's shapes and arguments, on one number of ranks."""

    def __init__(self, trial: Trial, ranks: int, device: torch.device) -> None:
        self._trial, self._ranks, self._device = trial, ranks, device
        self._operator = trial.call.signature.operator
        self.method = internals.method_of(self._operator)
        self._rewrites = internals.rewrites_arguments(self._operator)
        # Reading a single-dim strategy without the propagator is thirty times as fast.
        is_plain = not self._rewrites and not operators.is_foreach(trial.call.op)
        self._can_read_directly = is_plain and self.method is Method.SINGLE_DIM_STRATEGY
        self._metas = internals.tensor_meta([*trial.inputs, *trial.afterwards[len(trial.inputs) :]])
        self._asked: set[Placements] = set()
        self._errors: list[Exception] = []
        self.rules: set[Rule] = set()
        # By input placements, for an operator whose ranks each get their own sizes.
        self.kernels: dict[Placements, list[Kernel]] = {}

    def find_all(self) -> None:
        if self._can_read_directly:
            self._read_rows()
        elif self.method:
            self.probe()

    def find(self, wanted: Iterable[Placements]) -> None:
        """Adds to `rules` at least those that have these input placements."""
        if self.method and not self._can_read_directly:
            self.ask(wanted)
        elif not self._asked:
            self.find_all()

    def probe(self) -> None:
        """Asks the propagator about the likely input placements."""
        probes = list(self._probes())
        while probes:
            self.ask(probes)
            # A strategy that follows its inputs may offer more once they are placed as it wanted.
            follow_up = self.method is not Method.DECOMPOSITION
            probes = [r.inputs for r in self.rules if follow_up and r.can_be_simulated and r.inputs not in self._asked]
        if len(self._errors) == len(self._asked):
            raise LookupFailed(_cause(self._errors[0]))

    def _read_rows(self) -> None:
        call, inputs = self._trial.call, len(self._metas)
        self._asked.add(())
        try:
            rows = internals.single_dim_rows(self._operator, *build_arguments(call, self._metas, self._device))
        except Exception as error:
            raise LookupFailed(_cause(error)) from None
        outputs = internals.count_returned_tensors(self._operator)
        shortest = 0 if internals.allows_short_dimensions(self._operator) else self._ranks
        for row in rows:
            if len(row) != outputs + inputs:
                counts = f"{len(row)} placements, for {outputs} outputs and {inputs} tensor arguments"
                raise LookupFailed(f"looking up its rules gives a row of {counts}")
            if call.op.split(".")[1].endswith("_") and outputs and row[0] != row[outputs]:
                continue  # in place, a tensor keeps its placement
            if all(_is_shardable(meta.shape, p, shortest) for meta, p in zip(self._metas, row[outputs:])):
                self._add(Rule(row[outputs:], row[:outputs]))

    def _probes(self) -> Iterator[Placements]:
        tensors, everywhere = self._trial.inputs, (REPLICATED,) * len(self._trial.inputs)
        choices = [
            [
                *map(shard, range(tensor.dim())),
                *(kind for kind in (*PARTIALS, "P(product)") if can_be_partial(dtype_name(tensor.dtype), kind)),
            ]
            for tensor in tensors
        ]
        kinds = dict.fromkeys(itertools.chain(*choices))
        if self.method is Method.DECOMPOSITION:
            # It tries every mixture of the kinds that it is shown, and all shards are one kind.
            kinds = {kind: None for kind in kinds if kind in ("S(0)", *PARTIALS)}
        alike = [tuple(kind if kind in options else REPLICATED for options in choices) for kind in kinds]
        alone = [(*everywhere[:n], p, *everywhere[n + 1 :]) for n, options in enumerate(choices) for p in options]
        if self.method in (Method.DECOMPOSITION, Method.SINGLE_DIM_STRATEGY) and not self._rewrites:
            alone = []  # the offer depends only on the kinds, and in place on the first tensor
        yield from itertools.islice(dict.fromkeys([everywhere, *alike, *alone]), _MOST_PROBES)

    def ask(self, probes: Iterable[Placements]) -> None:
        for probe in probes:
            if probe in self._asked:
                continue
            self._asked.add(probe)
            try:
                answer = self._propagate(probe, 0)
                rule = self._rule(answer.chosen)
                if answer.rewritten and rule and rule.inputs not in self.kernels:
                    answers = [answer, *(self._propagate(probe, rank) for rank in range(1, self._ranks))]
                    self.kernels[rule.inputs] = [self._kernel(*each.rewritten or ()) for each in answers]
                elif self._rewrites and rule and rule.inputs in self.kernels:
                    continue
            except LookupFailed:
                raise
            except Exception as error:  # refusing a placement is DTensor's right
                self._errors.append(error)
                continue
            for strategy in (answer.chosen, *(() if self._rewrites else answer.offered)):
                self._add(strategy)

    def _propagate(self, probe: Placements, rank: int) -> internals.Answer:
        # DTensor offers only what agrees with the `out=` arguments, so those are placed as the inputs are.
        trial, kind = self._trial, next((p for p in probe if p != REPLICATED), REPLICATED)
        outs = [kind if _is_shardable(out.shape, kind, 0) else REPLICATED for out in self._metas[len(probe) :]]
        specs = [internals.placed(meta, p, self._ranks, rank) for meta, p in zip(self._metas, (*probe, *outs))]
        args, kwargs = build_arguments(trial.call, specs, self._device)
        with _time_limit(_VIEW_TIMEOUT if self._rewrites else _TIMEOUT):
            return internals.propagate(
                self._operator, args, kwargs, internals.tensor_meta(trial.returned), trial.traces
            )

    def _kernel(self, op: str, args: tuple[Any, ...]) -> Kernel:
        """For the call that DTensor has rewritten for one rank."""
        call, known = self._trial.call, signature(op).position
        keywords = {p.name: value for _, p, value in call.named() if p.keyword_only and p.name in known}
        frozen = (tuple(value) if isinstance(value, list | tuple) else value for value in args)
        plain = [call.args[n] if internals.is_spec(value) else value for n, value in enumerate(frozen)]
        return Kernel(Call.of(op, *plain, **keywords), self._device)

    def _add(self, strategy: Rule) -> None:
        if (rule := self._rule(strategy)) and not rule.only_replicates and self._trial.can_be_placed(rule.inputs):
            self.rules.add(rule)

    def _rule(self, strategy: Rule) -> Rule | None:
        """DTensor's rule as we show it. None if it shards a dimension that an input lacks, and so is never chosen."""
        trial, given = self._trial, strategy.outputs
        inputs = tuple(_wrapped(p, len(meta.shape)) for p, meta in zip(strategy.inputs, self._metas))
        if len(inputs) < len(self._metas) or UNPLACED in inputs:
            return None
        if not all(_is_shardable(meta.shape, p, 0) for meta, p in zip(self._metas, inputs)):
            return None
        outputs = [
            given[0] if len(given) == 1 else given[n] if n < len(given) else UNPLACED for n in trial.returned_outputs
        ]
        outputs += [inputs[n] for n in trial.written_outputs]
        return Rule(
            inputs[: len(trial.inputs)], tuple(_wrapped(p, result.dim()) for p, result in zip(outputs, trial.results))
        )


def _wrapped(placement: str, rank: int) -> str:
    dim = sharded_dim(placement)
    return shard(dim + rank) if dim is not None and -rank <= dim < 0 else placement


def _is_shardable(shape: tuple[int, ...], placement: str, shortest: int) -> bool:
    dim = sharded_dim(placement)
    return dim is None or (-len(shape) <= dim < len(shape) and shape[dim] >= shortest)


def _cause(error: BaseException) -> str:
    return f"looking up its rules raises {describe_error(error.__cause__ or error)}"
