"""Generated kernels for eager operators. Sizes and strides are in the plan, so one kernel serves every layout.

An operator gives `run` a function that says what happens at one position:

    def log_sum_exp(loops, out, x):
        with loops.inner():
            total = loops.reduce("sum", x.load().exp())
        out.store(total.log())
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchparity.ocl.codegen.expressions import WIDTH, Value, wrap_integer
from torchparity.ocl.codegen.folds import FOLDS
from torchparity.ocl.codegen.kernel import KERNEL_NAME, Address, Kernel, Pointer, Spread
from torchparity.ocl.dtypes import common_defines, computed_in
from torchparity.ocl.launching.launch import CACHED_PLANS, Failure, KernelLaunch, groups_for
from torchparity.ocl.layout import Layout, Shape, ceil_div, contiguous, layout_of, merge_loops
from torchparity.ocl.runtime import runtime

# The plan starts with the rank and the rows of the outer and of the inner loops, and then how parts share the inner.
_HEADER = 8
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

Body = Callable[..., None]


class Strided(NamedTuple):
    """A tensor that is walked with other strides than its own."""

    tensor: torch.Tensor
    strides: Shape


class Position(NamedTuple):
    """An operand whose value is the sum of the coordinates times these strides."""

    strides: Shape


class Number(NamedTuple):
    """An operand that may change without another kernel being compiled."""

    value: Any
    dtype: torch.dtype

    def packed(self) -> Any:
        if not self.dtype.is_floating_point:
            return wrap_integer(bool(self.value) if self.dtype == torch.bool else int(self.value), torch.int64)
        if self.dtype == torch.float64 or not abs(self.value) > _LARGEST_FLOAT32:
            return self.value
        with np.errstate(over="ignore"):
            return float(np.float32(self.value))


def flat_position(shape: Sequence[int]) -> Position:
    return Position(contiguous(torch.int64, tuple(shape)).strides)


def coordinate(shape: Sequence[int], dim: int) -> Position:
    return Position(tuple(int(each == dim % len(shape)) for each in range(len(shape))))


class Kind(NamedTuple):
    """All that a kernel's source depends on, of one operand."""

    role: type
    detail: Hashable


def kind_of(operand: Any) -> Kind:
    if isinstance(operand, torch.Tensor | Strided):
        return Kind(torch.Tensor, (operand.tensor if isinstance(operand, Strided) else operand).dtype)
    if isinstance(operand, Number):
        return Kind(Number, computed_in(operand.dtype))
    return Kind(Position, None) if isinstance(operand, Position) else Kind(object, operand)


class Operand:
    """A tensor or a `Position`, as a body sees it."""

    def __init__(self, kernel: Kernel, pointer: Pointer | None, address: Callable[[], Address]) -> None:
        self._kernel, self._pointer, self._address = kernel, pointer, address
        self.dtype = pointer.dtype if pointer else torch.int64

    def _shifted(self, shift: Value | None) -> Address:
        address = self._address()
        if shift is None:
            return address
        if shift.is_vector:
            return Address(self._kernel.offsets(address) + shift)
        return Address(address.start + shift, address.step)

    def load(self, shift: Value | None = None) -> Value:
        """The element at this position, or `shift` elements further in memory."""
        address = self._shifted(shift)
        return self._kernel.load(self._pointer, address) if self._pointer else self._kernel.offsets(address)

    def store(self, value: Value, shift: Value | None = None) -> None:
        assert self._pointer
        self._kernel.store(self._pointer, self._shifted(shift), value)

    def update(self, fold: str, value: Value, shift: Value) -> None:
        assert self._pointer
        self._kernel.update(self._pointer, self._shifted(shift), FOLDS[fold], value)


def loaded(operand: Any) -> Any:
    return operand.load() if isinstance(operand, Operand) else operand


