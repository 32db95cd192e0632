"""Select the batch of feature maps in an array file, and read it as NHWC."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from densenet_cli.common.arrays import Array, DType, check_real_dtype
from densenet_cli.common.shapes import Layout, check_sample_size
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import LazyArray, Shape, describe_arrays, map_chunks

# The transposition from each layout to NHWC.
_NHWC_AXES = {"nhwc": (0, 1, 2, 3), "nchw": (0, 2, 3, 1)}


def is_feature_shape(shape: Shape) -> bool:
    """Return whether `shape` has the rank of one feature map or of a batch of them."""
    return len(shape) in (3, 4)


def to_nhwc_shape(shape: Shape, layout: Layout) -> Shape:
    """Return `shape` as (N, H, W, C). A single feature map is a batch of one.

    Other ranks, which only `compare` accepts, are flattened into rows of pixels.
    """
    if is_feature_shape(shape):
        batch_shape = (1, *shape)[-4:]
        return tuple(batch_shape[axis] for axis in _NHWC_AXES[layout])
    if len(shape) < 2:
        return (1, 1, math.prod(shape), 1)
    return (shape[0], 1, math.prod(shape[1:-1]), shape[-1])


def reorder_to_layout(nhwc: Shape, layout: Layout) -> Shape:
    """Reorder an NHWC shape, index or list of axes to `layout`."""
    return tuple(nhwc[_NHWC_AXES[layout].index(axis)] for axis in range(4))


def transpose_to_layout(nhwc: LazyArray, layout: Layout) -> LazyArray:
    """Return the NHWC array `nhwc` in `layout`."""
    if layout == "nhwc":
        return nhwc
    axes = reorder_to_layout((0, 1, 2, 3), layout)
    shape = reorder_to_layout(nhwc.shape, layout)
    return map_chunks(nhwc, shape, lambda chunk: chunk.transpose(axes))


@dataclass(frozen=True)
class FeatureBatch:
    """An NHWC view of `array`, which is stored in `layout`."""

    array: LazyArray
    layout: Layout = "nhwc"

    def __post_init__(self) -> None:
        _, height, width, channel_count = self.shape
        with add_error_context(self.array.path):
            check_real_dtype(self.dtype, self.array.key)
            check_sample_size((height, width), channel_count, self.dtype.itemsize)

    @property
    def shape(self) -> Shape:
        return to_nhwc_shape(self.array.shape, self.layout)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def iter_chunks(self, sample_count: int) -> Iterator[Array]:
        """Yield `sample_count` samples at a time, as NHWC."""
        layout = self.layout if is_feature_shape(self.array.shape) else "nhwc"
        batch = replace(self.array, shape=reorder_to_layout(self.shape, layout))
        for chunk in batch.iter_chunks(sample_count):
            yield chunk.transpose(_NHWC_AXES[layout])


def select_feature_array(
    arrays: Mapping[str, LazyArray], key: str | None, *, any_rank: bool = False
) -> LazyArray:
    """Return the array named `key`, or else the only array of rank 3 or 4.

    With `any_rank`, another array qualifies if there is none of those ranks.
    """
    if key is not None:
        if key not in arrays:
            raise DenseNetError(
                f"has no array named {key}.", f"It contains {describe_arrays(arrays)}."
            )
        arrays = {key: arrays[key]}
    candidates = {name: array for name, array in arrays.items() if is_feature_shape(array.shape)}
    if any_rank and not candidates:
        candidates = {name: array for name, array in arrays.items() if array.shape} or dict(arrays)
    if not candidates:
        for array in arrays.values():
            check_real_dtype(array.dtype, array.key)
        raise DenseNetError(
            f"contains {describe_arrays(arrays)}, but no array of images.",
            "An input is (N, H, W, C), or (H, W, C) for one image.",
        )
    if len(candidates) > 1:
        raise DenseNetError(
            f"contains several candidate inputs: {describe_arrays(candidates)}.",
            "Select one with --key.",
        )
    return next(iter(candidates.values()))
