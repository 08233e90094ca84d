"""One fused group of Inductor's nodes as a kernel: its loops, and its buffers as arguments."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, Self

import sympy
import torch
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.utils import sympy_subs
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from torchparity.ocl.codegen.expressions import WIDTH, Value
from torchparity.ocl.codegen.folds import FOLDS
from torchparity.ocl.codegen.kernel import Kernel, Pointer, Spread
from torchparity.ocl.dtypes import computed_in, has_float64
from torchparity.ocl.inductor.indices import Indices
from torchparity.ocl.inductor.operations import Operations
from torchparity.ocl.runtime import runtime


class _Axis:
    """Inductor's flat index of the outer or the inner positions, as rows of columns.

    A row is as long as it can be while every loop variable is either constant along it or counts it, so that addresses
    are linear in the column, and no division is left in the innermost loop.
    """

    def __init__(self, name: str, size: sympy.Expr, entries: Sequence[Any]) -> None:
        sizes = V.graph.sizevars
        self.name, self.size = name, size
        self.row, self.column = (
            sympy.Symbol(f"{name}_{part}", integer=True, nonnegative=True) for part in ("row", "column")
        )
        bounds = [bound for entry in entries for bound in (entry.divisor, entry.divisor * entry.length) if bound != 1]
        self.columns = reduce(sympy.gcd, bounds, size) if size != 0 else sympy.S.One
        if not all(sizes.statically_known_multiple_of(bound, self.columns) for bound in (size, *bounds)):
            self.columns = sympy.S.One
        self.rows = FloorDiv(size, self.columns)
        self.substitutions = {entry.symbol(): self._variable(entry.divisor, entry.length) for entry in entries}

    def _variable(self, divisor: sympy.Expr, length: sympy.Expr) -> sympy.Expr:
        if length == 1:
            return sympy.S.Zero
        if divisor == 1 and self.columns != 1:
            return self._of_row(sympy.S.One, FloorDiv(length, self.columns)) * self.columns + self.column
        return self._of_row(FloorDiv(divisor, self.columns), length)

    def _of_row(self, divisor: sympy.Expr, length: sympy.Expr) -> sympy.Expr:
        is_outermost = V.graph.sizevars.statically_known_equals(divisor * length, self.rows)
        return (
            FloorDiv(self.row, divisor) if is_outermost and length != 1 else ModularIndexing(self.row, divisor, length)
        )

    def merit(self, indices: Sequence[sympy.Expr]) -> float:
        """How well its columns suit being spread: the share of lanes in use, over the cost of the accesses."""
        moving = [index for index in indices if index.has(self.column)]
        gathers = sum(sympy.expand(index, deep=False).coeff(self.column) != 1 for index in moving)
        return float(min(V.graph.sizevars.optimization_hint(self.columns), WIDTH) / (len(indices) + 8 * gathers + 1))


class FusedKernel(SIMDKernel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.passes = 0
        self._loops, self._pass = ExitStack(), ExitStack()
        self._pointers: dict[str, Pointer] = {}
        # What this kernel has stored, by buffer, so that it need not be loaded; and which are of the current pass.
        self._stored: dict[str, Value] = {}
        self._stored_in_pass: set[str] = set()
        self._host_scalars: dict[str, Value] = {}
        self._is_generating = False

    def __enter__(self) -> Self:
        self.exit_stack.__enter__()
        self.exit_stack.enter_context(V.set_ops_handler(Operations(self)))
        self.exit_stack.enter_context(V.set_kernel_handler(self))
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self._end_pass()
            self._loops.close()
        super().__exit__(*error)

    def finalize_indexing(self, indices: Sequence[sympy.Expr]) -> None:
        """Inductor calls this with every index, before any operation."""
        used = {symbol for index in indices for symbol in index.free_symbols}
        entries: list[Any] = [entry for symbol, entry in self.range_tree_nodes.items() if symbol in used]
        self._outer = _Axis("outer", self.features.numel, [entry for entry in entries if not entry.is_reduction])
        self._inner = _Axis("inner", self.features.reduction_numel, [entry for entry in entries if entry.is_reduction])
        accesses = list(map(self.in_loop_symbols, indices))
        is_inner = self.features.is_reduction() and self._inner.merit(accesses) >= self._outer.merit(accesses)
        spread = self._inner if is_inner else self._outer
        has_tail = not V.graph.sizevars.statically_known_multiple_of(spread.columns, WIDTH)
        self.code = Kernel(runtime().lanes, Spread.INNER if is_inner else Spread.OUTER, has_tail)
        real = torch.float64 if has_float64() else torch.float32
        self.indices = Indices(self.code, real, spread.column, self.get_index_dtype_as_torch_dtype())
        for axis in (self._outer, self._inner):
            self.indices.symbols |= {symbol: self.code.index(symbol.name) for symbol in (axis.row, axis.column)}
        rows, columns = map(self.indices.value, (self._outer.rows, self._outer.columns))
        self._loops.enter_context(self.code.outer_loop(rows, columns))
        self._is_generating = True

    def in_loop_symbols(self, index: sympy.Expr) -> sympy.Expr:
        index = sympy_subs(sympy.sympify(index), V.graph.sizevars.inv_precomputed_replacements)
        return index.xreplace(self._outer.substitutions | self._inner.substitutions)

    def inner_position(self) -> Value:
        return self.indices.value(self._inner.row * self._inner.columns + self._inner.column).to(torch.int64)

    def split_and_set_ranges(self, lengths: Any) -> Any:
        """Inductor calls this before each node."""
        if self._is_generating and self.inside_reduction and not self.code.is_inner:
            zero, rows, columns = map(self.indices.value, (0, self._inner.rows, self._inner.columns))
            self._pass.enter_context(self.code.inner_loop((zero, rows), (zero, columns)))
            self.passes += 1
        return super().split_and_set_ranges(lengths)

    def _end_pass(self) -> None:
        for name in self._stored_in_pass:
            del self._stored[name]
        self._stored_in_pass.clear()
        self._pass.close()

    @contextmanager
    def disable_reduction(self) -> Iterator[None]:
        self._end_pass()
        before, self.inside_reduction = self.inside_reduction, False
        yield
        self.inside_reduction = before

    def _pointer(self, parameter: str, name: str) -> Pointer:
        return self._pointers.setdefault(parameter, Pointer(parameter, V.graph.get_dtype(name)))

    def read(self, name: str, index: sympy.Expr) -> Value:
        is_indirect = any(symbol.name.startswith("tmp") for symbol in index.free_symbols)
        if name in self._stored and not is_indirect:
            return self._stored[name]
        buffer = V.graph.try_get_buffer(name)
        if (
            buffer is not None and buffer.get_device_or_error().type == "cpu"
        ):  # one element, such as an optimiser's step
            dtype = computed_in(V.graph.get_dtype(name))
            if name not in self._host_scalars:
                self.indices.sizes.append(f"{V.graph.scheduler.mutation_real_name.get(name, name)}.item()")
                self._host_scalars[name] = self.code.scalar(dtype if dtype.is_floating_point else torch.int64)
            return self._host_scalars[name].to(dtype)
        if name in self.store_buffer_names:
            self.must_keep_buffers.add(name)
        return self.code.load(
            self._pointer(self.args.input(name), name), self.indices.address(self.in_loop_symbols(index))
        )

    def write(self, name: str, index: sympy.Expr, value: Value, is_added: bool = False) -> None:
        self.store_buffer_names.add(name)
        value = value.to(computed_in(V.graph.get_dtype(name)))
        if not is_added:
            names = [name, *V.graph.scheduler.name_to_buf[name].get_mutations()]
            self._stored |= dict.fromkeys(names, value)
            self._stored_in_pass.update(names if self.code.is_inner else ())
        if name in V.graph.removed_buffers:
            return
        pointer, address = (
            self._pointer(self.args.output(name), name),
            self.indices.address(self.in_loop_symbols(index)),
        )
        with self.code.tagged(name):
            if is_added:
                self.code.update(pointer, address, FOLDS["sum"], value)
            else:
                self.code.store(pointer, address, value)

    def _arguments(self) -> list[tuple[Pointer, str]]:
        parameters, buffers, *_ = self.args.python_argdefs()
        return [(self._pointers[parameter.name], buffer) for parameter, buffer in zip(parameters, buffers)]

    def codegen_kernel(self, name: str | None = None) -> str:
        """The Python expression that makes the kernel."""
        removed = V.graph.removed_buffers | V.graph.inplaced_to_remove | self.removed_buffers | self.inplaced_to_remove
        pointers = [pointer for pointer, _ in self._arguments()]
        source = self.code.source(pointers, removed.__contains__)
        return f"CompiledKernel('''\n{source}''', {self.code.call_format(len(pointers))!r}, {self.code.checks!r})"

    def call_kernel(self, name: str, node: Any = None, deallocate_ws: bool = True) -> None:
        wrapper, code = V.graph.wrapper_code, self.code
        positions, length = self._outer.size, self._inner.size
        if code.lanes > 1:
            work = positions * (code.lanes if code.spread is Spread.INNER else 1)
        else:  # a CPU adds into memory quicker on one core than atomically on several
            work = 0 if code.has_updates else positions * length * code.cost
        numbers = [x if isinstance(x, str) else wrapper.codegen_python_sizevar(x) for x in self.indices.sizes]
        sizes = ", ".join(wrapper.codegen_python_sizevar(sympy.sympify(size)) for size in (positions, work))
        buffers = ", ".join(buffer for _, buffer in self._arguments())
        wrapper.writeline(f"{name}({sizes}, [{buffers}], [{', '.join(numbers)}])")
