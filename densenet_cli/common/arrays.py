"""Array type aliases, the rules for input and result dtypes, and chunk arithmetic."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from densenet_cli.errors import DenseNetError

Array = NDArray[Any]
DType = np.dtype[Any]

_BFLOAT16_SIGNIFICAND_BITS = 8
_PROBE_VALUE_COUNT = 64


def get_dtype(name: str) -> DType:
    """Return the NumPy dtype called `name`, which may also be "bfloat16"."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # Imported on demand, to keep start-up fast.

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float_dtype(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


def is_real_dtype(dtype: DType) -> bool:
    """Return whether `dtype` is a float, integer or boolean type of up to 64 bits."""
    return (is_float_dtype(dtype) or dtype.kind in "iub") and dtype.itemsize <= 8


@np.errstate(all="ignore")
def cast_array(values: Array, dtype: DType) -> Array:
    """Cast `values` to `dtype`. bfloat16 rounds via float32, as hardware does."""
    if dtype.kind == "V" and values.dtype != dtype:
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype, copy=False)


def check_real_dtype(dtype: DType, name: str) -> None:
    if not is_real_dtype(dtype):
        description = {"c": "complex numbers", "U": "text", "S": "text"}.get(dtype.kind, "values")
        raise DenseNetError(
            f"{name} contains {description} ({dtype}), but real numbers of up to 64 bits "
            "are needed.",
            "Save it as float32 or float64.",
        )


def as_real_array(values: ArrayLike, name: str, axes: str) -> Array:
    """Convert the argument `name` to a real array with the dimensions `axes`, such as "N, C"."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # A ragged list, or a GPU tensor.
        raise DenseNetError(f"{name} cannot be converted to an array: {error}") from error
    check_real_dtype(array.dtype, name)
    if array.ndim != axes.count(",") + 1:
        raise DenseNetError(f"{name} has shape {array.shape}, but ({axes}) is needed.")
    return array


def get_result_dtype(*dtypes: DType) -> DType:
    """Return float32 if all `dtypes` are floats of up to 32 bits, and float64 otherwise."""
    fits_float32 = all(is_float_dtype(dtype) and dtype.itemsize <= 4 for dtype in dtypes)
    return np.dtype(np.float32 if fits_float32 else np.float64)


def is_integer_valued(values: Array) -> bool:
    """Return whether no value has a fractional part or is NaN."""
    if not is_float_dtype(values.dtype):
        return True
    # The first values usually include a fraction if any do, which spares a full pass.
    parts = (values.flat[:_PROBE_VALUE_COUNT], values)
    return all((np.rint(part) == part).all() for part in parts)


def get_exact_integer_limit(dtype: DType) -> int:
    """Return the bound up to which the float `dtype` represents all integers: 2²⁴ for float32."""
    is_bfloat16 = dtype.kind == "V"
    return 1 << (_BFLOAT16_SIGNIFICAND_BITS if is_bfloat16 else int(np.finfo(dtype).nmant) + 1)


def split_range(item_count: int, chunk_size: int) -> list[range]:
    """Split `range(item_count)` into ranges of `chunk_size`. The last may be shorter."""
    return [
        range(start, min(start + chunk_size, item_count))
        for start in range(0, item_count, chunk_size)
    ]


def find_largest_divisor(number: int, max_divisor: int) -> int:
    """Return the largest divisor of `number` that is at most `max_divisor`."""
    candidates = range(min(number, max_divisor), 0, -1)
    return next(divisor for divisor in candidates if number % divisor == 0)


def compute_chunk_size(item_count: int, max_chunk_size: int, chunk_count_multiple: int = 1) -> int:
    """Return a size of at most `max_chunk_size` that splits `item_count` into nearly equal chunks.

    The chunk count is rounded up to a multiple of `chunk_count_multiple`, such as a thread count.
    """
    items_per_round = max(max_chunk_size, 1) * chunk_count_multiple
    chunk_count = -(-item_count // items_per_round) * chunk_count_multiple
    return max(1, -(-item_count // max(chunk_count, 1)))
