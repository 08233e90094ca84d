"""Telling a gap in support from a fault by what the target does, since each device refuses in its own words.

An operator that refuses every valid call in a dtype doesn't support it. One that refuses only some has a fault.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.findings.oracle import Oracle, Trial
from torchparity.judge.observation import Observation, Snapshot
from torchparity.sources.backward import calls_made_by
from torchparity.variations.dtype import retype

_FIRST_TENSOR, _RESULT = "first tensor", "result"
_MOST_MODELS, _MOST_SEEDS, _LARGEST_MODEL = 4, 8, 10_000


class Use(NamedTuple):
    """A dtype in one place of a call. An index may lack int32 although the data have it."""

    # An argument's position, with whether it is past the first item of a list; or one of the two names above.
    place: tuple[int, bool] | str
    dtype: str
    grad: bool


def _uses(call: Call, expected: Observation) -> list[Use]:
    tensors = call.tensors()
    uses = [Use(_FIRST_TENSOR, tensor.dtype, call.grad) for _, tensor in tensors[:1]]
    uses += [Use((position, item > 0), tensor.dtype, call.grad) for (position, item), tensor in tensors]
    return uses + [Use(_RESULT, item.dtype, call.grad) for item in expected.results[:1] if type(item) is Snapshot]


def is_plain_refusal(trial: Trial) -> bool:
    difference = trial.verdict.difference
    return difference is not None and difference.kind == "raises" and trial.actual.error_kind is None


class RefusedDtypes:
    """For one operator."""

    def __init__(self, oracle: Oracle, seeds: list[Call]) -> None:
        self._oracle = oracle
        small = [seed for seed in seeds if seed.numel <= _LARGEST_MODEL]
        self._seeds = small[:: len(small) // _MOST_SEEDS + 1]
        # Some scratch arguments are always empty.
        self._filled = {slot[0] for seed in seeds for slot, tensor in seed.tensors() if tensor.numel}
        self._tried: set[Use] = set()
        self._accepted: set[Use] = set()
        # Calls that the target ran, to try again in other dtypes.
        self._models: list[Call] = []
        self._asked: set[object] = set()

    def add(self, call: Call, expected: Observation, actual: Observation) -> None:
        """Takes every call that the target was given."""
        if expected.returned:
            self._tried.update(uses := _uses(call, expected))
            if actual.returned and self._has_elements(call, expected):
                self._accepted.update(uses)
                is_wanted = sum(model.grad == call.grad for model in self._models) < _MOST_MODELS
                self._models += [call] if is_wanted and call.numel <= _LARGEST_MODEL else []

    def _has_elements(self, call: Call, expected: Observation) -> bool:
        """Kernels return early for an empty tensor, before they look at its dtype."""
        inputs = (tensor.numel for slot, tensor in call.tensors() if slot[0] in self._filled)
        return all(inputs) and all(item.numel for item in expected.results[:1] if type(item) is Snapshot)

    def may_explain(self, trial: Trial) -> bool:
        return is_plain_refusal(trial) and not self._accepted.issuperset(_uses(trial.call, trial.expected))

    def lacking(self, call: Call, expected: Observation) -> str | None:
        """The dtype that explains a refusal. A plan may have few calls in it, so others are tried first."""
        for use in _uses(call, expected):
            if use not in self._accepted and use not in self._asked:
                self._asked.add(use)
                self._try(list(self._probes(call, use)))
            if use not in self._accepted and self._is_up_to_the_dtype(use):
                return use.dtype
        return None

    def _is_up_to_the_dtype(self, use: Use) -> bool:
        """Not if every tensor in that place is refused. Where float32 is not valid, nothing can show that."""
        if any(use._replace(dtype=dtype) in self._accepted for dtype in DTYPES):
            return True
        return use.place == _FIRST_TENSOR and use._replace(dtype="float32") not in self._tried

    def _probes(self, refused: Call, use: Use) -> Iterator[Call]:
        models = [model for model in self._models if model.grad == use.grad]
        dtypes = {slot: tensor.dtype for slot, tensor in refused.tensors()}
        for model in models or [seed._replace(grad=use.grad) for seed in self._seeds]:
            yield retype(model, use.dtype)
            yield model.replace_all({s: t.with_dtype(dtypes[s]) for s, t in model.tensors() if s in dtypes})
            yield from () if models else (retype(model, "float32"),)

    def _try(self, calls: list[Call]) -> None:
        backend = self._oracle.backend
        new = {call.key(): call for call in map(backend.fit, calls) if call.key() not in self._asked}
        self._asked.update(new)
        calls = list(new.values())[: 2 if backend.is_metered else None]  # each costs a compilation
        for call, expected in zip(calls, self._oracle.reference.observe(calls)):
            if expected.returned:
                self.add(call, expected, backend.observe([call])[0])


class RefusedInPrograms:
    """A program is unsupported if the first of its calls that the target refuses is."""

    def __init__(self, oracle: Oracle, seeds_of: Callable[[str], list[Call]]) -> None:
        self._oracle, self._seeds_of = oracle, seeds_of
        self._by_op: dict[str, RefusedDtypes] = {}

    def lacking(self, program: Call) -> str | None:
        (calls,) = self._oracle.reference.run([program], calls_made_by)
        for call in calls if isinstance(calls, list) else ():
            expected, actual = self._oracle.reference.observe([call])[0], self._oracle.backend.observe([call])[0]
            if expected.returned and not actual.returned:
                if actual.fatal or not (seeds := self._seeds_of(call.op)):
                    return None
                if call.op not in self._by_op:
                    self._by_op[call.op] = RefusedDtypes(self._oracle, seeds)
                operator = self._by_op[call.op]
                operator.add(call, expected, actual)
                return operator.lacking(call, expected)
        return None
