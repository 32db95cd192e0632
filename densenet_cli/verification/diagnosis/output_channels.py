"""Hypotheses that express the actual output channels in terms of the expected ones."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.layer_sample import LayerSample
from densenet_cli.verification.diagnosis.least_squares import generate_gain_candidates
from densenet_cli.verification.diagnosis.wording import (
    describe_reordering,
    format_factor,
    format_subject,
    list_factors,
)

# A uniform gain is printed to within this many standard errors.
GAIN_STANDARD_ERRORS = 3


def _build_gain_cause(sample: LayerSample, gains: Array) -> Cause:
    """Describe the output channels whose entry in `gains` is not 1."""
    changed = np.flatnonzero(gains != 1)
    subject = format_subject("output channel", (sample.first_channel + changed).tolist())
    if gains[changed].any():
        return Cause("scaled_kernel", f"{subject} scaled by {list_factors(gains[changed])}")
    return Cause("zero_outputs", f"{subject} left at zero")


def generate_zero_layer_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    if not sample.actual.any():
        cause = _build_gain_cause(sample, np.zeros(sample.actual.shape[3]))
        yield Hypothesis(cause, sample.steps, postprocess=np.zeros_like, is_uniform_gain=True)


def _fit_uniform_gain(sample: LayerSample) -> Hypothesis:
    """Regress the actual values on the expected ones, each weighted by 1 / bound²."""
    actual = sample.actual / sample.bound
    expected = sample.expected / sample.bound
    squared_norm = np.square(expected).sum()
    gain = float((actual * expected).sum() / squared_norm)
    # This estimate of the standard error does not assume that all residuals have one variance.
    standard_error = (
        math.sqrt(np.square(expected * (actual - gain * expected)).sum()) / squared_norm
    )
    factor = format_factor(gain, GAIN_STANDARD_ERRORS * standard_error)
    return Hypothesis(
        Cause("scaled_kernel", f"the kernel is scaled by {factor}"),
        sample.steps,
        postprocess=partial(np.multiply, gain),
        is_uniform_gain=True,
    )


def _fit_bias(sample: LayerSample, weights: Array) -> Hypothesis:
    errors = (sample.actual - sample.expected).reshape(weights.shape)
    biases = (errors * weights).sum(axis=0) / weights.sum(axis=0)
    largest = int(np.abs(biases).argmax())
    example = f"{biases[largest]:.4g} in channel {sample.first_channel + largest}"
    cause = Cause("added_bias", f"a bias is added, such as {example}")
    return Hypothesis(cause, sample.steps, len(biases), postprocess=partial(np.add, biases))


def generate_output_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Yield a gain for the layer, gains for its channels, a channel order and a bias."""
    if sample.actual.any():
        yield _fit_uniform_gain(sample)
    k = sample.actual.shape[3]
    actual = sample.actual.reshape(-1, k)
    expected = sample.expected.reshape(-1, k)
    weights = sample.bound.reshape(-1, k) ** -2.0
    weights /= weights.max(axis=0)
    # Entry [i, j] relates actual channel i to expected channel j, with channel i's weights.
    dot_products = (actual * weights).T @ expected
    squared_norms = weights.T @ expected**2 + 1e-300
    is_wrong_channel = np.abs(sample.error_ratios).max(axis=(0, 1, 2)) > 1

    fitted_gains = np.where(is_wrong_channel, np.diagonal(dot_products / squared_norms), 1)
    for gains, parameter_count in generate_gain_candidates(fitted_gains, sample):
        if np.ptp(gains) > 0:  # Equal gains are the uniform gain above.
            steps = sample.replace_step(-1, kernel=sample.kernel * gains)
            yield Hypothesis(_build_gain_cause(sample, gains), steps, parameter_count)

    nearest_channels = (squared_norms - 2 * dot_products).argmin(axis=1)
    sources = np.where(is_wrong_channel, nearest_channels, np.arange(k))
    moved = {
        sample.first_channel + channel: sample.first_channel + source
        for channel, source in enumerate(sources.tolist())
        if channel != source
    }
    if moved:
        cause = Cause("reordered_outputs", describe_reordering("output channel", moved))
        yield Hypothesis(cause, sample.replace_step(-1, kernel=sample.kernel[..., sources]))

    # In a minority of channels, a bias cannot be told from a wrong weight on a constant input.
    if is_wrong_channel.mean() > 0.5:
        yield _fit_bias(sample, weights)
