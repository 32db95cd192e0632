"""Expected results for tests, from the reference implementation."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from densenet_cli.common.shapes import get_same_padding
from densenet_cli.model.lowering import LOGITS
from densenet_cli.reference.block import convolve
from densenet_cli.reference.network import compute_network_outputs


def run_network(x, network):
    """Return the float64 logits for the normalized images `x`."""
    return compute_network_outputs(network, x)[LOGITS]


def check_block_output(output, x, kernels):
    """Assert that a plain block's `output` meets the local error bound of docs/accuracy.md."""
    relative_bound = 1e-5 if output.dtype == np.float32 else 1e-13
    np.testing.assert_array_equal(output[..., : x.shape[3]], x)
    assert output.shape == (*x.shape[:3], kernels[-1].shape[2] + kernels[-1].shape[3])
    for kernel in kernels:
        kh, kw, in_channels, k = kernel.shape
        activations = np.maximum(output[..., :in_channels], 0)
        actual = output[..., in_channels : in_channels + k]
        expected = convolve(activations, kernel)
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])

        padding = [(0, 0), get_same_padding(kh), get_same_padding(kw)]
        pixel_maxima = np.pad(activations.max(axis=3).astype(np.float64), padding)
        window_maxima = sliding_window_view(pixel_maxima, (kh, kw), (1, 2)).max(axis=(3, 4))
        tolerance = relative_bound * window_maxima[..., None] * np.abs(kernel).sum(axis=(0, 1, 2))
        assert (np.abs(actual[is_finite] - expected[is_finite]) <= tolerance[is_finite]).all()
