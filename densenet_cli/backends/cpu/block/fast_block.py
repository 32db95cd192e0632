"""Run a block by Winograd or direct convolution, on cached weights and plans."""

from functools import partial

import numpy as np

from densenet_cli.backends.cpu.block import costs, guard
from densenet_cli.backends.cpu.block.direct_plan import DirectPlan, prepare_direct_convs
from densenet_cli.backends.cpu.block.tiled_plan import TiledPlan, prepare_products
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.winograd import TILE_SIZES, Tiling
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import limit_blas_threads
from densenet_cli.backends.cpu.runtime.plan import PlanCache
from densenet_cli.backends.protocols import BlockJob
from densenet_cli.common.arrays import Array, DType, compute_chunk_size
from densenet_cli.common.threads import cache_with_lock
from densenet_cli.common.ufuncs import configure_ufuncs
from densenet_cli.model.block_weights import Block


class FastBlock:
    """With `direct_if_small`, a small job uses direct convolution, which rounds less."""

    def __init__(self, block: Block, thread_count: int, *, direct_if_small: bool) -> None:
        self._block = block
        self._thread_count = thread_count
        self._direct_if_small = direct_if_small
        self._get_direct_convs = cache_with_lock(partial(prepare_direct_convs, block))
        self._get_products = cache_with_lock(partial(prepare_products, block))
        self._get_limits = cache_with_lock(partial(guard.compute_limits, block))
        self._direct_plans = PlanCache[DirectPlan](thread_count)
        self._tiled_plans = PlanCache[TiledPlan](thread_count)

    def plan_job(self, grid: Grid, dtype: DType) -> BlockJob:
        shape = self._block.shape
        is_small = (
            grid.pixel_count * shape.weight_count < tuning.SMALL_JOB_MACS
            or grid.pixel_count < tuning.SMALL_JOB_PIXELS
        )
        allow_tiles = not (self._direct_if_small and is_small)
        schedule = costs.choose_schedule(shape, grid, self._thread_count, allow_tiles=allow_tiles)
        if schedule.is_tiled and not self._get_limits(dtype):
            schedule = costs.choose_schedule(shape, grid, self._thread_count, allow_tiles=False)
        run_chunk = self._run_tiled if schedule.is_tiled else self._run_direct
        return BlockJob(
            schedule.chunk_size, schedule.chunk_thread_count, partial(run_chunk, schedule)
        )

    def _run_direct(self, schedule: costs.Schedule, x: Array, out: Array) -> None:
        grid = Grid(*x.shape[:3])

        @configure_ufuncs()
        def build_plan() -> DirectPlan:
            return DirectPlan(self._block.shape, self._get_direct_convs(out.dtype), grid, schedule)

        with self._direct_plans.borrow_plan((grid, out.dtype, schedule), build_plan) as plan:
            plan.run(x, out)

    @limit_blas_threads()
    def _run_tiled(self, schedule: costs.Schedule, x: Array, out: Array) -> None:
        shape = self._block.shape
        tiling = Tiling(len(x), x.shape[1], x.shape[2], TILE_SIZES[shape.kernel_size])
        limits = self._get_limits(out.dtype)
        assert limits is not None
        products = self._get_products(out.dtype, schedule.is_grouped)
        build_plan = partial(TiledPlan, shape, products, limits, tiling, schedule)
        key = (tiling, out.dtype, schedule)
        with self._tiled_plans.borrow_plan(key, build_plan) as plan, configure_ufuncs():
            safe_mask = plan.run(x, out)
        if not safe_mask.all():
            self._recompute_samples(schedule, x, out, ~safe_mask)

    def _recompute_samples(
        self, schedule: costs.Schedule, x: Array, out: Array, unsafe_mask: Array
    ) -> None:
        """Recompute the samples in `unsafe_mask` by direct convolution.

        The chunks are fixed, so a sample's bits do not depend on which other samples are unsafe.
        """
        schedule = schedule._replace(is_tiled=False, is_grouped=False)
        image_area = x.shape[1] * x.shape[2]
        chunk_size = compute_chunk_size(len(x), tuning.FALLBACK_CHUNK_PIXELS // image_area)
        for start in range(0, len(x), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_mask = unsafe_mask[chunk]
            if chunk_mask.all():
                self._run_direct(schedule, x[chunk], out[chunk])
            elif chunk_mask.any():
                recomputed = np.empty_like(out[chunk])
                self._run_direct(schedule, x[chunk], recomputed)
                out[chunk][chunk_mask] = recomputed[chunk_mask]
