"""A tiny PyTorch DenseNet, and variants of it that each change one layer or setting.

This module imports nothing from densenet, so that tests/stored/torchscript/write_archives.py can
use it in an environment with an older PyTorch.
"""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torch.nn import functional

INPUT = np.random.RandomState(0).standard_normal((2, 32, 32, 3)).astype(np.float32)


def create_sequential(**modules):
    return nn.Sequential(OrderedDict(modules))


class DenseLayer(nn.Module):
    """A bottleneck layer with a growth rate of 2, whose ReLUs are functions and not modules."""

    def __init__(self, channel_count):
        super().__init__()
        self.norm1 = nn.BatchNorm2d(channel_count)
        self.conv1 = nn.Conv2d(channel_count, 3, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(3)
        self.conv2 = nn.Conv2d(3, 2, 3, padding=1, bias=False)

    def forward(self, x):
        hidden = self.conv1(functional.relu(self.norm1(x)))
        return torch.cat([x, self.conv2(torch.relu(self.norm2(hidden)))], 1)


class ActivatedInputLayer(DenseLayer):
    def forward(self, x):
        x = functional.relu(self.norm1(x))
        return torch.cat([x, self.conv2(torch.relu(self.norm2(self.conv1(x))))], 1)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = create_sequential(
            conv0=nn.Conv2d(3, 2, 7, stride=2, padding=3, bias=False),
            norm0=nn.BatchNorm2d(2),
            relu0=nn.ReLU(inplace=True),
            pool0=nn.MaxPool2d(3, 2, 1),
            denseblock1=create_sequential(denselayer1=DenseLayer(2), denselayer2=DenseLayer(4)),
            transition1=create_sequential(
                norm=nn.BatchNorm2d(6),
                relu=nn.ReLU(inplace=True),
                conv=nn.Conv2d(6, 5, 1, bias=False),
                pool=nn.AvgPool2d(2),
            ),
            denseblock2=create_sequential(denselayer1=DenseLayer(5)),
            norm5=nn.BatchNorm2d(7),
            relu5=nn.ReLU(inplace=True),
        )
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(7, 4)

    def forward(self, x):
        return self.classifier(self.pool(self.features(x)).flatten(1))


def create_network(changes=()):
    """Return a network with seeded weights. `changes` maps attribute paths to values.

    None deletes the attribute. The weights do not depend on PyTorch's version.
    """
    network = Network()
    for path, value in dict(changes).items():
        owner_path, _, name = path.rpartition(".")
        owner = network.get_submodule(owner_path)
        if value is None:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    random = np.random.RandomState(0)
    for key, tensor in network.state_dict().items():
        if tensor.ndim:
            is_scale = tensor.ndim == 1 and key.endswith(("weight", "running_var"))
            low, high = (0.5, 1.5) if is_scale else (-0.4, 0.4)
            tensor.copy_(torch.from_numpy(random.uniform(low, high, tensor.shape)))
    return network.eval()


def create_customized_network():
    """Return a network with an eps, an input size and an activation of its own."""
    classifier = nn.Sequential(nn.Dropout(), nn.Linear(7, 4), nn.Sigmoid())
    network = create_network({"pool": nn.AvgPool2d(4), "classifier": classifier})
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 0.1
    return network


def run_network(network):
    with torch.no_grad():
        return network(torch.from_numpy(INPUT).permute(0, 3, 1, 2)).numpy()


#: For each unsupported variant, its changes and a pattern for the error message.
UNSUPPORTED_VARIANTS = {
    "leaky_relu": ({"features.relu0": nn.LeakyReLU()}, r"features.relu0 \((LeakyReLU|leaky_relu)"),
    "custom_layer": ({"features.relu0": Doubling()}, r"features.relu0 \((Doubling|mul)"),
    "no_stem_relu": ({"features.relu0": None}, "features.norm0 .* no ReLU"),
    "no_stem_pool": ({"features.pool0": nn.Identity()}, "pool0 .Identity|no max pool"),
    "average_stem_pool": ({"features.pool0": nn.AvgPool2d(2)}, "pool0 .* at that position"),
    "ceil_mode": ({"features.pool0.ceil_mode": True}, "ceil_mode True"),
    "stride": ({"features.conv0.stride": (1, 1)}, "features.conv0 .* stride"),
    "padding": ({"features.conv0.padding": (2, 2)}, "features.conv0 .* padding"),
    "padding_mode": ({"features.conv0.padding_mode": "reflect"}, "features.conv0 .*pad"),
    "mixed_eps": ({"features.norm0.eps": 0.1}, "differ in eps"),
    "max_transition_pool": ({"features.transition1.pool": nn.MaxPool2d(2)}, "transition1.pool"),
    "no_transition_pool": ({"features.transition1.pool": None}, "no average pool"),
    "global_max_pool": ({"pool": nn.AdaptiveMaxPool2d(1)}, r"pool \(.*[Mm]ax"),
}
