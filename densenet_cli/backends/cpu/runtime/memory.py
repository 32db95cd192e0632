"""Aligned buffers, reusable scratch buffers, and workspaces that group scratch buffers."""

import math
import threading

import numpy as np
from numpy.typing import DTypeLike

from densenet_cli.backends.cpu.runtime.tuning import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, SLAB_BYTES
from densenet_cli.common.arrays import Array, DType

# A new slab is at most this many times the memory allocated so far, so small plans stay small.
SLAB_GROWTH_FACTOR = 8


def compute_pitch(column_count: int, dtype: DType) -> int:
    """Round `column_count` up to an odd number of cache lines, so rows use different cache sets."""
    values_per_line = CACHE_LINE_BYTES // dtype.itemsize
    line_count = -(-column_count // values_per_line)
    return (line_count | 1) * values_per_line


class Allocator:
    """Allocates buffers that are aligned to cache lines, by default of type `dtype`.

    The buffers are parts of large slabs. NumPy requests huge pages only for large arrays, and the
    page faults of small pages would take longer than running a network.
    """

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        #: The total size of all allocated buffers.
        self.nbytes = 0
        self._free_bytes = np.empty(0, np.uint8)
        self._lock = threading.Lock()
        self._constants: dict[tuple[float, int], Array] = {}

    def allocate_zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        dtype = np.dtype(dtype or self.dtype)
        byte_count = math.prod(shape) * dtype.itemsize
        with self._lock:
            self.nbytes += byte_count
            if byte_count > len(self._free_bytes):
                slab_size = max(byte_count, min(SLAB_BYTES, SLAB_GROWTH_FACTOR * self.nbytes))
                alignment = HUGE_PAGE_BYTES if slab_size >= HUGE_PAGE_BYTES else CACHE_LINE_BYTES
                slab = np.zeros(slab_size + alignment, np.uint8)
                self._free_bytes = slab[-slab.ctypes.data % alignment :]
            buffer = self._free_bytes[:byte_count]
            self._free_bytes = self._free_bytes[byte_count + -byte_count % CACHE_LINE_BYTES :]
        return buffer.view(dtype).reshape(shape)

    def allocate_matrix(self, row_count: int, column_count: int) -> Array:
        """Allocate a zero matrix whose row stride follows `compute_pitch`."""
        pitch = compute_pitch(column_count, self.dtype)
        return self.allocate_zeros(row_count, pitch)[:, :column_count]

    def get_constant_vector(self, value: float, length: int) -> Array:
        """Return a shared, read-only vector of `length` copies of `value`."""
        if (value, length) not in self._constants:
            vector = np.full(length, value, self.dtype)
            vector.flags.writeable = False
            self._constants[value, length] = vector
        return self._constants[value, length]


class Scratch:
    """A buffer that grows on demand. The arrays that it returns may alias each other."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._bytes = np.empty(0, np.uint8)

    def get_array(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        dtype = np.dtype(dtype or self._allocator.dtype)
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count > len(self._bytes):
            capacity = max(byte_count, 2 * len(self._bytes))
            self._bytes = self._allocator.allocate_zeros(capacity, dtype=np.uint8)
        return self._bytes[:byte_count].view(dtype).reshape(shape)

    def get_matrix(self, row_count: int, column_count: int) -> Array:
        """Return a matrix whose row stride follows `compute_pitch`."""
        pitch = compute_pitch(column_count, self._allocator.dtype)
        return self.get_array(row_count, pitch)[:, :column_count]


class Workspace:
    """A module's scratch buffers, which a subclass declares as fields of the type `Scratch`."""

    def __init__(self, allocator: Allocator) -> None:
        for name in type(self).__annotations__:
            setattr(self, name, Scratch(allocator))
