"""The floating-point formats whose rounding errors a comparison can allow for."""

import sys
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, DType


class Precision(NamedTuple):
    """A number format, and the rounding errors that a correct implementation may make in it."""

    name: str
    significand_bits: int
    max_value: float
    #: Below this magnitude, a value is subnormal or may be flushed, so its error stops shrinking.
    underflow_threshold: float
    #: The end-to-end criterion's bound, as a fraction of a value's scale.
    end_to_end_tolerance: float
    #: The allowance for low-precision operands, in unit roundoffs of a value's own scale.
    operand_roundings: float = 0
    #: The same allowance for Winograd, in unit roundoffs of the largest scale in a value's tile.
    tile_roundings: float = 0
    #: Both allowances grow by this factor with BN, which adds several rounded operands.
    batch_norm_factor: float = 1.5

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding to nearest."""
        return 2.0**-self.significand_bits

    @property
    def accumulator_roundoff(self) -> float:
        """The unit roundoff of sums, which low-precision formats accumulate in float32."""
        return min(self.unit_roundoff, 2.0**-24)

    @property
    def underflow_error(self) -> float:
        """The absolute error of a result that is subnormal or flushed to zero."""
        return 2 * self.unit_roundoff * self.underflow_threshold

    @property
    def overflow_threshold(self) -> float:
        """The magnitude from which rounding errors can make a value overflow."""
        return 0.99 * self.max_value

    @property
    def is_low_precision(self) -> bool:
        return self.operand_roundings > 0


_FLOAT32_MAX = float(np.finfo(np.float32).max)
# Flushing a float32 subnormal to zero is one rounding error of a value of this magnitude.
_FLOAT32_FLUSH_THRESHOLD = 2.0 ** (24 - 126)

#: From finest to coarsest. float16 precedes TF32, which rounds alike but has a wider range.
PRECISIONS = {
    precision.name: precision
    for precision in [
        Precision("float64", 53, sys.float_info.max, 0, 1e-12),
        Precision("float32", 24, _FLOAT32_MAX, _FLOAT32_FLUSH_THRESHOLD, 2e-5),
        Precision("float16", 11, 65504, 2.0**-14, 4e-3, 3, 2),
        Precision("tf32", 11, _FLOAT32_MAX, _FLOAT32_FLUSH_THRESHOLD, 4e-3, 3, 2),
        Precision("bfloat16", 8, _FLOAT32_MAX, _FLOAT32_FLUSH_THRESHOLD, 3.2e-2, 4.5, 0, 2.5),
    ]
}

#: The precision of an int8 block, whose outputs must equal the expected values.
INT8 = PRECISIONS["float64"]._replace(name="int8")


def select_coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: (-precision.significand_bits, precision.max_value))


def get_precision(dtype: DType) -> Precision:
    """Return the precision of a float `dtype`, or float64 for an integer type."""
    return PRECISIONS.get(dtype.name, PRECISIONS["float64"])


def round_to_precision(values: Array, precision: Precision, *, truncate: bool = False) -> Array:
    """Return `values` in float64, rounded to nearest even or, with `truncate`, toward zero.

    Values beyond `precision.max_value` do not overflow.
    """
    min_exponent = -13 if precision.name == "float16" else -1000
    exponents = np.maximum(np.frexp(values)[1], min_exponent) - precision.significand_bits
    significands = np.ldexp(values.astype(np.float64, copy=False), -exponents)
    rounded = np.trunc(significands) if truncate else np.rint(significands)
    return np.asarray(np.ldexp(rounded, exponents))
