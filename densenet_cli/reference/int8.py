"""The definition of the int8 block: int32 sums, requantized to int8 after each layer."""

import math

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, Requantization
from densenet_cli.reference.block import convolve

INT8_MIN = -128
INT8_MAX = 127
#: A sum of more terms could overflow int32.
MAX_TERM_COUNT = (2**31 - 1) // (INT8_MAX * -INT8_MIN)


def scale_sums(sums: Array, requantization: Requantization) -> Array:
    """Return `sums` · multiplier / 2^shift, rounded half up. The last axis is the channel."""
    multiplier = requantization.multiplier.astype(np.int64)
    shift = requantization.shift.astype(np.int64)
    return np.asarray((sums * multiplier + (1 << (shift - 1))) >> shift)


def requantize(sums: Array, requantization: Requantization) -> Array:
    """Scale the integer `sums`, and saturate them to int8."""
    return np.asarray(np.clip(scale_sums(sums, requantization), INT8_MIN, INT8_MAX), np.int8)


def cast_to_int8(values: Array, name: str) -> Array:
    """Cast `values` to int8, or raise an error about `name` if that would change a value."""
    with np.errstate(invalid="ignore"):
        result = values.astype(np.int8, copy=False)
    if result is not values and (result != values).any():
        raise DenseNetError(
            f"{name} contains {values[result != values][0]}, but an int8 block takes integers "
            f"from {INT8_MIN} to {INT8_MAX}."
        )
    return result


def validate_int8_shape(shape: BlockShape) -> None:
    """Refuse a block that has BN, or whose sums could overflow int32."""
    if shape.has_batch_norm:
        raise DenseNetError("the block has BN, but int8 supports only plain blocks, without BN.")
    last_conv = shape.get_conv_shapes(shape.layer_count - 1)[0]
    term_count = math.prod(last_conv.kernel_size) * last_conv.in_channels
    if term_count > MAX_TERM_COUNT:
        raise DenseNetError(
            f"the last layer sums {term_count:,} terms, which exceeds int32's limit of "
            f"{MAX_TERM_COUNT:,}."
        )


def compute_int8_block(x: Array, block: Block) -> Array:
    """Map (N, H, W, C0) integers to (N, H, W, C0 + L·k) of int8."""
    x = cast_to_int8(x, "the input")
    for (conv,), requantization in zip(block.layers, block.requantization or (), strict=True):
        sums = convolve(np.maximum(x, 0), conv.kernel).astype(np.int64)
        x = np.concatenate([x, requantize(sums, requantization)], axis=3)
    return x
