"""BN in training mode. All of BN's gradient is in this module.

A channel has the values x over the batch's m pixels. Each of its consumers, the layers that read
it, has its own γ and β:

    forward     μ = Σx / m      σ = √(Σ(x − μ)² / m + eps)      x̂ = (x − μ) / σ      y = γ·x̂ + β
    backward    ∂β = Σ∂y        ∂γ = Σ∂y·x̂        ∂x = (γ / σ)·(∂y − ∂β / m − x̂·∂γ / m)

All consumers share μ and σ, so those are computed once. A consumer passes back d = (γ / σ)·∂y, as
if they were constants. The remainder of its ∂x is a correction of the form offset + slope·x. The
consumers only accumulate the offset and the slope, and the producer of x applies their total once.
"""

from collections.abc import Sequence

import numpy as np

from densenet_cli.backends.cpu.kernels.bn_relu_conv import Affine
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.backends.cpu.training.products import plan_row_dots
from densenet_cli.common.arrays import Array, DType
from densenet_cli.model.block_weights import BatchNorm


class _Scratch(Workspace):
    centered: Scratch
    gradient: Scratch


def plan_chunk_moments(thread: ThreadPlan, x: Array, mean: Array, squared_deviation: Array) -> None:
    """Write the mean of each row of `x` (C, pixels), and the sum of squares about that mean."""
    pixel_count = x.shape[1]
    centered = thread.get_workspace(_Scratch).centered.get_matrix(*x.shape)
    weights = thread.allocator.get_constant_vector(1 / pixel_count, pixel_count)
    plan_row_dots(thread, x, weights, mean)
    thread.add_step(np.subtract, x, mean[:, None], centered)
    plan_row_dots(thread, centered, centered, squared_deviation)


def plan_consumer_sums(thread: ThreadPlan, x: Array, d: Array, sums: Array) -> None:
    """Write a chunk's Σd and Σd·x into `sums` (2, C)."""
    plan_row_dots(thread, d, thread.allocator.get_constant_vector(1, d.shape[1]), sums[0])
    plan_row_dots(thread, d, x, sums[1])


class BatchStatistics:
    """Each channel's μ and σ² over a batch, and the correction to its gradient."""

    def __init__(self, channel_count: int, chunk_pixel_counts: Sequence[int], dtype: DType) -> None:
        self._pixel_count = sum(chunk_pixel_counts)
        self._chunk_weights = np.array(chunk_pixel_counts) / self._pixel_count
        self.mean, self.variance, self._offset, self._slope = np.zeros((4, channel_count))
        # The offset and the slope, rounded to `dtype` for the planned steps.
        self._correction = np.zeros((2, channel_count, 1), dtype)

    def combine_moments(self, channels: slice, means: Array, squared_deviations: Array) -> None:
        """Combine all chunks' `plan_chunk_moments` into μ and σ², and reset the correction."""
        mean = self._chunk_weights @ means
        within_chunks = squared_deviations.sum(axis=0, dtype=np.float64) / self._pixel_count
        between_chunks = self._chunk_weights @ (means - mean) ** 2
        self.mean[channels] = mean
        self.variance[channels] = within_chunks + between_chunks
        self._offset[channels] = 0
        self._slope[channels] = 0

    def accumulate_consumer(self, affine: Affine, sums: Array, gradient: BatchNorm) -> None:
        """From all chunks' `plan_consumer_sums`, write ∂γ and ∂β, and add to the correction.

        The running statistics of `gradient` receive the batch's mean and unbiased variance.
        """
        d_sum, d_x_sum = sums.sum(axis=0, dtype=np.float64)
        channels = slice(len(d_sum))
        count = self._pixel_count
        mean = self.mean[channels]
        std = np.sqrt(self.variance[channels] + affine.eps)
        d_normalized_sum = (d_x_sum - mean * d_sum) / std  # Σd·x̂
        gradient.bias[:] = d_sum / affine.scale[:, 0]
        gradient.weight[:] = d_normalized_sum / affine.scale[:, 0]
        self._slope[channels] -= d_normalized_sum / std / count
        self._offset[channels] += (mean * d_normalized_sum / std - d_sum) / count
        gradient.running_mean[:] = mean
        gradient.running_var[:] = self.variance[channels] * (count / max(count - 1, 1))

    def finalize_correction(self, channels: slice) -> None:
        """Publish the correction of `channels`, after all their consumers have accumulated."""
        self._correction[:, channels, 0] = (self._offset[channels], self._slope[channels])

    def plan_corrected_gradient(
        self, thread: ThreadPlan, channels: slice, x: Array, d: Array
    ) -> Array:
        """Return ∂x of a chunk in a scratch buffer, given the sum `d` over all consumers."""
        offset, slope = self._correction[:, channels]
        d_x = thread.get_workspace(_Scratch).gradient.get_matrix(*x.shape)
        thread.add_step(np.multiply, x, slope, d_x)
        thread.add_step(np.add, d_x, offset, d_x)
        thread.add_step(np.add, d_x, d, d_x)
        return d_x
