"""Generate an int8 block whose outputs use the full range and occasionally saturate."""

import math
from dataclasses import replace

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import ConvShape
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, Requantization, build_plain_block
from densenet_cli.reference.int8 import INT8_MAX, INT8_MIN, requantize, validate_int8_shape
from densenet_cli.verification.integer_sums import compute_integer_sums

INT8_INPUT_RANGE = range(INT8_MIN, INT8_MAX + 1)
# The scales are calibrated on the first samples, up to this many pixels.
CALIBRATION_PIXELS = 4096
SATURATED_FRACTION = 0.01


def _generate_balanced_kernel(conv_shape: ConvShape, x: Array, rng: np.random.RandomState) -> Array:
    """Return non-zero int8 weights whose mean output on `x` is near zero for each filter.

    To balance a filter, its weights are negated up to the index that gives the smallest total.
    """
    uniform = rng.random_sample(conv_shape.hwio)
    draws = np.floor(uniform * (INT8_MAX - INT8_MIN)).astype(np.int64) + INT8_MIN
    kernel = np.where(draws >= 0, draws + 1, draws)
    channel_totals = np.maximum(x, 0).sum(axis=(0, 1, 2), dtype=np.int64)
    contributions = (kernel * channel_totals[:, None]).reshape(-1, conv_shape.out_channels)
    prefix_sums = contributions.cumsum(axis=0)
    last_negated_indices = np.abs(prefix_sums[-1] - 2 * prefix_sums).argmin(axis=0)
    negation_mask = np.arange(len(prefix_sums))[:, None] <= last_negated_indices
    kernel = np.where(negation_mask.reshape(conv_shape.hwio), -kernel, kernel)
    return np.asarray(np.minimum(kernel, INT8_MAX), np.int8)


def _calibrate_requantization(sums: Array) -> Requantization:
    """Return the scales at which `SATURATED_FRACTION` of each channel of `sums` saturates."""
    magnitudes = np.sort(np.abs(sums).reshape(-1, sums.shape[-1]), axis=0)
    saturated_count = int(SATURATED_FRACTION * len(magnitudes))
    max_magnitudes = np.maximum(magnitudes[-1 - saturated_count], 1)
    mantissas, exponents = np.frexp((INT8_MAX + 1) / max_magnitudes)
    return Requantization(
        multiplier=(mantissas * 2**31).astype(np.int32), shift=(31 - exponents).astype(np.int32)
    )


def generate_quantized_block(
    shape: BlockShape, seed: int, inputs: LazyArray, thread_count: int | None
) -> Block:
    """Return an int8 block that is calibrated on the NHWC `inputs`."""
    validate_int8_shape(shape)
    rng = np.random.RandomState([seed, 1])
    sample_count = max(1, CALIBRATION_PIXELS // math.prod(inputs.shape[1:3]))
    x = next(inputs.iter_chunks(sample_count))
    kernels = []
    requantizations = []
    for conv_shape in shape.iterate_conv_shapes():
        kernel = _generate_balanced_kernel(conv_shape, x, rng)
        sums = compute_integer_sums(x, kernel, thread_count)
        requantization = _calibrate_requantization(sums)
        x = np.concatenate([x, requantize(sums, requantization)], axis=3)
        kernels.append(kernel)
        requantizations.append(requantization)
    return replace(build_plain_block(kernels), requantization=tuple(requantizations))
