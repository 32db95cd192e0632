"""Find a few wrong weights: those whose activations correlate best with the errors."""

from collections.abc import Iterator, Mapping

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import get_same_padding
from densenet_cli.verification.diagnosis.cause import (
    MIN_VALUES_PER_PARAMETER,
    Cause,
    WeightMismatch,
)
from densenet_cli.verification.diagnosis.hypothesis import ConvStep, Hypothesis, convolve_padded
from densenet_cli.verification.diagnosis.layer_sample import LayerSample

MAX_WEIGHT_COUNT = 8
# An output channel needs a further weight while one of its residuals exceeds this many bounds.
MAX_FINAL_RESIDUAL = 0.7
# Each further weight must explain this fraction of its channel's squared residuals.
MIN_EXPLAINED_FRACTION = 0.08
# Two weights cannot be told apart if the second leaves less than this many times the first's
# squared residuals.
MIN_RUNNER_UP_RATIO = 1.2
# A weight is reported only if it changes some value by more than this many bounds.
MIN_WEIGHT_EFFECT = 0.5
# A fitted weight below this fraction of the expected one is also tried as exactly zero.
MAX_ZERO_FRACTION = 1 / 8
# A weight of zero has a fitted index but no fitted value.
ZERO_WEIGHT_PARAMETER_COUNT = 0.5
# In a bottleneck layer's first convolution the ranking is approximate, so several are refined.
BOTTLENECK_CANDIDATE_COUNT = 4
GAUSS_NEWTON_ITERATION_COUNT = 6
# The weights of two input channels whose activations are more similar cannot be told apart.
MAX_COSINE_SIMILARITY = 0.995

WeightIndex = tuple[int, ...]


def _compute_weight_gradient(padded: Array, output_gradient: Array) -> Array:
    """Return for each weight, as HWIO, the sum of its activations times `output_gradient`."""
    _, height, width, k = output_gradient.shape
    kernel_size = (padded.shape[1] - height + 1, padded.shape[2] - width + 1)
    shifted = np.zeros((*padded.shape[:3], *kernel_size, k))
    for i, j in np.ndindex(kernel_size):
        shifted[:, i : i + height, j : j + width, i, j] = output_gradient
    return np.moveaxis(np.tensordot(padded, shifted, ([0, 1, 2], [0, 1, 2])), 0, 2)


def _rank_weights(scores: Array, count: int) -> list[WeightIndex]:
    """Return the indices of the `count` largest finite `scores`, from the largest."""
    flat_indices = np.argsort(-np.nan_to_num(scores, posinf=0), axis=None)[:count]
    return [tuple(map(int, np.unravel_index(index, scores.shape))) for index in flat_indices]


def _build_hypothesis(
    sample: LayerSample, conv_index: int, applied_weights: Mapping[WeightIndex, float]
) -> Hypothesis:
    kernel = sample.steps[conv_index].kernel
    applied_kernel = kernel.copy()
    mismatches = []
    for index, weight in sorted(applied_weights.items()):
        applied_kernel[index] = weight
        mismatches.append(WeightMismatch(conv_index + 1, index, float(kernel[index]), weight))
    return Hypothesis(
        Cause("wrong_weights", "", mismatches),
        sample.replace_step(conv_index, kernel=applied_kernel),
        sum(1 if weight else ZERO_WEIGHT_PARAMETER_COUNT for weight in applied_weights.values()),
    )


def generate_hypotheses_for_weights(
    sample: LayerSample, conv_index: int, applied_weights: Mapping[WeightIndex, float]
) -> Iterator[Hypothesis]:
    """Yield the fitted `applied_weights` with the nearly zero ones set to zero, and unchanged."""
    kernel = sample.steps[conv_index].kernel
    zeroed_weights = {
        index: weight if abs(weight) > MAX_ZERO_FRACTION * abs(kernel[index]) else 0.0
        for index, weight in applied_weights.items()
    }
    yield _build_hypothesis(sample, conv_index, zeroed_weights)
    if zeroed_weights != applied_weights:
        yield _build_hypothesis(sample, conv_index, applied_weights)


def _choose_next_weight(scores: Array, residuals: Array) -> WeightIndex | None:
    """Return the weight with the best score, or None if it explains little or is ambiguous.

    A weight's entry in `scores` is how much fitting it would reduce the squared `residuals`.
    """
    best, *runners_up = _rank_weights(scores, 2)
    output_channel = best[3]
    squared_residual = np.square(residuals[..., output_channel]).sum()
    if not scores[best] > MIN_EXPLAINED_FRACTION * squared_residual:
        return None
    remainder = squared_residual - scores[best]
    is_ambiguous = remainder < squared_residual / 2 and any(
        index[3] == output_channel
        and squared_residual - scores[index] < MIN_RUNNER_UP_RATIO * remainder + 1
        for index in runners_up
    )
    return None if is_ambiguous else best


