"""Read and write kernel files: plain lists, ordered by their shapes, or named arrays."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from densenet_cli.common.arrays import Array, check_real_dtype
from densenet_cli.common.shapes import Layout, check_layer_count, check_weight_count
from densenet_cli.data.block_files.features import is_feature_shape, to_nhwc_shape
from densenet_cli.data.block_files.metadata import check_metadata, is_metadata
from densenet_cli.data.block_files.named_arrays import (
    LAYER_KEY,
    ArrayMap,
    deserialize_named_arrays,
    has_named_arrays,
    serialize_named_arrays,
)
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.io.npy import LazyArray, Shape, describe_arrays
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, build_plain_block

# The transposition to HWIO from the kernel order of each layout, which is HWIO or OIHW.
_HWIO_AXES = {"nhwc": (0, 1, 2, 3), "nchw": (2, 3, 1, 0)}


def _get_hwio_shape(array: LazyArray, layout: Layout) -> Shape | None:
    """Return the HWIO shape of `array`, or None if it cannot be a kernel."""
    # np.save stores a list of one kernel as a 5-D array.
    if len(array.shape) != 4 and array.shape[:-4] != (1,):
        return None
    return tuple(array.shape[axis - 4] for axis in _HWIO_AXES[layout])


def find_kernel_keys(arrays: ArrayMap, layout: Layout) -> list[str]:
    """Return the keys of the arrays that are most likely a block's weights.

    Plain kernels are grouped by kernel size and growth rate, and are returned in layer order.
    """
    if has_named_arrays(arrays):
        return [key for key in arrays if LAYER_KEY.fullmatch(key)]
    shapes = {
        key: hwio for key, array in arrays.items() if (hwio := _get_hwio_shape(array, layout))
    }
    groups = defaultdict(list)
    for key in sorted(shapes, key=lambda key: shapes[key][2]):
        height, width, _, k = shapes[key]
        groups[height, width, k].append(key)
    channel_counts = {key: to_nhwc_shape(array.shape, layout)[3] for key, array in arrays.items()}
    channel_histogram = Counter(channel_counts.values())

    def score_group(keys: list[str]) -> tuple[int, bool, bool, bool]:
        height, width, c0, _ = shapes[keys[0]]
        layer_count = len({shapes[key][2] for key in keys})
        # The first kernel itself does not count as the block's input.
        has_input = channel_histogram[c0] > (1 if channel_counts[keys[0]] == c0 else 0)
        has_kernel_name = re.search("kernel|weight|conv", keys[0].lower()) is not None
        return layer_count, has_input, has_kernel_name, height == width

    return max(groups.values(), key=score_group, default=[])


def _load_plain_block(arrays: ArrayMap, keys: list[str], layout: Layout) -> Block:
    check_layer_count(len(keys))
    kernels = {}
    for key in keys:
        kernel = replace(arrays[key], shape=arrays[key].shape[-4:]).load()
        kernels[key] = kernel.transpose(_HWIO_AXES[layout])
    return build_plain_block(kernels)


def _is_input_or_output(
    array: LazyArray, block_shape: BlockShape, layout: Layout, feature_shape: Shape | None
) -> bool:
    sample_count, height, width, channel_count = to_nhwc_shape(array.shape, layout)
    # Without a known image size, two equal leading axes indicate a square kernel.
    is_image = (height, width) == feature_shape[1:3] if feature_shape else sample_count != height
    has_block_channels = channel_count in (block_shape.c0, block_shape.out_channels)
    return is_feature_shape(array.shape) and is_image and has_block_channels


def read_block(arrays: ArrayMap, layout: Layout, feature_shape: Shape | None = None) -> Block:
    """Load the block in `arrays`, and refuse any array that would be ignored.

    The file may also contain metadata, and the block's input or output, whose image size is that
    of the NHWC `feature_shape`.
    """
    keys = find_kernel_keys(arrays, layout)
    if not keys:
        raise DenseNetError(
            f"contains {describe_arrays(arrays)}, but no kernels.", "A kernel is (kh, kw, C, k)."
        )
    for key in keys:
        check_real_dtype(arrays[key].dtype, key)
    check_weight_count(sum(arrays[key].size for key in keys))
    if has_named_arrays(arrays):
        block = deserialize_named_arrays(arrays)
        used_keys = set(serialize_named_arrays(block))
    else:
        block = _load_plain_block(arrays, keys, layout)
        used_keys = set(keys)
    other_arrays = {key: array for key, array in arrays.items() if key not in used_keys}
    metadata = {key: array for key, array in other_arrays.items() if is_metadata(array)}
    ignored_arrays = {
        key: array
        for key, array in other_arrays.items()
        if key not in metadata
        and not _is_input_or_output(array, block.shape, layout, feature_shape)
    }
    if ignored_arrays:
        raise DenseNetError(
            f"{describe_arrays(ignored_arrays)} would be ignored beside the kernels "
            f"({format_list(keys, 3)}).",
            "A block has no biases, and its kernels share one size and growth rate. "
            "docs/formats.md describes how to store BN and bottleneck layers.",
        )
    check_metadata(metadata, block, used_keys)
    return block


def transpose_kernel_to_layout(hwio: Array, layout: Layout) -> Array:
    """Return the kernel `hwio` as HWIO for NHWC features, or as OIHW for NCHW features."""
    return hwio.transpose(np.argsort(_HWIO_AXES[layout]).tolist())


def serialize_block(block: Block, layout: Layout = "nhwc") -> dict[str, Array]:
    """Return the arrays of the kernel file for `block`.

    A plain float block is a list with `np.savez`'s default keys, and its kernels follow `layout`.
    Any other block has named arrays, whose kernels are always HWIO.
    """
    if block.shape.has_batch_norm or block.requantization is not None:
        return serialize_named_arrays(block)
    return {
        f"arr_{layer_index}": transpose_kernel_to_layout(conv.kernel, layout)
        for layer_index, (conv,) in enumerate(block.layers)
    }
