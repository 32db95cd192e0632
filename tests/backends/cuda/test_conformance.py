from dataclasses import replace
from functools import partial

import pytest

from densenet_cli.backends.cuda import tuning
from tests.backends.conformance.blocks import BlockConformance
from tests.backends.conformance.cases import NetworkCase
from tests.backends.conformance.networks import NetworkConformance
from tests.backends.conformance.training import TrainingConformance
from tests.backends.cuda.specs import FLOAT32_SPEC


class TestBlocks(BlockConformance):
    spec = FLOAT32_SPEC


class TestNetworks(NetworkConformance):
    spec = FLOAT32_SPEC


class TestTraining(TrainingConformance):
    spec = FLOAT32_SPEC

    @pytest.mark.parametrize("k", [12, 32, 48])
    def test_bfloat16_tiles_match_reference_in_float32(self, backend, monkeypatch, k):
        """The interpreter has no bfloat16, but can run the tiles and paths that it selects."""
        half_device = replace(backend._device, compute_precision="bfloat16")
        for name in ("choose_forward_tiles", "choose_backward_tiles"):
            choose = partial(getattr(tuning, name), half_device)
            monkeypatch.setattr(tuning, name, lambda _, *sizes, choose=choose: choose(*sizes))
        case = NetworkCase(image_count=3, height=8, width=8, k=k, layer_counts=(1,))
        self.test_step_matches_reference(backend, case)
