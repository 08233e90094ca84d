"""Asking the CPU the same question in another way. Where it gives two answers, either passes."""

from collections.abc import Iterator
from functools import cached_property

import torch

from torchparity.calls import operators, roles
from torchparity.calls.call import Call, Slot
from torchparity.calls.capture import capture_tensor
from torchparity.calls.roles import Role
from torchparity.calls.tensor_spec import TensorSpec, dense_strides
from torchparity.judge.call_tensors import covered
from torchparity.judge.comparison import Chunk, Comparison, once_per_comparison, same, snapshot_at
from torchparity.judge.contents import CHUNK, Contents, contents_of
from torchparity.judge.observation import Conditions, Observation, Snapshot
from torchparity.judge.verdict import Difference, Place
from torchparity.sources.siblings import adapt, functional_form

UNINITIALISED = Difference("value", "", "its result depends on uninitialised memory", cause="uninitialised result")
_OTHER_GARBAGE = (0xC3, 0xFF)
# A multiple of every vector width, so that no element is left to a scalar tail.
_VECTORS = 128


def reads_storage(call: Call) -> bool:
    """Whether the operator's meaning depends on the layout."""
    return operators.is_in(call.op, operators.STORAGE_READERS) or call.signature.is_view


def empty_inputs(call: Call) -> list[tuple[Slot, TensorSpec]]:
    return [(slot, tensor) for slot, tensor in call.tensors() if not tensor.numel and not call.parameter(slot).is_out]


def grown(call: Call, size: int) -> Call:
    """With that size for each 0 in the shapes of its inputs."""
    empty = empty_inputs(call)
    return call.replace_all({slot: t.with_shape(tuple(length or size for length in t.shape)) for slot, t in empty})


def is_elementwise(call: Call) -> bool:
    """Whether each element of the result follows from those at the same position in single tensors."""
    return call.signature.pointwise and not call.grad and all(slot[1] < 0 for slot, _ in call.tensors())


