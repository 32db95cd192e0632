"""The part of a layer's input and output on which hypotheses are fitted and tested."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from densenet_cli.backends.convolution import view_as_nhwc
from densenet_cli.common.arrays import Array
from densenet_cli.reference.int8 import INT8_MAX, INT8_MIN
from densenet_cli.verification.comparison.bounds import ErrorModel, LayerReference, OutputPlanes
from densenet_cli.verification.comparison.precision import Precision
from densenet_cli.verification.diagnosis.hypothesis import ConvStep, run_steps

# Larger images are cropped to this height and width.
MAX_SIDE = 96
# Fits weight each value by 1 / bound², so each bound is raised by this fraction of its channel's
# mean. Otherwise one value with a bound near zero would outweigh all others.
BOUND_FLOOR_FRACTION = 0.01
# The bound of an int8 output, in quantization steps. A saturated output hardly constrains its sum.
INT8_BOUND_STEPS = 1.5
SATURATED_BOUND_STEPS = 1e6
INT8_RELATIVE_BOUND = 0.01


@dataclass(frozen=True)
class LayerSample:
    """A layer's input `x`, its `actual` and `expected` outputs, and their error `bound`.

    These arrays are NHWC and float64. The bound is infinite for values that are to be ignored.
    The outputs of an int8 layer are in the units of its sums.
    """

    steps: list[ConvStep]
    x: Array
    actual: Array
    expected: Array
    bound: Array
    #: For each output channel, the approximate ratio of the bound to a value's magnitude.
    relative_bound: Array
    #: The index of the layer's first output channel in the block's output.
    first_channel: int

    @property
    def kernel(self) -> Array:
        """The HWIO kernel of the layer's last convolution."""
        return self.steps[-1].kernel

    @cached_property
    def error_ratios(self) -> Array:
        """The signed error of each value, divided by its bound."""
        return np.asarray((self.actual - self.expected) / self.bound)

    @cached_property
    def last_step_input(self) -> Array:
        return run_steps(self.steps[:-1], self.x)

    @cached_property
    def padded_input(self) -> Array:
        """The activations that the last convolution multiplies by `kernel`."""
        return self.steps[-1].compute_padded_input(self.last_step_input)

    @cached_property
    def usable_pixel_mask(self) -> Array:
        """Whether all bounds of a pixel are finite, as (N, H, W)."""
        return np.asarray(np.isfinite(self.bound).all(axis=3))

    def replace_step(self, step_index: int, **changes: Any) -> list[ConvStep]:
        """Return the layer's steps, with `changes` applied to the fields of one of them."""
        steps = list(self.steps)
        steps[step_index] = steps[step_index]._replace(**changes)
        return steps

    def select_region(self, *region: slice) -> Self:
        """Return the samples, and optionally the rows and columns, that `region` selects."""
        return replace(
            self,
            x=self.x[region],
            actual=self.actual[region],
            expected=self.expected[region],
            bound=self.bound[region],
        )

    def crop_around_largest_error(self, side: int, *, single_sample: bool = False) -> Self:
        """Return `side` rows and columns around the largest error ratio, plus a halo.

        The halo's values depend on pixels outside the crop, so their bound becomes infinite.
        """
        sample_index, *center, _ = np.unravel_index(
            np.abs(self.error_ratios).argmax(), self.actual.shape
        )
        region = [slice(sample_index, sample_index + 1) if single_sample else slice(None)]
        bound = self.bound.copy()
        for axis, center_index in enumerate(center, 1):
            halo = self.kernel.shape[axis - 1] // 2 + 1
            length = self.x.shape[axis]
            start = max(0, min(center_index - side // 2 - halo, length - side - 2 * halo))
            stop = start + side + 2 * halo
            region.append(slice(start, stop))
            lines = np.moveaxis(bound, axis, 0)
            if start > 0:
                lines[start : start + halo] = np.inf
            if stop < length:
                lines[stop - halo : stop] = np.inf
        return replace(self, bound=bound).select_region(*region)


def build_layer_sample(
    error_model: ErrorModel, layer_index: int, samples: Array, precision: Precision
) -> LayerSample | None:
    """Return the `LayerSample` of one layer from NHWC `samples` of the block's actual output.

    Values whose inputs are NaN or infinite are ignored. The result is None if the layer itself
    produces such a value from finite inputs, because no hypothesis predicts that.
    """
    block = error_model.block
    channels = block.shape.get_output_slice(layer_index)
    features = OutputPlanes(samples[..., : channels.stop])
    reference = LayerReference(error_model, layer_index, features)
    x, actual, expected, bound = (
        np.array(view_as_nhwc(planes), np.float64, order="C")
        for planes in (
            features.planes[: channels.start],
            reference.actual,
            reference.sums,
            reference.compute_bound(precision),
        )
    )
    ignored_mask = ~(np.isfinite(expected) & np.isfinite(bound))
    x[~np.isfinite(x)] = 0
    for array in (actual, expected, bound):
        array[ignored_mask] = 0
    if not np.isfinite(actual).all():
        return None
    relative_bound = reference.compute_relative_bound(precision)
    if block.requantization:
        step_size = 1 / block.requantization[layer_index].scale
        saturated_mask = (actual <= INT8_MIN) | (actual >= INT8_MAX)
        bound = np.where(saturated_mask, SATURATED_BOUND_STEPS, INT8_BOUND_STEPS) * step_size
        actual *= step_size
        relative_bound = relative_bound + INT8_RELATIVE_BOUND
    else:
        bound += BOUND_FLOOR_FRACTION * bound.mean(axis=(0, 1, 2)) + 1e-100
    bound[ignored_mask] = np.inf
    steps = [
        ConvStep(kernel, *norm.compute_scale_shift(block.eps)) if norm else ConvStep(kernel)
        for kernel, norm in block.layers[layer_index]
    ]
    sample = LayerSample(steps, x, actual, expected, bound, relative_bound, channels.start)
    return sample.crop_around_largest_error(MAX_SIDE)
