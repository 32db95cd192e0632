"""A dense block in NumPy that emulates any precision, and into which bugs can be injected.

It shares no arithmetic with the package, so it can serve as the implementation under test.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from densenet_cli.common.shapes import get_same_padding

#: How many of float32's low significand bits each precision with float32's exponent range lacks.
DROPPED_BIT_COUNTS = {"float32": 0, "tf32": 13, "bfloat16": 16}
WINOGRAD_POINTS = (0, 1, -1, 2, -2)


def apply_relu(x):
    return np.maximum(x, 0)


def round_to_precision(x, precision, truncate=False):
    """Round `x` to the named `precision`, to nearest even or by truncation. Return float32."""
    x = np.asarray(x, np.float32)
    if precision == "float16":
        return x.astype(np.float16).astype(np.float32)
    dropped_bit_count = DROPPED_BIT_COUNTS[precision]
    if not dropped_bit_count:
        return x
    bits = x.view(np.uint32)
    if not truncate:
        last_kept_bit = (bits >> dropped_bit_count) & 1
        bits = bits + (1 << (dropped_bit_count - 1)) - 1 + last_kept_bit
    return ((bits >> dropped_bit_count) << dropped_bit_count).view(np.float32)


def convolve_direct(padded, kernel):
    """Cross-correlate the NHWC array `padded` with the HWIO `kernel`, one tap at a time."""
    kh, kw = kernel.shape[:2]
    height = padded.shape[1] - kh + 1
    width = padded.shape[2] - kw + 1
    return sum(
        padded[:, i : i + height, j : j + width] @ kernel[i, j] for i, j in np.ndindex(kh, kw)
    )


def build_winograd_matrices():
    """Return the float32 kernel, input and output transforms of F(4×4, 3×3): G, Bᵀ and Aᵀ."""

    def build_vandermonde(term_count):
        finite_points = np.vander(WINOGRAD_POINTS, term_count, increasing=True)
        point_at_infinity = np.eye(term_count)[-1]
        return np.vstack([finite_points, point_at_infinity])

    input_transform = np.linalg.inv(build_vandermonde(6)).T
    row_scales = np.abs(input_transform).max(axis=1, keepdims=True) / 4
    return (
        (build_vandermonde(3) * row_scales).astype(np.float32),
        (input_transform / row_scales).astype(np.float32),
        build_vandermonde(4).T.astype(np.float32),
    )


def convolve_winograd(padded, kernel):
    """Like `convolve_direct`, but by F(4×4, 3×3) in float32, without any accuracy guard."""
    if kernel.shape[:2] != (3, 3):
        return convolve_direct(padded, kernel)
    g, bt, at = build_winograd_matrices()
    batch_size = len(padded)
    height = padded.shape[1] - 2
    width = padded.shape[2] - 2
    tile_aligned = np.pad(padded, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)])
    tiles = sliding_window_view(tile_aligned, (6, 6), (1, 2))[:, ::4, ::4]
    transformed_tiles = (bt @ tiles @ bt.T).transpose(4, 5, 0, 1, 2, 3)
    transformed_kernel = (g @ kernel.transpose(2, 3, 0, 1) @ g.T).transpose(2, 3, 0, 1)
    products = transformed_tiles @ transformed_kernel[:, :, None, None]
    output_tiles = (at @ products.transpose(2, 3, 4, 5, 0, 1) @ at.T).transpose(0, 1, 4, 2, 5, 3)
    output = output_tiles.reshape(batch_size, 4 * output_tiles.shape[1], -1, kernel.shape[3])
    return output[:, :height, :width]


@dataclass(frozen=True)
class LayerImplementation:
    """How a layer is computed. The defaults are correct, and each later field can inject a bug."""

    precision: str = "float32"
    truncate: bool = False
    convolve: Callable = convolve_direct
    activate: Callable = apply_relu
    pad: Callable = np.pad
    pad_before_batch_norm: bool = False
    eps: float | None = None  # Replaces the block's.
    kernels: tuple = ()  # Replace the layer's.
    postprocess: Callable = np.asarray  # Applied to the layer's output, which it may modify.

    def round_operand(self, x):
        return round_to_precision(x, self.precision, self.truncate)

    def round_stored(self, x):
        """TF32 rounds only the operands of products, and stores float32."""
        return np.asarray(x) if self.precision == "tf32" else self.round_operand(x)

    def compute_output(self, x, layer, eps):
        """Return the new channels that the convolutions in `layer` compute from the NHWC `x`."""
        eps = eps if self.eps is None else self.eps
        for conv_index, (kernel, norm) in enumerate(layer):
            pad_widths = [(0, 0), *map(get_same_padding, kernel.shape[:2]), (0, 0)]
            if self.pad_before_batch_norm:
                x = np.pad(x, pad_widths)
            if norm:
                weight, bias, mean, variance = map(self.round_stored, norm)
                x = self.round_stored((x - mean) * weight / np.sqrt(variance + eps) + bias)
            x = self.round_operand(self.activate(x))
            if not self.pad_before_batch_norm:
                x = self.pad(x, pad_widths)
            applied_kernel = self.kernels[conv_index] if self.kernels else kernel
            x = self.round_stored(self.convolve(x, self.round_operand(applied_kernel)))
        return self.round_stored(self.postprocess(x.copy()))


@np.errstate(all="ignore")
def run_block(x, block, implementation, layer_overrides=None):
    """Return the float32 output of `block`. `layer_overrides` maps layers to implementations."""
    x = implementation.round_stored(x)
    for layer_index, layer in enumerate(block.layers):
        layer_implementation = (layer_overrides or {}).get(layer_index, implementation)
        new_channels = layer_implementation.compute_output(x, layer, block.eps)
        x = np.concatenate([x, new_channels], axis=3, dtype=np.float32)
    return x
