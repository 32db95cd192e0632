"""Hypotheses from a least-squares fit of the input channels' gains, or of every weight."""

from collections.abc import Iterator, Mapping

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.diagnosis.cause import Cause, WeightMismatch
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.layer_sample import LayerSample
from densenet_cli.verification.diagnosis.least_squares import (
    MAX_UNKNOWN_COUNT,
    choose_pixel_count,
    fit_components,
    generate_gain_candidates,
    select_pixels,
    solve_least_squares,
)
from densenet_cli.verification.diagnosis.wording import (
    describe_reordering,
    format_subject,
    list_factors,
)
from densenet_cli.verification.diagnosis.wrong_weights import (
    MAX_WEIGHT_COUNT,
    generate_hypotheses_for_weights,
)

# An input channel with a lower gain may have been exchanged with another one.
MAX_DISPLACED_GAIN = 0.7
MAX_DISPLACED_CHANNEL_COUNT = 16
# The fit of a full kernel needs this many pixels for each weight of an output channel.
PIXELS_PER_WEIGHT = 1.5
MIN_FULL_FIT_PIXEL_COUNT = 1024


def _get_input_noun(sample: LayerSample) -> str:
    return "bottleneck channel" if len(sample.steps) > 1 else "input channel"


def _build_gain_cause(sample: LayerSample, gains: Array) -> Cause:
    """Describe the input channels whose entry in `gains` is not 1."""
    changed = np.flatnonzero(gains != 1)
    subject = format_subject(_get_input_noun(sample), changed.tolist())
    if gains[changed].any():
        return Cause("scaled_inputs", f"{subject} scaled by {list_factors(gains[changed])}")
    return Cause("ignored_inputs", f"{subject} ignored")


def _generate_reordering(sample: LayerSample, sources: Mapping[int, int]) -> Iterator[Hypothesis]:
    """`sources` maps input channels to the channel whose weights they are multiplied by."""
    moved = {channel: source for channel, source in sources.items() if channel != source}
    if moved:
        order = [moved.get(channel, channel) for channel in range(sample.kernel.shape[2])]
        cause = Cause("reordered_inputs", describe_reordering(_get_input_noun(sample), moved))
        yield Hypothesis(cause, sample.replace_step(-1, kernel=sample.kernel[:, :, order]))


def generate_input_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Fit a gain for each input channel, and then a permutation of those whose gain is low."""
    channel_count, k = sample.kernel.shape[2:]
    if channel_count > MAX_UNKNOWN_COUNT:
        return
    pixels = select_pixels(sample, choose_pixel_count(sample, channel_count))
    channel_kernels = sample.kernel.reshape(-1, channel_count, k).swapaxes(0, 1)
    contributions = pixels.windows.transpose(2, 0, 1) @ channel_kernels  # (channel, pixel, k)
    fitted_gains = 1 + fit_components(np.moveaxis(contributions, 0, 2), pixels)
    for gains, parameter_count in generate_gain_candidates(fitted_gains, sample):
        if np.ptp(gains) > 0:  # Equal gains are a gain of the whole layer.
            steps = sample.replace_step(-1, kernel=sample.kernel * gains[:, None])
            yield Hypothesis(_build_gain_cause(sample, gains), steps, parameter_count)

    displaced = np.flatnonzero(fitted_gains < MAX_DISPLACED_GAIN)
    if 1 < len(displaced) <= MAX_DISPLACED_CHANNEL_COUNT:
        # Entry [p, k, i, j] is the output of channel i's window under channel j's weights.
        products = np.einsum(
            "pti,jtk->pkij",
            pixels.windows[..., displaced],
            channel_kernels[displaced],
            optimize=True,
        )
        mixing = np.eye(len(displaced)) + fit_components(products, pixels)
        sources = displaced[mixing.argmax(axis=1)]
        yield from _generate_reordering(
            sample, dict(zip(displaced.tolist(), sources.tolist(), strict=True))
        )


def _fit_kernel_change(sample: LayerSample, pixel_count: int) -> Array:
    """Return the significant part of the applied kernel minus `sample.kernel`."""
    pixels = select_pixels(sample, pixel_count)
    # All outputs share one design matrix, so the bounds are approximated as an outer product.
    channel_scales = pixels.bound.mean(axis=0)
    pixel_scales = (pixels.bound / channel_scales).mean(axis=1, keepdims=True)
    design = pixels.windows.reshape(len(pixel_scales), -1) / pixel_scales
    targets = pixels.error_ratios * pixels.bound / pixel_scales / channel_scales
    change = (solve_least_squares(design, targets) * channel_scales).reshape(sample.kernel.shape)
    exceeds_weight_rounding = np.abs(change) > sample.relative_bound * np.abs(sample.kernel)
    return np.asarray(change * exceeds_weight_rounding)


def _match_input_channels(kernel: Array, applied_kernel: Array) -> dict[int, int]:
    """Map each input channel that differs in `applied_kernel` to the nearest one of `kernel`."""
    expected_rows = kernel.swapaxes(0, 2).reshape(kernel.shape[2], -1)
    applied_rows = applied_kernel.swapaxes(0, 2).reshape(expected_rows.shape)
    distances = np.square(expected_rows).sum(axis=1) - 2 * applied_rows @ expected_rows.T
    differing = np.flatnonzero((expected_rows != applied_rows).any(axis=1))
    return {channel: int(distances[channel].argmin()) for channel in differing.tolist()}


def generate_full_kernel_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Fit every weight of the last convolution, if `sample` has enough pixels."""
    kernel = sample.kernel
    conv_index = len(sample.steps) - 1
    unknown_count = kernel[..., 0].size
    required_pixel_count = int(PIXELS_PER_WEIGHT * unknown_count)
    if unknown_count > MAX_UNKNOWN_COUNT or required_pixel_count > sample.usable_pixel_mask.sum():
        return
    change = _fit_kernel_change(sample, max(MIN_FULL_FIT_PIXEL_COUNT, required_pixel_count))
    applied_kernel = kernel + change
    yield from _generate_reordering(sample, _match_input_channels(kernel, applied_kernel))
    changed_count = int(np.count_nonzero(change))
    if changed_count > MAX_WEIGHT_COUNT:
        index = tuple(map(int, np.unravel_index(np.abs(change).argmax(), kernel.shape)))
        cause = Cause(
            "other_kernel",
            f"{changed_count:,} of {kernel.size:,} weights differ. At worst, the layer",
            [WeightMismatch(conv_index + 1, index, kernel[index], applied_kernel[index])],
        )
        yield Hypothesis(cause, sample.replace_step(-1, kernel=applied_kernel), changed_count)
    elif changed_count:
        indices = map(tuple, np.argwhere(change).tolist())
        applied_weights = {index: float(applied_kernel[index]) for index in indices}
        yield from generate_hypotheses_for_weights(sample, conv_index, applied_weights)
