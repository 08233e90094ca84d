"""Device memory of two kinds, and the caching allocator."""

import ctypes
import mmap
import threading
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from torchparity.ocl.devices import opencl
from torchparity.ocl.layout import ceil_div

_HUGE_PAGE = 2 << 20
_SMALLEST = 512
# From this size on, a tensor may get a free block of a larger class.
_SMALLEST_SHARED = 1 << 20
_RUN_IN_CALLERS_THREAD = 1 << 31


class Queue:
    """The one in-order command queue. Since it is in order, freed memory can be handed out again at once."""

    def __init__(self, device: Any) -> None:
        self.cl = opencl()
        self.context = self.cl.Context([device])
        self.commands = self.cl.CommandQueue(self.context)
        # A kernel's arguments and the status are shared between threads.
        self.lock = threading.RLock()
        self.is_busy = False
        # Waking a worker thread costs more than a small kernel does, so those run in the caller's if they can.
        is_offered = "cl_intel_exec_by_local_thread" in device.extensions
        self._immediate = self.cl.CommandQueue(self.context, properties=_RUN_IN_CALLERS_THREAD) if is_offered else None

    def launch(self, kernel: Any, items: tuple[int], group: tuple[int]) -> None:
        """Enqueues a kernel. The caller holds the lock."""
        if self._immediate and items == (1,):
            if self.is_busy:
                self.finish()
            self.cl.enqueue_nd_range_kernel(self._immediate, kernel, items, group)  # returns when it has run
        else:
            self.is_busy = True
            self.cl.enqueue_nd_range_kernel(self.commands, kernel, items, group)

    def finish(self) -> None:
        with self.lock:
            if self.is_busy:
                self.commands.finish()
                self.is_busy = False


class Block:
    """One allocation. `handle` is what a kernel takes, and `address` is what PyTorch sees."""

    handle: Any
    address: int
    size: int

    def open(self, start: int, length: int) -> tuple[int, Any]:
        """Wait for the device, and give the host a part: its address there, and a token for `close`."""
        raise NotImplementedError

    def close(self, token: Any) -> None:
        """Give that part back to the device."""


class SharedBlock(Block):
    """Fine-grained shared virtual memory, which the host reads and writes in place."""

    def __init__(self, queue: Queue, size: int) -> None:
        flags = queue.cl.svm_mem_flags
        self.handle = queue.cl.SVMAllocation(queue.context, size, 128, flags.READ_WRITE | flags.SVM_FINE_GRAIN_BUFFER)
        self.address, self.size, self._queue = self.handle.svm_ptr, size, queue
        if size >= 2 * _HUGE_PAGE:
            self._ask_for_huge_pages()

    def _ask_for_huge_pages(self) -> None:
        """With small pages, random indexing spends much of its time on translating addresses."""
        start = ceil_div(self.address, mmap.PAGESIZE) * mmap.PAGESIZE
        with suppress(AttributeError):  # only Linux has them
            length = ctypes.c_size_t(self.address + self.size - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)

    def open(self, start: int, length: int) -> tuple[int, Any]:
        self._queue.finish()
        return self.address + start, None


class BufferBlock(Block):
    """A plain OpenCL 1.2 buffer. Its address is made up, since PyTorch only compares those of a device."""

    _next_address = 1 << 56

    def __init__(self, queue: Queue, size: int) -> None:
        self.handle = queue.cl.Buffer(queue.context, queue.cl.mem_flags.READ_WRITE, size)
        # Drivers allocate at the first use, which would be too late to free the pool and try again.
        flags = queue.cl.mem_migration_flags.CONTENT_UNDEFINED
        with queue.lock:
            queue.cl.enqueue_migrate_mem_objects(queue.commands, [self.handle], flags)
            queue.is_busy = True
            self.address, self.size, self._queue = BufferBlock._next_address, size, queue
            BufferBlock._next_address += size + _SMALLEST

    def open(self, start: int, length: int) -> tuple[int, Any]:
        cl = self._queue.cl
        both = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(self._queue.commands, self.handle, both, start, (length,), np.uint8)
        return mapped.ctypes.data, mapped

    def close(self, token: Any) -> None:
        with self._queue.lock:
            token.base.release(self._queue.commands)
            self._queue.is_busy = True


class Lease:
    """A storage's hold on a block. The block returns to the pool with the last view of that storage."""

    __slots__ = ("__weakref__", "_pool", "block")

    def __init__(self, pool: "Pool", block: Block) -> None:
        self._pool, self.block = pool, block

    def __del__(self) -> None:
        self._pool.allocated -= self.block.size
        self._pool.free[self.block.size].append(self.block)


@lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """The size of the block for `nbytes`. There are eight to each power of two, so at most an eighth is wasted."""
    unit = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return ceil_div(nbytes, unit) * unit


class Pool:
    """The caching allocator. It keeps freed blocks, by size, for the next tensors."""

    def __init__(self, queue: Queue, kind: type[SharedBlock | BufferBlock], capacity: int, largest: int) -> None:
        self._queue, self._kind = queue, kind
        self.capacity, self._largest = capacity, largest
        self.free: defaultdict[int, list[Block]] = defaultdict(list)
        self.blocks: dict[int, Block] = {}
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def take(self, nbytes: int) -> Lease:
        size = size_class(nbytes)
        if nbytes <= self._largest < size:
            size = self._largest
        try:
            block = self.free[size].pop()
        except IndexError:
            block = self._larger_free_block(size) or self._new_block(size) or self._new_block_after_emptying(size)
        self.allocated += block.size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return Lease(self, block)

    def _larger_free_block(self, size: int) -> Block | None:
        """One of up to twice the size, which wastes less than a new block that stays in the pool."""
        larger = size
        while size >= _SMALLEST_SHARED and (larger := size_class(larger + 1)) <= 2 * size:
            with suppress(IndexError):
                return self.free[larger].pop()
        return None

    def _new_block(self, size: int) -> Block | None:
        # A CPU runtime would go on promising memory until the system killed the process.
        if size > self._largest or self.reserved + size > self.capacity:
            return None
        # Sizes that never come back must not pile up.
        if self.reserved > 2 * self.peak_allocated + (64 << 20):
            self.empty()
        try:
            block = self._kind(self._queue, size)
        except self._queue.cl.Error:
            return None
        self.blocks[block.address] = block
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return block

    def _new_block_after_emptying(self, size: int) -> Block:
        self.empty()
        if block := self._new_block(size):
            return block
        raise torch.OutOfMemoryError(
            f"ocl is out of memory: {size:,} bytes are needed, and {self.allocated:,} of {self.capacity:,} are used. "
            f"The largest single allocation on this device is {self._largest:,} bytes."
        )

    def empty(self) -> None:
        unused = []
        for blocks in list(self.free.values()):
            with suppress(IndexError):  # one at a time, since other threads take and return blocks meanwhile
                while True:
                    unused.append(blocks.pop())
        self._queue.finish()
        for block in unused:
            self.reserved -= self.blocks.pop(block.address).size
            block.handle.release()

    def block_at(self, address: int) -> Block:
        for block in list(self.blocks.values()):
            if block.address <= address < block.address + block.size:
                return block
        raise RuntimeError("This tensor claims to be on ocl, but its memory was not allocated by the device.")
