"""State dicts whose statistics NumPy recorded. tests/peers checks networks that PyTorch trained."""

import numpy as np
import pytest

from densenet_cli import DenseNetError
from densenet_cli.checkpoints.assembly import assemble_network
from densenet_cli.checkpoints.checkpoint import Checkpoint
from densenet_cli.checkpoints.layer_order import check_layer_order
from densenet_cli.reference.block import convolve

GROWTH_RATE = 8


class StateDictRecorder:
    """Runs layers with random weights on one batch, and records their tensors in that order."""

    def __init__(self):
        self.tensors = {}
        self.random = np.random.RandomState(0)

    def apply_layers(self, x, path, layer_names, out_channels=0, kernel_size=1):
        for name in layer_names.split():
            if name == "relu":
                x = np.maximum(x, 0)
            elif name == "conv":
                kernel = self.random.normal(
                    size=(kernel_size, kernel_size, x.shape[3], out_channels)
                )
                self.tensors[f"{path}.conv.weight"] = kernel.transpose(3, 2, 0, 1)
                x = convolve(x, kernel)
            else:
                norm = {
                    "weight": self.random.uniform(0.5, 1.5, x.shape[3]),
                    "bias": self.random.normal(0, 0.3, x.shape[3]),
                    "running_mean": x.mean(axis=(0, 1, 2)),
                    "running_var": x.var(axis=(0, 1, 2)),
                }
                self.tensors |= {f"{path}.norm.{key}": array for key, array in norm.items()}
                x = (x - norm["running_mean"]) / np.sqrt(norm["running_var"])
                x = x * norm["weight"] + norm["bias"]
        return x


def record_state_dict(stem="conv", shared="", layer="norm relu conv", transition="norm relu conv"):
    """Each argument lists layers. A dense layer applies `shared` before it forks its input."""
    recorder = StateDictRecorder()
    x = recorder.apply_layers(recorder.random.normal(size=(4, 8, 8, 3)), "stem", stem, 24, 3)
    for block_number in (1, 2):
        for layer_index in range(2):
            path = f"block{block_number}.{layer_index}"
            x = recorder.apply_layers(x, path, shared)
            x = np.concatenate([x, recorder.apply_layers(x, path, layer, GROWTH_RATE, 3)], axis=3)
        if block_number == 1:
            x = recorder.apply_layers(x, "transition", transition, x.shape[3])
    recorder.apply_layers(x, "head", "norm")
    return recorder.tensors


def reset_statistics(tensors, path_prefix=""):
    """Give the BNs under `path_prefix` the statistics of an untrained network."""
    for key, array in tensors.items():
        if key.startswith(path_prefix) and ".running_" in key:
            array[:] = 1 if key.endswith("var") else 0
    return tensors


def check_state_dict(tensors, *, use_key_order=True):
    """Return the name of the network, unless it is refused."""
    assembled = assemble_network(Checkpoint(tensors))
    check_layer_order(assembled, tensors if use_key_order else None)
    return assembled.network.shape.name


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"transition": "conv norm relu"}, "statistics show that transition.norm runs after"),
        ({"transition": "conv norm"}, "statistics show that transition.norm runs after"),
        ({"transition": "norm conv"}, "no ReLU between transition.norm and transition.conv"),
        ({"transition": "norm conv relu"}, "ReLU or a max pool after transition.conv"),
        ({"shared": "norm relu", "layer": "conv"}, "block1.1.norm show that it reads the output"),
        ({"shared": "norm", "layer": "relu conv"}, "block1.1.norm show that it reads the output"),
        ({"layer": "norm relu conv relu"}, "ReLU or a max pool after block1.0.conv"),
        ({"layer": "relu norm conv"}, "ReLU or a max pool after"),
        ({"layer": "norm conv"}, "no ReLU between block1.0.norm and block1.0.conv"),
        ({"stem": "conv relu"}, "ReLU or a max pool after stem.conv"),
        ({"stem": "conv norm"}, "block1.0.norm show no ReLU after stem.norm"),
    ],
    ids=str,
)
def test_statistics_of_another_layer_order_are_refused(layers, message):
    with pytest.raises(DenseNetError, match=message):
        check_state_dict(record_state_dict(**layers), use_key_order=False)


def test_only_positive_means_reveal_a_relu_although_the_weights_imply_few_negative_ones():
    tensors = record_state_dict(layer="norm relu conv relu")
    for key, array in tensors.items():
        if key.startswith("block") and key.endswith("conv.weight"):
            array[:] = np.abs(array)
    tensors["block1.0.conv.weight"][0] *= -1
    with pytest.raises(DenseNetError, match=r"ReLU or a max pool after block1\.0\.conv"):
        check_state_dict(tensors)


def test_a_normalized_input_is_refused_although_one_running_mean_lags_behind_its_bias():
    tensors = record_state_dict(shared="norm", layer="relu conv")
    earlier_mean = tensors["block1.0.norm.running_mean"]
    later_mean = tensors["block1.1.norm.running_mean"][: len(earlier_mean)]
    later_mean += 0.25 * (earlier_mean - later_mean)
    with pytest.raises(DenseNetError, match=r"reads the output of block1\.0\.norm"):
        check_state_dict(tensors)


def test_negative_stem_filters_on_images_with_a_negative_mean_are_accepted():
    tensors = record_state_dict()
    tensors["stem.conv.weight"][:] = -np.abs(tensors["stem.conv.weight"])
    for path in ("block1.0", "block1.1", "transition"):
        stem_mean = tensors[f"{path}.norm.running_mean"][: len(tensors["stem.conv.weight"])]
        stem_mean[:] = np.abs(stem_mean)
    assert check_state_dict(tensors) == "DenseNet-7-8"


def test_the_key_order_reveals_an_untrained_post_activation_transition():
    tensors = reset_statistics(record_state_dict(transition="conv norm relu"))
    with pytest.raises(DenseNetError, match=r"order of its keys indicates that transition\.norm"):
        check_state_dict(tensors)


def test_statistics_outweigh_the_key_order():
    tensors = record_state_dict()
    keys = sorted(tensors, key=lambda key: key != "transition.conv.weight")
    assert check_state_dict({key: tensors[key] for key in keys}) == "DenseNet-7-8"


@pytest.mark.parametrize("stem", ["conv", "conv norm relu"])
@pytest.mark.parametrize(
    "reset_prefix", ["nowhere", "", "transition", "block2", "block1.1", "head"]
)
def test_the_standard_order_is_accepted_with_any_bns_reset(stem, reset_prefix):
    tensors = reset_statistics(record_state_dict(stem), reset_prefix)
    assert check_state_dict(tensors) == "DenseNet-7-8"
    assert check_state_dict(dict(sorted(tensors.items()))) == "DenseNet-7-8"


def test_statistics_of_a_diverged_run_are_accepted():
    tensors = record_state_dict()
    tensors["transition.norm.running_mean"][0] = np.nan
    tensors["block2.0.norm.running_mean"][0] = np.inf
    assert check_state_dict(tensors) == "DenseNet-7-8"
