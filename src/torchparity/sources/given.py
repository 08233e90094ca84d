"""Seeds that a user's `--import` file gives, for operators that PyTorch has no samples of."""

from typing import Any

import torch

from torchparity.calls import torch_internals
from torchparity.calls.capture import NotPlainData, capture
from torchparity.calls.codec import to_json
from torchparity.calls.custom import CustomFacts, custom_facts, is_custom, set_custom_facts
from torchparity.calls.signature import signature
from torchparity.errors import TorchparityError
from torchparity.sources.catalogue import GivenSeeds

MOST_ELEMENTS = 2048

_given: dict[str, GivenSeeds] = {}
# A library takes its definitions with it when it is collected.
_declared: dict[str, torch.library.Library] = {}


def add_sample(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Give one valid call of `op` to start from. Call this at the top level of a file that `--import` loads.

    `op` is an overload such as `torch.ops.mylib.scale.default`, a name that has only one overload, or what
    `torch.library.custom_op` returned. The arguments are the operator's, with CPU tensors of at most 2,048 elements.
    The gradients of those that require grad are checked too.
    """
    operator = _overload(op)
    name = str(operator)
    schema = torch_internals.schema_of(operator)
    parameters = signature(name).parameters
    if len(args) > sum(not parameter.keyword_only for parameter in parameters):
        raise TorchparityError(f"The sample has too many arguments for {schema}.")
    if unexpected := sorted(kwargs.keys() - {parameter.name for parameter in parameters[len(args) :]}):
        raise TorchparityError(f"The sample has an unexpected argument {unexpected[0]!r} for {schema}.")
    for tensor in torch_internals.tensors_in((args, kwargs)):
        if tensor.numel() > MOST_ELEMENTS:
            raise TorchparityError(
                f"A sample of {name} has a tensor of {tensor.numel():,} elements. The limit is {MOST_ELEMENTS:,}."
            )
    try:
        call = capture(name, args, kwargs)
    except KeyError as error:
        raise TorchparityError(f"The sample lacks the argument {error} of {schema}.") from None
    except NotPlainData as error:
        raise TorchparityError(
            f"A sample of {name} holds {error}. Give dense CPU tensors, numbers, strings, dtypes and lists of them."
        ) from None
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    wanted = {key for key, value in given.items() if any(x.requires_grad for x in torch_internals.tensors_in(value))}
    if is_custom(name):
        masks = frozenset(parameter.name for parameter in parameters if "mask" in parameter.name)
        gradients = custom_facts(name).gradients | wanted
        set_custom_facts(name, CustomFacts(gradients, precision="float32", masks=masks))
    tags = tuple(sorted(signature(name).tags))
    _given.setdefault(name, GivenSeeds(name, str(schema), tags, describe(name), [])).seeds.append(to_json(call))


def _overload(op: Any) -> torch_internals.Operator:
    overloads = torch_internals.overloads_of(op)
    if not overloads:
        raise TorchparityError(f"add_sample takes an operator such as torch.ops.mylib.scale first, not {op!r}.")
    if len(overloads) > 1:
        raise TorchparityError(f"{op} has several overloads. Name one, such as {overloads[0]}.")
    return overloads[0]


def given_seeds(_: None = None) -> list[GivenSeeds]:
    """What this process was given. A job for a worker, since only workers load a user's files."""
    return list(_given.values())


def describe(op: str) -> dict[str, Any]:
    """What the catalogue says of an operator."""
    facts = signature(op)
    return {
        "family": facts.family,
        "core": "core" in facts.tags,
        "composite": torch_internals.is_composite(facts.operator),
        "view": facts.is_view,
        "tensors": any("Tensor" in parameter.type for parameter in facts.parameters),
    }


def describe_if_defined(op: str) -> GivenSeeds | None:
    """An operator's schema, if this process knows it. For a worker, since only workers load a user's files."""
    try:
        facts = signature(op)
    except (AttributeError, RuntimeError):
        return None
    about = describe(op) | {"custom": custom_facts(op)}
    return GivenSeeds(op, str(torch_internals.schema_of(facts.operator)), tuple(sorted(facts.tags)), about, [])


def declare(given: GivenSeeds) -> None:
    """Make the operator's schema known to a process that must not load the user's code. It gets no kernel."""
    namespace, base, overload = given.op.split(".")
    if "custom" in given.facts:
        set_custom_facts(given.op, given.facts["custom"])
    if not hasattr(getattr(getattr(torch.ops, namespace), base, None), overload):
        library = _declared[given.op] = torch.library.Library(namespace, "FRAGMENT")
        tags = tuple(getattr(torch.Tag, name) for name in given.tags)
        library.define(given.schema.partition("::")[2], tags=tags)
