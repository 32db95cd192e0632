"""A network's first convolution, by im2col, and the BN, ReLU and max pool that may follow it."""

import numpy as np

from densenet_cli.backends.cpu.kernels.bn_relu_conv import Affine
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.pooling import plan_max_pool, plan_max_pool_backward
from densenet_cli.backends.cpu.runtime.memory import Allocator, Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array, DType, compute_chunk_size, split_range
from densenet_cli.common.ufuncs import flush_subnormals
from densenet_cli.common.windows import WINDOW_CHUNK_VALUES, view_windows
from densenet_cli.model.block_weights import Conv
from densenet_cli.model.lowering import StemOperation


class _Scratch(Workspace):
    im2col: Scratch
    scaled: Scratch
    relu_mask: Scratch
    temporary: Scratch


def get_window_grid(windows: Array) -> Grid:
    """Return the output grid of `windows`, which are (kh, kw, C, rows, N, columns)."""
    height, image_count, width = windows.shape[3:]
    return Grid(image_count, height, width)


class Stem:
    """The weights of a stem. The BN of `conv`, if it has one, follows the convolution."""

    def __init__(self, conv: Conv, eps: float, dtype: DType) -> None:
        self._kernel = conv.kernel
        self._weights = np.empty((conv.shape.out_channels, conv.kernel[..., 0].size), dtype)
        self.affine = None if conv.norm is None else Affine(conv.norm, eps, dtype)

    def load_weights(self) -> None:
        """Copy the kernel's current values into the matrix that the planned steps read."""
        self._weights[:] = self._kernel.reshape(-1, len(self._weights)).T
        flush_subnormals(self._weights)

    @staticmethod
    def allocate_input(
        allocator: Allocator, operation: StemOperation, image_count: int
    ) -> tuple[Array, Array]:
        """Return a padded buffer's NHWC interior, and its windows (kh, kw, C, rows, N, columns)."""
        padding = operation.conv.kernel_size[0] // 2
        height, width = operation.input_size
        planes = allocator.allocate_zeros(
            operation.conv.in_channels, image_count, height + 2 * padding, width + 2 * padding
        )
        padded = np.moveaxis(planes, 0, 3)
        windows = view_windows(padded, operation.conv.kernel_size, operation.stride)
        interior = padded[:, padding : padding + height, padding : padding + width]
        return interior, windows.transpose(3, 4, 5, 1, 0, 2)

    def plan_im2col(self, thread: ThreadPlan, windows: Array) -> Array:
        """Copy `windows` into a scratch matrix (kh·kw·C, pixels), and return that."""
        scratch = thread.get_workspace(_Scratch).im2col
        matrix = scratch.get_matrix(self._weights.shape[1], windows[0, 0, 0].size)
        thread.add_step(np.copyto, matrix.reshape(windows.shape), windows)
        return matrix

    def plan_convolution(self, thread: ThreadPlan, windows: Array, out: Array) -> None:
        """Convolve `windows` into `out` (k, pixels), in bands that fit the cache."""
        grid = get_window_grid(windows)
        max_band_height = WINDOW_CHUNK_VALUES * grid.height // windows.size
        for rows in split_range(grid.height, compute_chunk_size(grid.height, max_band_height)):
            matrix = self.plan_im2col(thread, windows[:, :, :, rows.start : rows.stop])
            plan_matmul(thread, self._weights, matrix, out[:, grid.get_column_slice(rows)])

    @staticmethod
    def _plan_scaled_max_pool(
        thread: ThreadPlan, grid: Grid, x: Array, scale: Array, out: Array
    ) -> tuple[Array, Array]:
        """Max-pool `x` · `scale` into `out`, and return the pool's input and output as planes."""
        scaled = thread.get_workspace(_Scratch).scaled.get_array(*x.shape)
        thread.add_step(np.multiply, x, scale, scaled)
        maxima = out.reshape(len(x), (grid.height + 1) // 2, grid.image_count, -1)
        plan_max_pool(thread, grid.unflatten(scaled), maxima)
        return grid.unflatten(scaled), maxima

    def plan_activation(
        self,
        thread: ThreadPlan,
        operation: StemOperation,
        grid: Grid,
        x: Array,
        out: Array,
        channels: slice = slice(None),
    ) -> None:
        """Apply BN, ReLU and any max pool to the rows `channels` of the convolution's output `x`.

        The shift and the ReLU are monotonic, so they run after the pool, on fewer pixels.
        """
        assert self.affine is not None
        scale = self.affine.scale[channels]
        out = out[channels]
        if operation.has_max_pool:
            self._plan_scaled_max_pool(thread, grid, x[channels], scale, out)
        else:
            thread.add_step(np.multiply, x[channels], scale, out)
        thread.add_step(np.add, out, self.affine.shift[channels], out)
        thread.add_relu(out, out)

    def plan_activation_backward(
        self,
        thread: ThreadPlan,
        operation: StemOperation,
        grid: Grid,
        x: Array,
        out: Array,
        d_out: Array,
        d_x: Array,
    ) -> None:
        """Write the gradient of `plan_activation` into `d_x`. This overwrites `d_out`."""
        assert self.affine is not None
        scale = self.affine.scale
        workspace = thread.get_workspace(_Scratch)
        relu_mask = workspace.relu_mask.get_array(*out.shape, dtype=bool)
        temporary = workspace.temporary.get_array(*out.shape)
        thread.add_step(np.greater, out, 0, relu_mask)
        thread.add_step(np.copyto, temporary, relu_mask)
        thread.add_step(np.multiply, temporary, scale, temporary)
        if not operation.has_max_pool:
            thread.add_step(np.multiply, d_out, temporary, d_x)
            return
        thread.add_step(np.multiply, d_out, temporary, d_out)
        scaled, maxima = self._plan_scaled_max_pool(thread, grid, x, scale, temporary)
        plan_max_pool_backward(
            thread, scaled, maxima, d_out.reshape(maxima.shape), grid.unflatten(d_x)
        )
