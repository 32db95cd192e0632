"""Hypotheses about the values that a layer reads outside the image."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size, get_same_padding
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis, PadFunction, apply_relu
from densenet_cli.verification.diagnosis.layer_sample import LayerSample

_DESCRIPTIONS_BY_MODE = {
    "edge": "replicates the edge",
    "wrap": "wraps around",
    "reflect": "mirrors the image",
}
#: The only index whose range an implementation checks. A pixel's index is row · width + column.
CheckedIndex = Literal["pixel", "row", "column"] | None
_DESCRIPTIONS_BY_CHECKED_INDEX: dict[CheckedIndex, str] = {
    "pixel": "wraps around into the next row",
    None: "wraps around into the next row",
    "row": "wraps around into the next row",
    "column": "reads the adjacent samples",
}


def _pad_from_flat_memory(
    x: Array, pad_widths: list[Size], *, checked_index: CheckedIndex
) -> Array:
    """Pad `x` with the values that out-of-range rows and columns address in its memory.

    A read gives zero if `checked_index` is out of range, or if it lies outside the batch.
    """
    batch_size, height, width, channel_count = x.shape
    (top, bottom), (left, right) = pad_widths[1:3]
    rows = np.arange(-top, height + bottom)[:, None]
    columns = np.arange(-left, width + right)
    pixels = rows * width + columns
    offsets = np.arange(batch_size)[:, None, None] * height * width + pixels
    is_valid = (offsets >= 0) & (offsets < batch_size * height * width)
    if checked_index is not None:
        indices, length = {
            "pixel": (pixels, height * width),
            "row": (rows, height),
            "column": (columns, width),
        }[checked_index]
        is_valid &= (indices >= 0) & (indices < length)
    return np.asarray(x.reshape(-1, channel_count)[offsets * is_valid] * is_valid[..., None])


def _pad_with_constant(x: Array, pad_widths: list[Size], *, constant: Array | float) -> Array:
    """`constant` is a number, or one for each channel."""
    return np.asarray(np.pad(x - constant, pad_widths) + constant)


def _generate_pad_functions(sample: LayerSample) -> Iterator[tuple[str, PadFunction, bool]]:
    """Yield the description of each wrong padding, its function and whether it is local."""
    for mode, description in _DESCRIPTIONS_BY_MODE.items():
        yield description, partial(np.pad, mode=mode), mode != "wrap"
    for checked_index, description in _DESCRIPTIONS_BY_CHECKED_INDEX.items():
        yield description, partial(_pad_from_flat_memory, checked_index=checked_index), False
    *earlier_steps, last_step = sample.steps
    if np.any(last_step.shift):
        # The zeros are inserted before the last BN or, in a bottleneck layer, before the first.
        zero_pixel = np.zeros((1, 1, 1, sample.x.shape[3]))
        for bn_input in [np.zeros(1), *(step.compute_output(zero_pixel) for step in earlier_steps)]:
            constant = apply_relu(bn_input * last_step.scale + last_step.shift)
            yield "comes before BN", partial(_pad_with_constant, constant=constant), True


def _fit_padding_constant(sample: LayerSample) -> float:
    """Return the least-squares estimate of one constant in all of the padding."""
    padding_only = sample.steps[-1]._replace(
        activate=np.zeros_like, pad=partial(_pad_with_constant, constant=1.0)
    )
    unit_response = padding_only.compute_output(sample.last_step_input[:1]) / sample.bound
    return float((unit_response * sample.error_ratios).sum() / np.square(unit_response).sum())


def _is_largest_error_in_interior(sample: LayerSample) -> bool:
    """Return whether the value with the largest error ratio reads no padding."""
    _, height, width, _ = sample.actual.shape
    _, row, column, _ = np.unravel_index(np.abs(sample.error_ratios).argmax(), sample.actual.shape)
    (top, bottom), (left, right) = map(get_same_padding, sample.kernel.shape[:2])
    return bool(top <= row < height - bottom and left <= column < width - right)


def generate_padding_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    if _is_largest_error_in_interior(sample):
        return
    for description, pad, is_local in _generate_pad_functions(sample):
        cause = Cause(
            "border_only", f"the padding {description}, but it must be zeros after the ReLU"
        )
        yield Hypothesis(cause, sample.replace_step(-1, pad=pad), is_local=is_local)
    constant = _fit_padding_constant(sample)
    cause = Cause("border_only", f"the padding is {constant:.4g}, but it must be zero")
    steps = sample.replace_step(-1, pad=partial(_pad_with_constant, constant=constant))
    yield Hypothesis(cause, steps, parameter_count=1)
