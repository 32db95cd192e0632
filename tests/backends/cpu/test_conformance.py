"""The conformance suite on the CPU backend, around the block sizes of `runtime/tuning.py`."""

import math
from functools import partial

import pytest

from densenet_cli.backends.cpu.backend import CpuBackend
from densenet_cli.backends.cpu.block import costs
from densenet_cli.backends.cpu.kernels.winograd import TILE_SIZES
from densenet_cli.backends.cpu.runtime import tuning
from tests.backends.conformance.blocks import BlockConformance
from tests.backends.conformance.cases import BackendSpec, BlockCase, NetworkCase, sweep_boundaries
from tests.backends.conformance.networks import NetworkConformance
from tests.backends.conformance.training import TrainingConformance

TILE_SIZE = TILE_SIZES[3, 3]
# Wide enough that its 3×3 convolutions use row Winograd.
WIDE = NetworkCase(image_count=2, height=16, width=16, k=12, bottleneck=True, compression=0.5)
SQUARE = NetworkCase(height=16, width=16)

SPEC = BackendSpec(
    create_backend=partial(CpuBackend, 2),
    supports_exact=True,
    block_cases=[
        *sweep_boundaries(BlockCase(height=8, width=8), image_count=[tuning.BAND_PIXELS[0] // 64]),
        *sweep_boundaries(BlockCase(image_count=1, height=1), width=[tuning.TRANSPOSE_PIXELS]),
        *sweep_boundaries(
            BlockCase(image_count=1, width=128), height=[tuning.BAND_PIXELS[-1] // 128]
        ),
        *[BlockCase(kernel_size=(1, tuning.MAX_TAP_COUNT + offset)) for offset in (0, 1)],
    ],
    network_cases=[
        *sweep_boundaries(
            WIDE, height=[4 * TILE_SIZE], width=[tuning.ROW_WINOGRAD_MIN_COLUMNS // 4]
        ),
        # Each of the two threads takes half of the images.
        *sweep_boundaries(SQUARE, image_count=[2 * tuning.NETWORK_PIXELS // 256]),
        *sweep_boundaries(SQUARE, image_count=[2 * tuning.GROUP_PIXELS // 64]),
        *sweep_boundaries(
            NetworkCase(image_count=1, width=64), height=[2 * tuning.NETWORK_PIXELS // 64]
        ),
        *sweep_boundaries(
            NetworkCase(image_count=1, height=20, c0=64, k=32, layer_counts=(5,), bottleneck=True),
            width=[math.isqrt(tuning.LOOKAHEAD_MAX_PIXELS)],
        ),
    ],
    training_cases=[
        *sweep_boundaries(WIDE, height=[4 * TILE_SIZE]),
        *sweep_boundaries(SQUARE, image_count=[2, 2 * tuning.TRAINING_CHUNK_PIXELS // 256]),
        *sweep_boundaries(NetworkCase(stem="imagenet", width=12), height=[12]),
    ],
)


class TestBlocks(BlockConformance):
    spec = SPEC


class TestWinogradBlocks(BlockConformance):
    """The cost model chooses tiles only for large jobs, so this class leaves it no alternative."""

    spec = SPEC

    def list_cases(self):
        case = BlockCase(c0=20, layer_count=4)
        return [
            *sweep_boundaries(case, height=[2 * TILE_SIZE], width=[2 * TILE_SIZE]),
            *sweep_boundaries(case, c0=[tuning.SIMD_WIDTH], k=[tuning.SIMD_WIDTH]),
            *sweep_boundaries(BlockCase(c0=20, kernel_size=(5, 5)), height=[4], width=[4]),
        ]

    @pytest.fixture(autouse=True)
    def force_tiles(self, monkeypatch):
        list_workloads = costs.list_workloads
        monkeypatch.setattr(costs, "list_workloads", lambda *args: list_workloads(*args)[-1:])
        monkeypatch.setattr(costs, "choose_schedule", costs.choose_schedule.__wrapped__)
        monkeypatch.setattr(tuning, "MIN_PARALLEL_MACS", 0)


class TestNetworks(NetworkConformance):
    spec = SPEC


class TestTraining(TrainingConformance):
    spec = SPEC