class Loops(Kernel):
    """The kernel that a body writes into. After the operands that have strides comes one more: the part's number."""

    def __init__(self, spread: Spread, strided: int) -> None:
        super().__init__(runtime().lanes, spread)
        self._count = count = strided + 1
        self.write(f"global const long *outer = plan + {_HEADER}, *inner = outer + plan[0] * {count + 1};")
        self.write("long outer_rank = plan[0], inner_rank = plan[2], outer_columns = outer[0];")
        for name in ("outer", "inner"):
            steps = ", ".join(f"{name}[{1 + number}]" for number in range(count))
            self.write(f"long {name}_at[{count}], {name}_steps[] = {{{steps}}};")

    def _locate(self, name: str) -> str:
        return f"locate_row({name}, {name}_rank, {self._count}, {name}_row, {name}_at);"

    def outer(self) -> AbstractContextManager[None]:
        rows = self.define("plan[1]", torch.int64)
        return self.outer_loop(rows, self.index("outer_columns"), self._locate("outer"))

    def inner(self) -> AbstractContextManager[None]:
        """A pass over the dimensions that `run` was given as `over`."""
        part, ranges = f"outer_at[{self._count - 1}]", []
        for step, size in ((4, "plan[3]"), (6, "inner[0]")):
            start = self.define(f"{part} * plan[{step}]", torch.int64)
            ranges.append((start, self.define(f"min({start} + plan[{step + 1}], {size})", torch.int64)))
        return self.inner_loop(ranges[0], ranges[1], self._locate("inner"))

    def address(self, number: int) -> Address:
        names = ("outer", "inner") if self.is_inner else ("outer",)
        start = " + ".join(f"{name}_at[{number}] + {name}_column * {name}_steps[{number}]" for name in names)
        spread = "inner" if self.spread is Spread.INNER else "outer"
        return Address(self.define(start, torch.int64), self.index(f"{spread}_steps[{number}]"))

    def fold(self, name: str, value: Value) -> Value:
        return self.reduce(FOLDS[name], value)[0]


class _Program(NamedTuple):
    kernel: Any
    call_format: str
    has_checks: bool
    cost: int


@cache
def _generate(body: Body, kinds: tuple[Kind, ...], spread: Spread) -> _Program:
    strided = [number for number, kind in enumerate(kinds) if kind.role in (torch.Tensor, Position)]
    loops = Loops(spread, len(strided))
    pointers: list[Pointer] = []
    operands: list[Any] = []
    for number, (role, detail) in enumerate(kinds):
        if number in strided:
            pointer = Pointer(f"tensor{number}", detail) if isinstance(detail, torch.dtype) else None
            pointers += [pointer] if pointer else []
            operands.append(Operand(loops, pointer, partial(loops.address, strided.index(number))))
        else:
            operands.append(loops.scalar(detail) if role is Number else detail)  # type: ignore[arg-type]
    with loops.outer():
        body(loops, *operands)
    kernel = runtime().programs.kernel(KERNEL_NAME, common_defines(), loops.source(pointers))
    return _Program(kernel, loops.call_format(len(pointers)), bool(loops.checks), loops.cost)


def _choose_spread(outer: Shape, inner: Shape, guide: int, in_order: bool) -> Spread:
    """From the two innermost loops: the one that is long enough, and along which the guide's elements are nearest."""
    outer_step, inner_step = (loop[1 + guide] or math.inf for loop in (outer, inner))
    is_inner_nearer = inner[0] > 1 and (outer[0] == 1 or inner_step < outer_step)
    if in_order:
        return Spread.NONE if is_inner_nearer else Spread.OUTER
    if min(outer[0], inner[0]) < WIDTH // 4:
        return Spread.INNER if inner[0] > outer[0] else Spread.OUTER
    return Spread.INNER if is_inner_nearer else Spread.OUTER


class _Nest(NamedTuple):
    shape: Shape
    over: tuple[int, ...]
    # For each operand that has strides; and which of them decides the order of the loops.
    strides: tuple[Shape, ...]
    guide: int
    parts: int
    spread: Spread | None
    in_order: bool


