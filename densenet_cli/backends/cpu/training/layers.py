"""The operations of a training step that start with BN, each beside its backward pass."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.kernels.bn_relu_conv import Affine, BnReluConv
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.pooling import AveragePool
from densenet_cli.backends.cpu.kernels.stem import Stem
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, ThreadPlan
from densenet_cli.backends.cpu.training.batch_norm import plan_consumer_sums
from densenet_cli.backends.cpu.training.dropout import Dropout
from densenet_cli.backends.cpu.training.features import Features
from densenet_cli.backends.cpu.training.operations import BatchOperation
from densenet_cli.backends.cpu.training.products import plan_convolution_backward
from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import Conv
from densenet_cli.model.lowering import StemOperation


class _Scratch(Workspace):
    d_activations: Scratch
    intermediate: Scratch  # The values or the gradient between the convolution and the pool.
    dropout_factors: Scratch
    relu_mask: Scratch


class _BnConsumer(BatchOperation):
    """Normalizes the first channels of `source`. A chunk's backward pass fills its sums."""

    def __init__(
        self,
        plan: ParallelPlan,
        affine: Affine,
        gradient: Conv,
        source: Features,
        target: Features,
        channels: slice,
    ) -> None:
        super().__init__(plan, target, channels)
        self.affine = affine
        self.gradient = gradient
        self.source = source
        self.input_channels = slice(len(affine.scale))
        self.mean = source.statistics.mean[self.input_channels]
        self.variance = source.statistics.variance[self.input_channels]
        self.consumer_sums = self.partial_sums.consumer_sums.get_array(
            len(target.chunks), 2, len(affine.scale)
        )

    def reduce_gradients(self) -> None:
        assert self.gradient.norm is not None
        statistics = self.source.statistics
        statistics.accumulate_consumer(self.affine, self.consumer_sums, self.gradient.norm)


class StemActivation(_BnConsumer):
    """The BN, ReLU and any max pool after the first convolution."""

    def __init__(
        self,
        plan: ParallelPlan,
        stem: Stem,
        operation: StemOperation,
        gradient: Conv,
        source: Features,
        target: Features,
    ) -> None:
        assert stem.affine is not None
        super().__init__(
            plan, stem.affine, gradient, source, target, slice(0, source.channel_count)
        )
        self._stem = stem
        self._operation = operation

    def prepare_weights(self) -> None:
        self.affine.fold_statistics(self.mean, self.variance)

    def plan_chunk_forward(self, thread: ThreadPlan, chunk_index: int, out: Array) -> None:
        grid = self.source.chunk_grids[chunk_index]
        x = self.source.values[chunk_index]
        self._stem.plan_activation(thread, self._operation, grid, x, out)

    def plan_chunk_backward(self, thread: ThreadPlan, chunk_index: int, d_out: Array) -> None:
        grid = self.source.chunk_grids[chunk_index]
        x = self.source.values[chunk_index]
        d_x = self.source.gradient[chunk_index]
        out = self.target.values[chunk_index]
        self._stem.plan_activation_backward(thread, self._operation, grid, x, out, d_out, d_x)
        plan_consumer_sums(thread, x, d_x, self.consumer_sums[chunk_index])


class ConvState(NamedTuple):
    """The objects of a convolution that the plans for all batch sizes share."""

    folded: BnReluConv
    gradient: Conv
    dropout: Dropout | None
    masks: Scratch
    chunk_order: int


class PoolType(Enum):
    TWO_BY_TWO = auto()
    GLOBAL = auto()


