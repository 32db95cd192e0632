"""Generate kernels of ±1 whose sums stay exact, and whose every weight reads a positive value.

With random signs, the sums exceed float32's exact range within eight layers. But ReLU hides
negative outputs from later layers. Each filter therefore starts as all +1, and its weights are
negated in a random order until no output exceeds a limit. The negation stops early if the output
at the filter's anchor, a random pixel away from the border, would no longer be positive.

The order of the random draws fixes the bytes of `generate`'s files.
"""

import io
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from densenet_cli.common.arrays import Array, cast_array, get_exact_integer_limit, split_range
from densenet_cli.common.shapes import ConvShape, get_same_padding
from densenet_cli.common.windows import pad_same, split_windows, view_windows
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray
from densenet_cli.io.streams import File, create_temporary_file
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, build_plain_block
from densenet_cli.verification.integer_sums import compute_integer_sums

INTEGER_INPUT_RANGE = range(-3, 4)
# Added to the sort keys, which are uniform in [0, 1), of the weights that read a positive value at
# the anchor, so that these are negated later.
ANCHOR_SORT_OFFSET = 0.5
INITIAL_OUTPUT_LIMIT = 64
CHUNK_VALUE_COUNT = 1 << 19


class _FeatureStore:
    """The batch's features after ReLU, in a float64 file so that memory use stays constant."""

    def __init__(self, file: File, inputs: LazyArray, channel_count: int) -> None:
        self._file = file
        self._sample_count = inputs.shape[0]
        self._sample_shape = (*inputs.shape[1:3], channel_count)
        self._chunk_size = max(1, CHUNK_VALUE_COUNT // math.prod(self._sample_shape))
        pad_widths = [(0, 0), (0, 0), (0, 0), (0, channel_count - inputs.shape[3])]
        for chunk in inputs.iter_chunks(self._chunk_size):
            file.write(np.pad(np.maximum(chunk.astype(np.float64), 0), pad_widths).data)

    def iter_chunks(self, *, write_back: bool = False) -> Iterator[Array]:
        """Yield NHWC chunks. With `write_back`, store the caller's changes to each."""
        self._file.seek(0)
        for index_range in split_range(self._sample_count, self._chunk_size):
            chunk = np.empty((len(index_range), *self._sample_shape))
            self._file.readinto(chunk.data)  # type: ignore[attr-defined]
            yield chunk
            if write_back:
                self._file.seek(-chunk.nbytes, io.SEEK_CUR)
                self._file.write(chunk.data)


def _view_input_windows(x: Array, conv_shape: ConvShape) -> Array:
    """Return the (N, H, W, kh, kw, C) windows that the convolution reads from `x`."""
    padded = pad_same(x[..., : conv_shape.in_channels], conv_shape.kernel_size)
    return view_windows(padded, conv_shape.kernel_size)


def _draw_anchor_windows(x: Array, conv_shape: ConvShape, rng: np.random.RandomState) -> Array:
    """Return each filter's window at its anchor in the first sample of `x`, as (fan-in, k)."""
    windows = _view_input_windows(x[:1], conv_shape)[0]
    filter_count = conv_shape.out_channels
    anchor_indices = []
    for image_length, kernel_length in zip(windows.shape[:2], conv_shape.kernel_size, strict=True):
        interior_length = max(1, image_length - kernel_length + 1)
        offsets = np.floor(rng.random_sample(filter_count) * interior_length).astype(int)
        # An image that is smaller than the kernel has no interior, so its center is used.
        max_index = image_length // 2 if image_length < kernel_length else image_length
        anchor_indices.append(np.minimum(get_same_padding(kernel_length)[0] + offsets, max_index))
    return np.asarray(windows[tuple(anchor_indices)].reshape(filter_count, -1).T)


def _build_filters(negation_ranks: Array, negated_counts: Array) -> Array:
    """Return (fan-in, k) weights, with the first `negated_counts[f]` of filter f negated."""
    return np.where(negation_ranks < negated_counts, -1.0, 1.0)


def _bisect_negated_counts(
    rows: Array, negation_ranks: Array, min_counts: Array, max_counts: Array, output_limit: int
) -> Array:
    """Return the smallest counts in the given range that keep `rows @ filters` within the limit."""
    low = min_counts
    high = max_counts
    middle = low  # Usually no further weight must be negated, so test that first.
    while (low < high).any():
        max_outputs = (rows @ _build_filters(negation_ranks, middle)).max(axis=0)
        is_within_limit = max_outputs <= output_limit
        low = np.where(is_within_limit, low, np.minimum(middle + 1, high))
        high = np.where(is_within_limit, middle, high)
        middle = (low + high) // 2
    return low


def _generate_kernel(
    features: _FeatureStore,
    conv_shape: ConvShape,
    output_limit: int,
    rng: np.random.RandomState,
    thread_count: int | None,
) -> Array:
    anchor_windows = _draw_anchor_windows(next(features.iter_chunks()), conv_shape, rng)
    fan_in = len(anchor_windows)
    sort_keys = rng.random_sample(anchor_windows.shape) + ANCHOR_SORT_OFFSET * (anchor_windows > 0)
    negation_order = np.argsort(sort_keys, axis=0, kind="stable")
    negation_ranks = np.argsort(negation_order, axis=0)
    negated_sums = np.take_along_axis(anchor_windows, negation_order, axis=0).cumsum(axis=0)
    max_counts = (2 * negated_sums < anchor_windows.sum(axis=0)).sum(axis=0)
    counts = np.minimum(fan_in // 2, max_counts)

    for chunk in features.iter_chunks():
        # Few chunks exceed the limit, and one convolution costs less than copying their windows.
        kernel = _build_filters(negation_ranks, counts).reshape(conv_shape.hwio)
        sums = compute_integer_sums(chunk[..., : conv_shape.in_channels], kernel, thread_count)
        if not (sums.max(axis=(0, 1, 2)) > output_limit)[counts < max_counts].any():
            continue
        windows = _view_input_windows(chunk, conv_shape)
        for window_index in split_windows(windows):
            rows = windows[window_index].reshape(-1, fan_in)
            counts = _bisect_negated_counts(rows, negation_ranks, counts, max_counts, output_limit)
    return _build_filters(negation_ranks, counts).reshape(conv_shape.hwio)


def _generate_exact_kernels(
    shape: BlockShape, seed: int, inputs: LazyArray, thread_count: int | None
) -> list[Array]:
    """Return the kernels before the first whose absolute sums are inexact in `inputs.dtype`."""
    rng = np.random.RandomState([seed, 1])
    exact_limit = get_exact_integer_limit(inputs.dtype)
    (last_conv_shape,) = shape.get_conv_shapes(shape.layer_count - 1)
    final_output_limit = exact_limit // math.prod(last_conv_shape.hwio[:3])
    total_doublings = (final_output_limit // INITIAL_OUTPUT_LIMIT).bit_length()
    kernels: list[Array] = []
    with create_temporary_file() as file:
        features = _FeatureStore(file, inputs, shape.out_channels)
        for layer_index, conv_shape in enumerate(shape.iterate_conv_shapes()):
            # A limit that grows with depth leaves room for positive outputs in every layer.
            doublings = total_doublings * (layer_index + 1) // shape.layer_count
            output_limit = min(final_output_limit, INITIAL_OUTPUT_LIMIT << doublings)
            kernel = _generate_kernel(features, conv_shape, output_limit, rng, thread_count)
            # An extra filter of ones gives the sum of the absolute products.
            extended_kernel = np.concatenate([kernel, np.ones_like(kernel[..., :1])], axis=3)
            for chunk in features.iter_chunks(write_back=True):
                layer_input = chunk[..., : conv_shape.in_channels]
                sums = compute_integer_sums(layer_input, extended_kernel, thread_count)
                if sums.max() >= exact_limit:
                    return kernels
                chunk[..., shape.get_output_slice(layer_index)] = np.maximum(sums[..., :-1], 0)
            kernels.append(cast_array(kernel, inputs.dtype))
    return kernels


def generate_integer_block(
    shape: BlockShape, seed: int, inputs: LazyArray, thread_count: int | None
) -> Block:
    """Return a plain block of ±1 whose sums on the NHWC `inputs` are exact in their type."""
    if shape.has_batch_norm:
        raise DenseNetError(
            "--integers requires a plain block, because BN's outputs are not integers.",
            "Omit --bn and --bottleneck.",
        )
    kernels = _generate_exact_kernels(shape, seed, inputs, thread_count)
    if len(kernels) == shape.layer_count:
        return build_plain_block(kernels)
    # The output limits depend on the depth, so a smaller depth has to be verified too.
    layer_count = shape.layer_count
    while 0 < len(kernels) < layer_count:
        layer_count = len(kernels)
        smaller_shape = replace(shape, layer_count=layer_count)
        kernels = _generate_exact_kernels(smaller_shape, seed, inputs, thread_count)
    alternative = f"--layers {layer_count} fits" if kernels else "Not even one layer fits"
    raise DenseNetError(
        f"integer sums cannot stay exact in {inputs.dtype} through {shape.layer_count} layers.",
        f"{alternative}, and a wider --dtype allows more.",
    )
