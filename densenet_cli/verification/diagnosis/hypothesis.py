"""An executable model of a layer, in which a suspected bug can be simulated."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.convolution import conv2d
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size, get_same_padding
from densenet_cli.verification.diagnosis.cause import Cause

#: Takes an NHWC array and the (before, after) width of each axis, like `numpy.pad`.
PadFunction = Callable[[Array, list[Size]], Array]


def apply_relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0))


def convolve_padded(padded: Array, kernel: Array) -> Array:
    """Convolve on the calling thread. The search parallelizes over hypotheses instead."""
    return conv2d(padded, kernel, thread_count=1)


class ConvStep(NamedTuple):
    """BN as `scale` and `shift`, an activation, padding, and a convolution with an HWIO kernel."""

    kernel: Array
    scale: Array | float = 1.0
    shift: Array | float = 0.0
    activate: Callable[[Array], Array] = apply_relu
    pad: PadFunction = np.pad

    def compute_padded_input(self, x: Array) -> Array:
        pad_widths = [(0, 0), *map(get_same_padding, self.kernel.shape[:2]), (0, 0)]
        return self.pad(self.activate(x * self.scale + self.shift), pad_widths)

    def compute_output(self, x: Array) -> Array:
        return convolve_padded(self.compute_padded_input(x), self.kernel)


def run_steps(steps: Sequence[ConvStep], x: Array) -> Array:
    for step in steps:
        x = step.compute_output(x)
    return x


class Hypothesis(NamedTuple):
    """A possible `cause`, with the layer that an implementation with that bug would compute."""

    cause: Cause
    steps: Sequence[ConvStep]
    #: How many numbers were fitted to the actual output.
    parameter_count: float = 0
    postprocess: Callable[[Array], Array] = np.asarray
    #: Whether each output value depends only on the pixels near it.
    is_local: bool = True
    #: Whether the bug scales all values alike. Then every value measures the factor, so it does not
    #: count as a parameter, and can be confirmed even if no single error exceeds its bound.
    is_uniform_gain: bool = False

    def predict_output(self, x: Array) -> Array:
        return self.postprocess(run_steps(self.steps, x))
