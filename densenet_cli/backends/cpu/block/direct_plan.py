"""The plan that takes a chunk of images through a block by direct convolution."""

from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.block.costs import Schedule
from densenet_cli.backends.cpu.block.layer import plan_layer
from densenet_cli.backends.cpu.kernels.direct import Grid, flatten_kernel, plan_convolution
from densenet_cli.backends.cpu.kernels.planes import view_as_nhwc
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import CallerArrays, ParallelPlan, ThreadPlan
from densenet_cli.backends.cpu.runtime.tuning import TRANSPOSE_PIXELS
from densenet_cli.common.arrays import Array, DType, split_range
from densenet_cli.common.shapes import Size
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, Conv


class _Scratch(Workspace):
    activations: Scratch
    staging: Scratch


class DirectConv(NamedTuple):
    """A convolution whose BN is not folded into its weights, so that errors stay local."""

    weights: Array  # (kh·kw·k, C)
    kernel_size: Size
    scale_shift: Array | None  # (2, C, 1). If it is None, the input is already activated.

    def plan_forward(self, thread: ThreadPlan, grid: Grid, x: Array, out: Array) -> None:
        if self.scale_shift is not None:
            scale, shift = self.scale_shift
            activations = thread.get_workspace(_Scratch).activations.get_matrix(*x.shape)
            thread.add_step(np.multiply, x, scale, activations)
            thread.add_step(np.add, activations, shift, activations)
            thread.add_relu(activations, activations)
            x = activations
        plan_convolution(thread, self.weights, self.kernel_size, grid, x, out)


def prepare_direct_convs(block: Block, dtype: DType) -> list[list[DirectConv]]:
    """Return each layer's convolutions, with arrays of type `dtype`."""

    def prepare_conv(conv: Conv) -> DirectConv:
        weights = np.array(flatten_kernel(conv.kernel), dtype, order="C")
        scale_shift = None
        if conv.norm is not None:
            scale_shift = np.array(conv.norm.compute_scale_shift(block.eps), dtype)[..., None]
        return DirectConv(weights, conv.shape.kernel_size, scale_shift)

    return [[prepare_conv(conv) for conv in layer] for layer in block.layers]


class DirectPlan(ParallelPlan):
    """All features are in one (channels, pixels) matrix, so a layer's input is a prefix of it.

    Without BN, a feature's activation is the same for all later layers, and is computed once.
    """

    def __init__(
        self, shape: BlockShape, layers: list[list[DirectConv]], grid: Grid, schedule: Schedule
    ) -> None:
        super().__init__(layers[0][0].weights.dtype, schedule.band_thread_count)
        self._caller = CallerArrays()
        shares_activations = not shape.has_batch_norm
        features = self.allocator.allocate_matrix(shape.out_channels, grid.pixel_count)
        inputs = features
        if shares_activations:
            inputs = self.allocator.allocate_matrix(shape.out_channels, grid.pixel_count)
        bands = list(self.distribute_items(split_range(grid.height, schedule.band_height)))
        for thread, rows in bands:
            block_input = inputs[: shape.c0, grid.get_column_slice(rows)]
            self._plan_load(thread, grid, rows, block_input)
            if shares_activations:
                thread.add_relu(block_input, block_input)
        for layer_index, convs in enumerate(layers):
            self.add_barrier()
            channels = shape.get_output_slice(layer_index)
            x = inputs[: channels.start]
            for thread, rows in bands:
                plan_layer(thread, convs, grid, rows, x, features[channels], shape)
                if shares_activations and layer_index + 1 < shape.layer_count:
                    columns = grid.get_column_slice(rows)
                    thread.add_relu(features[channels, columns], inputs[channels, columns])
        new_features = view_as_nhwc(grid.unflatten(features[shape.c0 :]))
        for thread, rows in bands:
            row_slice = slice(rows.start, rows.stop)
            thread.add_step(_store_rows, self._caller, row_slice, new_features[:, row_slice])
        self._program = self.take_program()

    def run(self, x: Array, out: Array) -> None:
        with self._caller.bind_arrays(x, out):
            self._program()

    def _plan_load(self, thread: ThreadPlan, grid: Grid, rows: range, target: Array) -> None:
        """Transpose the input's `rows` into `target`, by short copies that stay in cache."""
        channel_count, pixel_count = target.shape
        staging = thread.get_workspace(_Scratch).staging.get_matrix(pixel_count, channel_count)
        staged_images = staging.reshape(len(rows), grid.image_count, grid.width, -1).swapaxes(0, 1)
        thread.add_step(_load_rows, self._caller, slice(rows.start, rows.stop), staged_images)
        for start in range(0, pixel_count, TRANSPOSE_PIXELS):
            pixels = slice(start, start + TRANSPOSE_PIXELS)
            thread.add_step(np.copyto, target[:, pixels], staging[pixels].T)


def _load_rows(caller: CallerArrays, rows: slice, target: Array) -> None:
    np.copyto(target, caller.x[:, rows])


def _store_rows(caller: CallerArrays, rows: slice, new_features: Array) -> None:
    np.copyto(caller.copy_input_rows(rows), new_features)
