"""The base class of a training step's operations, and those operations that have no BN.

BN needs statistics of the whole batch, so an operation processes all chunks before the next starts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np

from densenet_cli.backends.cpu.kernels.stem import Stem
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, Step, ThreadPlan
from densenet_cli.backends.cpu.training.batch_norm import plan_chunk_moments
from densenet_cli.backends.cpu.training.features import Features
from densenet_cli.backends.cpu.training.products import plan_matmul_transposed
from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import Conv


class _PartialSums(Workspace):
    """Each chunk's term of a sum over the batch. All threads use the first thread's instance."""

    moments: Scratch
    weight_gradients: Scratch
    consumer_sums: Scratch


class BatchOperation(ABC):
    """Writes the rows `channels` of `target`. A subclass plans one chunk in each direction."""

    #: 1 or −1: the order of the chunks in the forward pass. The backward pass reverses it.
    chunk_order = 1

    def __init__(self, plan: ParallelPlan, target: Features, channels: slice) -> None:
        self.plan = plan
        self.target = target
        self.channels = channels
        self.channel_count = channels.stop - channels.start
        self.partial_sums = plan.threads[0].get_workspace(_PartialSums)
        self._assignments = list(plan.distribute_items(range(len(target.chunks))))

    def prepare_weights(self) -> None:  # noqa: B027
        """Run serially, before the forward pass of the chunks."""

    @abstractmethod
    def plan_chunk_forward(self, thread: ThreadPlan, chunk_index: int, out: Array) -> None: ...

    @abstractmethod
    def plan_chunk_backward(self, thread: ThreadPlan, chunk_index: int, d_out: Array) -> None: ...

    def reduce_gradients(self) -> None:  # noqa: B027
        """Run serially, after the backward pass of the chunks, to add their terms in order."""

    def reserve_scratch(self) -> None:
        """Grow each thread's scratch buffers for its first chunk, which is its largest."""
        for thread, chunk_index in dict(reversed(self._assignments)).items():
            with thread.dry_run():
                out = self.target.values[chunk_index][self.channels]
                self.plan_chunk_forward(thread, chunk_index, out)
                self.plan_chunk_backward(thread, chunk_index, out)

    def plan_forward(self, pending_steps: list[Step]) -> list[Step]:
        """Plan the previous operation's serial `pending_steps` and all chunks. Return its own."""
        self.plan.add_barrier(*pending_steps, self.prepare_weights)
        means, squared_deviations = self.partial_sums.moments.get_array(
            2, len(self._assignments), self.channel_count
        )
        for thread, chunk_index in self._assignments[:: self.chunk_order]:
            out = self.target.values[chunk_index][self.channels]
            self.plan_chunk_forward(thread, chunk_index, out)
            plan_chunk_moments(thread, out, means[chunk_index], squared_deviations[chunk_index])
        combine_moments = self.target.statistics.combine_moments
        return [partial(combine_moments, self.channels, means, squared_deviations)]

    def plan_backward(self, pending_steps: list[Step]) -> list[Step]:
        """Plan the backward pass. The argument and the result are as in `plan_forward`."""
        statistics = self.target.statistics
        self.plan.add_barrier(
            *pending_steps, partial(statistics.finalize_correction, self.channels)
        )
        for thread, chunk_index in self._assignments[:: -self.chunk_order]:
            out = self.target.values[chunk_index][self.channels]
            uncorrected = self.target.gradient[chunk_index][self.channels]
            d_out = statistics.plan_corrected_gradient(thread, self.channels, out, uncorrected)
            self.plan_chunk_backward(thread, chunk_index, d_out)
        return [self.reduce_gradients]


class Rechunk(BatchOperation):
    """Copies `source` into the first channels of `target`, whose chunks may have another size."""

    def __init__(self, plan: ParallelPlan, source: Features, target: Features) -> None:
        super().__init__(plan, target, slice(0, source.channel_count))
        self._source = source

    def _pair_views(
        self, chunk_index: int, target_matrix: Array, source_matrices: list[Array]
    ) -> Iterator[tuple[Array, Array]]:
        """Yield views of a target chunk and of the source chunks that hold the same images."""
        target_images = self.target.chunks[chunk_index]
        target_planes = self.target.chunk_grids[chunk_index].unflatten(target_matrix)
        for source_images, source_grid, source_matrix in zip(
            self._source.chunks, self._source.chunk_grids, source_matrices, strict=True
        ):
            start = max(target_images.start, source_images.start)
            count = min(target_images.stop, source_images.stop) - start
            if count > 0:
                target_view = target_planes[:, :, start - target_images.start :]
                source_view = source_grid.unflatten(source_matrix)[
                    :, :, start - source_images.start :
                ]
                yield target_view[:, :, :count], source_view[:, :, :count]

    def plan_chunk_forward(self, thread: ThreadPlan, chunk_index: int, out: Array) -> None:
        for target_view, source_view in self._pair_views(chunk_index, out, self._source.values):
            thread.add_step(np.copyto, target_view, source_view)

    def plan_chunk_backward(self, thread: ThreadPlan, chunk_index: int, d_out: Array) -> None:
        for target_view, source_view in self._pair_views(chunk_index, d_out, self._source.gradient):
            thread.add_step(np.copyto, source_view, target_view)


class StemConvolution(BatchOperation):
    """The first convolution, on the `windows` of `Stem.allocate_input`."""

    def __init__(
        self, plan: ParallelPlan, stem: Stem, gradient: Conv, windows: Array, target: Features
    ) -> None:
        super().__init__(plan, target, slice(0, target.channel_count))
        self._stem = stem
        self._d_kernel = gradient.kernel
        self._windows = [windows[..., images.start : images.stop, :] for images in target.chunks]
        self._d_weights = self.partial_sums.weight_gradients.get_array(
            len(target.chunks), target.channel_count, gradient.kernel[..., 0].size
        )

    def prepare_weights(self) -> None:
        self._stem.load_weights()

    def plan_chunk_forward(self, thread: ThreadPlan, chunk_index: int, out: Array) -> None:
        self._stem.plan_convolution(thread, self._windows[chunk_index], out)

    def plan_chunk_backward(self, thread: ThreadPlan, chunk_index: int, d_out: Array) -> None:
        """Compute only the weights' gradient, because the images need none."""
        matrix = self._stem.plan_im2col(thread, self._windows[chunk_index])
        plan_matmul_transposed(thread, d_out, matrix, self._d_weights[chunk_index])

    def reduce_gradients(self) -> None:
        self._d_kernel[...] = self._d_weights.sum(axis=0).T.reshape(self._d_kernel.shape)
