"""A cost model that chooses a block's algorithm, chunks and threads from the job's shape."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.gemm import has_small_gemm_kernel
from densenet_cli.backends.cpu.kernels.winograd import PATCH_AREA, TILE_SIZES
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.common.arrays import compute_chunk_size
from densenet_cli.model.block_shape import BlockShape


class Schedule(NamedTuple):
    """How a batch is divided: into chunks of images, and each chunk into bands of rows."""

    chunk_size: int
    band_height: int
    chunk_thread_count: int = 1  # The chunks that run at a time.
    band_thread_count: int = 1  # The bands of one chunk that run at a time.
    is_tiled: bool = False  # Whether Winograd convolution replaces direct convolution.
    is_grouped: bool = False  # Whether several layers share one pass over the earlier features.


class Workload(NamedTuple):
    """The work of one algorithm for each matrix column, which is one pixel or one tile."""

    tile_size: int  # 1 for direct convolution.
    is_grouped: bool
    mac_count: int
    read_value_count: int  # Read by the matrix products.
    loaded_value_count: int  # Processed while loading the input.
    computed_value_count: int  # Processed by the layers' elementwise passes and transforms.
    scratch_value_count: int  # The working set of one layer.
    stored_value_count: int  # The working set of the whole block.
    call_count: int  # NumPy calls, for each band rather than each column.

    @property
    def is_tiled(self) -> bool:
        return self.tile_size > 1


def group_layers(shape: BlockShape, is_grouped: bool) -> Iterator[range]:
    """Yield the groups of layers that share a pass, which are single layers unless `is_grouped`.

    In a group of g layers, each reads about C/g + g·k/2 channels, which is least at g = √(2C/k).
    """
    max_size = max(1, tuning.MAX_GROUP_CHANNELS // shape.k)
    start = 0
    while start < shape.layer_count:
        best_size = round(math.sqrt(2 * shape.count_input_channels(start) / shape.k))
        size = min(best_size, max_size) if is_grouped and best_size > 2 else 1
        yield range(start, min(start + size, shape.layer_count))
        start += size


def _describe_direct_workload(shape: BlockShape) -> Workload:
    convs = list(shape.iterate_conv_shapes())
    tap_count = math.prod(shape.kernel_size)
    batch_norm_call_count = 4 * len(convs) if shape.has_batch_norm else 0
    return Workload(
        tile_size=1,
        is_grouped=False,
        mac_count=shape.weight_count,
        read_value_count=sum(conv.in_channels for conv in convs),
        loaded_value_count=shape.c0,
        computed_value_count=shape.layer_count * shape.k * (tap_count + 2),
        scratch_value_count=min(tap_count, tuning.MAX_TAP_COUNT) * shape.k,
        stored_value_count=2 * shape.out_channels,
        call_count=shape.layer_count * (1 + sum(shape.kernel_size)) + batch_norm_call_count,
    )


def _describe_tiled_workload(shape: BlockShape, is_grouped: bool) -> Workload:
    groups = list(group_layers(shape, is_grouped))
    tile_size = TILE_SIZES[shape.kernel_size]
    shared_channel_count = sum(shape.count_input_channels(group.start) for group in groups)
    in_group_channel_count = shape.k * sum(math.comb(len(group) + 1, 2) - 1 for group in groups)
    kernel_mac_count = PATCH_AREA * shape.weight_count // math.prod(shape.kernel_size)
    identity_mac_count = PATCH_AREA * shape.k**2 * (shape.layer_count - len(groups))
    return Workload(
        tile_size=tile_size,
        is_grouped=is_grouped,
        mac_count=kernel_mac_count + identity_mac_count,
        read_value_count=PATCH_AREA * (shared_channel_count + in_group_channel_count),
        # The transforms pass over a tile's rows with their halo, so they grow with its side.
        loaded_value_count=4 * tile_size * shape.c0,
        computed_value_count=4 * tile_size * shape.layer_count * shape.k,
        scratch_value_count=96 * shape.k,
        stored_value_count=(tile_size**2 + PATCH_AREA) * shape.out_channels,
        call_count=8 * shape.layer_count + 20,
    )


def list_workloads(shape: BlockShape, allow_tiles: bool) -> list[Workload]:
    """Return the workload of each algorithm that can run a block of `shape`."""
    workloads = [_describe_direct_workload(shape)]
    if allow_tiles and shape.kernel_size in TILE_SIZES and not shape.has_batch_norm:
        workloads += [_describe_tiled_workload(shape, is_grouped) for is_grouped in (False, True)]
    return workloads


def generate_schedules(workload: Workload, grid: Grid, thread_count: int) -> Iterator[Schedule]:
    """Yield schedules in which the threads take whole chunks or the bands of one, at each size."""
    tile_size = workload.tile_size
    tile_row_count = -(-grid.height // tile_size)
    tile_row_pixels = tile_size**2 * -(-grid.width // tile_size)
    counts = {min(1 << power, thread_count) for power in range(thread_count.bit_length() + 1)}
    thread_splits = {(count, 1) for count in counts}
    thread_splits |= {(1, min(count, tile_row_count)) for count in counts}
    for band_pixels, (chunk_threads, band_threads) in product(tuning.BAND_PIXELS, thread_splits):
        max_chunk_size = band_pixels * band_threads // (tile_row_count * tile_row_pixels)
        chunk_size = compute_chunk_size(grid.image_count, max_chunk_size, chunk_threads)
        max_band_rows = band_pixels // (chunk_size * tile_row_pixels)
        band_rows = compute_chunk_size(tile_row_count, max_band_rows, band_threads)
        yield Schedule(
            chunk_size=chunk_size,
            band_height=band_rows * tile_size,
            chunk_thread_count=min(chunk_threads, -(-grid.image_count // chunk_size)),
            band_thread_count=min(band_threads, -(-tile_row_count // band_rows)),
            is_tiled=workload.is_tiled,
            is_grouped=workload.is_grouped,
        )


def get_machine_costs() -> tuning.Costs:
    return tuning.SMALL_GEMM_COSTS if has_small_gemm_kernel() else tuning.DEFAULT_COSTS


def _estimate_miss_rate(working_set_size: float, cache_size: int) -> float:
    return working_set_size / (working_set_size + cache_size)


def estimate_nanoseconds(
    shape: BlockShape, workload: Workload, grid: Grid, schedule: Schedule, costs: tuning.Costs
) -> float:
    """Estimate the slowest thread's time."""
    path_costs = costs.tiled if workload.is_tiled else costs.direct
    tile_size = workload.tile_size
    chunk_count = -(-grid.image_count // schedule.chunk_size)
    band_count = -(-grid.height // schedule.band_height)
    thread_count = schedule.chunk_thread_count * schedule.band_thread_count
    # The columns of one band.
    column_count = (
        schedule.chunk_size * -(-schedule.band_height // tile_size) * -(-grid.width // tile_size)
    )
    l2_miss_rate = _estimate_miss_rate(
        workload.scratch_value_count * column_count, tuning.L2_CACHE_VALUES
    )
    l3_miss_rate = _estimate_miss_rate(
        workload.stored_value_count * column_count * band_count / schedule.band_thread_count,
        tuning.L3_CACHE_VALUES,
    )

    load_time = workload.loaded_value_count * path_costs.load
    value_time = path_costs.compute + l2_miss_rate * path_costs.spill
    pass_time = load_time + workload.computed_value_count * value_time
    read_time = workload.read_value_count * l3_miss_rate * costs.memory_read
    band_time = column_count * (pass_time + read_time)
    # Products run on whole SIMD vectors of columns, and read their weights once for each band.
    padded_column_count = column_count + -column_count % tuning.SIMD_WIDTH
    band_time += workload.mac_count * (padded_column_count * costs.mac + costs.weight_read)
    call_count = workload.call_count
    if band_count > 1 and workload.is_tiled:  # Each layer copies the halo from two bands.
        call_count += 2 * shape.layer_count
    elif band_count > 1:  # Each band also multiplies its halo rows.
        band_time *= 1 + (shape.kernel_size[0] - 1) / schedule.band_height
    band_time += call_count * (path_costs.call + (thread_count - 1) * costs.contention)

    chunk_time = -(-band_count // schedule.band_thread_count) * band_time
    if schedule.band_thread_count > 1:
        chunk_time += shape.layer_count * costs.barrier
    total_time = -(-chunk_count // schedule.chunk_thread_count) * chunk_time
    return total_time + costs.thread_wakeup if thread_count > 1 else total_time


def _fits_memory(workload: Workload, grid: Grid) -> bool:
    sample_value_count = workload.stored_value_count * grid.height * grid.width
    return not workload.is_tiled or (
        sample_value_count <= tuning.MAX_TILED_VALUES * workload.tile_size**2
    )


@lru_cache(maxsize=256)
def choose_schedule(
    shape: BlockShape, grid: Grid, thread_count: int, *, allow_tiles: bool
) -> Schedule:
    """Return the schedule with the smallest estimated time."""
    mac_count = shape.weight_count * grid.pixel_count
    if mac_count < tuning.MIN_PARALLEL_MACS and grid.pixel_count <= tuning.BAND_PIXELS[0]:
        return Schedule(grid.image_count, grid.height)  # Choosing would take longer than the job.
    costs = get_machine_costs()
    _, schedule = min(
        (estimate_nanoseconds(shape, workload, grid, schedule, costs), schedule)
        for workload in list_workloads(shape, allow_tiles)
        if _fits_memory(workload, grid)
        for schedule in set(generate_schedules(workload, grid, thread_count))
    )
    return schedule
