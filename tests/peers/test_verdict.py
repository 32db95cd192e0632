"""The comparison accepts other runtimes' outputs."""

import pytest

from benchmarks.correct_implementations import CORRECT_IMPLEMENTATIONS
from benchmarks.verdict import run_compare
from densenet_cli.io.npy import wrap_array
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.verification.vectors.floats import generate_uniform_block
from tests.support import create_normal_array

#: Each block's shape with the shape of its input, (N, H, W).
CASES = {
    "one channel": (BlockShape(1, 1, 1), (2, 33, 33)),
    "typical": (BlockShape(24, 12, 16), (2, 16, 16)),
    "deep": (BlockShape(8, 4, 200), (2, 8, 8)),
    "BN on one pixel": (BlockShape(8, 4, 4, has_batch_norm=True), (1, 1, 1)),
    "bottleneck on one pixel": (BlockShape(8, 4, 4, (3, 3), True, 16), (1, 1, 1)),
    "wide bottleneck": (BlockShape(256, 32, 2, (3, 3), True, 128), (1, 8, 8)),
}


@pytest.mark.parametrize("name", CORRECT_IMPLEMENTATIONS)
@pytest.mark.parametrize("case", CASES)
def test_correct_implementation_passes_in_its_precision(densenet, name, case):
    implementation, precision = CORRECT_IMPLEMENTATIONS[name]
    shape, batch_shape = CASES[case]
    x = create_normal_array(*batch_shape, shape.c0)
    block = generate_uniform_block(shape, 0, wrap_array("", "x", x))
    assert run_compare(implementation(x, block), x, block, precision)["match"]
