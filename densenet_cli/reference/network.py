"""The definition of a network in inference mode, one lowered operation at a time, in float64."""

from collections.abc import Callable

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.windows import pad_same, view_windows
from densenet_cli.model.block_weights import Block
from densenet_cli.model.lowering import (
    EMBEDDING,
    LOGITS,
    BlockOperation,
    ClassifierOperation,
    ExitOperation,
    Operation,
    StemOperation,
    lower_network,
)
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.block import apply_bn_relu, compute_dense_block


def apply_max_pool(x: Array) -> Array:
    """Pool the non-negative `x` over 3×3 windows with stride 2 and padding 1."""
    return np.asarray(view_windows(pad_same(x, (3, 3)), (3, 3), 2).max(axis=(3, 4)))


def apply_average_pool(x: Array) -> Array:
    """Pool `x` over 2×2 windows with stride 2, which drops an odd last row or column."""
    return np.asarray(view_windows(x, (2, 2), 2).mean(axis=(3, 4)))


def _compute_stem(network: Network, operation: StemOperation, x: Array) -> Array:
    kernel, norm = network.convs[operation.position]
    padded = pad_same(x.astype(np.float64), kernel.shape)
    windows = view_windows(padded, operation.conv.kernel_size, operation.stride)
    # One product for each image bounds the memory of the copied windows.
    x = np.stack([np.tensordot(image_windows, kernel, 3) for image_windows in windows])
    if operation.has_norm:
        x = apply_bn_relu(x, norm, network.eps)
    return apply_max_pool(x) if operation.has_max_pool else x


@np.errstate(all="ignore")
def compute_pooled_features(network: Network, operation: ExitOperation, x: Array) -> Array:
    """Return the NHWC input of the 1×1 kernel of `operation`, with which pooling commutes."""
    x = apply_bn_relu(x.astype(np.float64), network.convs[operation.position].norm, network.eps)
    if isinstance(operation, ClassifierOperation):
        return np.asarray(x.mean(axis=(1, 2), keepdims=True))
    return apply_average_pool(x)


@np.errstate(all="ignore")
def compute_operation(network: Network, operation: Operation, x: Array) -> Array:
    """Return the NHWC output of `operation` for its NHWC input `x`. Logits are one pixel."""
    if isinstance(operation, StemOperation):
        return _compute_stem(network, operation, x)
    if isinstance(operation, BlockOperation):
        return compute_dense_block(x, network.get_block(operation.index))
    kernel = network.convs[operation.position].kernel
    bias = network.bias if isinstance(operation, ClassifierOperation) else 0
    return np.asarray(compute_pooled_features(network, operation, x) @ kernel[0, 0] + bias)


def compute_network_outputs(
    network: Network,
    x: Array,
    compute_block: Callable[[Array, Block], Array] = compute_dense_block,
) -> dict[str, Array]:
    """Return each operation's output by name, and `EMBEDDING`, for the normalized images `x`.

    `LOGITS` is (N, classes), `EMBEDDING` is (N, features), and all others are NHWC.
    """
    outputs = {}
    for operation in lower_network(network.shape, (x.shape[1], x.shape[2])).operations:
        if isinstance(operation, ClassifierOperation):
            outputs[EMBEDDING] = compute_pooled_features(network, operation, x)[:, 0, 0]
        if isinstance(operation, BlockOperation):
            x = compute_block(x, network.get_block(operation.index))
        else:
            x = compute_operation(network, operation, x)
        outputs[operation.name] = x
    outputs[LOGITS] = outputs[LOGITS][:, 0, 0]
    return outputs
