"""Measures that keep elementwise floating-point arithmetic fast."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from densenet_cli.common.arrays import Array, get_exact_integer_limit


@contextmanager
def configure_ufuncs() -> Iterator[None]:
    """Silence floating-point warnings, and let ufuncs process strided rows in place."""
    with np.errstate(all="ignore"):  # On exit, this also restores the buffer size.
        np.setbufsize(16)  # A larger buffer makes NumPy copy strided rows before each loop.
        yield


def flush_subnormals(values: Array) -> Array:
    """Zero the subnormal `values` in place, because they make some processors many times slower."""
    # Adding `offset` rounds a small value to a multiple of the smallest normal number.
    offset = np.finfo(values.dtype).tiny * get_exact_integer_limit(values.dtype)
    values += offset
    values -= offset
    return values
