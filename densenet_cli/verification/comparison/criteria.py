"""The criteria that decide whether a value matches. docs/verdict.md describes each of them."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from densenet_cli.backends.convolution import (
    compute_neighborhood_max,
    convert_to_planes,
    view_as_nhwc,
)
from densenet_cli.common.arrays import Array, DType, is_integer_valued
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.comparison.accumulator import ChunkAccumulator
from densenet_cli.verification.comparison.bounds import ErrorModel, LayerReference, OutputPlanes
from densenet_cli.verification.comparison.drift import (
    Drift,
    compute_end_to_end_bound,
    measure_drift,
)
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.comparison.options import ComparisonOptions, Tolerance
from densenet_cli.verification.comparison.precision import (
    INT8,
    PRECISIONS,
    Precision,
    get_precision,
    select_coarsest,
)
from densenet_cli.verification.comparison.value_errors import (
    EQUALITY_BOUND,
    MAX_CHECKED_BOUND_FRACTION,
    BoundedErrors,
    GroupValues,
    apply_bound,
    bound_input_errors,
    compute_absolute_error,
    compute_error_ratio,
    require_equality,
    zero_non_finite,
)
from densenet_cli.verification.comparison.whole_layer import apply_whole_layer_tests

_INTEGER_REMARK = ", and whole numbers equal"


class Criterion(Protocol):
    @property
    def precision(self) -> Precision: ...

    @property
    def isolates_layers(self) -> bool:
        """Whether each layer is checked on its own inputs, so that errors do not propagate.

        Such a criterion also accepts the block's input as the expected array.
        """
        ...

    @property
    def allows_rounding(self) -> bool:
        """Whether the bounds follow from the precision's rounding errors."""
        ...

    def check_chunk(self, actual: Array, expected: Array, accumulator: ChunkAccumulator) -> Drift:
        """Add the groups of an NHWC chunk to `accumulator`. Several threads may call this."""
        ...

    def describe_rule(self, groups: ChannelGroups, *, is_integer_valued: bool) -> str:
        """Return the value of the JSON key `rule`."""
        ...


def _bound_layer_errors(reference: LayerReference, precision: Precision) -> BoundedErrors:
    return apply_whole_layer_tests(reference, precision, reference.bound_errors(precision))


@dataclass(frozen=True)
class LayerwiseCriterion:
    """Recompute each layer from the actual output's earlier channels, and bound its rounding."""

    precision: Precision
    error_model: ErrorModel
    isolates_layers = True

    @property
    def allows_rounding(self) -> bool:
        return self.precision != INT8

    def check_chunk(self, actual: Array, expected: Array, accumulator: ChunkAccumulator) -> Drift:
        shape = self.error_model.block.shape
        output = OutputPlanes(actual)
        inputs = output.planes[: shape.c0], convert_to_planes(expected[..., : shape.c0])
        accumulator.add_group(GroupValues(0, *inputs, partial(bound_input_errors, *inputs)))
        accumulator.is_integer_valued = shape.layer_count > 0
        expected_parts = [expected]
        for layer_index in range(shape.layer_count):
            reference = LayerReference(self.error_model, layer_index, output)
            accumulator.is_integer_valued &= reference.is_integer_valued
            accumulator.add_group(
                GroupValues(
                    layer_index + 1,
                    reference.actual,
                    reference.expected,
                    partial(_bound_layer_errors, reference),
                    reference.find_operand_overflow,
                )
            )
            if expected.shape != actual.shape:
                expected_parts.append(view_as_nhwc(reference.expected))
        if len(expected_parts) > 1:
            expected = np.concatenate(expected_parts, axis=3)
        return measure_drift(actual, expected, accumulator.groups, self.precision)

    def describe_rule(self, groups: ChannelGroups, *, is_integer_valued: bool) -> str:
        if self.precision == INT8:
            return "equality, for each layer on its own inputs"
        description = f"each layer on its own inputs, within {self.precision.name}'s rounding"
        return description + _INTEGER_REMARK if is_integer_valued else description


def _compute_reference_magnitudes(drift: Drift, groups: ChannelGroups) -> Array:
    """Return the (N, groups) magnitudes beside which a bound must be small to check a value."""
    magnitudes = drift.differences.magnitude
    if groups.block_shape:
        return groups.reduce_max(magnitudes)
    return np.broadcast_to(magnitudes.max(axis=1, keepdims=True), magnitudes.shape)


class _EndToEndChunk:
    """The end-to-end bounds of one chunk, in any precision."""

    def __init__(
        self, actual: Array, expected: Array, groups: ChannelGroups, precision: Precision
    ) -> None:
        self.drift = measure_drift(actual, expected, groups, precision)
        self.is_integer_valued = is_integer_valued(expected) and is_integer_valued(actual)
        self._actual = actual
        self._expected = expected
        self._groups = groups

    def _requires_equality(self, precision: Precision) -> bool:
        max_integer = 2**precision.significand_bits
        return self.is_integer_valued and self.drift.differences.magnitude.max() < max_integer

    def compute_max_ratios(self, precision: Precision) -> Array:
        """Return (N, C) upper limits on the error ratios, without a pass over the values."""
        if self._requires_equality(precision):
            return compute_error_ratio(self.drift.differences.absolute, EQUALITY_BOUND)
        return self.drift.compute_error_ratios(precision)

    def get_group(self, group_index: int) -> GroupValues:
        channels = self._groups.get_channels(group_index)
        actual = convert_to_planes(self._actual[..., channels])
        expected = convert_to_planes(self._expected[..., channels])

        def bound_errors(precision: Precision) -> BoundedErrors:
            if self._requires_equality(precision):
                return require_equality(compute_absolute_error(actual, expected))
            if self._groups.get_layer_index(group_index) < 0:
                return bound_input_errors(actual, expected, precision)
            scales = np.clip(
                compute_neighborhood_max(np.abs(zero_non_finite(expected))),
                self.drift.min_scales[:, channels].T[:, None, :, None],
                self.drift.max_scales[:, channels].T[:, None, :, None],
            )
            bound = compute_end_to_end_bound(scales, precision)
            return apply_bound(compute_absolute_error(actual, expected), bound)

        return GroupValues(group_index, actual, expected, bound_errors)


