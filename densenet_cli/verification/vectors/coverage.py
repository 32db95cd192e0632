"""Measure the fraction of a block's weights whose removal would change a sum.

A weight counts if it is not zero and multiplies a positive activation at some pixel. The measure
says nothing about other shapes, which may take other code paths in an implementation.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size
from densenet_cli.common.windows import pad_same, view_windows
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.block import apply_bn_relu


def _find_active_taps(positive_mask: Array, kernel_size: Size) -> Array:
    """Return a (kh, kw, C) mask of the taps that read a True of the NHWC `positive_mask`."""
    any_sample = np.asarray(positive_mask.any(axis=0, keepdims=True))
    windows = view_windows(pad_same(any_sample, kernel_size), kernel_size)
    return np.asarray(windows.any(axis=(0, 1, 2)))


class WeightCoverage:
    """Accumulates the coverage of `block` over the chunks of its output."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._kernels = [conv.kernel for layer in block.layers for conv in layer]
        self._tap_masks = [np.zeros(kernel.shape[:3], bool) for kernel in self._kernels]

    @property
    def fraction(self) -> float:
        covered_count = sum(
            int(np.count_nonzero(kernel[tap_mask]))
            for kernel, tap_mask in zip(self._kernels, self._tap_masks, strict=True)
        )
        return covered_count / self._block.shape.weight_count

    def consume_output(self, output: Array) -> Callable[[], None]:
        """Implement `OutputConsumer`."""
        shape = self._block.shape
        if shape.has_batch_norm:
            tap_masks = self._find_taps_with_batch_norm(output)
        else:
            # Without BN, all layers read the same activations.
            tap_mask = _find_active_taps(output > 0, shape.kernel_size)
            tap_masks = [tap_mask[..., : kernel.shape[2]] for kernel in self._kernels]
        return partial(self._merge_masks, tap_masks)

    @np.errstate(all="ignore")
    def _find_taps_with_batch_norm(self, output: Array) -> list[Array]:
        tap_masks = []
        for layer_index, layer in enumerate(self._block.layers):
            x = output[..., : self._block.shape.count_input_channels(layer_index)]
            for conv in layer:
                x = apply_bn_relu(x, conv.norm, self._block.eps)
                tap_masks.append(_find_active_taps(x > 0, conv.kernel.shape[:2]))
                if conv is not layer[-1]:  # The 1×1 convolution of a bottleneck layer.
                    x = x @ conv.kernel[0, 0].astype(np.float64)
        return tap_masks

    def _merge_masks(self, tap_masks: list[Array]) -> None:
        for total_mask, tap_mask in zip(self._tap_masks, tap_masks, strict=True):
            total_mask |= tap_mask