@lru_cache(8 * CACHED_PLANS)
def _plan(body: Body, kinds: tuple[Kind, ...], nest: _Nest) -> tuple[KernelLaunch, bool]:
    shape, over, strides, guide, parts, spread, in_order = nest
    loops = [(*loop, 0) for loop in zip(shape, *strides)]
    order = sorted(range(parts > 1, len(shape)), key=lambda dim: (abs(strides[guide][dim]) or math.inf, -dim))
    single = [(1, *[0] * (len(strides) + 1))]
    outer = merge_loops(loops[dim] for dim in order if dim not in over) or single
    inner = merge_loops(loops[dim] for dim in order if dim in over) or single
    outer = [*outer, (*loops[0][:-1], 1)] if parts > 1 else outer
    outer_rows, inner_rows = (math.prod(loop[0] for loop in each[1:]) for each in (outer, inner))
    shares: Shape
    if inner_rows >= parts:
        shares = ceil_div(inner_rows, parts), ceil_div(inner_rows, parts), 0, inner[0][0]
    else:
        shares = 0, inner_rows, *[ceil_div(inner[0][0], parts * WIDTH) * WIDTH] * 2

    spread = spread or _choose_spread(outer[0], inner[0], guide, in_order)
    program, lanes = _generate(body, kinds, spread), runtime().lanes
    positions = outer_rows * outer[0][0]
    if lanes == 1:
        groups = min(groups_for(positions * inner_rows * inner[0][0] // parts * program.cost), positions)
    else:
        groups = groups_for(positions * (lanes if spread is Spread.INNER else 1))
    header = len(outer), outer_rows, len(inner), inner_rows, *shares
    plan = [*header, *(number for loop in (*outer, *inner) for number in loop)]
    return KernelLaunch(program.kernel, plan, groups, program.call_format), program.has_checks


def run(
    body: Body,
    shape: Sequence[int],
    *operands: Any,
    over: Sequence[int] = (),
    parts: int = 1,
    spread: Spread | None = None,
    in_order: bool = False,
    failure: Failure | None = None,
) -> None:
    """Runs `body` at each position of `shape`, apart from the dimensions `over`, which `Loops.inner` goes through.

    Tensors are broadcast to `shape`. An operand that is no tensor, `Strided`, `Position` or `Number` is a constant of
    the kernel. With `parts`, the first dimension has that size, and each position along it gets a share of the inner
    positions. `in_order` keeps those in order, as a scan needs. `failure` makes the error if the body's check fails.
    """
    shape = tuple(shape)
    if any(size == 0 for dim, size in enumerate(shape) if dim not in over):
        return
    tensors, scalars, strides = [], [], list[Shape]()
    guide, most = 0, -1
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            operand = Strided(operand, _broadcast_strides(layout_of(operand), shape))
        if isinstance(operand, Strided):
            # The first of the tensors that vary along most dimensions.
            if (varying := sum(map(bool, operand.strides))) > most:
                guide, most = len(strides), varying
            tensors.append(operand.tensor)
        if isinstance(operand, Strided | Position):
            strides.append(tuple(operand.strides))
        elif isinstance(operand, Number):
            scalars.append(operand.packed())
    nest = _Nest(shape, tuple(over), tuple(strides), guide, parts, spread, in_order)
    launch, has_checks = _plan(body, tuple(map(kind_of, operands)), nest)
    launch.start(tensors, scalars, [failure] if has_checks and failure else ())


_broadcast_strides = lru_cache(8 * CACHED_PLANS)(Layout.broadcast_strides)


def _store_formula(loops: Loops, out: Operand, formula: Callable[..., Value], *operands: Any) -> None:
    out.store(formula(*map(loaded, operands)))


def evaluate(
    out: torch.Tensor, formula: Callable[..., Value], *operands: Any, failure: Failure | None = None
) -> torch.Tensor:
    """Sets each element of `out` to the formula of the operands' values. Kernels are kept by formula, so use no lambda
    that is made anew for each call."""
    run(_store_formula, out.shape, out, formula, *operands, spread=Spread.OUTER, failure=failure)
    return out
