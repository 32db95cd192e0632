"""Checkpoints that PyTorch writes, and model files that PyTorch reads."""

import argparse
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.torch_models import DenseNet, build_torch_network
from densenet_cli import load_model
from densenet_cli.model.presets import build_network_shape
from tests.oracle import run_network
from tests.support import NETWORKS, create_normal_array, create_parameters, save_model

X = create_normal_array(3, 21, 18, 3)
# With more than nine layers, the keys' numeric order differs from their alphabetical order.
DEEP_SHAPE = build_network_shape(
    [11, 2], 2, bottleneck=True, compression=0.5, stem="imagenet", classes=4
)
LAYER_PATTERN = r"features\.denseblock(\d+)\.denselayer(\d+)"
DOTTED_NUMBERS = (r"(norm|conv)([12])\.", r"\1.\2.")
SHORT_NAMES = [(r"features\.conv0", "conv1"), (r"features\.transition", "trans"), ("norm", "bn")]


def create_layer_replacement(template):
    """Return a replacement for `LAYER_PATTERN` that counts the layers from 0."""
    return lambda match: template.format(match[1], int(match[2]) - 1)


#: For each source of checkpoints, a shape and the substitutions that turn torchvision's keys into
#: that source's.
KEY_SCHEMES = {
    "torchvision": (DEEP_SHAPE, []),
    "torchvision downloads": (DEEP_SHAPE, [DOTTED_NUMBERS]),
    "wrapped": (NETWORKS["plain"], [("^", "module._orig_mod.base.")]),
    "CheXNet": (
        DEEP_SHAPE,
        [DOTTED_NUMBERS, ("classifier", "classifier.0"), ("^", "module.densenet121.")],
    ),
    "MONAI": (DEEP_SHAPE, [(r"(denselayer\d+)", r"\1.layers"), ("classifier", "class_layers.out")]),
    "gpleiss": (NETWORKS["bc"], [("norm5", "norm_final")]),
    "andreasveit": (
        NETWORKS["bc"],
        [
            (LAYER_PATTERN, create_layer_replacement("block{}.layer.{}")),
            *SHORT_NAMES,
            (r"(trans\d\.\w+)", r"\g<1>1"),
            (r"features\.bn5", "bn1"),
            ("classifier", "fc"),
        ],
    ),
    "kuangliu": (
        NETWORKS["bc"],
        [
            (LAYER_PATTERN, create_layer_replacement("dense{}.{}")),
            *SHORT_NAMES,
            (r"features\.bn5", "bn"),
            ("classifier", "linear"),
        ],
    ),
}


def rename_keys(state_dict, substitutions):
    for pattern, replacement in substitutions:
        state_dict = {re.sub(pattern, replacement, key): value for key, value in state_dict.items()}
    return state_dict


def run_module(module, x):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(x)).numpy()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("scheme", KEY_SCHEMES)
@pytest.mark.parametrize("is_zip", [True, False])
def test_each_key_scheme_loads_from_training_checkpoint(path, scheme, is_zip):
    shape, substitutions = KEY_SCHEMES[scheme]
    module = build_torch_network(create_parameters(shape).network, new_first=scheme == "kuangliu")
    checkpoint = {
        "epoch": 3,
        "best": np.float64(0.9),
        "loss": torch.tensor(0.5),
        "args": argparse.Namespace(lr=0.1, class_ids={1}),
        "optimizer": {
            "state": {0: {"momentum_buffer": torch.ones(3)}},
            "param_groups": [{"eps": 1e-8}],
        },
        "state_dict": rename_keys(module.state_dict(), substitutions),
    }
    torch.save(checkpoint, path, _use_new_zipfile_serialization=is_zip)
    model = load_model(path)
    np.testing.assert_allclose(model(X), run_module(module, X), atol=1e-5)
    assert model.preprocessing.activation == ("sigmoid" if scheme == "CheXNet" else "softmax")


@pytest.mark.parametrize("scheme", ["torchvision", "andreasveit", "kuangliu"])
@pytest.mark.parametrize("new_first", [False, True])
def test_running_statistics_determine_channel_order(path, scheme, new_first):
    shape, substitutions = KEY_SCHEMES[scheme]
    torch.manual_seed(0)
    module = DenseNet(shape, new_first=new_first).train()
    for seed in range(3):
        module(torch.from_numpy(create_normal_array(4, 21, 18, 3, seed=seed)))
    torch.save(rename_keys(module.state_dict(), substitutions), path)
    np.testing.assert_allclose(load_model(path)(X), run_module(module, X), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("container", ["zip", "legacy", "safetensors"])
def test_each_dtype_loads_with_strides_and_cuda_tags(path, monkeypatch, dtype, container):
    module = build_torch_network(create_parameters(DEEP_SHAPE).network).to(dtype)
    tensors = module.state_dict()
    if container == "safetensors":
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
    else:
        monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        tensors["classifier.weight"] = torch.stack([tensors["classifier.weight"]] * 2, 2)[..., 1]
        torch.save(tensors, path, _use_new_zipfile_serialization=container == "zip")
        assert b"cuda:0" in path.read_bytes()
    np.testing.assert_allclose(load_model(path)(X), run_module(module.float(), X), atol=1e-5)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_module_in_torchxrayvision_style_loads(path, is_zip):
    network = create_parameters(replace(DEEP_SHAPE, in_channels=1, class_count=5)).network
    module = build_torch_network(replace(network, eps=1e-2))
    module.register_buffer("op_threshs", torch.rand(5))
    module.memory_format = None  # A memory format cannot be pickled.
    torch.save(module, path, _use_new_zipfile_serialization=is_zip)
    module.memory_format = torch.contiguous_format
    model = load_model(path)
    x = X[..., :1] * 300
    np.testing.assert_allclose(model(x), run_module(module, x), rtol=1e-4, atol=1e-3)
    assert model.preprocessing.activation == "calibrated"
    assert model.network.eps == 1e-2


@pytest.mark.parametrize("name", NETWORKS)
def test_pytorch_loads_model_file_without_conversion(path, name):
    network = save_model(path, NETWORKS[name])
    module = DenseNet(NETWORKS[name])
    module.load_state_dict(load_file(path))
    np.testing.assert_allclose(run_module(module, X), run_network(X, network), atol=1e-5)


class LegacyTensor:
    """Pickles `tensor` as the earliest PyTorch releases did."""

    def __init__(self, tensor):
        self.state = (tensor.storage(), tensor.storage_offset(), tensor.size(), tensor.stride())

    def __reduce__(self):
        return torch.Tensor, (), self.state


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_legacy_tensor_pickles_load(path):
    module = build_torch_network(create_parameters(DEEP_SHAPE).network)
    tensors = {key: LegacyTensor(value) for key, value in module.state_dict().items() if value.ndim}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    module.load_state_dict(torch.load(path, weights_only=False))
    np.testing.assert_allclose(load_model(path)(X), run_module(module, X), atol=1e-5)
