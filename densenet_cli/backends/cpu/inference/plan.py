"""The plan that takes a group of images through a lowered network."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from densenet_cli.backends.cpu.inference.blocks import plan_block
from densenet_cli.backends.cpu.inference.folded import FoldedNetwork
from densenet_cli.backends.cpu.kernels.bn_relu_conv import BnReluConv
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.planes import view_as_nhwc
from densenet_cli.backends.cpu.kernels.pooling import AveragePool
from densenet_cli.backends.cpu.kernels.stem import get_window_grid
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, ThreadPlan
from densenet_cli.common.arrays import Array, compute_chunk_size, split_range
from densenet_cli.common.shapes import Size
from densenet_cli.model.lowering import (
    EMBEDDING,
    LOGITS,
    BlockOperation,
    ClassifierOperation,
    ExitOperation,
    StemOperation,
    lower_network,
)


class _Scratch(Workspace):
    stem_sums: Scratch  # The stem's convolution, before its BN.
    exit_sums: Scratch


class InferencePlan(ParallelPlan):
    """Computes the outputs in `names` for the images of `grid`.

    A chunk of images passes through a block and its exit operation while it is in cache. Deeper
    blocks have fewer pixels, so their chunks have more images. Several threads divide each
    operation among them, which serves a single image.
    """

    def __init__(
        self, network: FoldedNetwork, grid: Grid, names: Collection[str], thread_count: int
    ) -> None:
        super().__init__(network.dtype, thread_count)
        self._network = network
        self._names = names
        self._image_count = grid.image_count
        #: The planes, (C, H, N, W), of each output that outlasts its chunk.
        self._outputs: dict[str, Array] = {}
        lowered = lower_network(network.shape, (grid.height, grid.width))
        self._stem_operation = lowered.stem
        self._images, source = network.stem.allocate_input(
            self.allocator, lowered.stem, grid.image_count
        )
        for block, exit_operation in lowered.segments:
            self._plan_segment(block, exit_operation, source)
            if all(name in self._outputs for name in names):
                break
            source = self._outputs[exit_operation.name]
        self._program = self.take_program()

    def run(self, x: Array) -> dict[str, Array]:
        """Return the outputs for the normalized images `x`, valid until the next run."""
        self._images[...] = x
        self._program()
        outputs = {name: view_as_nhwc(self._outputs[name]) for name in self._names}
        if LOGITS in outputs:
            outputs[LOGITS] = outputs[LOGITS][:, 0, 0] + self._network.bias
        if EMBEDDING in outputs:
            outputs[EMBEDDING] = outputs[EMBEDDING][:, 0, 0]
        return outputs

    def _allocate_output(self, name: str, channel_count: int, size: Size) -> Array:
        planes = self.allocator.allocate_zeros(channel_count, size[0], self._image_count, size[1])
        self._outputs[name] = planes
        return planes

    def _distribute_range(self, item_count: int) -> Iterator[tuple[ThreadPlan, range]]:
        """Give each thread one contiguous part of range(`item_count`)."""
        return self.distribute_items(split_range(item_count, -(-item_count // len(self.threads))))

    def _select_exit_convs(self, operation: ExitOperation) -> dict[str, BnReluConv]:
        """Return the convolutions that read a block's output, by the name of their result."""
        convs = {}
        if operation.name in self._names or not isinstance(operation, ClassifierOperation):
            convs[operation.name] = self._network.get_conv(operation.position)
        if EMBEDDING in self._names and isinstance(operation, ClassifierOperation):
            convs[EMBEDDING] = self._network.get_identity_classifier()
        return convs

    def _plan_segment(
        self, block: BlockOperation, exit_operation: ExitOperation, source: Array
    ) -> None:
        """Plan a block and its exit. `source` is the stem's windows or a transition's planes."""
        layers = [list(map(self._network.get_conv, layer)) for layer in block.layer_positions]
        exit_convs = self._select_exit_convs(exit_operation)
        for name, conv in exit_convs.items():
            self._allocate_output(name, len(conv.weights), exit_operation.output_size)
        if block.name in self._names:
            self._allocate_output(block.name, block.out_channels, block.output_size)
        scratch = Scratch(self.allocator)
        main_thread = self.threads[0]
        max_chunk_size = tuning.NETWORK_PIXELS // math.prod(block.input_size)
        chunk_size = compute_chunk_size(self._image_count, max_chunk_size)
        for images in split_range(self._image_count, chunk_size):
            grid = Grid(len(images), *block.input_size)
            chunk = np.s_[..., images.start : images.stop, :]
            features = scratch.get_matrix(block.out_channels, grid.pixel_count)
            block_input = features[: block.shape.c0]
            if block.index == 0:
                self._plan_stem(self._stem_operation, source[chunk], block_input)
            else:
                main_thread.add_step(np.copyto, grid.unflatten(block_input), source[chunk])
            plan_block(self, block.shape, layers, grid, features)
            self.add_barrier()
            if block.name in self._names:
                block_output = self._outputs[block.name][chunk]
                main_thread.add_step(np.copyto, block_output, grid.unflatten(features))
            for name, conv in exit_convs.items():
                self._plan_exit(exit_operation, conv, grid, features, self._outputs[name][chunk])
            self.add_barrier()

    def _plan_stem(self, operation: StemOperation, windows: Array, out: Array) -> None:
        stem = self._network.stem
        grid = get_window_grid(windows)
        sums = out
        if operation.has_norm:
            scratch = self.threads[0].get_workspace(_Scratch).stem_sums
            sums = scratch.get_matrix(len(out), grid.pixel_count)
        for thread, rows in self._distribute_range(grid.height):
            band_windows = windows[:, :, :, rows.start : rows.stop]
            stem.plan_convolution(thread, band_windows, sums[:, grid.get_column_slice(rows)])
        if operation.has_norm:
            self.add_barrier()
            for thread, channel_range in self._distribute_range(len(out)):
                channels = slice(channel_range.start, channel_range.stop)
                stem.plan_activation(thread, operation, grid, sums, out, channels)

    def _plan_exit(
        self, operation: ExitOperation, conv: BnReluConv, grid: Grid, features: Array, out: Array
    ) -> None:
        """Plan a transition or the classifier. Pooling first gives the same result in less time."""
        is_global = isinstance(operation, ClassifierOperation)
        pool_height = grid.height if is_global else 2
        for thread, rows in self._distribute_range(operation.output_size[0]):
            input_rows = range(rows.start * pool_height, rows.stop * pool_height)
            band = grid._replace(height=len(input_rows))
            pool = AveragePool(band, thread.dtype, is_global=is_global)
            x = features[:, grid.get_column_slice(input_rows)]
            _, pooled = conv.plan_pooled_activation(thread, pool, x)
            sums = thread.get_workspace(_Scratch).exit_sums.get_matrix(len(out), pooled.shape[1])
            plan_matmul(thread, conv.weights, pooled, sums)
            thread.add_step(
                np.copyto, out[:, rows.start : rows.stop], pool.output_grid.unflatten(sums)
            )