class Convolution(_BnConsumer):
    """BN, ReLU, a convolution, dropout and, unless `pool_type` is None, average pooling.

    Activations are not stored: the backward pass recomputes them in cache. The pool runs before
    the convolution, which saves three quarters of the work, unless dropout separates the two.
    """

    def __init__(
        self,
        plan: ParallelPlan,
        state: ConvState,
        source: Features,
        target: Features,
        channels: slice,
        pool_type: PoolType | None = None,
    ) -> None:
        super().__init__(plan, state.folded.affine, state.gradient, source, target, channels)
        self.chunk_order = state.chunk_order
        self._folded = state.folded
        self._dropout = state.dropout
        self._pool_type = pool_type
        chunk_count = len(source.chunks)
        self._d_weights = self.partial_sums.weight_gradients.get_array(
            chunk_count, *state.folded.weights.shape
        )
        if state.dropout:
            grids = source.chunk_grids
            masks = state.masks.get_array(
                chunk_count, self.channel_count, grids[0].pixel_count, dtype=bool
            )
            self._keep_masks = [
                mask[:, : grid.pixel_count] for mask, grid in zip(masks, grids, strict=True)
            ]

    def _create_pools(self, chunk_index: int) -> tuple[AveragePool | None, AveragePool | None]:
        """Return the pool before the convolution and the pool after it."""
        if self._pool_type is None:
            return None, None
        pool = AveragePool(
            self.source.chunk_grids[chunk_index],
            self.plan.allocator.dtype,
            is_global=self._pool_type is PoolType.GLOBAL,
        )
        return (None, pool) if self._dropout else (pool, None)

    def _plan_dropout(self, thread: ThreadPlan, chunk_index: int, x: Array) -> None:
        """Zero the dropped values of `x`. The folded weights scale the others."""
        factors = thread.get_workspace(_Scratch).dropout_factors.get_matrix(*x.shape)
        thread.add_step(np.copyto, factors, self._keep_masks[chunk_index])
        thread.add_step(np.multiply, x, factors, x)

    def prepare_weights(self) -> None:
        gain = 1 / (1 - self._dropout.rate) if self._dropout else 1
        self._folded.fold_statistics(self.mean, self.variance, gain)

    def plan_chunk_forward(self, thread: ThreadPlan, chunk_index: int, out: Array) -> None:
        x = self.source.values[chunk_index][self.input_channels]
        grid = self.source.chunk_grids[chunk_index]
        input_pool, output_pool = self._create_pools(chunk_index)
        if input_pool:
            _, pooled = self._folded.plan_pooled_activation(thread, input_pool, x)
            plan_matmul(thread, self._folded.weights, pooled, out)
            return
        sums = out
        if output_pool:
            sums = thread.get_workspace(_Scratch).intermediate.get_matrix(
                len(out), grid.pixel_count
            )
        self._folded.plan_forward(thread, grid, x, sums)
        if self._dropout:
            keep_mask = grid.unflatten(self._keep_masks[chunk_index])
            thread.add_step(self._dropout.draw_mask, self.source.chunks[chunk_index], keep_mask)
            self._plan_dropout(thread, chunk_index, sums)
        if output_pool:
            output_pool.plan_forward(thread, sums, out)

    def plan_chunk_backward(self, thread: ThreadPlan, chunk_index: int, d_out: Array) -> None:
        folded = self._folded
        workspace = thread.get_workspace(_Scratch)
        x = self.source.values[chunk_index][self.input_channels]
        grid = self.source.chunk_grids[chunk_index]
        input_pool, output_pool = self._create_pools(chunk_index)
        d_sums = d_out
        if output_pool:
            d_sums = workspace.intermediate.get_matrix(len(d_out), grid.pixel_count)
            output_pool.plan_backward(thread, d_out, d_sums)
        if self._dropout:
            self._plan_dropout(thread, chunk_index, d_sums)
        d_activations = workspace.d_activations.get_matrix(*x.shape)
        if input_pool:
            activations, conv_input = folded.plan_pooled_activation(thread, input_pool, x)
            d_conv_input = workspace.intermediate.get_matrix(len(x), conv_input.shape[1])
        else:
            activations = conv_input = folded.plan_activation(thread, x)
            d_conv_input = d_activations
        plan_convolution_backward(
            thread,
            folded.weights,
            folded.kernel_size,
            grid,
            x=conv_input,
            d_out=d_sums,
            d_weights=self._d_weights[chunk_index],
            d_x=d_conv_input,
        )
        if input_pool:
            input_pool.plan_backward(thread, d_conv_input, d_activations)
        self._plan_relu_backward(thread, chunk_index, activations[1:], d_activations)

    def _plan_relu_backward(
        self, thread: ThreadPlan, chunk_index: int, activations: Array, d_activations: Array
    ) -> None:
        """Add this consumer's term to the source's gradient. Both arrays are overwritten."""
        x = self.source.values[chunk_index][self.input_channels]
        total_gradient = self.source.gradient[chunk_index][self.input_channels]
        # Only the last consumer reads all channels. It runs first, so it initializes the total.
        is_last_consumer = len(x) == self.source.channel_count
        d = total_gradient if is_last_consumer else d_activations
        relu_mask = thread.get_workspace(_Scratch).relu_mask.get_array(*x.shape, dtype=bool)
        thread.add_step(np.not_equal, activations, self._folded.inactive_value, relu_mask)
        thread.add_step(np.copyto, activations, relu_mask)
        thread.add_step(np.multiply, d_activations, activations, d)
        plan_consumer_sums(thread, x, d, self.consumer_sums[chunk_index])
        if not is_last_consumer:
            thread.add_step(np.add, total_gradient, d, total_gradient)

    def reduce_gradients(self) -> None:
        self._folded.unfold_gradient(self._d_weights.sum(axis=0), self.gradient.kernel)
        super().reduce_gradients()
