"""Phrases that the descriptions of several causes share."""

from collections.abc import Collection, Mapping

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.comparison.location import format_indices, join_with_and
from densenet_cli.verification.diagnosis.cause import Cause

MAX_LISTED_FACTORS = 4
# A factor is printed to within this fraction of its distance from 0 or 1, whichever is less.
FACTOR_TOLERANCE = 1e-3
MAX_SIGNIFICANT_DIGITS = 17


def round_to_tolerance(value: float, tolerance: float) -> float:
    """Return the number with the fewest significant digits within `tolerance` of `value`."""
    for digit_count in range(1, MAX_SIGNIFICANT_DIGITS):
        rounded = float(f"{value:.{digit_count}g}")
        if abs(rounded - value) <= tolerance:
            return rounded
    return value


def format_factor(factor: float, uncertainty: float = 0) -> str:
    """Format `factor` without the digits that its `uncertainty` makes meaningless."""
    tolerance = max(uncertainty, FACTOR_TOLERANCE * min(abs(factor), abs(factor - 1)))
    return f"{round_to_tolerance(factor, tolerance):.15g}"


def format_subject(noun: str, indices: Collection[int]) -> str:
    """Return a phrase such as "channel 3 is" or "channels 3–5 are"."""
    verb = "are" if len(indices) > 1 else "is"
    return f"{format_indices(noun, indices)} {verb}"


def list_factors(factors: Array) -> str:
    distinct_factors = dict.fromkeys(map(format_factor, np.asarray(factors).tolist()))
    return join_with_and(list(distinct_factors)[:MAX_LISTED_FACTORS])


def describe_reordering(noun: str, sources: Mapping[int, int]) -> str:
    """`sources` maps each misplaced channel to the channel whose weights it has."""
    if len(sources) == 2 and set(sources) == set(sources.values()):
        return f"{format_indices(noun, sources)} are swapped"
    channel, source = next(iter(sources.items()))
    example = f"{noun} {channel} has the weights of {noun} {source}"
    if len(sources) == 1:
        return example
    return f"{format_indices(noun, sources)} are mixed up: {example}"


def restrict_to_conv(cause: Cause, conv_index: int) -> Cause:
    """Return `cause` with a description that names one convolution of a bottleneck layer."""
    return cause._replace(description=f"in conv{conv_index + 1}, {cause.description}")