@dataclass(frozen=True)
class EndToEndCriterion:
    """Bound each error by a fraction of the expected magnitudes near it."""

    precision: Precision
    isolates_layers = False

    @property
    def allows_rounding(self) -> bool:
        return self.precision != INT8

    def check_chunk(self, actual: Array, expected: Array, accumulator: ChunkAccumulator) -> Drift:
        """Most groups pass on their largest errors. Only the others are checked by value."""
        groups = accumulator.groups
        chunk = _EndToEndChunk(actual, expected, groups, self.precision)
        differences = chunk.drift.differences
        magnitudes = _compute_reference_magnitudes(chunk.drift, groups)
        max_ratios = chunk.compute_max_ratios(self.precision)
        group_ratios = groups.reduce_max(max_ratios.max(axis=0))
        max_bounds = compute_end_to_end_bound(chunk.drift.max_scales, self.precision)
        may_be_unchecked = groups.reduce_max(max_bounds) > MAX_CHECKED_BOUND_FRACTION * magnitudes
        is_uncertain = (group_ratios > 1) | (may_be_unchecked & (magnitudes > 0)).any(axis=0)
        if not differences.is_finite:
            is_uncertain |= groups.reduce_max(~np.isfinite(expected).all(axis=(0, 1, 2)))
        if groups.block_shape:  # The input channels have a tighter bound.
            is_uncertain[0] |= differences.absolute[:, groups.get_channels(0)].any()
        is_uncertain[group_ratios.argmax()] = True  # It provides the worst value.
        is_passing = ~groups.expand_to_channels(is_uncertain)
        finest_precision = next(
            precision
            for precision in (*PRECISIONS.values(), self.precision)
            if (chunk.compute_max_ratios(precision)[:, is_passing] <= 1).all()
        )
        accumulator.is_integer_valued = chunk.is_integer_valued
        accumulator.add_passing_channels(
            np.where(is_passing, max_ratios, 0), differences.absolute.max(axis=0), finest_precision
        )
        for group_index in np.flatnonzero(is_uncertain).tolist():
            accumulator.add_group(chunk.get_group(group_index), magnitudes[:, group_index])
        return chunk.drift

    def describe_rule(self, groups: ChannelGroups, *, is_integer_valued: bool) -> str:
        if self.precision == INT8:
            return "equality"
        description = (
            f"end to end in {self.precision.name}, within "
            f"{self.precision.end_to_end_tolerance:g} of each {groups.noun}'s scale"
        )
        return description + _INTEGER_REMARK if is_integer_valued else description


@dataclass(frozen=True)
class IscloseCriterion:
    """Bound each error as `numpy.isclose` does. `precision` only defines a ULP."""

    precision: Precision
    tolerance: Tolerance
    isolates_layers = False
    allows_rounding = False

    def _bound_errors(self, actual: Array, expected: Array, _: Precision) -> BoundedErrors:
        bound = self.tolerance.rtol * np.abs(zero_non_finite(expected)) + self.tolerance.atol
        return apply_bound(compute_absolute_error(actual, expected), bound)

    def check_chunk(self, actual: Array, expected: Array, accumulator: ChunkAccumulator) -> Drift:
        groups = accumulator.groups
        drift = measure_drift(actual, expected, groups, self.precision)
        accumulator.discard_candidates()
        for group_index, magnitudes in enumerate(_compute_reference_magnitudes(drift, groups).T):
            channels = groups.get_channels(group_index)
            pair = (
                convert_to_planes(actual[..., channels]),
                convert_to_planes(expected[..., channels]),
            )
            group = GroupValues(group_index, *pair, partial(self._bound_errors, *pair))
            accumulator.add_group(group, magnitudes)
        return drift

    def describe_rule(self, groups: ChannelGroups, *, is_integer_valued: bool) -> str:
        return f"numpy.isclose with rtol {self.tolerance.rtol:g} and atol {self.tolerance.atol:g}"


def select_precision(options: ComparisonOptions, block: Block | None, *dtypes: DType) -> Precision:
    """Return the precision in `options` or, by default, that of the coarsest of `dtypes`."""
    if block and block.requantization is not None:
        if options.precision:
            raise DenseNetError(
                f"--precision {options.precision} does not apply to an int8 block, whose outputs "
                "must be equal.",
                "Leave out --precision.",
            )
        return INT8
    if options.precision:
        return PRECISIONS[options.precision]
    return select_coarsest(*map(get_precision, dtypes))


def create_criterion(
    options: ComparisonOptions, precision: Precision, block: Block | None
) -> Criterion:
    if options.should_isolate(has_kernels=block is not None):
        assert block is not None
        return LayerwiseCriterion(precision, ErrorModel(block))
    if options.isclose:
        return IscloseCriterion(precision, options.isclose)
    return EndToEndCriterion(precision)
