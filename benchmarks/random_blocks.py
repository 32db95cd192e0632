"""Random blocks and inputs, on which `benchmarks.verdict` scores the comparison."""

import math

import numpy as np

from benchmarks.bugs import ALL_BLOCK_TYPES
from benchmarks.cases import draw_log_uniform
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Block, Conv

#: The values of (c0, k).
CHANNEL_COUNTS = [(8, 4), (24, 12), (16, 8), (64, 16)]
MAX_SIDE = 24


def generate_batch_norm(rng, channel_count):
    """Imitate trained BN: variances over three decades, and some negative or zero weights."""
    variance = 10 ** rng.uniform(-2.5, 0.5, channel_count)
    weight = rng.uniform(-0.3, 1.3, channel_count) * np.sqrt(variance)
    weight[rng.random(channel_count) <= 0.05] = 0
    bias, mean = rng.normal(0, 0.3, (2, channel_count))
    return BatchNorm(weight, bias, mean, variance)


def generate_conv(rng, conv_shape):
    kernel = rng.uniform(-1, 1, conv_shape.hwio) * math.sqrt(6 / math.prod(conv_shape.hwio[:3]))
    norm = generate_batch_norm(rng, conv_shape.in_channels)
    return Conv(kernel, norm if conv_shape.has_batch_norm else None)


def draw_input_size(rng, from_one_pixel):
    """Return (N, H, W), with sides from 12 or, log-uniformly, `from_one_pixel`."""
    if from_one_pixel:
        return [draw_log_uniform(rng, 1, max_value) for max_value in (4, MAX_SIDE, MAX_SIDE)]
    return [rng.integers(2, 5), *rng.integers(12, MAX_SIDE + 1, 2)]


def generate_random_block(rng, block_type=None, *, from_one_pixel=False):
    """Return a float32 block and its input. `block_type` is "plain", "bn" or "bottleneck"."""
    block_type = block_type or rng.choice(ALL_BLOCK_TYPES)
    c0, k = CHANNEL_COUNTS[rng.integers(len(CHANNEL_COUNTS))]
    shape = BlockShape(
        c0,
        k,
        layer_count=int(rng.integers(2, 9)),
        kernel_size=(3, 3),
        has_batch_norm=block_type != "plain",
        bottleneck_channels=4 * k if block_type == "bottleneck" else 0,
    )
    layers = tuple(
        tuple(generate_conv(rng, conv_shape) for conv_shape in shape.get_conv_shapes(layer_index))
        for layer_index in range(shape.layer_count)
    )
    x = rng.uniform(-1, 1, (*draw_input_size(rng, from_one_pixel), c0))
    return Block(shape, layers).astype(np.dtype(np.float32)), x.astype(np.float32)
