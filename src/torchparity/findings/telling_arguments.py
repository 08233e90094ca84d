"""For a failure that no trait explains: which of its arguments matter, found by changing one at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchparity.calls import literals, roles
from torchparity.calls.call import Call
from torchparity.calls.tensor_spec import TensorSpec
from torchparity.findings.simplifications import without_ones
from torchparity.planning.traits import value_traits
from torchparity.variations.arguments import CHOICES
from torchparity.variations.reshaping import groups_of, reshape, resized, shapes_of

_MOST_NAMED, _MOST_TENSORS, _MOST_GROUPS, _MOST_ITEMS = 2, 5, 8, 4
_ORDINARY_VALUES = ([1], [0.75, 1.5, 0.25], [-0.5, 2, -1.25])
# By type, what to try for an argument that was left out, such as a reduction's dimensions.
_WHEN_GIVEN = {"int": 0, "List[int]": (0,)}

# Whether the target passes a valid call. None if the call is not valid, or can't be tried.
Passes = Callable[[Call], bool | None]
# What the failure may need, in words, and calls that lack only that.
_Guess = tuple[str, list[Call]]


def telling_arguments(call: Call, passes: Passes) -> tuple[str, ...]:
    """Phrases such as "an output_size of 0"."""
    if found := _shown_to_matter([*_about_tensors(call), *_about_numbers(call), *_about_shapes(call)], passes):
        return found
    # The smallest shapes may allow no other number, as one channel allows only one group.
    larger = next(without_ones(call))
    return _shown_to_matter(_about_numbers(larger), passes) if passes(larger) is False else ()


def _shown_to_matter(guesses: Iterable[_Guess], passes: Passes) -> tuple[str, ...]:
    """Those whose every change passes, or else those of which some do."""
    always: list[str] = []
    sometimes: list[str] = []
    for phrase, others in guesses:
        outcomes = [outcome for other in others if (outcome := passes(other)) is not None]
        if any(outcomes):
            (always if all(outcomes) else sometimes).append(phrase)
    return tuple(dict.fromkeys(always or sometimes))[:_MOST_NAMED]


def _about_tensors(call: Call) -> Iterator[_Guess]:
    for slot, tensor in call.tensors()[:_MOST_TENSORS]:
        label, role = call.label(slot), roles.role(call, slot, tensor)
        if role is roles.Role.DATA and tensor.numel:
            unusual = next((name for name in value_traits(tensor) if name in ("NaN", "infinity")), None)
            is_constant = len(set(tensor.values)) == 1 and not unusual
            value = f"{label} at {literals.number(literals.shortest(tensor.values[0], tensor.dtype))}"
            changed = (call.replace(slot, tensor.with_values(values)) for values in _ORDINARY_VALUES)
            phrase = value if is_constant else f"{unusual or 'such values'} in {label}"
            yield phrase, [other for other in changed if other != call]
        elif role is not roles.Role.OUT and tensor.kind == "int" and tensor.dtype != "int64":
            yield f"{tensor.dtype} {label}", [call.replace(slot, tensor.with_dtype("int64"))]


def _other_numbers(value: Any) -> list[Any]:
    return [other for other in map(type(value), (1, 2, 3)) if other != value]


def _about_numbers(call: Call) -> Iterator[_Guess]:
    for position, parameter, value in call.named():
        name, slot = parameter.name, (position, -1)
        if choices := CHOICES.get((name, parameter.type), (True, False) if parameter.type == "bool" else ()):
            shown = getattr(value, "name", None) or repr(value)
            yield f"{name}={shown}", [call.replace(slot, choice) for choice in choices if choice != value]
        elif type(value) in (int, float):
            yield f"{name}={value}", [call.replace(slot, other) for other in _other_numbers(value)]
        elif value in (None, ()) and parameter.type in _WHEN_GIVEN:
            yield f"{name}={'None' if value is None else '[]'}", [call.replace(slot, _WHEN_GIVEN[parameter.type])]
        elif type(value) is tuple:
            for item, number in enumerate(value[:_MOST_ITEMS]):
                if type(number) in (int, float):
                    others = [call.replace((position, item), other) for other in _other_numbers(number)]
                    yield f"{'an' if name[0] in 'aeiou' else 'a'} {name} of {number}", others
        elif value is not None and parameter.optional and type(value) is not TensorSpec:
            yield f"a given {name}", [call.replace(slot, None)]


def _about_shapes(call: Call) -> Iterator[_Guess]:
    shapes = shapes_of(call)
    groups = sorted(groups_of(shapes), key=len)
    for group in dict.fromkeys([*groups[:_MOST_GROUPS], *groups[-_MOST_GROUPS:]]):
        slot, dim = group[0]
        size = shapes[slot][dim]
        others = [reshape(call, resized(shapes, group, size + more), None) for more in (1, 3)]
        yield f"{call.label(slot)}.size({dim}) = {size}", others
    for slot, tensor in call.tensors()[:1]:
        alike = {each: (2, *shape) for each, shape in shapes.items() if len(shape) == tensor.rank}
        higher = [shapes | alike, shapes | {slot: (1, *tensor.shape)}]
        yield f"a {tensor.rank}-d {call.label(slot)}", [reshape(call, each, None) for each in higher]
