"""The definition of a training step without dropout, by plain backpropagation.

Each `_forward_*` function returns its NHWC output and a `Backward` function. That function takes
the output's gradient, stores the gradients of the operation's weights, and returns the input's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import get_same_padding
from densenet_cli.common.windows import pad_same, view_windows
from densenet_cli.model.block_weights import BatchNorm
from densenet_cli.model.lowering import (
    BlockOperation,
    ClassifierOperation,
    Operation,
    StemOperation,
    lower_network,
)
from densenet_cli.model.network_weights import Network
from densenet_cli.model.parameters import Parameters
from densenet_cli.model.stages import ConvPosition
from densenet_cli.reference.loss import LossFunction
from densenet_cli.reference.network import apply_average_pool, apply_max_pool
from densenet_cli.reference.optimizer import BN_MOMENTUM, apply_sgd_step

Backward = Callable[[Array], Array]
Forward = Callable[[Array], tuple[Array, Backward]]

PIXEL_AXES = (0, 1, 2)


def _forward_sequence(functions: Sequence[Forward], x: Array) -> tuple[Array, Backward]:
    backward_functions = []
    for forward in functions:
        x, backward_function = forward(x)
        backward_functions.append(backward_function)

    def backward(gradient: Array) -> Array:
        for backward_function in reversed(backward_functions):
            gradient = backward_function(gradient)
        return gradient

    return x, backward


def _forward_bn_relu(
    norm: BatchNorm, d_norm: BatchNorm, eps: float, x: Array
) -> tuple[Array, Backward]:
    """The running statistics of `d_norm` receive the batch's mean and unbiased variance."""
    pixel_count = x[..., 0].size
    mean = x.mean(axis=PIXEL_AXES)
    variance = x.var(axis=PIXEL_AXES)
    d_norm.running_mean[:] = mean
    d_norm.running_var[:] = variance * pixel_count / max(pixel_count - 1, 1)
    std = np.sqrt(variance + eps)
    normalized = (x - mean) / std
    out = np.maximum(norm.weight * normalized + norm.bias, 0)

    def backward(d_out: Array) -> Array:
        d_y = d_out * (out > 0)
        d_norm.bias[:] = d_y.sum(axis=PIXEL_AXES)
        d_norm.weight[:] = (d_y * normalized).sum(axis=PIXEL_AXES)
        correction = (d_norm.bias + normalized * d_norm.weight) / pixel_count
        return np.asarray(norm.weight / std * (d_y - correction))

    return out, backward


def _scatter_windows(d_windows: Array, input_shape: tuple[int, ...], stride: int) -> Array:
    """Return the gradient of x, given that of `view_windows(pad_same(x))`."""
    _, row_count, column_count, kh, kw, _ = d_windows.shape
    d_padded = pad_same(np.zeros(input_shape), (kh, kw))
    for i, j in product(range(kh), range(kw)):
        d_padded[:, i::stride, j::stride][:, :row_count, :column_count] += d_windows[:, :, :, i, j]
    unpadded = d_padded[:, get_same_padding(kh)[0] :, get_same_padding(kw)[0] :]
    return unpadded[:, : input_shape[1], : input_shape[2]]


def _forward_convolution(
    kernel: Array, d_kernel: Array, stride: int, x: Array
) -> tuple[Array, Backward]:
    windows = view_windows(pad_same(x, kernel.shape), kernel.shape[:2], stride)

    def backward(d_out: Array) -> Array:
        d_kernel[...] = np.tensordot(windows, d_out, (PIXEL_AXES, PIXEL_AXES))
        return _scatter_windows(np.tensordot(d_out, kernel, (3, 3)), x.shape, stride)

    return np.tensordot(windows, kernel, 3), backward


def _forward_max_pool(x: Array) -> tuple[Array, Backward]:
    """Of equal maxima, the first receives the gradient, as in PyTorch."""

    def backward(d_out: Array) -> Array:
        windows = view_windows(pad_same(x, (3, 3)), (3, 3), 2)
        taps = windows.reshape(*d_out.shape[:3], 9, -1)
        is_maximum = np.arange(9)[:, None] == taps.argmax(axis=3, keepdims=True)
        d_windows = (is_maximum * d_out[:, :, :, None]).reshape(windows.shape)
        return _scatter_windows(d_windows, x.shape, 2)

    return apply_max_pool(x), backward