def elements_alone(comparison: Comparison, positions: torch.Tensor | None = None) -> Call | None:
    """An elementwise call with flat tensors, of all its elements or only some. None if its shapes don't fit."""
    call = comparison.call
    inputs = {slot: t for slot, t in comparison.tensors.items() if not call.parameter(slot).is_out}
    if any(tensor.dim() for tensor in inputs.values()):
        inputs = {slot: tensor for slot, tensor in inputs.items() if tensor.dim()}  # 0-d tensors promote differently
    try:
        tensors = torch.broadcast_tensors(*inputs.values())
    except RuntimeError:
        return None
    if not tensors:
        return None
    if positions is not None:
        sizes = tensors[0].shape  # not `torch.unravel_index`, which imports sympy
        index = tuple(positions // sizes[dim + 1 :].numel() % size for dim, size in enumerate(sizes))
        tensors = tuple(tensor[index] for tensor in tensors)
    shape = (tensors[0].numel(),)
    changes = {slot: capture_tensor(tensor)._replace(shape=shape) for slot, tensor in zip(inputs, tensors)}
    changes |= {slot: out.plain()._replace(shape=shape) for slot, out in roles.with_role(call, Role.OUT)}
    return call.replace_all(changes)


class SecondOpinions:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._call = comparison, comparison.call

    @cached_property
    def _with_other_garbage(self) -> list[Observation]:
        return [self._comparison.run(self._call, Conditions(garbage=byte)) for byte in _OTHER_GARBAGE]

    @cached_property
    def fault(self) -> Difference | None:
        """Whether the CPU's answer as a whole depends on memory that is no part of the call."""
        expected = self._comparison.expected
        if self._writes_to_a_neighbour():
            return Difference("mutation", "", "it writes outside a tensor")
        others = [other for other in self._with_other_garbage if not other.ran_out_of_memory]
        if any(_outline(other) != _outline(expected) for other in others):
            return Difference("value", "", "its outcome depends on uninitialised memory", cause="uninitialised outcome")
        if (
            reads_storage(self._call)
            or (other := self._comparison.run(self._call, Conditions(guard=0))).ran_out_of_memory
        ):
            return None
        steady = all(_contents(run) == _contents(expected) for run in others)
        if _outline(other) != _outline(expected) or (steady and _contents(other) != _contents(expected)):
            return Difference("value", "", "it reads outside a tensor", cause="reads outside")
        return None

    def _writes_to_a_neighbour(self) -> bool:
        """Whether a read-only argument has changed at elements that no written one of its storage has."""
        tensors, built = self._call.tensors(), self._comparison.tensors
        written = [spec for slot, spec in tensors if self._call.parameter(slot).written and spec.storage]
        for (slot, spec), after in zip(tensors, self._comparison.expected.inputs):
            neighbours = [other for other in written if other.storage == spec.storage]
            if neighbours and after and after.shape == spec.shape and spec not in neighbours:
                own = covered(neighbours, max(each.storage_size for each in (spec, *neighbours)))
                is_apart = not own.as_strided(spec.shape, spec.stride, spec.offset).any()
                if is_apart and after.data != contents_of(built[slot]) and not self._resizes_an_argument():
                    return True
        return False

    def _resizes_an_argument(self) -> bool:
        pairs = zip(self._call.tensors(), self._comparison.expected.inputs)
        return any(after and after.shape != spec.shape for (_, spec), after in pairs)

    def changes_its_mind_when_empty(self, place: Place) -> bool:
        """Whether the target's shape and dtype are the CPU's at any other length of what is empty, as they must be."""
        call, got = self._call, snapshot_at(self._comparison.actual, place)
        if not (got and empty_inputs(call)) or "dynamic_output_shape" in call.signature.tags:
            return False
        twins = [grown(call, size) for size in (2, 3)]
        first, second = (snapshot_at(answer, place) for answer in self._comparison.reference.observe(twins))
        if not (first and second and first.dtype == got.dtype and len(first.shape) == len(second.shape)):
            return False
        return got.shape == tuple(
            a if a == b else 0 if (a, b) == (2, 3) else -1 for a, b in zip(first.shape, second.shape)
        )

    def undefined(self, chunk: Chunk) -> torch.Tensor:
        """The elements that change with what fresh memory holds."""
        mask = torch.zeros(chunk.expected.shape, dtype=torch.bool)
        usual = chunk.of(self._comparison.usual_answer)
        for run in self._with_other_garbage:
            if usual is not None and (values := chunk.of(run)) is not None:  # another outcome is the `fault`
                mask |= ~same(values, usual)
        return mask

    @cached_property
    def _in_other_layouts(self) -> list[tuple[str, Observation]]:
        if reads_storage(self._call) or self._comparison.is_large:
            return []
        plain = self._comparison.plain_call
        calls = {
            "contiguous": plain,
            "stepped": plain.map_tensors(lambda t: t.with_strides(dense_strides(t.shape, range(t.rank), step=2))),
        }
        return list(zip(calls, self._comparison.reference.observe(list(calls.values()))))

    @cached_property
    def _as_vectors(self) -> list[tuple[str, Observation]]:
        """An elementwise call flattened and repeated: once to fill whole vectors, once stepped to avoid them."""
        is_affordable = is_elementwise(self._call) and 0 < self._call.numel <= CHUNK and not self._comparison.is_large
        if not is_affordable or (flat := elements_alone(self._comparison)) is None:
            return []
        length = -(-flat.numel // _VECTORS) * _VECTORS
        long = flat.map_tensors(lambda tensor: tensor._replace(shape=(length,)) if tensor.rank else tensor)
        stepped = long.map_tensors(lambda tensor: tensor.with_strides((2,)) if tensor.rank else tensor)
        return list(zip(("in a long tensor", "stepped"), self._comparison.reference.observe([long, stepped])))

    def answers(self, chunk: Chunk) -> Iterator[tuple[str, torch.Tensor]]:
        """The chunk's elements when the CPU is asked in other ways, each with a few words that say how."""
        for how, observation in self._in_other_layouts + self._as_vectors:
            snapshot = snapshot_at(observation, chunk.place)
            if snapshot and snapshot.dtype == chunk.want.dtype and snapshot.numel >= chunk.want.numel:
                yield how, snapshot.flat(chunk.span)

    def accepts_another_layout(self) -> bool:
        return any(observation.returned for _, observation in self._in_other_layouts)

    @cached_property
    def rephrasings(self) -> list[tuple[str, Observation]]:
        """The CPU's whole answer to calls that must mean the same."""
        expected = self._comparison.expected
        found = [(f"when {how}", observation) for how, observation in self._in_other_layouts[:1]]
        if (op := functional_form(self._call.op)) and (call := adapt(self._call, op)):
            found.append(("without out=", _truths_as_bytes(self._comparison.run(call), expected)))
        return [(how, run) for how, run in found if _results(run) != _results(expected)]


@once_per_comparison
def second_opinions_of(comparison: Comparison) -> SecondOpinions:
    return SecondOpinions(comparison)


def _truths_as_bytes(answer: Observation, model: Observation) -> Observation:
    """A uint8 `out=` of a test such as `all` stands for a boolean one."""
    dtypes = [[getattr(item, "dtype", None) for item in side.results] for side in (answer, model)]
    is_bytes = dtypes == [["bool"], ["uint8"]]
    return answer._replace(results=(answer.results[0]._replace(dtype="uint8"),)) if is_bytes else answer


def _outline(observation: Observation) -> tuple[object, ...]:
    return observation.outcome, [
        item.shape if isinstance(item, Snapshot) else repr(item) for item in observation.results
    ]


def _results(observation: Observation) -> list[tuple[object, Contents | None]]:
    return [(item.shape, item.data) for item in observation.results if isinstance(item, Snapshot)]


def _contents(observation: Observation) -> list[tuple[object, Contents | None]]:
    return _results(observation) + [(item.shape, item.data) for item in observation.inputs if item]
