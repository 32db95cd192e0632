"""State dicts that PyTorch trained: another layer order is refused, and fine-tuning is not."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from densenet_cli import DenseNetError, load_model


class DenseLayer(nn.Module):
    def __init__(self, channel_count, k, variant):
        super().__init__()
        self.variant = variant
        self.norm = nn.BatchNorm2d(channel_count)
        self.conv = nn.Conv2d(channel_count, k, 3, padding=1, bias=False)

    def forward(self, x):
        normalized = self.norm(x)
        new_features = self.conv(
            normalized if self.variant == "layer without ReLU" else normalized.relu()
        )
        if self.variant == "concatenates activations":
            x = normalized.relu()
        elif self.variant == "concatenates normalized input":
            x = normalized
        elif self.variant == "ReLU after layer":
            new_features = new_features.relu()
        return torch.cat([x, new_features], 1)


class Transition(nn.Module):
    """It always declares its BN first, so that the order of its keys gives nothing away."""

    def __init__(self, channel_count, variant):
        super().__init__()
        self.variant = variant
        self.norm = nn.BatchNorm2d(channel_count)
        self.conv = nn.Conv2d(channel_count, channel_count, 1, bias=False)

    def forward(self, x):
        if self.variant == "post-activation transition":
            x = self.norm(self.conv(x)).relu()
        elif self.variant == "transition without ReLU":
            x = self.conv(self.norm(x))
        else:
            x = self.conv(self.norm(x).relu())
        return nn.functional.avg_pool2d(x, 2)


class Network(nn.Module):
    def __init__(self, variant="standard", c0=16, k=6):
        super().__init__()
        self.stem = nn.Conv2d(3, c0, 3, padding=1, bias=False)
        self.block1 = nn.Sequential(*(DenseLayer(c0 + i * k, k, variant) for i in range(2)))
        self.transition = Transition(c0 + 2 * k, variant)
        self.block2 = nn.Sequential(*(DenseLayer(c0 + i * k, k, variant) for i in range(2, 4)))
        self.norm = nn.BatchNorm2d(c0 + 4 * k)
        self.classifier = nn.Linear(c0 + 4 * k, 3)

    def forward(self, x):
        x = self.block2(self.transition(self.block1(self.stem(x))))
        return self.classifier(self.norm(x).relu().mean((2, 3)))


def train_network(network, step_count, *, frozen_modules=(), input_offset=0.0):
    """Train on noise whose class is the channel with the greatest mean."""
    network.train()
    for module in frozen_modules:
        module.eval().requires_grad_(False)
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9)
    for _ in range(step_count):
        labels = torch.randint(3, (8,))
        images = torch.randn(8, 3, 6, 6) + torch.eye(3)[labels, :, None, None] + input_offset
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return network.eval()


def check_logits(network, path):
    torch.save(network.state_dict(), path)
    x = torch.randn(2, 3, 6, 6)
    actual = load_model(path)(x.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(actual, network(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("post-activation transition", "transition.norm runs after transition.conv"),
        ("transition without ReLU", "no ReLU between transition.norm and transition.conv"),
        ("concatenates activations", "reads the output of block1.[01].norm"),
        ("concatenates normalized input", "reads the output of block1.0.norm"),
        ("layer without ReLU", "no ReLU between block1.0.norm and block1.0.conv"),
        ("ReLU after layer", "ReLU or a max pool after block1.0.conv"),
    ],
)
def test_another_layer_order_is_refused(tmp_path, variant, message):
    torch.manual_seed(0)
    save_file(train_network(Network(variant), 60).state_dict(), tmp_path / "model")
    with pytest.raises(DenseNetError, match=message):
        load_model(tmp_path / "model")


@pytest.mark.parametrize("step_count", [0, 1, 5, 40])
def test_the_standard_order_opens_at_any_point_in_training(tmp_path, step_count):
    torch.manual_seed(step_count)
    check_logits(train_network(Network(), step_count), tmp_path / "model")


@pytest.mark.parametrize("frozen_count", range(1, 7))
@pytest.mark.parametrize("reset_statistics", [False, True])
def test_fine_tuning_with_frozen_layers_opens(tmp_path, frozen_count, reset_statistics):
    torch.manual_seed(frozen_count)
    network = train_network(Network(), 20)
    modules = [network.stem, *network.block1, network.transition, *network.block2]
    if reset_statistics:
        network.norm.reset_parameters()
    train_network(network, 5, frozen_modules=modules[:frozen_count], input_offset=-2.0)
    check_logits(network, tmp_path / "model")
