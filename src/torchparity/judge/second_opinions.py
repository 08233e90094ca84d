"""Asking the CPU the same question in another way. Where it gives two answers, either passes."""

from collections.abc import Iterator
from functools import cached_property

import torch

from torchparity.calls import roles
from torchparity.calls.build import build_tensors
from torchparity.calls.call import Call
from torchparity.calls.capture import capture_tensor, with_plain_layouts
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import dense_strides
from torchparity.judge.comparison import Comparison, same, snapshot_at
from torchparity.judge.contents import Contents
from torchparity.judge.observation import Conditions, Observation, Snapshot
from torchparity.judge.verdict import Difference, Place
from torchparity.sources.siblings import adapt, functional_form

_OTHER_GARBAGE = (0xC3, 0xFF)
# A multiple of every vector width, so that no element is left to a scalar tail.
_VECTORS = 128


def reads_storage(call: Call) -> bool:
    """Whether the operator's meaning depends on the layout."""
    return "as_strided" in call.op or "resize" in call.op or call.signature.is_view


class SecondOpinions:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._call = comparison, comparison.call

    @cached_property
    def _with_other_garbage(self) -> list[Observation]:
        observe = self._comparison.reference.observe
        return [observe([self._call], Conditions(garbage=byte))[0] for byte in _OTHER_GARBAGE]

    @cached_property
    def _with_other_guards(self) -> Observation:
        if reads_storage(self._call):
            return self._comparison.expected
        return self._comparison.reference.observe([self._call], Conditions(guard=0))[0]

    def fault(self) -> Difference | None:
        """Whether the CPU's answer as a whole depends on memory that is no part of the call."""
        expected = self._comparison.expected
        if any(_outline(other) != _outline(expected) for other in self._with_other_garbage):
            return Difference("value", "", "its outcome depends on uninitialised memory")
        steady = all(_contents(other) == _contents(expected) for other in self._with_other_garbage)
        other = self._with_other_guards
        if _outline(other) != _outline(expected) or (steady and _contents(other) != _contents(expected)):
            return Difference("value", "", "it reads outside a tensor")
        return None

    def undefined(self, place: Place, expected: torch.Tensor) -> torch.Tensor:
        """The elements that the CPU leaves uninitialised, or takes from memory that it doesn't own."""
        mask = torch.zeros(expected.shape, dtype=torch.bool)
        for observation in self._with_other_garbage:
            snapshot = snapshot_at(observation, place)
            if snapshot is None or (values := snapshot.flat()).shape != expected.shape:
                return ~mask
            mask |= ~same(values, expected)
        return mask

    @cached_property
    def _in_other_layouts(self) -> list[tuple[str, Observation]]:
        if reads_storage(self._call) or self._comparison.is_large:
            return []
        plain = with_plain_layouts(self._call)
        calls = {
            "contiguous": plain,
            "stepped": plain.map_tensors(lambda t: t.with_strides(dense_strides(t.shape, range(t.rank), step=2))),
        }
        return list(zip(calls, self._comparison.reference.observe(list(calls.values()))))

    @cached_property
    def _as_vectors(self) -> list[tuple[str, Observation]]:
        """A pointwise call flattened and repeated: once to fill whole vectors, once stepped to avoid them."""
        call = self._call
        if not call.signature.pointwise or call.grad or "_foreach" in call.op or not 0 < call.numel <= 2**17:
            return []
        inputs = [(slot, t) for (slot, spec), t in zip(call.tensors(), build_tensors(call)) if not _is_out(call, slot)]
        if any(tensor.dim() for _, tensor in inputs):
            inputs = [(slot, tensor) for slot, tensor in inputs if tensor.dim()]  # 0-d tensors promote differently
        try:
            wide = torch.broadcast_tensors(*(tensor for _, tensor in inputs))
        except RuntimeError:
            return []
        length = -(-wide[0].numel() // _VECTORS) * _VECTORS
        changes = {slot: capture_tensor(tensor)._replace(shape=(length,)) for (slot, _), tensor in zip(inputs, wide)}
        changes |= {slot: out.plain()._replace(shape=(length,)) for slot, out in roles.with_role(call, Role.OUT)}
        stepped = {slot: tensor.with_strides((2,)) for slot, tensor in changes.items()}
        answers = self._comparison.reference.observe([call.replace_all(changes), call.replace_all(stepped)])
        return list(zip(("in a long tensor", "stepped"), answers))

    def answers(self, place: Place, count: int) -> Iterator[tuple[str, torch.Tensor]]:
        model = snapshot_at(self._comparison.expected, place)
        for how, observation in self._in_other_layouts + self._as_vectors:
            snapshot = snapshot_at(observation, place)
            if snapshot and model and snapshot.dtype == model.dtype and len(values := snapshot.flat()) >= count:
                yield how, values[:count]

    def accepts_another_layout(self) -> bool:
        return any(observation.returned for _, observation in self._in_other_layouts)

    def rephrasings(self) -> Iterator[tuple[str, Observation]]:
        """The CPU's whole answer to calls that must mean the same."""
        for how, observation in self._in_other_layouts[:1]:
            yield f"when {how}", observation
        if (op := functional_form(self._call.op)) and (call := adapt(self._call, op)):
            yield "without out=", self._comparison.reference.observe([call])[0]


def _outline(observation: Observation) -> tuple[object, ...]:
    return observation.outcome, [getattr(item, "shape", repr(item)) for item in observation.results]


def _contents(observation: Observation) -> list[Contents | None]:
    return [item.data for item in (*observation.results, *observation.inputs) if isinstance(item, Snapshot)]


def _is_out(call: Call, slot: tuple[int, int]) -> bool:
    return call.parameter(slot).is_out
