"""A copy of a network's weights, with BN's running statistics folded into the convolutions."""

import numpy as np

from densenet_cli.backends.cpu.kernels.bn_relu_conv import BnReluConv
from densenet_cli.backends.cpu.kernels.stem import Stem
from densenet_cli.backends.cpu.runtime.memory import Allocator
from densenet_cli.common.arrays import DType
from densenet_cli.common.threads import cache_with_lock
from densenet_cli.common.ufuncs import flush_subnormals
from densenet_cli.model.block_weights import Conv
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import ConvPosition


class FoldedNetwork:
    """Each convolution is folded when a plan first requests it."""

    @np.errstate(all="ignore")
    def __init__(self, network: Network, dtype: DType) -> None:
        self.shape = network.shape
        self.dtype = dtype
        self.bias = network.bias.astype(dtype)
        self.stem = Stem(network.stem, network.eps, dtype)
        self.stem.load_weights()
        if affine := self.stem.affine:
            affine.fold_statistics(affine.norm.running_mean, affine.norm.running_var)
        allocator = Allocator(dtype)

        @np.errstate(all="ignore")
        def fold_conv(conv: Conv) -> BnReluConv:
            assert conv.norm is not None
            folded = BnReluConv(conv, network.eps, allocator)
            folded.fold_statistics(conv.norm.running_mean, conv.norm.running_var)
            flush_subnormals(folded.weights)
            return folded

        def fold_network_conv(position: ConvPosition) -> BnReluConv:
            return fold_conv(network.convs[position])

        def fold_identity_classifier() -> BnReluConv:
            identity = np.eye(network.head.shape.in_channels, dtype=network.stem.kernel.dtype)
            return fold_conv(network.head._replace(kernel=identity[None, None]))

        self.get_conv = cache_with_lock(fold_network_conv)
        #: With the identity in place of the classifier, the logits are the embedding.
        self.get_identity_classifier = cache_with_lock(fold_identity_classifier)
