"""Importing this makes the real OpenCL runtime map buffers as a discrete GPU does, and puts ocl in buffer mode.

A CPU runtime maps a buffer in place, which hides every misuse. Here each map is a copy on the host, which reaches the
buffer only when it is unmapped. Mapping a buffer twice unless both maps only read, and using a mapped buffer, raise.

    torchparity check ocl --import tests/ocl/discrete_gpu.py
"""

import math
import os

import numpy as np
import pyopencl as cl

os.environ["TORCHPARITY_OCL_MEMORY"] = "buffer"

GARBAGE = 0xA5
WRITES = cl.map_flags.WRITE | cl.map_flags.WRITE_INVALIDATE_REGION
open_maps = {}  # by id
kernel_buffers = {}  # by kernel, and then by the argument's position
real_copy, real_launch, real_migrate = cl.enqueue_copy, cl.enqueue_nd_range_kernel, cl.enqueue_migrate_mem_objects


class Forbidden(Exception):
    """OpenCL leaves the result of this undefined."""


def maps_of(buffer):
    return [staged for staged in list(open_maps.values()) if staged.buffer is buffer]


def refuse_mapped(command, buffers):
    if any(maps_of(buffer) for buffer in buffers):
        raise Forbidden(f"{command} uses a buffer that is mapped")


class StagedMap(bytearray):
    """The host's copy. It stands where pyopencl has a `MemoryMap`, as the `base` of the mapped array."""

    def release(self, queue):
        if self.flags & WRITES:
            real_copy(queue, self.buffer, self, dst_offset=self.offset)
        del open_maps[id(self)]
        np.frombuffer(self, np.uint8).fill(GARBAGE)  # for whoever still reads it


def enqueue_map_buffer(queue, buffer, flags, offset, shape, dtype):
    if any((flags | other.flags) & WRITES for other in maps_of(buffer)):
        raise Forbidden("a buffer is mapped twice, and for writing")
    staged = StagedMap([GARBAGE])
    staged *= math.prod(shape) * np.dtype(dtype).itemsize
    staged.buffer, staged.flags, staged.offset = buffer, flags, offset
    if not flags & cl.map_flags.WRITE_INVALIDATE_REGION:
        real_copy(queue, staged, buffer, src_offset=offset)
    open_maps[id(staged)] = staged
    return np.ndarray(shape, dtype, staged), None


def enqueue_nd_range_kernel(queue, kernel, *sizes):
    refuse_mapped("a kernel", kernel_buffers.get(kernel.int_ptr, {}).values())
    return real_launch(queue, kernel, *sizes)


def enqueue_copy(queue, destination, source, **options):
    refuse_mapped("a copy", [destination, source])
    return real_copy(queue, destination, source, **options)


def enqueue_migrate_mem_objects(queue, buffers, flags):
    refuse_mapped("a migration", buffers)
    return real_migrate(queue, buffers, flags)


def remembering(set_argument):
    def set_and_remember(kernel, position, *value):
        kernel_buffers.setdefault(kernel.int_ptr, {})[position] = value[0] if value else None
        return set_argument(kernel, position, *value)

    return set_and_remember


for function in (enqueue_map_buffer, enqueue_nd_range_kernel, enqueue_copy, enqueue_migrate_mem_objects):
    setattr(cl, function.__name__, function)
for name in ("set_arg", "_set_arg_null"):
    setattr(cl.Kernel, name, remembering(getattr(cl.Kernel, name)))
