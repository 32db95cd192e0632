"""The loss of a batch and its gradient, in memory that grows linearly with the network's depth."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.kernels.bn_relu_conv import BnReluConv
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.stem import Stem
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, Step
from densenet_cli.backends.cpu.training.dropout import Dropout
from densenet_cli.backends.cpu.training.features import Features, split_batch
from densenet_cli.backends.cpu.training.layers import (
    Convolution,
    ConvState,
    PoolType,
    StemActivation,
)
from densenet_cli.backends.cpu.training.operations import BatchOperation, Rechunk, StemConvolution
from densenet_cli.common.arrays import Array
from densenet_cli.model.lowering import (
    BlockOperation,
    ClassifierOperation,
    LoweredNetwork,
    lower_network,
)
from densenet_cli.model.parameters import Parameters
from densenet_cli.model.stages import ConvPosition
from densenet_cli.reference.loss import LossFunction


class _Passes(NamedTuple):
    """The programs for one batch shape, with their input buffer and their output."""

    images: Array
    logits: Features
    run_forward: Step
    run_backward: Step


class _FeatureStorage(Workspace):
    """The memory of one operation's output, which lasts from the forward to the backward pass."""

    values: Scratch
    gradient: Scratch


class Backprop:
    """Computes the gradient of `parameters`, whose values may change between calls.

    The plans for different batch sizes share one set of buffers.
    """

    def __init__(
        self,
        parameters: Parameters,
        loss_function: LossFunction,
        dropout_rate: float = 0,
        thread_count: int = 1,
    ) -> None:
        network = parameters.network
        dtype = parameters.trainable.dtype
        #: Its `running_statistics` receive the batch's means and unbiased variances.
        self.gradient = Parameters(network.shape, dtype)
        self._network = network
        self._loss_function = loss_function
        self._dropout = Dropout(dropout_rate) if dropout_rate else None
        self._plan = ParallelPlan(dtype, thread_count)
        self._stem = Stem(network.stem, network.eps, dtype)
        allocator = self._plan.allocator
        self._conv_states: dict[ConvPosition, ConvState] = {}
        self._storage: dict[Hashable, _FeatureStorage] = defaultdict(
            lambda: _FeatureStorage(allocator)
        )
        # A bottleneck's gradient is consumed immediately, so all bottlenecks share this buffer.
        self._bottleneck_gradient = Scratch(allocator)
        self._passes: dict[Grid, _Passes] = {}

    @property
    def nbytes(self) -> int:
        """The memory held for features, gradients and scratch buffers."""
        return self._plan.allocator.nbytes

    def compute_gradient(
        self, x: Array, labels: Array, dropout_key: Sequence[int] = ()
    ) -> tuple[float, Array]:
        """Fill `gradient` for the normalized images `x`, and return the loss and the logits."""
        grid = Grid(*x.shape[:3])
        if grid not in self._passes:
            self._passes[grid] = self._plan_passes(grid)
        passes = self._passes[grid]
        if self._dropout:
            self._dropout.seed_generators(dropout_key, len(x))
        passes.images[...] = x
        passes.run_forward()
        with np.errstate(all="ignore"):
            logits = passes.logits.values[0].T + self._network.bias
            loss, d_logits = self._loss_function(logits, labels)
        passes.logits.gradient[0][...] = d_logits.T
        self.gradient.network.bias[:] = d_logits.sum(axis=0)
        passes.run_backward()
        return loss, logits

    def _plan_passes(self, grid: Grid) -> _Passes:
        plan = self._plan
        lowered = lower_network(self._network.shape, (grid.height, grid.width))
        images, windows = self._stem.allocate_input(plan.allocator, lowered.stem, grid.image_count)
        operations = list(self._create_operations(lowered, grid.image_count, windows))
        for operation in reversed(operations):
            operation.reserve_scratch()
        programs = []
        for planners in (
            [operation.plan_forward for operation in operations],
            [operation.plan_backward for operation in reversed(operations)],
        ):
            pending_steps: list[Step] = []
            for plan_operation in planners:
                pending_steps = plan_operation(pending_steps)
            plan.add_barrier(*pending_steps)
            programs.append(plan.take_program())
        return _Passes(images, operations[-1].target, *programs)

    def _create_features(
        self, owner: Hashable, channel_count: int, grid: Grid, chunks: list[range]
    ) -> Features:
        storage = self._storage[owner]
        return Features(channel_count, grid, chunks, storage.values, storage.gradient)

    def _get_conv_state(self, position: ConvPosition, dropout: Dropout | None) -> ConvState:
        if position not in self._conv_states:
            allocator = self._plan.allocator
            self._conv_states[position] = ConvState(
                folded=BnReluConv(self._network.convs[position], self._network.eps, allocator),
                gradient=self.gradient.network.convs[position],
                dropout=dropout,
                masks=Scratch(allocator),
                # Each convolution starts with the chunks that the previous one left in cache.
                chunk_order=(-1) ** (position.layer + position.conv),
            )
        return self._conv_states[position]

    def _create_operations(
        self, lowered: LoweredNetwork, image_count: int, windows: Array
    ) -> Iterator[BatchOperation]:
        plan = self._plan
        stem = lowered.stem
        stem_gradient = self.gradient.network.stem
        grid = Grid(image_count, *stem.conv_output_size)
        x = self._create_features(stem.position, stem.out_channels, grid, split_batch(grid))
        yield StemConvolution(plan, self._stem, stem_gradient, windows, x)
        if stem.has_norm:
            grid = Grid(image_count, *stem.output_size)
            activations = self._create_features(stem.name, stem.out_channels, grid, x.chunks)
            yield StemActivation(plan, self._stem, stem, stem_gradient, x, activations)
            x = activations
        for block, exit_operation in lowered.segments:
            grid = Grid(image_count, *block.input_size)
            features = self._create_features(
                block.name, block.out_channels, grid, split_batch(grid)
            )
            yield Rechunk(plan, x, features)
            yield from self._create_layers(block, features)
            is_classifier = isinstance(exit_operation, ClassifierOperation)
            state = self._get_conv_state(
                exit_operation.position, None if is_classifier else self._dropout
            )
            pool_type = PoolType.GLOBAL if is_classifier else PoolType.TWO_BY_TWO
            grid = Grid(image_count, *exit_operation.output_size)
            channel_count = exit_operation.out_channels
            x = self._create_features(exit_operation.name, channel_count, grid, features.chunks)
            yield Convolution(plan, state, features, x, slice(0, channel_count), pool_type)
        whole_batch = [range(image_count)]
        yield Rechunk(plan, x, self._create_features("loss", x.channel_count, grid, whole_batch))

    def _create_layers(self, block: BlockOperation, features: Features) -> Iterator[BatchOperation]:
        width = block.shape.bottleneck_channels
        for layer_index, positions in enumerate(block.layer_positions):
            *bottleneck_positions, last_position = positions
            source = features
            for position in bottleneck_positions:
                values = self._storage[position].values
                source = Features(
                    width, features.grid, features.chunks, values, self._bottleneck_gradient
                )
                state = self._get_conv_state(position, self._dropout)
                yield Convolution(self._plan, state, features, source, slice(0, width))
            state = self._get_conv_state(last_position, self._dropout)
            channels = block.shape.get_output_slice(layer_index)
            yield Convolution(self._plan, state, source, features, channels)
