"""Generate uniform inputs and weights, and BN parameters with the extremes of trained networks.

The order of the random draws and of the arithmetic fixes the bytes of `generate`'s files.
"""

import math
from collections.abc import Iterator

import numpy as np

from densenet_cli.common.arrays import Array, DType, cast_array
from densenet_cli.common.shapes import ConvShape
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import DEFAULT_EPS, BatchNorm, Block, Conv, build_plain_block
from densenet_cli.reference.block import compute_dense_layer

# BN is calibrated on this many rows and columns of the first sample.
CALIBRATION_SIZE = 16


def generate_input_values(
    seed: int, value_count: int, dtype: DType, integer_range: range | None, chunk_size: int
) -> Iterator[Array]:
    """Yield values that are uniform in ±1 or in `integer_range`, independently of `chunk_size`."""
    rng = np.random.RandomState([seed, 0])
    for start in range(0, value_count, chunk_size):
        uniform = rng.random_sample(min(chunk_size, value_count - start))
        if integer_range is None:
            values = 2 * uniform - 1
        else:
            values = np.floor(uniform * len(integer_range)) + integer_range.start
        yield cast_array(values, dtype)


def _compute_column_means(rows: Array) -> Array:
    """Average with `cumsum`, whose order of summation, unlike `sum`'s, is fixed."""
    return np.asarray(rows.cumsum(axis=0)[-1] / len(rows))


def _generate_batch_norm(x: Array, rng: np.random.RandomState) -> BatchNorm:
    """Return BN parameters that make about half of each channel of `x` negative.

    Some variances are below eps, some scales are negative or tiny, and some running means are far
    from the data, with a bias that compensates.
    """
    channel_count = x.shape[3]
    rows = x.reshape(-1, channel_count).astype(np.float64)
    mean = _compute_column_means(rows)
    deviation = np.maximum(_compute_column_means(np.abs(rows - mean)), 1 / 16)
    mantissa_draw, exponent_draw, sign_draw, outlier_draw, mean_draw, bias_draw, scale_draw = (
        rng.random_sample((7, channel_count))
    )
    exponent = np.floor(2 - 22 * exponent_draw * exponent_draw).astype(np.int32)
    variance = np.ldexp(1 + mantissa_draw, exponent)
    sign = np.where(sign_draw < 0.2, -1, 1)
    attenuation = np.where(outlier_draw < 0.1, 2.0**-7, 1)
    scale = (0.25 + scale_draw / 2) / deviation * sign * attenuation
    mean_offset = (2 * mean_draw - 1) * np.where(outlier_draw > 0.95, 4, 0.25)
    bias = scale * (mean_offset + (bias_draw - 0.5) * deviation)
    parameters = (scale * np.sqrt(variance + DEFAULT_EPS), bias, mean + mean_offset, variance)
    return BatchNorm(*(cast_array(values, x.dtype) for values in parameters))


def _generate_kernel(conv_shape: ConvShape, dtype: DType, rng: np.random.RandomState) -> Array:
    """Return weights that are uniform in ±sqrt(6 / fan-in)."""
    fan_in = math.prod(conv_shape.hwio[:3])
    uniform = 2 * rng.random_sample(conv_shape.hwio) - 1
    return cast_array(uniform * math.sqrt(6 / fan_in), dtype)


def generate_uniform_block(shape: BlockShape, seed: int, inputs: LazyArray) -> Block:
    """Return a block in the type of the NHWC `inputs`, on which any BN is calibrated."""
    kernel_rng = np.random.RandomState([seed, 1])
    if not shape.has_batch_norm:
        return build_plain_block(
            _generate_kernel(conv_shape, inputs.dtype, kernel_rng)
            for conv_shape in shape.iterate_conv_shapes()
        )
    norm_rng = np.random.RandomState([seed, 2])
    features = next(inputs.iter_chunks(1))[:, :CALIBRATION_SIZE, :CALIBRATION_SIZE]
    layers = []
    for layer_index in range(shape.layer_count):
        x = features
        convs = []
        for conv_shape in shape.get_conv_shapes(layer_index):
            kernel = _generate_kernel(conv_shape, inputs.dtype, kernel_rng)
            convs.append(Conv(kernel, _generate_batch_norm(x, norm_rng)))
            x = compute_dense_layer(x, (convs[-1],), DEFAULT_EPS)
        features = np.concatenate([features, x], axis=3)
        layers.append(tuple(convs))
    return Block(shape, tuple(layers))
