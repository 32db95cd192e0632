"""The keys of profiled, pruned and compiled models. tests/peers has PyTorch write such files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.checkpoints.loading import read_model
from tests.checkpoints.support import TENSORS, save_changed_tensors
from tests.support import create_normal_array

CONV = "features.transition1.conv"


def check_tensors(path, expected, key=None):
    np.testing.assert_equal(build_state_dict(read_model(path, key).network), expected)


def test_profiler_counters_are_ignored(tmp_path):
    modules = ["", "features.", "features.denseblock1.", f"{CONV}.", "classifier."]
    counters = {
        f"{module}{name}": np.zeros(1)
        for module in modules
        for name in ("total_ops", "total_params")
    }
    save_changed_tensors(tmp_path / "model", counters)
    check_tensors(tmp_path / "model", TENSORS)


@pytest.mark.parametrize("key", [f"{CONV}.weight", "features.norm5.weight", "classifier.bias"])
def test_a_pruning_mask_is_applied(tmp_path, key):
    mask = (create_normal_array(*TENSORS[key].shape, seed=3) > 0).astype(np.float32)
    changes = {key: None, f"{key}_orig": TENSORS[key], f"{key}_mask": mask}
    save_changed_tensors(tmp_path / "model", changes)
    check_tensors(tmp_path / "model", TENSORS | {key: np.where(mask, TENSORS[key], 0)})


def test_the_compilers_wrapper_is_ignored_at_any_level(tmp_path):
    tensors = {
        f"model._orig_mod.{key.replace('denseblock1.', 'denseblock1._orig_mod.')}": array
        for key, array in TENSORS.items()
    }
    save_file(tensors, tmp_path / "model")
    check_tensors(tmp_path / "model", TENSORS, key="model")


@pytest.mark.parametrize("name", ["weight_orig", "weight_v", "parametrizations.weight.original1"])
def test_a_reparametrized_kernel_is_refused_by_name(densenet, name):
    changes = {f"{CONV}.weight": None, f"{CONV}.{name}": TENSORS[f"{CONV}.weight"]}
    save_changed_tensors("model", changes)
    assert f"the kernel of {CONV} is reparametrized" in densenet.error("summary model")
