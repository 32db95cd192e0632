"""The conformance suite on a GPU, in each precision."""

from dataclasses import replace
from functools import partial

import pytest

from densenet_cli.backends.selection import create_backend
from tests.backends.conformance.blocks import BlockConformance
from tests.backends.conformance.cases import (
    STANDARD_NETWORK_CASES,
    BackendSpec,
    BlockCase,
    NetworkCase,
    format_case,
)
from tests.backends.conformance.networks import NetworkConformance
from tests.backends.conformance.training import TrainingConformance
from tests.backends.cuda.specs import FLOAT32_SPEC

# One case for each row of the tile tables, which the interpreter is too slow to reach.
LARGE_BLOCK_CASES = [
    BlockCase(image_count, 31, 33, 70, k, 2, (3, 3), True, bottleneck_channels)
    for image_count in (3, 9, 33)
    for k, bottleneck_channels in [(11, 0), (12, 48), (32, 128)]
]
GPU_FLOAT32_SPEC = replace(
    FLOAT32_SPEC, block_cases=[*FLOAT32_SPEC.block_cases, *LARGE_BLOCK_CASES]
)
TF32_SPEC = BackendSpec(
    partial(create_backend, "cuda", compute_precision="tf32"),
    block_tolerance=5e-3,
    network_tolerance=1e-2,
)
BFLOAT16_SPEC = BackendSpec(
    partial(create_backend, "cuda", compute_precision="bfloat16"),
    block_tolerance=2e-2,
    network_tolerance=4e-2,
    # Rounding moves some ReLU inputs across zero, which changes whole terms of a gradient.
    gradient_tolerance=0.3,
    loss_tolerance=2e-2,
    block_cases=GPU_FLOAT32_SPEC.block_cases,
)


class TestFloat32Blocks(BlockConformance):
    spec = GPU_FLOAT32_SPEC


class TestFloat32Networks(NetworkConformance):
    spec = GPU_FLOAT32_SPEC


class TestFloat32Training(TrainingConformance):
    spec = GPU_FLOAT32_SPEC


class TestTf32Blocks(BlockConformance):
    spec = TF32_SPEC


class TestTf32Networks(NetworkConformance):
    spec = TF32_SPEC


class TestBfloat16Blocks(BlockConformance):
    spec = BFLOAT16_SPEC


class TestBfloat16Networks(NetworkConformance):
    spec = BFLOAT16_SPEC


@pytest.mark.parametrize(
    "case",
    [
        *(replace(case, image_count=33) for case in STANDARD_NETWORK_CASES),
        NetworkCase(image_count=37, height=31, width=33, k=24, bottleneck=True),
    ],
    ids=format_case,
)
def test_bfloat16_step_matches_reference(case):
    suite = TrainingConformance()
    suite.spec = BFLOAT16_SPEC
    suite.test_step_matches_reference(BFLOAT16_SPEC.create_backend(), case)