def _forward_average_pool(x: Array) -> tuple[Array, Backward]:
    def backward(d_out: Array) -> Array:
        d_x = np.zeros_like(x)
        upsampled = d_out.repeat(2, axis=1).repeat(2, axis=2)
        d_x[:, : upsampled.shape[1], : upsampled.shape[2]] = upsampled / 4
        return d_x

    return apply_average_pool(x), backward


def _forward_global_pool(x: Array) -> tuple[Array, Backward]:
    def backward(d_out: Array) -> Array:
        return np.broadcast_to(d_out / (x.shape[1] * x.shape[2]), x.shape)

    return x.mean(axis=(1, 2), keepdims=True), backward


def _forward_dense_layer(functions: Sequence[Forward], x: Array) -> tuple[Array, Backward]:
    """Append the output of `functions` to `x`."""
    new_features, backward_layer = _forward_sequence(functions, x)

    def backward(d_out: Array) -> Array:
        d_x, d_new_features = np.split(d_out, [x.shape[3]], axis=3)
        return np.asarray(d_x + backward_layer(d_new_features))

    return np.concatenate([x, new_features], axis=3), backward


def _bind_operation(network: Network, gradient: Network, operation: Operation) -> list[Forward]:
    """Return the functions of `operation`, bound to their arrays in `network` and `gradient`."""

    def bind_bn_relu(position: ConvPosition) -> Forward:
        norm = network.convs[position].norm
        d_norm = gradient.convs[position].norm
        assert norm is not None and d_norm is not None
        return partial(_forward_bn_relu, norm, d_norm, network.eps)

    def bind_convolution(position: ConvPosition, stride: int = 1) -> Forward:
        kernel = network.convs[position].kernel
        return partial(_forward_convolution, kernel, gradient.convs[position].kernel, stride)

    def bind_layer(positions: Sequence[ConvPosition]) -> Forward:
        steps = product(positions, (bind_bn_relu, bind_convolution))
        return partial(_forward_dense_layer, [bind(position) for position, bind in steps])

    if isinstance(operation, BlockOperation):
        return [bind_layer(positions) for positions in operation.layer_positions]
    position = operation.position
    if isinstance(operation, StemOperation):
        functions = [bind_convolution(position, operation.stride)]
        if operation.has_norm:
            functions.append(bind_bn_relu(position))
        if operation.has_max_pool:
            functions.append(_forward_max_pool)
        return functions
    if isinstance(operation, ClassifierOperation):
        return [bind_bn_relu(position), _forward_global_pool, bind_convolution(position)]
    return [bind_bn_relu(position), bind_convolution(position), _forward_average_pool]


def compute_gradient(
    network: Network, x: Array, labels: Array, loss_function: LossFunction
) -> tuple[float, Array, Parameters]:
    """Return the loss, the logits and the float64 gradient for the normalized images `x`.

    The gradient's `running_statistics` are the batch's means and unbiased variances.
    """
    gradient = Parameters(network.shape, np.dtype(np.float64))
    functions = [
        function
        for operation in lower_network(network.shape, (x.shape[1], x.shape[2])).operations
        for function in _bind_operation(network, gradient.network, operation)
    ]
    out, backward = _forward_sequence(functions, x.astype(np.float64))
    logits = out[:, 0, 0] + network.bias
    loss, d_logits = loss_function(logits, labels)
    gradient.network.bias[:] = d_logits.sum(axis=0)
    backward(d_logits[:, None, None])
    return loss, logits, gradient


def update_parameters(
    parameters: Parameters,
    gradient: Parameters,
    velocity: Parameters,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Apply one SGD step to the weights, and move BN's running statistics towards the batch's."""
    apply_sgd_step(
        parameters.trainable, gradient.trainable, velocity.trainable, learning_rate, weight_decay
    )
    running_statistics = parameters.running_statistics
    running_statistics += BN_MOMENTUM * (gradient.running_statistics - running_statistics)
