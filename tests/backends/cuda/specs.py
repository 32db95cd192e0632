"""The conformance cases on both sides of the CUDA kernels' tile boundaries."""

from functools import partial

from densenet_cli.backends.selection import create_backend
from tests.backends.conformance.cases import BackendSpec, BlockCase, NetworkCase, sweep_boundaries

ROW = BlockCase(image_count=1, height=1, layer_count=1)
SMALL = NetworkCase(image_count=2, height=4, width=4, layer_counts=(1, 1))
SMALL_BOTTLENECK = NetworkCase(image_count=2, height=4, width=4, layer_counts=(1,), bottleneck=True)

FLOAT32_SPEC = BackendSpec(
    create_backend=partial(create_backend, "cuda", compute_precision="float32"),
    block_cases=[
        # A tile of 64 pixels writes 62 of them, unless it holds whole rows.
        *sweep_boundaries(ROW, width=[62]),
        *sweep_boundaries(BlockCase(height=9, has_batch_norm=True), width=[8]),
        *sweep_boundaries(BlockCase(), c0=[16, 32], k=[16, 32]),
        *sweep_boundaries(BlockCase(has_batch_norm=True, layer_count=1), bottleneck_channels=[64]),
        BlockCase(image_count=3, height=10, width=13, kernel_size=(3, 4)),
        BlockCase(kernel_size=(3, 5)),
    ],
    network_cases=[
        *sweep_boundaries(NetworkCase(image_count=1, width=16), height=[8]),
        *sweep_boundaries(SMALL, c0=[64], in_channels=[4], class_count=[16]),
    ],
    training_cases=[
        *sweep_boundaries(SMALL, image_count=[8], c0=[64], k=[8]),
        *sweep_boundaries(SMALL_BOTTLENECK, k=[16], class_count=[64]),
        *sweep_boundaries(NetworkCase(stem="imagenet", width=9, layer_counts=(1,)), height=[8]),
    ],
)
