"""Detect a sum that is accumulated in half precision.

Rounding errors look like noise, so no bound can confirm this cause. Instead, the summation is
emulated on a few pixels, and must reproduce most of their wrong values bit for bit. Correct values
are no confirmation: with integers or few terms, any accumulator gives them.
"""

from collections.abc import Iterator

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.windows import view_windows
from densenet_cli.verification.comparison.precision import PRECISIONS, Precision, round_to_precision
from densenet_cli.verification.diagnosis.cause import MIN_VALUES_PER_PARAMETER, Cause
from densenet_cli.verification.diagnosis.layer_sample import LayerSample

EMULATED_PIXEL_COUNT = 32
MIN_EQUAL_FRACTION = 0.8


def _select_pixels(sample: LayerSample) -> tuple[Array, ...]:
    """Return the indices of evenly spaced pixels that are usable and have a wrong value."""
    has_mismatch = (np.abs(sample.error_ratios) > 1).any(axis=3)
    indices = np.nonzero(sample.usable_pixel_mask & has_mismatch)
    stride = max(1, len(indices[0]) // EMULATED_PIXEL_COUNT)
    return tuple(axis_indices[::stride][:EMULATED_PIXEL_COUNT] for axis_indices in indices)


def _generate_term_sequences(products: Array) -> Iterator[Array]:
    """Yield the terms of each common summation order, as (term, variant, pixel, k).

    `products` is (tap, channel, variant, pixel, k).
    """
    yield products.sum(axis=1)  # One full-precision partial sum for each tap.
    yield products.sum(axis=0)  # One for each channel.
    yield products.reshape(-1, *products.shape[2:])
    yield products.swapaxes(0, 1).reshape(-1, *products.shape[2:])


def _is_accumulated_in(sample: LayerSample, precision: Precision) -> bool:
    """Emulate each summation order, with the operands and the terms each rounded or not."""
    pixel_indices = _select_pixels(sample)
    actual = sample.actual[pixel_indices]
    if actual.size < MIN_VALUES_PER_PARAMETER:
        return False
    mismatch_mask = np.abs(sample.error_ratios[pixel_indices]) > 1
    kh, kw, channel_count, k = sample.kernel.shape
    windows = view_windows(sample.padded_input, (kh, kw))[pixel_indices]
    windows = windows.reshape(-1, kh * kw, channel_count, 1)
    kernel = sample.kernel.reshape(-1, channel_count, k)
    rounded_products = round_to_precision(windows, precision) * round_to_precision(
        kernel, precision
    )
    products = np.array([rounded_products, windows * kernel]).transpose(2, 3, 0, 1, 4)
    for terms in _generate_term_sequences(products):
        if len(terms) == 1:  # Rounding a single term is correct.
            continue
        variants = np.concatenate([terms, round_to_precision(terms, precision)], axis=1)
        accumulator = np.zeros(variants.shape[1:])
        for term in variants:
            accumulator = round_to_precision(accumulator + term, precision)
        is_equal = accumulator == actual
        equal_fractions = np.minimum(
            is_equal.mean(axis=(1, 2)), is_equal[:, mismatch_mask].mean(axis=1)
        )
        if equal_fractions.max() >= MIN_EQUAL_FRACTION:
            return True
    return False


def diagnose_accumulator(sample: LayerSample) -> Cause | None:
    for precision in (PRECISIONS["bfloat16"], PRECISIONS["float16"]):
        is_representable = (round_to_precision(sample.actual, precision) == sample.actual).all()
        if is_representable and _is_accumulated_in(sample, precision):
            return Cause(
                "narrow_sum",
                f"the sum is kept in {precision.name}, but it needs float32 until it is complete",
            )
    return None
