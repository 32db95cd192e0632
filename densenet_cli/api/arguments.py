"""Validate the integer arguments of library calls."""

import numpy as np

from densenet_cli.common.shapes import Size
from densenet_cli.errors import DenseNetError


def parse_count(value: object, name: str) -> int:
    """Return `value`, a non-negative integer of any Python or NumPy type, as an `int`."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int):
        raise DenseNetError(f"{name} is {value!r}, but must be an integer.")
    if value < 0:
        raise DenseNetError(f"{name} is {value}, but cannot be negative.")
    return int(value)


def parse_count_pair(value: object, name: str) -> Size:
    """Return (height, width) from a sequence of two counts, or from one count for both axes."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        count = parse_count(value, name)
        return count, count
    if len(value) not in (1, 2):
        raise DenseNetError(f"{name} is {value!r}, but must be an integer or (height, width).")
    return parse_count(value[0], f"{name}[0]"), parse_count(value[-1], f"{name}[1]")
