"""A layer's expected values and error bounds, given the output's own earlier channels.

A value is a sum y = Σ a·w. Rounding its terms changes it by a multiple of its scale
s = √Σ (a·w)², which is the convolution of the squares. docs/verdict.md derives the bound.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.convolution import (
    Convolver,
    compute_neighborhood_max,
    convert_to_planes,
    view_as_nhwc,
)
from densenet_cli.common.arrays import Array, is_integer_valued
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.int8 import requantize
from densenet_cli.verification.comparison.precision import PRECISIONS, Precision, round_to_precision
from densenet_cli.verification.comparison.value_errors import (
    BoundedErrors,
    apply_bound,
    compute_absolute_error,
    require_equality,
    zero_non_finite,
)

# The allowances for a float32 or float64 accumulator, in unit roundoffs. Winograd's transforms
# need most of the first. The second is multiplied by the square root of the number of terms.
TRANSFORM_ROUNDINGS = 600
SUMMATION_ROUNDINGS = 4
# Truncating both operands and the result shrinks y by up to this many unit roundoffs.
RESULT_ROUNDINGS = 4
# If |y| exceeds this multiple of s, most terms share a sign, and so may their rounding errors.
SAME_SIGN_RATIO = 6
# Rounding can lift a BN result above zero if it is within this fraction of its scale below zero.
RELU_MARGIN = 0.05
# A sum of squares below this may have lost terms to underflow in float32.
MIN_FLOAT32_SQUARE = 1e-30
# Rounding to nearest is recognized if this fraction of the channels shows it, and each channel has
# enough values to rule out chance.
MIN_RECOGNIZED_CHANNEL_FRACTION = 2 / 3
MIN_RECOGNIZED_VALUE_COUNT = 64


def expand_channels(vector: Array) -> Array:
    """Return a view of a per-channel `vector` that broadcasts against planes."""
    return vector[:, None, None, None]


def rectify_planes(planes: Array) -> Array:
    # NumPy's maximum is several times faster against an array than against a scalar.
    return np.asarray(np.maximum(planes, np.zeros(planes.shape[1:])))


def _compute_partial_sum_ratios(kernel: Array) -> Array:
    """Return each output's largest running sum of weights over their 2-norm.

    The running sums take the terms in both common orders: channels innermost and outermost.
    """
    partial_sums = (
        np.cumsum(ordered.reshape(-1, kernel.shape[3]), axis=0)
        for ordered in (kernel, kernel.transpose(2, 0, 1, 3))
    )
    largest = np.max([np.abs(sums).max(axis=0) for sums in partial_sums], axis=0)
    return zero_non_finite(largest / np.sqrt(np.einsum("ijck,ijck->k", kernel, kernel)))


class ErrorModel:
    """The parts of a block's error bounds that do not depend on its input."""

    @np.errstate(all="ignore")
    def __init__(self, block: Block) -> None:
        self.block = block.astype(np.dtype(np.float64))
        self.convolve = Convolver()
        self.has_integer_kernel = [
            not block.shape.has_batch_norm and is_integer_valued(layer[0].kernel)
            for layer in block.layers
        ]
        self.term_counts = [
            max(conv.kernel[..., 0].size for conv in layer) for layer in block.layers
        ]
        #: For each layer and output channel, the accumulator's allowance in unit roundoffs.
        self.accumulator_roundings = [
            TRANSFORM_ROUNDINGS
            + math.sqrt(term_count)
            * (SUMMATION_ROUNDINGS + _compute_partial_sum_ratios(layer[-1].kernel))
            for layer, term_count in zip(self.block.layers, self.term_counts, strict=True)
        ]


class OutputPlanes:
    """NHWC samples of an output as float64 planes, with the derived forms that layers share."""

    def __init__(self, nhwc: Array) -> None:
        self.planes = convert_to_planes(nhwc)

    @cached_property
    def rectified(self) -> Array:
        return rectify_planes(self.planes)

    @cached_property
    def rectified_bfloat16(self) -> Array:
        return round_to_precision(self.rectified, PRECISIONS["bfloat16"])

    @cached_property
    def rectified_squares(self) -> Array:
        return np.square(self.rectified, dtype=np.float32)


