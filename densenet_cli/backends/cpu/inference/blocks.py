"""Plan one block of a network on one chunk, and divide it among the plan's threads."""

from itertools import cycle

import numpy as np

from densenet_cli.backends.cpu.block.layer import plan_layer
from densenet_cli.backends.cpu.kernels.bn_relu_conv import BnReluConv
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, ThreadPlan
from densenet_cli.common.arrays import Array, compute_chunk_size, split_range
from densenet_cli.model.block_shape import BlockShape

Layers = list[list[BnReluConv]]


class _Scratch(Workspace):
    bottleneck: Scratch


def plan_block(
    plan: ParallelPlan, shape: BlockShape, layers: Layers, grid: Grid, features: Array
) -> None:
    """Plan all layers on `features` (C, pixels), whose first c0 rows are the block's input."""
    if _should_use_lookahead(shape, grid, len(plan.threads)):
        _plan_with_lookahead(plan, shape, layers, grid, features)
    else:
        _plan_in_bands(plan, shape, layers, grid, features)


def _split_into_bands(shape: BlockShape, grid: Grid, thread_count: int) -> list[range]:
    """Return bands that fit the cache, for as many threads as justify a barrier per layer."""
    layer_mac_count = shape.weight_count * grid.pixel_count / shape.layer_count
    useful_thread_count = min(thread_count, int(2 * layer_mac_count) // tuning.MIN_BARRIER_MACS)
    max_band_height = max(2 * tuning.NETWORK_PIXELS // grid.row_length, tuning.BAND_ROWS)
    band_height = compute_chunk_size(grid.height, max_band_height, max(1, useful_thread_count))
    return split_range(grid.height, band_height)


def _plan_in_bands(
    plan: ParallelPlan, shape: BlockShape, layers: Layers, grid: Grid, features: Array
) -> None:
    bands = list(plan.distribute_items(_split_into_bands(shape, grid, len(plan.threads))))

    def plan_band(layer_index: int, thread: ThreadPlan, rows: range) -> None:
        channels = shape.get_output_slice(layer_index)
        x = features[: channels.start]
        plan_layer(thread, layers[layer_index], grid, rows, x, features[channels], shape)

    for thread, rows in bands:
        with thread.dry_run():
            plan_band(shape.layer_count - 1, thread, rows)
    for layer_index in range(shape.layer_count):
        if len(bands) > 1 or layer_index == 0:
            plan.add_barrier()
        for thread, rows in bands:
            plan_band(layer_index, thread, rows)


def _should_use_lookahead(shape: BlockShape, grid: Grid, thread_count: int) -> bool:
    """On few pixels, bands would spend much of their time on halos and on reading weights."""
    group_mac_count = (
        tuning.LOOKAHEAD_LAYER_COUNT * shape.weight_count * grid.pixel_count // shape.layer_count
    )
    return (
        thread_count > 1
        and shape.bottleneck_channels > 0
        and grid.pixel_count <= tuning.LOOKAHEAD_MAX_PIXELS
        and 2 * group_mac_count > tuning.MIN_BARRIER_MACS
    )


def _count_lookahead_channels(shape: BlockShape, layer_index: int) -> int:
    """Return the number of input channels that account for half of a bottleneck layer's MACs."""
    weight_count = sum(conv.weight_count for conv in shape.get_conv_shapes(layer_index))
    return weight_count // (2 * shape.bottleneck_channels)


def _plan_with_lookahead(
    plan: ParallelPlan, shape: BlockShape, layers: Layers, grid: Grid, features: Array
) -> None:
    """Pipeline a bottleneck block whose image is too small for bands.

    While the first thread runs one group of layers, the other threads compute the next group's
    partial bottleneck sums over the channels that already exist.
    """
    main_thread, *helper_threads = plan.threads
    groups = split_range(shape.layer_count, tuning.LOOKAHEAD_LAYER_COUNT)
    buffer_shape = (shape.bottleneck_channels, grid.pixel_count)
    bottleneck = main_thread.get_workspace(_Scratch).bottleneck.get_matrix(*buffer_shape)
    buffer_count = 2 * tuning.LOOKAHEAD_LAYER_COUNT
    buffers = cycle([plan.allocator.allocate_matrix(*buffer_shape) for _ in range(buffer_count)])
    # For each layer, the number of channels that a helper thread has summed, and their sums.
    partial_results: dict[int, tuple[int, Array]] = {}
    for group, next_group in zip(groups, [*groups[1:], range(0)], strict=True):
        plan.add_barrier()
        for layer_index, thread, sums in zip(next_group, cycle(helper_threads), buffers):
            summed_count = min(
                shape.count_input_channels(group.start),
                _count_lookahead_channels(shape, layer_index),
            )
            bottleneck_conv = layers[layer_index][0]
            bottleneck_conv.plan_partial_forward(thread, slice(0, summed_count), features, sums)
            partial_results[layer_index] = (summed_count, sums)
        for layer_index in group:
            bottleneck_conv, spatial_conv = layers[layer_index]
            channels = shape.get_output_slice(layer_index)
            summed_count, partial_sums = partial_results.get(layer_index, (0, None))
            remaining = slice(summed_count, channels.start)
            bottleneck_conv.plan_partial_forward(main_thread, remaining, features, bottleneck)
            if partial_sums is not None:
                main_thread.add_step(np.add, bottleneck, partial_sums, bottleneck)
            spatial_conv.plan_forward(main_thread, grid, bottleneck, features[channels])
