"""Compute the statistics of an array file, and classify its arrays as inputs or kernels."""

from functools import partial
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import find_largest_divisor, is_real_dtype
from densenet_cli.common.shapes import Layout
from densenet_cli.common.threads import map_in_order, resolve_thread_count
from densenet_cli.data.block_files.features import is_feature_shape
from densenet_cli.data.block_files.kernels import find_kernel_keys, read_block
from densenet_cli.data.block_files.named_arrays import ArrayMap
from densenet_cli.errors import DenseNetError
from densenet_cli.inference.statistics import CHUNK_VALUE_COUNT, Statistics, compute_statistics
from densenet_cli.io.npy import LazyArray, open_arrays
from densenet_cli.io.streams import PathLike
from densenet_cli.model.block_shape import BlockShape

# A single 4-D array counts as a kernel only if its first two axes are equal and at most this long.
MAX_LIKELY_KERNEL_SIZE = 7
# NumPy reduces a matrix over its rows fastest when they are about this long.
MAX_ROW_LENGTH = 2048


class FileContents(NamedTuple):
    """`block_error` explains why the file's kernels do not form a block, if they do not."""

    array_statistics: list[tuple[LazyArray, Statistics]]
    inputs: list[LazyArray]
    block_shape: BlockShape | None
    layout: Layout
    block_error: str | None


def _compute_array_statistics(array: LazyArray) -> Statistics:
    statistics = Statistics.create_empty(1)
    if is_real_dtype(array.dtype):
        matrices = (
            values.reshape(-1, find_largest_divisor(values.size, MAX_ROW_LENGTH))
            for values in array.iter_values(CHUNK_VALUE_COUNT)
        )
        thread_count = resolve_thread_count(None) if array.size > CHUNK_VALUE_COUNT else 1
        compute = partial(compute_statistics, group_offsets=np.zeros(1, int))
        map_in_order(compute, matrices, thread_count, statistics.merge)
    return statistics


def _find_likely_kernel_keys(arrays: ArrayMap, layout: Layout) -> list[str]:
    """Return `find_kernel_keys`, unless it found a single shape that is more likely an input."""
    keys = find_kernel_keys(arrays, layout)
    shapes = {arrays[key].shape for key in keys}
    if len(shapes) != 1:
        return keys
    (shape,) = shapes
    is_small_square = len(shape) > 3 and shape[-4] == shape[-3] <= MAX_LIKELY_KERNEL_SIZE
    has_input_name = keys[0].lower() in ("x", "input")
    return keys if layout == "nhwc" and is_small_square and not has_input_name else []


def inspect_file(path: PathLike) -> FileContents:
    with open_arrays(path) as arrays:
        array_statistics = [(array, _compute_array_statistics(array)) for array in arrays.values()]
        layouts: list[Layout] = ["nhwc", "nchw"]
        layout = max(layouts, key=lambda layout: len(_find_likely_kernel_keys(arrays, layout)))
        kernel_keys = set(_find_likely_kernel_keys(arrays, layout))
        inputs = {
            key: array
            for key, array in arrays.items()
            if key not in kernel_keys
            and is_feature_shape(array.shape)
            and is_real_dtype(array.dtype)
        }
        block_shape = None
        block_error = None
        if kernel_keys:
            other_arrays = {key: array for key, array in arrays.items() if key not in inputs}
            try:
                block_shape = read_block(other_arrays, layout).shape
            except DenseNetError as error:
                block_error = str(error)
    return FileContents(array_statistics, list(inputs.values()), block_shape, layout, block_error)