class _NormStep(NamedTuple):
    """The input and the result of one BN."""

    x: Array
    normalized: Array


class LayerReference:
    """One layer, computed in float64 from the channels before it.

    `actual`, `expected` and `sums` are planes. `sums` differs from `expected` only in an int8
    block, where it holds the values before requantization.
    """

    def __init__(self, error_model: ErrorModel, layer_index: int, output: OutputPlanes) -> None:
        block = error_model.block
        channels = block.shape.get_output_slice(layer_index)
        self.error_model = error_model
        self.convs = block.layers[layer_index]
        self.inputs = output.planes[: channels.start]
        self.actual = output.planes[channels]
        self._layer_index = layer_index
        self._output = output
        self._convolve = error_model.convolve
        self._scales: dict[float, Array] = {}
        self._bounds: dict[Precision, Array] = {}
        self._norm_steps: list[_NormStep] = []
        self.sums = self._compute_sums()
        self.expected = self.sums
        if block.requantization:
            sums = view_as_nhwc(zero_non_finite(self.sums)).astype(np.int64)
            self.expected = convert_to_planes(requantize(sums, block.requantization[layer_index]))

    @property
    def _rectified_inputs(self) -> Array:
        return self._output.rectified[: len(self.inputs)]

    def _compute_sums(self) -> Array:
        x = self.inputs
        for kernel, norm in self.convs:
            if norm is None:
                return self._convolve(self._rectified_inputs, kernel)
            scale = expand_channels(norm.compute_scale_shift(self.error_model.block.eps)[0])
            centered = x - expand_channels(norm.running_mean)
            normalized = centered * scale + expand_channels(norm.bias)
            self._norm_steps.append(_NormStep(x, normalized))
            x = self._convolve(rectify_planes(normalized), kernel)
        return x

    def _compute_plain_squares(self, min_square: float) -> Array:
        kernel = self.convs[0].kernel
        if min_square < MIN_FLOAT32_SQUARE:
            squares = self._convolve(self._output.rectified_squares[: len(self.inputs)], kernel**2)
            if squares.min() > MIN_FLOAT32_SQUARE and squares.max() < np.inf:
                return squares
        x = self._rectified_inputs
        return self._convolve(zero_non_finite(x * x) + min_square * (x > 0), kernel**2 + min_square)

    def _compute_batch_norm_squares(self, min_square: float) -> Array:
        """Add the square of each BN operand, and propagate a bottleneck's s² to the next BN."""
        squares: Array | float = 0.0
        for (kernel, norm), (x, normalized) in zip(self.convs, self._norm_steps, strict=True):
            assert norm is not None
            weight, bias, mean, running_var = map(expand_channels, norm)
            variance = running_var + self.error_model.block.eps
            squared_gain = (weight**2 * (1 + min_square / variance**2) + min_square) / variance
            operand_squares = squared_gain * (x * x + squares + (mean**2 + min_square))
            operand_squares += bias**2 + min_square
            operand_squares *= normalized > -RELU_MARGIN * np.sqrt(operand_squares)
            operand_squares += np.square(rectify_planes(normalized))
            squares = self._convolve(zero_non_finite(operand_squares), kernel**2 + min_square)
        return np.asarray(squares)

    def compute_scale(self, precision: Precision) -> Array:
        """Return s for each value. An operand counts as at least the underflow threshold."""
        min_square = precision.underflow_threshold**2
        if min_square not in self._scales:
            if self._norm_steps:
                squares = self._compute_batch_norm_squares(min_square)
            else:
                squares = self._compute_plain_squares(min_square)
            self._scales[min_square] = np.sqrt(zero_non_finite(squares))
        return self._scales[min_square]

    def compute_relative_bound(self, precision: Precision) -> Array:
        """Return each output channel's approximate ratio of the bound to s."""
        operand_roundings = precision.operand_roundings + precision.tile_roundings
        accumulator_roundings = self.error_model.accumulator_roundings[self._layer_index]
        return np.asarray(
            precision.unit_roundoff * operand_roundings
            + precision.accumulator_roundoff * accumulator_roundings
        )

    def compute_bound(self, precision: Precision) -> Array:
        """Return each value's error bound. The result is cached, and must not be modified."""
        if precision in self._bounds:
            return self._bounds[precision]
        scale = self.compute_scale(precision)
        magnitude = np.abs(zero_non_finite(self.expected), dtype=scale.dtype)
        tile_scale = compute_neighborhood_max(scale + magnitude)
        roundings = expand_channels(self.error_model.accumulator_roundings[self._layer_index])
        bound = tile_scale * (precision.accumulator_roundoff * roundings).astype(scale.dtype)
        same_sign_part = magnitude - SAME_SIGN_RATIO * scale
        if same_sign_part.max() > 0:
            term_count = self.error_model.term_counts[self._layer_index]
            bound += np.maximum(same_sign_part, 0) * (
                precision.accumulator_roundoff * term_count / 2
            )
        if precision.is_low_precision:
            factor = precision.batch_norm_factor if self._norm_steps else 1
            bound += (precision.unit_roundoff * factor) * (
                precision.operand_roundings * scale
                + precision.tile_roundings * tile_scale
                + RESULT_ROUNDINGS * magnitude
            )
        self._bounds[precision] = np.asarray(bound + precision.underflow_error)
        return self._bounds[precision]

    @cached_property
    def is_integer_valued(self) -> bool:
        """Whether the layer's kernel, inputs and actual values are all integers."""
        planes = self._output.planes[: len(self.inputs) + len(self.actual)]
        return self.error_model.has_integer_kernel[self._layer_index] and is_integer_valued(planes)

    def bound_errors(self, precision: Precision) -> BoundedErrors:
        error = compute_absolute_error(self.actual, self.expected)
        if self.error_model.block.requantization:
            return require_equality(np.ceil(error))
        if (nearest_error := self._recognize_rounding_to_nearest(precision)) is not None:
            error = np.minimum(error, nearest_error)
            precision = precision._replace(operand_roundings=1)
        requires_equality: Array | bool = False
        if self.is_integer_valued:
            absolute_sums = self._convolve(self._rectified_inputs, np.abs(self.convs[0].kernel))
            requires_equality = absolute_sums < 2**precision.significand_bits
        return apply_bound(error, self.compute_bound(precision), requires_equality)

    def _recognize_rounding_to_nearest(self, precision: Precision) -> Array | None:
        """Return the errors against bfloat16 operands rounded to nearest, if most channels fit.

        The operands' rounding is then known and needs no allowance, which could hide a small
        wrong weight.
        """
        if precision.name != "bfloat16" or self._norm_steps:
            return None
        if self.actual[0].size < MIN_RECOGNIZED_VALUE_COUNT:
            return None
        expected = self._convolve(
            self._output.rectified_bfloat16[: len(self.inputs)],
            round_to_precision(self.convs[0].kernel, precision),
        )
        error = compute_absolute_error(self.actual, expected)
        result_bound = precision.unit_roundoff * np.abs(zero_non_finite(expected))
        is_within_bound = error <= result_bound + self.compute_bound(PRECISIONS["float32"])
        channel_fraction = is_within_bound.all(axis=(1, 2, 3)).mean()
        return error if channel_fraction >= MIN_RECOGNIZED_CHANNEL_FRACTION else None

    def find_operand_overflow(self, precision: Precision) -> Array:
        """Return the mask of the values that read an activation beyond `precision`'s range."""
        operands = self._norm_steps or [_NormStep(self.inputs, self.inputs)]
        is_affected = np.zeros((1, *self.inputs.shape[1:]), bool)
        for conv, step in zip(self.convs, operands, strict=True):
            for planes in step:
                is_beyond = np.abs(zero_non_finite(planes)) >= precision.overflow_threshold
                is_affected |= is_beyond.any(axis=0)
            window = np.ones((*conv.kernel.shape[:2], 1, 1))
            is_affected = self._convolve(is_affected.astype(np.float64), window) > 0
        return is_affected
