"""A generated kernel: its loops, loads, stores and reductions, in the device's schedule. See `kernels/generated.cl`."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.ocl.codegen.expressions import WIDTH, Code, Line, Value, bits_type, c_type, unsigned_dtype
from torchparity.ocl.codegen.folds import Fold, State

KERNEL_NAME = "generated"
# A vector's halves swapped, then its quarters, and so on. After all four, each lane has met every other.
_BUTTERFLY = "s89abcdef01234567", "s45670123cdef89ab", "s23016745ab89efcd", "s1032547698badcfe"
_STATEMENTS_PER_MOVE = 40
_SCALAR_FORMATS = {"float": "f4x", "double": "d"}


class Spread(enum.Enum):
    """Which columns are computed side by side."""

    OUTER = enum.auto()
    INNER = enum.auto()
    # A CPU uses no vectors, and a GPU spreads the outer ones.
    NONE = enum.auto()


@dataclass(eq=False)
class Pointer:
    name: str
    dtype: torch.dtype
    stores: int = 0


@dataclass(frozen=True)
class Address:
    """The offset of the first lane, and the step to the next. If `start` is a vector, it holds every lane's."""

    start: Value
    step: Value | int = 0


class Kernel(Code):
    def __init__(self, lanes: int, spread: Spread, has_tail: bool = True) -> None:
        """`has_tail` is false if the spread columns are known to be a multiple of the vectors' width."""
        super().__init__(is_for_cpu=lanes == 1)
        self.lanes, self.spread, self._has_tail = lanes, spread, has_tail
        self.is_inner = self.has_updates = False
        # The C types of the scalar parameters, and what each check looks for, as its caller described it.
        self.scalar_types: list[str] = []
        self.checks: list[Any] = []
        self._mask: Value | None = None
        self._local_arrays: list[str] = []
        self._accumulators: list[str] = []
        self._after_loop: list[Callable[[], None]] = []

    @property
    def has_vectors(self) -> bool:
        """Whether the statement that comes next is on a vector of columns."""
        return self.lanes == 1 and (self.spread is Spread.OUTER or (self.spread is Spread.INNER and self.is_inner))

    @property
    def _shares_positions(self) -> bool:
        return self.lanes > 1 and self.spread is Spread.INNER

    @property
    def cost(self) -> int:
        """Roughly how many elements could be moved in the time that a position takes."""
        return 1 + self.variable_count // _STATEMENTS_PER_MOVE

    def index(self, text: str) -> Value:
        return Value(self, text, torch.int64)

    def scalar(self, dtype: torch.dtype) -> Value:
        """A new parameter. Any integer or boolean travels as an int64."""
        carrier = dtype if dtype.is_floating_point else torch.int64
        self.scalar_types.append(c_type(carrier))
        self.uses_float64 |= dtype == torch.float64
        return Value(self, f"call.scalar{len(self.scalar_types) - 1}", carrier).to(dtype)

    def _count_lanes(self, remaining: str) -> None:
        self.write(f"const int count = {f'min({remaining}, {WIDTH}L)' if self._has_tail else WIDTH};")

    @contextmanager
    def outer_loop(self, rows: Value, columns: Value, at_each_row: str = "") -> Iterator[None]:
        """Defines `outer_row` and `outer_column`, from `group` and `groups`."""
        step = WIDTH if self.has_vectors else 1
        with self.block(f"FOR_EACH_OUTER_ROW({rows}, {columns}, {self.lanes if self._shares_positions else step})"):
            self.write(at_each_row)
            with self.block(f"for (long outer_column = first; outer_column < last; outer_column += {step})"):
                if self.has_vectors:
                    self._count_lanes("last - outer_column")
                yield

    @contextmanager
    def inner_loop(
        self, rows: tuple[Value, Value], columns: tuple[Value, Value], at_each_row: str = ""
    ) -> Iterator[None]:
        """Defines `inner_row` and `inner_column`, each from a start to an end."""
        start, indent = len(self.lines), "    " * self._depth
        is_spread = self.spread is Spread.INNER
        step = 1 if not is_spread else WIDTH if self.lanes == 1 else self.lanes
        first = f"{columns[0]} + get_local_id(0)" if self._shares_positions else columns[0]
        with self.block(f"for (long inner_row = {rows[0]}; inner_row < {rows[1]}; inner_row++)"):
            self.write(at_each_row)
            with self.block(f"for (long inner_column = {first}; inner_column < {columns[1]}; inner_column += {step})"):
                self.is_inner = True
                if is_spread and self.has_vectors:
                    self._count_lanes(f"{columns[1]} - inner_column")
                yield
                self.is_inner = False
        self.lines[start:start] = [Line(indent + declaration) for declaration in self._accumulators]
        actions, self._accumulators, self._after_loop = self._after_loop, [], []
        for action in actions:
            action()

    def after_loop(self, action: Callable[[], None]) -> None:
        self._after_loop.append(action)

    @contextmanager
    def masked(self, mask: Value) -> Iterator[None]:
        """Where `mask` is false, stores and checks are left out, and loads give anything."""
        before, self._mask = self._mask, mask if self._mask is None else self._mask & mask
        yield
        self._mask = before

    def _lane_numbers(self, dtype: torch.dtype) -> Value:
        return self.define(f"({c_type(dtype)}{WIDTH})LANE_NUMBERS", dtype, True)

    def _in_use(self) -> Value:
        """The lanes that are neither masked nor past the end of the row."""
        mask = self.constant(True, torch.bool) if self._mask is None else self._mask
        if self.has_vectors and self._has_tail:
            return mask & (self._lane_numbers(torch.int32) < Value(self, "count", torch.int32))
        return mask

    def _steps(self, address: Address) -> bool:
        return self.has_vectors and address.step != 0

    def offsets(self, address: Address) -> Value:
        if not self._steps(address):
            return address.start
        return address.start + self._lane_numbers(address.start.dtype) * address.step

    def load(self, pointer: Pointer, address: Address) -> Value:
        name, bits, mask = pointer.name, bits_type(pointer.dtype), self._mask
        is_vector = address.start.is_vector or self._steps(address)
        if not is_vector:
            text = f"{name}[{address.start}]"
            if mask is not None:
                text = f"{f'any({self._in_use()})' if mask.is_vector else mask} ? {text} : 0"
        elif not address.start.is_vector and (mask is None or not mask.is_vector):
            text = f"load_{bits}({name} + {address.start}, {address.step}, count)"
            text = text if mask is None else f"{mask} ? {text} : ({bits}{WIDTH})0"
        else:
            in_use = self._in_use().broadcast()
            text = f"({bits}{WIDTH})GATHER({name}, {in_use.select(self.offsets(address), 0)})"
            if not address.start.is_vector and address.step == 1:
                whole = f"all({in_use}) ? vload16(0, {name} + {address.start})"
                text = f"{whole} : !any({in_use}) ? ({bits}{WIDTH})0 : {text}"
        return self.define(text, unsigned_dtype(pointer.dtype), is_vector, pointer.stores).from_bits(pointer.dtype)

    @contextmanager
    def _each_lane(self, where: Value, *values: Value) -> Iterator[list[Value]]:
        """A block that runs for each lane in which `where` holds, in order, with that lane of each value."""
        with ExitStack() as blocks:
            if self._shares_positions and not self.is_inner:
                # Every work-item of the group has these values, and may still be reading what is about to be written.
                self.write("barrier(CLK_GLOBAL_MEM_FENCE);")
                blocks.enter_context(self.block("if (get_local_id(0) == 0)"))
            lanes = [where, *values]
            if self.has_vectors:
                blocks.enter_context(self.block(f"if ({f'any({where})' if where.is_vector else where})"))
                for number, value in enumerate(lanes):
                    if value.is_vector:
                        self.write(f"{c_type(value.dtype)} lanes{number}[{WIDTH}];")
                        self.write(f"vstore16({value}, 0, lanes{number});")
                        lanes[number] = Value(self, f"lanes{number}[lane]", value.dtype)
                blocks.enter_context(self.block("for (int lane = 0; lane < count; lane++)"))
            blocks.enter_context(self.block(f"if ({lanes[0]})"))
            yield lanes[1:]

    def store(self, pointer: Pointer, address: Address, value: Value) -> None:
        pointer.stores += 1
        bits = value.to_bits(pointer.dtype)
        if self.has_vectors and self._mask is None and not address.start.is_vector:
            place = f"{pointer.name} + {address.start}, {address.step}"
            self.write(f"store_{bits_type(pointer.dtype)}({place}, count, {bits.broadcast()});")
            return
        with self._each_lane(self._in_use(), self.offsets(address), bits) as (offset, element):
            self.write(f"{pointer.name}[{offset}] = {element};")

    def update(self, pointer: Pointer, address: Address, fold: Fold, value: Value) -> None:
        """Combines a value into memory. That is atomic on a GPU; on a CPU, work-groups must not share an element."""
        self.has_updates = True
        if self.has_vectors and not address.start.is_vector and address.step == 1:
            self.store(pointer, address, *fold.combine((self.load(pointer, address),), (value,)))
            return
        pointer.stores += 1
        with self._each_lane(self._in_use(), self.offsets(address), value) as (offset, term):
            bits, place = bits_type(pointer.dtype), f"{pointer.name} + {offset}"
            self.write(f"{bits} seen, found = *({place});")
            with self.block("do", "} while (found != seen);"):
                self.write("seen = found;")
                old = Value(self, "seen", unsigned_dtype(pointer.dtype)).from_bits(pointer.dtype)
                new = fold.combine((old,), (term,))[0].to_bits(pointer.dtype)
                atomic = f"found = exchange_{bits}({place}, seen, {new});"
                self.write(f"*({place}) = {new};" if self.lanes == 1 else atomic)

    def check(self, holds: Value, description: Any, shown: Value) -> None:
        """Where it doesn't hold, the kernel reports this check and `shown`, and goes on."""
        self.checks.append(description)
        with self._each_lane(self._in_use() & ~holds, shown.to(torch.int64)) as (number,):
            self.write(f"status[0] = {len(self.checks)}, status[1] = {number};")

    def scan(self, fold: Fold, *values: Value) -> State:
        """The fold of the inner positions so far. That is all of them only if they are not spread."""
        identity = fold.identity(*(value.dtype for value in values))
        state = tuple(self.new_variable(value.dtype, self.has_vectors) for value in values)
        for variable, start in zip(state, identity):
            self._accumulators.append(f"{variable.type} {variable} = {self.constant(start, variable.dtype)};")
        combined = fold.combine(state, values)
        if self.spread is Spread.INNER and self.has_vectors and self._has_tail:
            combined = tuple(self._in_use().select(new, old) for new, old in zip(combined, state))
        self._assign(state, combined)
        return combined

    def _assign(self, variables: State, values: State) -> None:
        for variable, value in zip(variables, values):
            self.write(f"{variable} = {value};")

    def reduce(self, fold: Fold, *values: Value) -> State:
        """The fold of all inner positions. It can be used once the loop has ended."""
        first = self.variable_count + 1
        self.scan(fold, *values)
        state = tuple(Value(self, f"v{first + n}", value.dtype, self.has_vectors) for n, value in enumerate(values))
        is_vector = self.has_vectors and self.spread is Spread.OUTER
        results = tuple(self.new_variable(value.dtype, is_vector) for value in values)

        def finish() -> None:
            total = state
            if self.spread is Spread.INNER:
                total = self._across_lanes(fold, state) if self.lanes == 1 else self._across_work_items(fold, state)
            for result, value in zip(results, total):
                self.write(f"{result.type} {result} = {value};")

        self.after_loop(finish)
        return results

    def _across_lanes(self, fold: Fold, state: State) -> State:
        for order in _BUTTERFLY:
            state = fold.combine(state, tuple(value.derive(f"{value}.{order}", value.dtype) for value in state))
        return tuple(Value(self, f"{value}.s0", value.dtype) for value in state)

    def _across_work_items(self, fold: Fold, state: State) -> State:
        def shared(place: str) -> State:
            return tuple(Value(self, f"{value}_shared[{place}]", value.dtype) for value in state)

        self._local_arrays += [f"local {value.type} {value}_shared[LANES];" for value in state]
        self.write("barrier(CLK_LOCAL_MEM_FENCE);")  # the last position's result may not have been read yet
        self._assign(shared("get_local_id(0)"), state)
        with self.block("for (int gap = LANES / 2; gap; gap /= 2)"):
            self.write("barrier(CLK_LOCAL_MEM_FENCE);")
            with self.block("if (get_local_id(0) < gap)"):
                ours = shared("get_local_id(0)")
                self._assign(ours, fold.combine(ours, shared("get_local_id(0) + gap")))
        self.write("barrier(CLK_LOCAL_MEM_FENCE);")
        return shared("0")

    def call_format(self, tensors: int) -> str:
        return f"{tensors}q" + "".join(_SCALAR_FORMATS.get(name, "q") for name in self.scalar_types)

    def source(self, pointers: Sequence[Pointer], is_left_out: Callable[[str], bool] = lambda tag: False) -> str:
        scalars = (f"{name} scalar{n} __attribute__((aligned(8)));" for n, name in enumerate(self.scalar_types))
        parameters = "".join(f", global {bits_type(pointer.dtype)} *{pointer.name}" for pointer in pointers)
        body = [
            *self._local_arrays,
            *(f"{pointer.name} += call.offsets[{number}];" for number, pointer in enumerate(pointers)),
            "long group = get_group_id(0), groups = get_num_groups(0);",
            *(text for text, tag in self.lines if text.strip() and not (tag and is_left_out(tag))),
        ]
        lines = [
            '#include "generated.cl"',
            *(['#include "dtypes.cl"'] if self.uses_narrow_floats or self.uses_float64 else []),
            f"typedef struct {{ {' '.join([f'long offsets[{len(pointers)}];', *scalars])} }} Call;",
            f"KERNEL {KERNEL_NAME}(global const long *plan, Call call, global long *status{parameters}) {{",
            *(f"    {line}" for line in body),
        ]
        return "\n".join(lines) + "\n}\n"
