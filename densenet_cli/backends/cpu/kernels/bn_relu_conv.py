"""BN, ReLU and a convolution, folded into one elementwise pass and one matrix product.

    relu(a·x + b) = a·clip(x) + b

The clip is at the threshold −b/a: from below if a is positive, and from above if it is negative.
The scale a is folded into the weights. The shift b becomes their first column, which multiplies a
row of ones. That row is zero-padded like any other, so the padding applies after the activation.

Where the ReLU is inactive, a·clip(x) and b cancel only inside the product, which leaves the
rounding error of b. If that error could be significant, a second pass subtracts the threshold
instead, and an inactive channel is exactly 0.
"""

import numpy as np

from densenet_cli.backends.cpu.kernels import row_winograd
from densenet_cli.backends.cpu.kernels.direct import Grid, flatten_kernel, plan_convolution
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.pooling import AveragePool
from densenet_cli.backends.cpu.kernels.winograd import PATCH_SIZE
from densenet_cli.backends.cpu.runtime.memory import Allocator, Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array, DType
from densenet_cli.model.block_weights import BatchNorm, Conv

# Shifts are folded while their terms in a sum are at most this many times the activations' terms.
MAX_CANCELLATION_RATIO = 8


class Affine:
    """A BN layer as a `scale` and a `shift`, each (C, 1). The scale is never zero."""

    def __init__(self, norm: BatchNorm, eps: float, dtype: DType) -> None:
        self.norm = norm
        self.eps = eps
        self.scale, self.shift = np.zeros((2, len(norm.weight), 1), dtype)
        # A weight this small is negligible, but can be divided by.
        self._min_weight = float(np.finfo(dtype).tiny) ** (1 / 3)
        self._min_shift = np.finfo(dtype).min

    def fold_statistics(self, mean: Array, variance: Array) -> None:
        """Update `scale` and `shift` in place, from the current weights and these statistics."""
        weight = self.norm.weight.astype(np.float64)
        std = np.sqrt(variance.astype(np.float64) + self.eps)
        scale = np.copysign(np.maximum(np.abs(weight), self._min_weight) / std, weight)
        shift = np.maximum(self.norm.bias - mean * scale, self._min_shift)
        # This keeps shift / scale from overflowing, as it would for an infinite variance.
        min_scale = (1 + np.abs(shift)) * self._min_weight**2
        self.scale[:, 0] = np.copysign(np.maximum(np.abs(scale), min_scale), weight)
        self.shift[:, 0] = shift


class _Scratch(Workspace):
    pooled: Scratch


