"""DenseNets in PyTorch, written from the paper: the peer in benchmarks and the oracle in tests."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from densenet_cli.checkpoints.keys import build_state_dict

#: The memory format of each PyTorch peer, by the peer's name in the result table.
MEMORY_FORMATS = {"PyTorch": torch.channels_last, "PyTorch NCHW": torch.contiguous_format}


def build_sequential(**modules):
    return nn.Sequential(OrderedDict(modules))


def build_convolution(conv_shape):
    padding = [side // 2 for side in conv_shape.kernel_size]
    return nn.Conv2d(
        conv_shape.in_channels,
        conv_shape.out_channels,
        conv_shape.kernel_size,
        padding=padding,
        bias=False,
    )


class PlainBlock(nn.Module):
    """A dense block without BN. It takes HWIO `kernels`, and its input and output are NHWC."""

    def __init__(self, kernels, memory_format=torch.channels_last):
        super().__init__()
        self.memory_format = memory_format
        self.kernels = nn.ParameterList(
            torch.tensor(kernel).permute(3, 2, 0, 1).contiguous(memory_format=memory_format)
            for kernel in kernels
        )
        kernel_size = kernels[0].shape[:2]
        is_symmetric = all(side % 2 for side in kernel_size)
        self.padding = [side // 2 for side in kernel_size] if is_symmetric else "same"

    def forward(self, x):
        x = x.permute(0, 3, 1, 2).contiguous(memory_format=self.memory_format)
        for kernel in self.kernels:
            x = torch.cat([x, functional.conv2d(torch.relu(x), kernel, padding=self.padding)], 1)
        return x.permute(0, 2, 3, 1).contiguous()


class DenseLayer(nn.Module):
    """One layer with BN, on NCHW tensors. `new_first` puts its new channels before its input."""

    def __init__(self, block_shape, layer_index, new_first):
        super().__init__()
        self.new_first = new_first
        for number, conv_shape in enumerate(block_shape.get_conv_shapes(layer_index), 1):
            self.add_module(f"norm{number}", nn.BatchNorm2d(conv_shape.in_channels))
            self.add_module(f"relu{number}", nn.ReLU(inplace=True))
            self.add_module(f"conv{number}", build_convolution(conv_shape))

    def forward(self, x):
        new_channels = x
        for module in self.children():
            new_channels = module(new_channels)
        return torch.cat([new_channels, x] if self.new_first else [x, new_channels], 1)


def build_stem(shape):
    """Return the modules before the first block of the network `shape`, as a Sequential."""
    side, stride = (7, 2) if shape.stem == "imagenet" else (3, 1)
    channel_count = shape.blocks[0].c0
    stem = build_sequential(
        conv0=nn.Conv2d(shape.in_channels, channel_count, side, stride, side // 2, bias=False)
    )
    if shape.stem != "cifar":
        stem.norm0 = nn.BatchNorm2d(channel_count)
        stem.relu0 = nn.ReLU(inplace=True)
    if shape.stem == "imagenet":
        stem.pool0 = nn.MaxPool2d(3, 2, 1)
    return stem


def build_dense_block(block_shape, new_first=False):
    layers = {
        f"denselayer{index + 1}": DenseLayer(block_shape, index, new_first)
        for index in range(block_shape.layer_count)
    }
    return build_sequential(**layers)


def build_transition(in_channels, out_channels):
    return build_sequential(
        norm=nn.BatchNorm2d(in_channels),
        relu=nn.ReLU(inplace=True),
        conv=nn.Conv2d(in_channels, out_channels, 1, bias=False),
        pool=nn.AvgPool2d(2),
    )


class DenseNet(nn.Module):
    """A network that maps NHWC images to logits. Its state dict has torchvision's keys."""

    def __init__(self, shape, memory_format=torch.channels_last, new_first=False):
        super().__init__()
        self.memory_format = memory_format
        self.features = build_stem(shape)
        for number, block_shape in enumerate(shape.blocks, 1):
            block = build_dense_block(block_shape, new_first)
            self.features.add_module(f"denseblock{number}", block)
            if number < len(shape.blocks):
                transition = build_transition(block_shape.out_channels, shape.blocks[number].c0)
                self.features.add_module(f"transition{number}", transition)
        feature_count = shape.blocks[-1].out_channels
        self.features.norm5 = nn.BatchNorm2d(feature_count)
        self.features.relu5 = nn.ReLU(inplace=True)
        self.classifier = nn.Linear(feature_count, shape.class_count)
        self.to(memory_format=memory_format)

    def forward(self, x):
        x = x.permute(0, 3, 1, 2).contiguous(memory_format=self.memory_format)
        return self.classifier(self.features(x).mean((2, 3)))


def build_torch_network(network, memory_format=torch.channels_last, new_first=False):
    """Return a `DenseNet` with the shape, weights, dtype and eps of `network`."""
    tensors = {key: torch.tensor(array) for key, array in build_state_dict(network).items()}
    module = DenseNet(network.shape, memory_format, new_first).to(tensors["classifier.bias"].dtype)
    module.load_state_dict(tensors)
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm2d):
            submodule.eps = network.eps
    return module
