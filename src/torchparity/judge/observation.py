"""What happened when a call ran, as plain data."""

import enum
import math
from typing import Any, NamedTuple, Protocol

import torch

from torchparity.calls import elements
from torchparity.calls.build import GUARD
from torchparity.calls.call import Call
from torchparity.calls.dtypes import DTYPES
from torchparity.calls.tensor_spec import Shape
from torchparity.judge.contents import Contents
from torchparity.reasons import Reason

EVERYTHING = slice(None)


class Outcome(enum.StrEnum):
    RETURNED = enum.auto()
    RAISED = enum.auto()
    UNSUPPORTED = enum.auto()
    DIED = enum.auto()
    HUNG = enum.auto()
    # The backend gave up on it.
    NOT_RUN = enum.auto()


class ErrorKind(enum.Enum):
    """The errors that mean more than a refusal. `observe` tells them apart, so that nothing else reads a message."""

    OUT_OF_MEMORY = enum.auto()
    # A factorisation failed on the matrix's values.
    NUMERICAL = enum.auto()
    # Gradients were asked for, and no item of the result has any.
    CUT_OFF = enum.auto()
    # The device is unusable afterwards. An assertion is a kernel's way to refuse a call, and any other fault a crash.
    DEVICE_ASSERT = enum.auto()
    DEVICE_FAULT = enum.auto()


class Snapshot(NamedTuple):
    dtype: str
    shape: Shape
    # 0 where a stride doesn't matter, and -1 where it really is 0.
    strides: Shape
    # None on a target without data.
    data: Contents | None
    # The first input that shares its storage (or, counting on, the first result), and its offset there.
    alias: tuple[int, int] | None
    # On the CPU, although the target is another device.
    left_behind: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def raw(self, span: slice = EVERYTHING) -> bytes:
        start, stop, _ = span.indices(self.numel)
        size = DTYPES[self.dtype].size
        return (self.data or b"")[start * size : stop * size]

    def flat(self, span: slice = EVERYTHING) -> torch.Tensor:
        """A range of the elements as int64, float64 or complex128, which all operators of the judge support."""
        if self.dtype == "bool":
            return (elements.from_bytes(self.raw(span), "uint8") != 0).long()
        return widen(elements.from_bytes(self.raw(span), self.dtype))

    def tensor(self) -> torch.Tensor:
        return self.flat().view(self.shape)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(
        torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    )


class Observation(NamedTuple):
    outcome: Outcome
    # The error, or how the process ended.
    message: str = ""
    # The Python types of the result, such as "(Tensor, int)".
    structure: str = ""
    # The result's items in order: a Snapshot, a number or None.
    results: tuple[Any, ...] = ()
    # For each input tensor a Snapshot, or None if it is read-only and unchanged.
    inputs: tuple[Snapshot | None, ...] = ()
    # (input, position in its storage) of a changed element outside every view.
    stray: tuple[int, int] | None = None
    drew_random: bool = False
    # The end of a dead worker's output, or what a compiler printed as it refused.
    log: str = ""
    # Answers to the same call that differ from this one, such as those of other ranks. All must pass.
    others: tuple[Any, ...] = ()
    # Why it is unsupported or was not run, where more is known than that the target lacks it.
    reason: Reason | None = None
    # On a compiler, the stage that failed before there was any code to run.
    stage: str | None = None
    error_kind: ErrorKind | None = None
    # The operators that the CPU ran for the target: those of a program that it lacks, or one that fell back.
    left_to_cpu: tuple[str, ...] = ()
    # Whether a run under a `Freedom` met anything to vary.
    was_varied: bool = False
    # The function of the target's Python code that raised, as "file:function".
    raised_in: str = ""

    @property
    def returned(self) -> bool:
        return self.outcome is Outcome.RETURNED

    @property
    def ran_out_of_memory(self) -> bool:
        return self.error_kind is ErrorKind.OUT_OF_MEMORY

    @property
    def spoils_device(self) -> bool:
        return self.error_kind in (ErrorKind.DEVICE_ASSERT, ErrorKind.DEVICE_FAULT)

    @property
    def fatal(self) -> bool:
        return self.outcome in (Outcome.DIED, Outcome.HUNG)


def with_layouts_of(model: Observation, answer: Observation) -> Observation:
    """`answer` with the strides and aliasing of `model`, for a side on which those mean nothing."""

    def laid_out(models: tuple[Any, ...], items: tuple[Any, ...]) -> tuple[Any, ...]:
        fitted = (
            item._replace(strides=like.strides, alias=like.alias) if type(item) is type(like) is Snapshot else item
            for like, item in zip(models, items)
        )
        return (*fitted, *items[len(models) :])

    return answer._replace(
        results=laid_out(model.results, answer.results), inputs=laid_out(model.inputs, answer.inputs)
    )


class Freedom(enum.Enum):
    """What is varied at random in each of a program's calls, to see how far its outputs may legally move."""

    # Each call takes the same path as under the others, and its result stays.
    NOTHING = enum.auto()
    ROUNDING = enum.auto()
    # That of casts to a narrower float too, which a compiler may skip.
    ROUNDING_AND_CASTS = enum.auto()
    OPEN_ELEMENTS = enum.auto()


class Conditions(NamedTuple):
    """What a run may vary besides the call."""

    # What fresh memory holds, where the C library can be told; 0 leaves it as it is.
    garbage: int = 0x5A
    # What the unused elements of the inputs' storages hold.
    guard: int = GUARD
    random_seed: int = 0
    # Make float64 the default dtype.
    wide: bool = False
    with_data: bool = True
    freedom: Freedom | None = None
    # Read and write subnormal floats as zero, where the processor can.
    flushes: bool = False


USUAL = Conditions()


class Runner(Protocol):
    """Runs calls in another process."""

    def observe(self, calls: list[Call], conditions: Conditions = USUAL) -> list[Observation]: ...
