"""Distinguish harmless metadata in a block's files from parameters that would change the output.

A scalar or a string may accompany the kernels, but not if it names a layer parameter, such as a
zero point or a stride, with another value than the one that densenet computes with.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from densenet_cli.common.arrays import is_real_dtype
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.int8 import INT8_MAX, INT8_MIN

# The patterns match keys in snake case.
_ZERO_POINT = re.compile(r"zero_?point|(^|_)zp$")
_FIXED_PARAMETERS: list[tuple[re.Pattern[str], object]] = [
    (_ZERO_POINT, 0),
    (re.compile(r"bias|(^|_)(offset|shift|slope)s?(_\d+)?$"), 0),
    (re.compile(r"(^|_)(scale|multiplier|stride|dilation(_rate)?|group)s?(_\d+|_[hwxy])?$"), 1),
    (re.compile(r"(^|_)(activation|nonlinearity)$"), "relu"),
]
_CLAMP_LIMIT = re.compile(r"(^|_)(activation|act|clamp|clip)_(?P<end>min|max)$")
_PADDING = re.compile(r"(^|_)pad(ding)?$")
_EPSILON = re.compile(r"(^|_)eps(ilon)?$")
# These repeat a shape or record training progress, so they never affect the output.
_DESCRIPTIVE = re.compile(r"(^|_)(kernel_size|(in|out)_channels|num_batches_tracked|momentum)$")
_LAYER_PREFIX = re.compile(r"layer\d+\.")


def _to_snake_case(key: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()


def is_metadata(array: LazyArray) -> bool:
    """Return whether `array` is a scalar, text, a pickled note or a kernel size."""
    return not array.shape or array.dtype.kind in "USO" or array.key == "kernel_size"


def _iter_scalars(arrays: Mapping[str, LazyArray]) -> Iterator[tuple[str, Any]]:
    """Yield the key and the value of each number and each string, which is in lower case.

    The entries of a pickled dict count too, with keys such as `quantization.zero_point`.
    """
    for key, array in arrays.items():
        if array.shape or not (is_real_dtype(array.dtype) or array.dtype.kind in "USO"):
            continue
        content = array.load().item()
        entries = {key: content}
        if isinstance(content, dict):
            entries = {f"{key}.{name}": item for name, item in content.items()}
        for entry_key, value in entries.items():
            if isinstance(value, bytes):
                yield entry_key, value.decode("latin1").lower()
            elif isinstance(value, str):
                yield entry_key, value.lower()
            elif isinstance(value, int | float):
                yield entry_key, value


def _get_computed_value(name: str, value: Any, block: Block) -> object:
    """Return the value that `block` is computed with for the parameter `name`, if it is one.

    `value` is the file's, and is returned where it is an equivalent spelling.
    """
    if _PADDING.search(name):
        is_same_padding = not isinstance(value, str) and all(
            length == 2 * value + 1 for length in block.shape.kernel_size
        )
        return value if is_same_padding else "same"
    if _EPSILON.search(name) and block.shape.has_batch_norm:
        is_close = isinstance(value, float) and math.isclose(value, block.eps, rel_tol=1e-6)
        return value if is_close else block.eps
    if match := _CLAMP_LIMIT.search(name):
        is_int8 = block.requantization is not None
        min_value, max_value = (INT8_MIN, INT8_MAX) if is_int8 else (-math.inf, math.inf)
        return min_value if match["end"] == "min" else max_value
    return next((fixed for pattern, fixed in _FIXED_PARAMETERS if pattern.search(name)), None)


def _create_parameter_error(key: str, value: object, computed_value: object) -> DenseNetError:
    if computed_value is None:
        conflict = "densenet's layers have no such parameter"
    else:
        conflict = f"densenet computes with {computed_value!r}"
    return DenseNetError(
        f"{key} is {value!r}, but {conflict}, so it would be ignored.",
        "If it does not affect the output, remove it from the file.",
    )


def check_metadata(
    metadata: Mapping[str, LazyArray], block: Block, weight_keys: Collection[str]
) -> None:
    """Refuse an entry of `metadata` that is a parameter of `block` and would be ignored.

    Besides the known parameter names, that is any number in the namespace of a layer or of one of
    `weight_keys`, such as `conv1.alpha` beside `conv1.weight`.
    """
    namespaces = {key.rpartition(".")[0] for key in weight_keys} - {""}
    for key, value in _iter_scalars(metadata):
        name = _to_snake_case(key)
        if _DESCRIPTIVE.search(name):
            continue
        computed_value = _get_computed_value(name, value, block)
        if isinstance(value, str) and not isinstance(computed_value, str):
            continue  # Text such as group="baseline" cannot be a numeric parameter.
        belongs_to_layer = _LAYER_PREFIX.match(key) or key.rpartition(".")[0] in namespaces
        if (computed_value is not None or belongs_to_layer) and value != computed_value:
            raise _create_parameter_error(key, value, computed_value)


def check_input_zero_point(arrays: Mapping[str, LazyArray]) -> None:
    """Refuse a non-zero zero point among the `arrays` of an input file."""
    for key, array in arrays.items():
        if _ZERO_POINT.search(_to_snake_case(key)) and array.dtype.kind in "iuf":
            values = array.load()
            if values.any():
                raise _create_parameter_error(key, values[values != 0][0].item(), 0)
