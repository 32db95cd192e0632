"""Causes in an int8 layer that change outputs by about one quantization step.

Such errors are too small for the least-squares search. But the layer's integer sums are known
exactly, so each cause here is named only if it reproduces every output value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, is_integer_valued
from densenet_cli.common.windows import pad_same, view_windows
from densenet_cli.model.block_weights import Block, Requantization
from densenet_cli.reference.int8 import INT8_MAX, INT8_MIN, requantize, scale_sums
from densenet_cli.verification.diagnosis.cause import (
    MIN_VALUES_PER_PARAMETER,
    Cause,
    WeightMismatch,
)
from densenet_cli.verification.diagnosis.hypothesis import convolve_padded
from densenet_cli.verification.diagnosis.wording import format_subject, round_to_tolerance

# Each weight is first tried on this many mismatches, and only then on all values.
PROBE_VALUE_COUNT = 64
# A bias beyond int32 cannot be part of an int8 layer's sum.
MAX_BIAS = 2**31


class _Int8Layer(NamedTuple):
    """One layer's int64 arrays. All but the HWIO `kernel` are NHWC."""

    padded_input: Array
    kernel: Array
    sums: Array
    actual: Array
    requantization: Requantization


def _shift_half_away_from_zero(values: Array, shift: Array) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << shift >> 1)) >> shift))


def _generate_roundings(sums: Array, requantization: Requantization) -> Iterator[tuple[str, Array]]:
    """Yield the description and the unsaturated outputs of each other common rounding rule."""
    shift = requantization.shift.astype(np.int64)
    products = sums * requantization.multiplier.astype(np.int64)
    yield "truncates: it lacks the half that is added before the shift", products >> shift
    yield "is towards zero", np.sign(products) * (np.abs(products) >> shift)
    second_shift = np.maximum(shift - 31, 0)
    first_shift = shift - second_shift
    high_half = (products + (1 << (first_shift - 1))) >> first_shift
    yield (
        "is done twice, as TFLite and CMSIS-NN do by default",
        _shift_half_away_from_zero(high_half, second_shift),
    )
    yield "sends halves away from zero, not up", _shift_half_away_from_zero(products, shift)
    is_odd = (products >> shift) & 1
    half_to_even = (products + (1 << (shift - 1)) - 1 + is_odd) >> shift
    yield "sends halves to the even neighbor, not up", half_to_even
    float_products = sums.astype(np.float32) * requantization.scale.astype(np.float32)
    yield "follows a float32 multiplication, as in ONNX", np.rint(float_products)


def _generate_output_rules(layer: _Int8Layer) -> Iterator[tuple[Cause, Array]]:
    """Yield each wrong rule for saturation or rounding, with the outputs that it gives."""
    unsaturated = scale_sums(layer.sums, layer.requantization)
    cause = Cause("saturation", "outputs wrap around, where they should saturate")
    yield cause, unsaturated.astype(np.int8)
    cause = Cause("saturation", "outputs saturate at −127, not at −128")
    yield cause, np.clip(unsaturated, -INT8_MAX, INT8_MAX)
    for description, outputs in _generate_roundings(layer.sums, layer.requantization):
        yield Cause("rounding", f"the rounding {description}"), np.clip(outputs, INT8_MIN, INT8_MAX)


def _find_zeroed_slices(
    layer: _Int8Layer, mismatch_mask: Array, first_channel: int
) -> tuple[str, Array] | None:
    """Find the rows, columns or channels that mismatch and are zero in every sample.

    Return their description, and a mask of them that broadcasts to NHWC.
    """
    for axis, noun, offset in [
        (1, "row", 0),
        (2, "column", 0),
        (3, "output channel", first_channel),
    ]:
        other_axes = tuple({0, 1, 2, 3} - {axis})
        is_zero = ~layer.actual.any(axis=other_axes, keepdims=True)
        mismatch_counts = mismatch_mask.sum(axis=other_axes, keepdims=True)
        zeroed_mask = is_zero & (mismatch_counts >= MIN_VALUES_PER_PARAMETER)
        if zeroed_mask.any():
            subject = format_subject(noun, (offset + np.flatnonzero(zeroed_mask)).tolist())
            return f"{subject} left at zero", zeroed_mask
    return None


def _find_output_rule(layer: _Int8Layer, mismatch_mask: Array, first_channel: int) -> Cause | None:
    """Find a rule that gives all actual outputs, or all outside some slices that are zero.

    The rule's scattered mismatches would otherwise obscure the location of the zeros.
    """
    zeroed_slices = _find_zeroed_slices(layer, mismatch_mask, first_channel)
    for cause, outputs in _generate_output_rules(layer):
        is_reproduced = outputs == layer.actual
        if is_reproduced.all():
            return cause
        if zeroed_slices:
            description, zeroed_mask = zeroed_slices
            if (is_reproduced | zeroed_mask).all() and (mismatch_mask & ~zeroed_mask).any():
                return Cause("zero_outputs", f"{description}, and elsewhere {cause.description}")
    return None


