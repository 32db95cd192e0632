"""The result of a diagnosis. This module is cheap to import, unlike the search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: A cause must explain this many values, and as many more for each parameter fitted to them.
MIN_VALUES_PER_PARAMETER = 8


@dataclass(frozen=True)
class WeightMismatch:
    """A weight that the implementation applied as `actual` instead of `expected`."""

    conv_number: int  # 1, or 2 for the second convolution of a bottleneck layer.
    index: tuple[int, ...]  # In HWIO order.
    expected: float
    actual: float


class Cause(NamedTuple):
    """An explanation of a mismatch. `code` is the value of the JSON key `mistake`."""

    code: str
    description: str
    weights: Sequence[WeightMismatch] = ()


RECTIFIED_OUTPUT = Cause(
    "rectified_output", "the output is rectified, but ReLU applies only when a layer reads it"
)
