"""Least-squares fits of a layer's errors.

A convolution is linear in its kernel, so its error equals its input windows times the kernel's
error, and least squares can recover the latter. A full kernel needs more pixels than an output
channel has weights. Most bugs only move or scale slices along one axis, which needs far fewer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.windows import view_windows
from densenet_cli.verification.diagnosis.layer_sample import LayerSample

MAX_UNKNOWN_COUNT = 2600
EQUATIONS_PER_UNKNOWN = 4
MIN_PIXEL_COUNT = 256
# A coefficient is kept only if it is this many standard errors from zero.
MIN_T_STATISTIC = 6
# A fit is discarded if its residual variance exceeds this fraction of the mean squared error.
MAX_RESIDUAL_VARIANCE_FRACTION = 0.8
# This is added to the residual variance, so that an exact fit still has standard errors.
MIN_RESIDUAL_VARIANCE = 1e-4
RIDGE_PENALTY = 1e-11


class PixelSelection(NamedTuple):
    """The last convolution's input windows at some pixels, with the outputs' errors and bounds."""

    windows: Array  # (pixel, tap, channel)
    error_ratios: Array  # (pixel, k)
    bound: Array  # (pixel, k)


def choose_pixel_count(sample: LayerSample, unknown_count: int) -> int:
    """Return the number of pixels to fit `unknown_count` unknowns that all outputs share."""
    return max(MIN_PIXEL_COUNT, EQUATIONS_PER_UNKNOWN * unknown_count // sample.actual.shape[3])


def select_pixels(sample: LayerSample, pixel_count: int, margin: int = 0) -> PixelSelection:
    """Select up to `pixel_count` pixels, with windows that `margin` enlarges on every side.

    Half are those with the largest errors, because a bug may affect few pixels. The rest are
    random.
    """
    usable_mask = sample.usable_pixel_mask
    pixel_errors = np.where(usable_mask, np.abs(sample.error_ratios).max(axis=3), -1)
    ranking = np.argsort(-pixel_errors, axis=None)[: usable_mask.sum()]
    largest, remaining = np.split(ranking, [pixel_count // 2])
    flat_indices = np.concatenate([largest, np.random.RandomState(0).permutation(remaining)])
    indices = np.unravel_index(flat_indices[:pixel_count], usable_mask.shape)
    padded = np.pad(sample.padded_input, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    kh, kw, channel_count, _ = sample.kernel.shape
    window_size = (kh + 2 * margin, kw + 2 * margin)
    windows = view_windows(padded, window_size)[indices]
    windows = windows.reshape(-1, window_size[0] * window_size[1], channel_count)
    return PixelSelection(windows, sample.error_ratios[indices], sample.bound[indices])


def solve_least_squares(design: Array, targets: Array) -> Array:
    """Solve `design` (equation, unknown) @ coefficients = `targets` (equation, target).

    Coefficients that are not significant are returned as zero.
    """
    equation_count, unknown_count = design.shape
    gram = design.T @ design
    column_norms = np.sqrt(gram.diagonal())[:, None] + 1e-150
    gram /= column_norms
    gram /= column_norms.T
    np.fill_diagonal(gram, gram.diagonal() + RIDGE_PENALTY)
    normalized_solution = np.linalg.solve(gram, design.T @ targets / column_norms)
    solution: Array = normalized_solution / column_norms
    squared_residuals = np.square(targets - design @ solution).sum(axis=0)
    residual_variance = squared_residuals / max(equation_count - unknown_count, 1)
    if residual_variance.mean() > MAX_RESIDUAL_VARIANCE_FRACTION * np.square(targets).mean():
        return np.zeros_like(solution)  # This also saves the cost of the inverse.
    variance = np.outer(np.linalg.inv(gram).diagonal(), residual_variance + MIN_RESIDUAL_VARIANCE)
    is_significant = normalized_solution**2 > MIN_T_STATISTIC**2 * variance
    return np.asarray(solution * is_significant)


def fit_components(components: Array, pixels: PixelSelection) -> Array:
    """Return the coefficients (...) with which `components` (pixel, k, ...) sum to the errors."""
    design = components.reshape(*pixels.bound.shape, -1) / pixels.bound[..., None]
    targets = pixels.error_ratios.reshape(-1, 1)
    coefficients = solve_least_squares(design.reshape(len(targets), -1), targets)
    return coefficients.reshape(components.shape[2:])


def generate_gain_candidates(gains: Array, sample: LayerSample) -> Iterator[tuple[Array, int]]:
    """Yield the fitted `gains` as integers, as one common factor, and individually.

    Each candidate differs from 1 somewhere, and comes with its number of fitted parameters.
    """
    integer_gains = np.rint(gains)
    is_nearly_integer = np.abs(gains - integer_gains) < sample.relative_bound.max() / 2
    gains = np.where(is_nearly_integer, integer_gains, gains)
    if (integer_gains != 1).any():
        yield integer_gains, 0
    changed_mask = gains != 1
    if changed_mask.any():
        yield np.where(changed_mask, gains[changed_mask].mean(), 1), 1
        yield gains, int(changed_mask.sum())