def _compute_bias_ranges(layer: _Int8Layer) -> tuple[Array, Array]:
    """Return each channel's least and greatest bias that gives its actual outputs.

    The range is empty if no bias does. It is computed in float64, so a bias needs an exact check.
    """
    scale = layer.requantization.scale
    min_sums = np.where(layer.actual > INT8_MIN, np.ceil((layer.actual - 0.5) / scale), -np.inf)
    max_sums = np.where(layer.actual < INT8_MAX, np.ceil((layer.actual + 0.5) / scale) - 1, np.inf)
    return (min_sums - layer.sums).max(axis=(0, 1, 2)), (max_sums - layer.sums).min(axis=(0, 1, 2))


def _choose_biases(layer: _Int8Layer, min_biases: Array, max_biases: Array) -> Array | None:
    """Return the roundest number in each range, if these biases reproduce the actual outputs."""
    if not np.all((min_biases > -MAX_BIAS) & (min_biases <= max_biases) & (max_biases < MAX_BIAS)):
        return None
    biases = np.array(
        [
            round_to_tolerance((low + high) / 2, (high - low) / 2)
            for low, high in zip(min_biases.tolist(), max_biases.tolist(), strict=True)
        ],
        np.int64,
    )
    outputs = requantize(layer.sums + biases, layer.requantization)
    return biases if np.array_equal(outputs, layer.actual) else None


def _find_bias(layer: _Int8Layer, mismatch_mask: Array, first_channel: int) -> Cause | None:
    """Look for one bias in all sums, and then for a bias in each output channel."""
    min_biases, max_biases = _compute_bias_ranges(layer)
    mismatch_count = np.count_nonzero(mismatch_mask)
    if mismatch_count < 2 * MIN_VALUES_PER_PARAMETER:
        return None
    min_common_bias = min_biases.max(keepdims=True)
    max_common_bias = max_biases.min(keepdims=True)
    if (biases := _choose_biases(layer, min_common_bias, max_common_bias)) is not None:
        amount = str(biases[0]) if min_common_bias == max_common_bias else f"about {biases[0]}"
        return Cause("added_bias", f"a bias of {amount} is added to every sum")
    # In a minority of channels, a bias cannot be told from a wrong weight on a constant input.
    is_wrong_channel = mismatch_mask.any(axis=(0, 1, 2))
    min_mismatch_count = MIN_VALUES_PER_PARAMETER * (1 + is_wrong_channel.sum())
    if is_wrong_channel.mean() <= 0.5 or mismatch_count < min_mismatch_count:
        return None
    if (biases := _choose_biases(layer, min_biases, max_biases)) is None:
        return None
    largest = int(np.abs(biases * is_wrong_channel).argmax())
    example = f"{biases[largest]} in channel {first_channel + largest}"
    return Cause("added_bias", f"a bias is added, such as {example}")


def _find_dropped_weight(layer: _Int8Layer, mismatch_mask: Array) -> Cause | None:
    """If only one channel mismatches, find the only weight whose omission reproduces it."""
    wrong_channels = np.flatnonzero(mismatch_mask.any(axis=(0, 1, 2))).tolist()
    if len(wrong_channels) != 1 or np.count_nonzero(mismatch_mask) < MIN_VALUES_PER_PARAMETER:
        return None
    (channel,) = wrong_channels
    sums = layer.sums[..., channel]
    actual = layer.actual[..., channel]
    weights = layer.kernel[..., channel]
    requantization = Requantization(*(array[channel] for array in layer.requantization))
    windows = view_windows(layer.padded_input, layer.kernel.shape[:2])
    probe = tuple(np.argwhere(mismatch_mask[..., channel])[:PROBE_VALUE_COUNT].T)
    # Entry [value, i, j, c] is a probed output without the weight at [i, j, c].
    probe_outputs = requantize(
        sums[probe][:, None, None, None] - windows[probe] * weights, requantization
    )
    is_candidate = (probe_outputs == actual[probe][:, None, None, None]).all(axis=0)
    mismatches = [
        WeightMismatch(1, (i, j, c, channel), float(weights[i, j, c]), 0.0)
        for i, j, c in np.argwhere(is_candidate).tolist()
        if np.array_equal(
            requantize(sums - windows[..., i, j, c] * weights[i, j, c], requantization), actual
        )
    ]
    return Cause("wrong_weights", "", mismatches) if len(mismatches) == 1 else None


def diagnose_requantization(block: Block, layer_index: int, samples: Array) -> Cause | None:
    """If `block` is int8, return a cause that exactly reproduces a layer of the NHWC `samples`."""
    channels = block.shape.get_output_slice(layer_index)
    if not block.requantization or not is_integer_valued(samples[..., : channels.stop]):
        return None
    kernel = block.layers[layer_index][0].kernel.astype(np.int64)
    x = samples[..., : channels.start].astype(np.int64)
    padded_input = pad_same(np.maximum(x, 0), kernel.shape)
    # float64 holds the sums exactly.
    sums = convolve_padded(padded_input, kernel.astype(np.float64)).astype(np.int64)
    actual = samples[..., channels].astype(np.int64)
    layer = _Int8Layer(padded_input, kernel, sums, actual, block.requantization[layer_index])
    mismatch_mask = requantize(sums, layer.requantization) != actual
    if not mismatch_mask.any():
        return None
    return (
        _find_output_rule(layer, mismatch_mask, channels.start)
        or _find_dropped_weight(layer, mismatch_mask)
        or _find_bias(layer, mismatch_mask, channels.start)
    )