def generate_weight_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Search the last convolution by orthogonal matching pursuit.

    Each iteration adds the weight that best explains the residuals, and refits its channel.
    """
    padded = sample.padded_input
    _, height, width, _ = sample.actual.shape
    squared_norms = _compute_weight_gradient(padded**2, sample.bound**-2.0)
    residuals = sample.error_ratios.copy()
    regressors: dict[WeightIndex, Array] = {}
    changes: dict[WeightIndex, float] = {}
    while len(regressors) < MAX_WEIGHT_COUNT:
        # Channels that already fit would only contribute noise.
        is_unexplained = np.abs(residuals).max(axis=(0, 1, 2)) > MAX_FINAL_RESIDUAL
        if not is_unexplained.any():
            break
        correlations = _compute_weight_gradient(padded, residuals / sample.bound)
        index = _choose_next_weight(correlations**2 / squared_norms * is_unexplained, residuals)
        if index is None or index in regressors:
            return
        i, j, input_channel, output_channel = index
        activations = padded[:, i : i + height, j : j + width, input_channel]
        regressors[index] = (activations / sample.bound[..., output_channel]).ravel()
        channel_indices = [index for index in regressors if index[3] == output_channel]
        design = np.stack([regressors[index] for index in channel_indices], axis=1)
        targets = sample.error_ratios[..., output_channel]
        solution = np.linalg.lstsq(design, targets.ravel())[0]
        residuals[..., output_channel] = targets - (design @ solution).reshape(targets.shape)
        changes.update(zip(channel_indices, solution.tolist(), strict=True))
    applied_weights = {
        index: float(sample.kernel[index] + change)
        for index, change in changes.items()
        if np.abs(change * regressors[index]).max() > MIN_WEIGHT_EFFECT
    }
    if applied_weights:
        yield from generate_hypotheses_for_weights(sample, len(sample.steps) - 1, applied_weights)


def _score_bottleneck_weights(sample: LayerSample, activations: Array) -> Array:
    """Score the first convolution's weights, by backpropagating the errors through the second."""
    last_step = sample.steps[-1]
    is_active = sample.last_step_input * last_step.scale + last_step.shift > 0
    slopes = last_step.scale * is_active
    reversed_padding = [get_same_padding(side)[::-1] for side in sample.kernel.shape[:2]]
    pad_widths = [(0, 0), *reversed_padding, (0, 0)]
    transposed_kernel = sample.kernel[::-1, ::-1].swapaxes(2, 3)
    padded_errors = np.pad(sample.error_ratios / sample.bound, pad_widths)
    gradient = convolve_padded(padded_errors, transposed_kernel) * slopes
    padded_weights = np.pad(sample.bound**-2.0, pad_widths)
    curvature = convolve_padded(padded_weights, transposed_kernel**2) * slopes**2
    correlations = _compute_weight_gradient(activations, gradient)
    return np.asarray(correlations**2 / _compute_weight_gradient(activations**2, curvature))


def _fit_bottleneck_weight(
    sample: LayerSample, activations: Array, index: WeightIndex
) -> float | None:
    """Return the applied value of the first convolution's weight at `index`.

    The ReLU between the convolutions makes the fit nonlinear, so it uses Gauss-Newton iterations.
    The result is None if the weight changes too few bottleneck values to be identified.
    """
    first_step, last_step = sample.steps
    _, _, input_channel, hidden_channel = index
    channel_step = ConvStep(
        last_step.kernel[:, :, [hidden_channel]],
        np.asarray(last_step.scale)[hidden_channel],
        np.asarray(last_step.shift)[hidden_channel],
    )
    hidden = sample.last_step_input[..., [hidden_channel]]
    direction = activations[..., [input_channel]]
    baseline = channel_step.compute_output(hidden)
    increment = 1e-4 * np.abs(first_step.kernel).max()
    change = 0.0
    for _ in range(GAUSS_NEWTON_ITERATION_COUNT):
        output = channel_step.compute_output(hidden + change * direction)
        perturbed_output = channel_step.compute_output(hidden + (change + increment) * direction)
        jacobian = (perturbed_output - output) / increment / sample.bound
        residuals = sample.error_ratios - (output - baseline) / sample.bound
        change += float((jacobian * residuals).sum() / np.square(jacobian).sum())
    # One bottleneck value affects many outputs, but counts as only one observation.
    effects = np.abs(
        channel_step.compute_padded_input(hidden + change * direction)
        - channel_step.compute_padded_input(hidden)
    )
    if np.count_nonzero(effects > effects.max() / 16) < MIN_VALUES_PER_PARAMETER:
        return None
    return float(first_step.kernel[index] + change)


def _has_similar_channel(activations: Array, channel: int) -> bool:
    """Return whether another channel is nearly a multiple of `channel`, as two constants are."""
    columns = activations.reshape(-1, activations.shape[3])
    norms = np.linalg.norm(columns, axis=0)
    similarities = columns[:, channel] @ columns / (norms[channel] * norms)
    return bool(np.count_nonzero(similarities > MAX_COSINE_SIMILARITY) > 1)


def generate_bottleneck_weight_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Search for one wrong weight in the first convolution of a bottleneck layer."""
    if len(sample.steps) < 2:
        return
    activations = sample.steps[0].compute_padded_input(sample.x)
    scores = _score_bottleneck_weights(sample, activations)
    for index in _rank_weights(scores, BOTTLENECK_CANDIDATE_COUNT):
        if _has_similar_channel(activations, index[2]):
            continue
        applied_weight = _fit_bottleneck_weight(sample, activations, index)
        if applied_weight is not None:
            yield from generate_hypotheses_for_weights(sample, 0, {index: applied_weight})
