"""The ocl device's kernels beside ATen's, through ordinary torch calls. Run it alone on the machine.

python benchmarks/ocl.py [WORD]...    runs only the rows whose group or name has one of the words
"""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# If ATen paid for page faults, the pool alone would make ocl look several times better. glibc reads these at start.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
if not os.environ.items() >= WARM_ALLOCATOR.items():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WARM_ALLOCATOR)

import torch  # noqa: E402

import torchparity.ocl  # noqa: E402, F401

os.environ["TORCHPARITY_OCL_FALLBACK"] = "error"
aten = torch.ops.aten
K, M = 1024, 1024 * 1024


class Row(NamedTuple):
    name: str
    function: Callable[..., Any]
    make: Callable[[], tuple[Any, ...]]
    # For a row that is like a copy, the bytes that it must read and write.
    traffic: int = 0


def data(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Whole numbers, so that sums are exact in any order."""
    pattern = torch.randint(-8, 8, (M + 3,)).to(dtype)
    return pattern.repeat(-(-math.prod(shape) // len(pattern)))[: math.prod(shape)].view(shape)


def index(count: int, bound: int) -> torch.Tensor:
    return torch.randint(bound, (count,))


def skewed(count: int, bound: int) -> torch.Tensor:
    """Zipf's law, as with words."""
    return (bound ** torch.rand(count) - 1).long()


def mask(*shape: int, share: float = 0.5) -> torch.Tensor:
    return torch.rand(shape) < share


def select(dim: int) -> Callable[..., Any]:
    return lambda x, i: x.index_select(dim, i)


def accumulate(x, i, values):
    return x.index_put_((i,), values, accumulate=True)


def add_rows(x, i, rows):
    return x.index_add_(0, i, rows)


def embedding_backward(gradient, i):
    return aten.embedding_dense_backward(gradient, i, 100_000, -1, False)


def loss_backward(gradient, x, target, total):
    return aten.nll_loss_backward(gradient, x, target, None, 1, -100, total)


def masked_rows(label: str, x: Callable[[], torch.Tensor], share: float = 0.5) -> Iterator[Row]:
    def both() -> tuple[torch.Tensor, torch.Tensor]:
        return (tensor := x()), mask(*tensor.shape, share=share)

    yield Row(f"masked_fill_, {label}", lambda x, m: x.masked_fill_(m, 3), both)
    yield Row(f"masked_select, {label}", torch.masked_select, both)
    yield Row(f"masked_scatter_, {label}", torch.Tensor.masked_scatter_, lambda: (*both(), x().flatten()))
    yield Row(f"nonzero, {label}", torch.nonzero, lambda: (torch.Tensor.mul_(*both()),))


def workloads(width: int, long_width: int, spare: int) -> Iterator[Row]:
    """Rows of `width` or `long_width` elements. `spare` moves each count off its power of two."""
    many, rows, lines, flat, pairs = (
        64 * M // width + spare,
        256 * K + spare,
        16 * K + spare,
        16 * M + spare,
        4 * M + spare,
    )
    table, matrix = 8 * many * width, 4 * lines * long_width

    def sums() -> tuple[Any, ...]:
        return data(rows, width), index(rows, 100_000)

    def loss() -> tuple[Any, ...]:
        return torch.tensor(1.0), data(lines, long_width), index(lines, long_width), torch.tensor(16.0 * K)

    yield Row(f"index_select, rows of {width}", select(0), lambda: (data(many, width), index(many, many)), table)
    yield Row("index_select, last dimension", select(1), lambda: (data(many, width), index(width, width)), table)
    yield Row("x[index], 4M of 4M", lambda x, i: x[i], lambda: (data(pairs), index(pairs, pairs)))
    yield Row("index_put_, 4M into 100k", accumulate, lambda: (data(100_000), index(pairs, 100_000), data(pairs)))
    yield Row("index_add_, 256k rows", add_rows, lambda: (data(100_000, width), *reversed(sums())))
    yield Row("embedding_dense_backward", embedding_backward, sums)
    yield from list(masked_rows("16M", lambda: data(flat)))[:3]
    yield Row("nonzero, 16M", torch.nonzero, lambda: (mask(flat),))
    yield Row(f"flip, 16k x {long_width}", lambda x: x.flip(1), lambda: (data(lines, long_width),), 2 * matrix)
    yield Row(f"max.dim, 16k x {long_width}", lambda x: x.max(1), lambda: (torch.randn(lines, long_width),), matrix)
    yield Row(f"nll_loss_backward, 16k x {long_width}", loss_backward, loss, matrix)


def others() -> Iterator[Row]:
    n, rows = 64 * K, 128 * K
    yield Row("index_select, transposed", select(0), lambda: (data(64, n).t(), index(n, n)))
    yield Row("index_select, stepped", select(0), lambda: (data(rows, 128)[:, ::2], index(rows, rows)))
    yield Row("x[index], stepped", lambda x, i: x[i], lambda: (data(4 * M)[::2], index(2 * M, 2 * M)))
    yield Row("index_add_, transposed", add_rows, lambda: (data(n, 64), index(n, n), data(64, n).t()))
    yield Row("flip, transposed", lambda x: x.flip(1), lambda: (data(4 * K, K).t(),))
    yield Row("max.dim, stepped", lambda x: x.max(1), lambda: (torch.randn(4 * K, 2 * K)[:, ::2],))
    yield from masked_rows("transposed", lambda: data(2 * K, 2 * K).t())
    for dtype in (torch.uint8, torch.float16, torch.int64, torch.complex128):
        name, length = str(dtype).removeprefix("torch."), 32 * M // dtype.itemsize // 64

        def table(dtype: torch.dtype = dtype, length: int = length) -> torch.Tensor:
            return data(length, 64, dtype=dtype)

        def indexed(table: Callable[[], torch.Tensor] = table, length: int = length) -> tuple[Any, ...]:
            return table(), index(length, length)

        yield Row(f"index_select, {name}", select(0), indexed, 64 * M)
        yield Row(f"index_add_, {name}", add_rows, lambda table=table, indexed=indexed: (*indexed(), table()))
        yield Row(f"flip, {name}", lambda x: x.flip(1), lambda table=table: (table(),), 64 * M)
        yield Row(
            f"masked_select, {name}", torch.masked_select, lambda t=table, n=length: (t()[: n // 4], mask(n // 4, 64))
        )
        if not dtype.is_complex:
            yield Row(f"max.dim, {name}", lambda x: x.max(1), lambda table=table: (table(),))
    yield from masked_rows("1% true", lambda: data(4 * M), 0.01)
    yield from masked_rows("99% true", lambda: data(4 * M), 0.99)
    yield Row("index_select, skewed", select(0), lambda: (data(rows, 64), skewed(rows, rows)))
    yield Row("index_put_, skewed", accumulate, lambda: (data(100_000), skewed(M, 100_000), data(M)))
    yield Row("index_add_, skewed", add_rows, lambda: (data(100_000, 64), skewed(rows, 100_000), data(rows, 64)))
    yield Row("embedding_dense_backward, skewed", embedding_backward, lambda: (data(rows, 64), skewed(rows, 100_000)))
    yield Row("max.dim, outer dimension", lambda x: x.max(0), lambda: (torch.randn(4 * K, K),))
    yield Row("flip, outer dimension", lambda x: x.flip(0), lambda: (data(16 * K, K),), 128 * M)
    yield Row("x[i, j]", lambda x, i, j: x[i, j], lambda: (data(K, K), index(M, K), index(M, K)))
    yield Row(
        "index_copy_", lambda x, i, y: x.index_copy_(0, i, y), lambda: (data(n, 64), torch.randperm(n), data(n, 64))
    )
    yield Row("constant_pad_nd", lambda x: aten.constant_pad_nd(x, [1, 2, 3, 4]), lambda: (data(8 * K, K),), 64 * M)
    yield Row("cast to bfloat16", lambda x: x.bfloat16(), lambda: (data(16 * M),), 96 * M)
    yield Row("transposing copy", lambda x: x.contiguous(), lambda: (data(2 * K, 2 * K).t(),))


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, which `.to()` doesn't always keep."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="ocl").copy_(tensor)


def seconds(function: Callable[..., Any], arguments: tuple[Any, ...], calls: int = 1, rounds: int = 5) -> float:
    """The best round. Each call waits for the device."""
    wait = torch.ocl.synchronize if arguments[0].device.type == "ocl" else lambda: None
    time.sleep(0.03)  # the other side's idle threads spin for a while
    best = math.inf
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
            wait()
        best = min(best, (time.perf_counter() - start) / calls)
    return best


def measure(row: Row, bandwidth: float) -> float:
    host = row.make()
    device = tuple(map(on_device, host))
    results = (row.function(*arguments) for arguments in (host, device))
    for expected, actual in zip(*(result if isinstance(result, tuple) else (result,) for result in results)):
        if not torch.equal(actual.cpu(), expected):
            raise SystemExit(f"{row.name}: the results differ")
    del expected, actual
    theirs, ours = seconds(row.function, host), seconds(row.function, device)
    share = f"{row.traffic / ours / bandwidth:5.0%} of bandwidth" if row.traffic else ""
    print(f"  {row.name:36} {theirs * 1e3:7.2f} ms {ours * 1e3:7.2f} ms {theirs / ours:6.2f}x  {share}", flush=True)
    torch.ocl.empty_cache()
    return theirs / ours


def copy_bandwidth() -> float:
    """Bytes read and written a second by the faster of the two sides' plain copies of 256 MB."""
    host = data(64 * M), data(64 * M)
    return 512 * M / min(seconds(torch.Tensor.copy_, pair) for pair in (host, tuple(map(on_device, host))))


def tiny_calls() -> None:
    x, rows, i, m = map(on_device, (data(8, 8), data(8, 8), index(8, 8), mask(8, 8)))
    calls = {
        "add_": lambda x: x.add_(rows),
        "add": lambda x: x + rows,
        "mm": lambda x: x @ rows,
        "index_select": lambda x: x.index_select(0, i),
        "x[index]": lambda x: x[i],
        "index_add_": lambda x: x.index_add_(0, i, rows),
        "masked_fill_": lambda x: x.masked_fill_(m, 1),
        "flip": lambda x: x.flip(0),
        "max.dim (two results)": lambda x: x.max(1),
        "masked_select (two kernels)": lambda x: x.masked_select(m),
    }
    print("A call on 8 x 8 elements, with the wait for it")
    for name, function in calls.items():
        print(f"  {name:36} {seconds(function, (x,), calls=500) * 1e6:7.1f} us")


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    device = torch.ocl.get_device_properties()
    if device.kind == "cpu":
        torch.set_num_threads(device.compute_units)
    bandwidth = copy_bandwidth()
    print(
        f"{device.name} ({device.platform}), {torch.get_num_threads()} threads; a copy moves {bandwidth / 1e9:.0f} GB/s"
    )
    words = sys.argv[1:] or [""]
    for group, rows in (
        ("odd sizes", workloads(72, 1001, 3)),
        ("round sizes", workloads(64, K, 0)),
        ("others", others()),
    ):
        if chosen := [row for row in rows if any(word in f"{group} {row.name}" for word in words)]:
            print(f"{group.capitalize():38}    ATen        ocl")
            ratios = [measure(row, bandwidth) for row in chosen]
            print(f"  geometric mean {math.prod(ratios) ** (1 / len(ratios)):.2f}x, lowest {min(ratios):.2f}x")
    if any(word in "tiny" for word in words):
        tiny_calls()


if __name__ == "__main__":
    main()