class _ActivationScratch(Workspace):
    """Scratch matrices whose first row is ones. Only the other rows are ever overwritten."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._matrix_by_width: dict[int, Array] = {}

    def get_matrix(self, channel_count: int, pixel_count: int) -> Array:
        matrix = self._matrix_by_width.get(pixel_count, np.empty(0))
        if len(matrix) <= channel_count:
            row_count = max(1 + channel_count, 2 * len(matrix))
            matrix = self._allocator.allocate_matrix(row_count, pixel_count)
            matrix[0] = 1
            self._matrix_by_width[pixel_count] = matrix
        return matrix[: 1 + channel_count]


class BnReluConv:
    """The folded form of a `Conv`. Folding again, as training does, reuses the same buffers."""

    def __init__(self, conv: Conv, eps: float, allocator: Allocator) -> None:
        assert conv.norm is not None
        dtype = allocator.dtype
        self._allocator = allocator
        self._shape = conv.shape
        self.kernel_size = self._shape.kernel_size
        self.affine = Affine(conv.norm, eps, dtype)
        # In training, this is a view that follows the kernel's updates.
        self._flat_kernel = flatten_kernel(conv.kernel).astype(dtype, copy=False)
        #: (kh·kw·k, 1 + C)
        self.weights = allocator.allocate_zeros(len(self._flat_kernel), 1 + self._shape.in_channels)
        self._winograd_weights: Array | None = None
        column_shape = (self._shape.in_channels, 1)
        self._threshold, self._clip_min, self._clip_max = np.empty((3, *column_shape), dtype)
        #: The value that `plan_activation` gives where the ReLU is inactive.
        self.inactive_value = np.empty(column_shape, dtype)

    def fold_statistics(self, mean: Array, variance: Array, gain: float = 1) -> None:
        """Update the weights and thresholds in place. `gain` scales the convolution's output."""
        affine = self.affine
        affine.fold_statistics(mean, variance)
        np.divide(-affine.shift, affine.scale, self._threshold)
        is_increasing = affine.scale > 0
        self._clip_min[:] = np.where(is_increasing, self._threshold, -np.inf)
        self._clip_max[:] = np.where(is_increasing, np.inf, self._threshold)
        self._is_shift_folded = self._estimate_cancellation() <= MAX_CANCELLATION_RATIO
        self.inactive_value[:] = self._threshold if self._is_shift_folded else 0
        self._folded_scale = affine.scale[:, 0] * gain
        self._folded_shift = affine.shift[:, 0] * (gain if self._is_shift_folded else 0)
        np.multiply(self._flat_kernel, self._folded_scale, self.weights[:, 1:])
        self.weights[:, 0] = self._flat_kernel @ self._folded_shift
        if self._winograd_weights is not None:
            row_winograd.transform_weights(self.weights, self._winograd_weights)

    def _estimate_cancellation(self) -> float:
        """Return the norm of the shifts' terms in a sum over a low estimate of the activations'."""
        norm = self.affine.norm
        shift = self.affine.shift[:, 0].astype(np.float64)
        activation = np.maximum(np.minimum(norm.bias, shift) + np.abs(norm.weight), 0)
        squared_weights = np.einsum("rc,rc->c", self._flat_kernel, self._flat_kernel)
        return float(np.sqrt((squared_weights @ shift**2) / (squared_weights @ activation**2)))

    def unfold_gradient(self, d_weights: Array, d_kernel: Array) -> None:
        """Convert the gradient of `weights`. `flatten_kernel(d_kernel)` must be a view."""
        d_flat_kernel = flatten_kernel(d_kernel)
        np.multiply(d_weights[:, 1:], self._folded_scale, d_flat_kernel)
        d_flat_kernel += d_weights[:, :1] * self._folded_shift

    def _clip_values(self, x: Array, channels: slice, out: Array) -> None:
        """The branch is inside one step, because training folds again without planning again."""
        x.clip(self._clip_min[channels], self._clip_max[channels], out)
        if not self._is_shift_folded:
            np.subtract(out, self._threshold[channels], out)

    def plan_activation(self, thread: ThreadPlan, x: Array, channels: slice = slice(None)) -> Array:
        """Clip `x` (C, pixels) into the scratch matrix (1 + C, pixels) that `weights` multiply."""
        activations = thread.get_workspace(_ActivationScratch).get_matrix(*x.shape)
        thread.add_step(self._clip_values, x, channels, activations[1:])
        return activations

    def plan_pooled_activation(
        self, thread: ThreadPlan, pool: AveragePool, x: Array
    ) -> tuple[Array, Array]:
        """Return the activations before and after `pool`, which commutes with a 1×1 kernel."""
        activations = self.plan_activation(thread, x)
        scratch = thread.get_workspace(_Scratch).pooled
        pooled = scratch.get_array(len(activations), pool.output_grid.pixel_count)
        pool.plan_forward(thread, activations, pooled)
        return activations, pooled

    def plan_forward(self, thread: ThreadPlan, grid: Grid, x: Array, out: Array) -> None:
        """Plan BN, ReLU and the convolution, from `x` (C, input pixels) to `out` (k, pixels)."""
        if not row_winograd.is_faster_than_direct(self._shape, grid):
            activations = self.plan_activation(thread, x)
            plan_convolution(thread, self.weights, self.kernel_size, grid, activations, out)
            return
        weights = self._winograd_weights
        if weights is None:
            weights = self._allocator.allocate_zeros(PATCH_SIZE, 3 * len(out), 1 + len(x))
            row_winograd.transform_weights(self.weights, weights)
            # Other threads may be planning too, so they must see only complete weights.
            self._winograd_weights = weights
        phases = row_winograd.plan_phase_copy(thread, grid, x)
        thread.add_step(self._clip_values, phases[:, 1:], slice(None), phases[:, 1:])
        row_winograd.plan_row_convolution(thread, weights, grid, phases, out)

    def plan_partial_forward(
        self, thread: ThreadPlan, channels: slice, x: Array, out: Array
    ) -> None:
        """Plan the terms of `x`[`channels`] in a 1×1 convolution. Channel 0 brings the shift."""
        activations = self.plan_activation(thread, x[channels], channels)
        if channels.start == 0:
            plan_matmul(thread, self.weights[:, : channels.stop + 1], activations, out)
        else:
            weights = self.weights[:, channels.start + 1 : channels.stop + 1]
            plan_matmul(thread, weights, activations[1:], out)
