"""A small plain block, with outputs into which the comparison's tests inject errors."""

import numpy as np

from densenet_cli.reference.block import convolve
from tests.support import create_kernels, create_normal_array

X = create_normal_array(3, 10, 10, 6)
KERNELS = create_kernels(6, 3, 5)


def compute_new_channels(x, kernel, bug):
    activations = x if bug == "missing_relu" else np.maximum(x, 0)
    match bug:
        case "flipped_kernel":
            return convolve(activations, kernel[::-1, ::-1])
        case "transposed_kernel":
            return convolve(activations, kernel.swapaxes(0, 1))
        case "rectified_output":
            return np.maximum(convolve(activations, kernel), 0)
        case "border_only":
            padded = np.pad(activations, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
            return convolve(padded, kernel)[:, 1:-1, 1:-1]
    return convolve(activations, kernel)


def compute_output(bugs=None, x=X):
    """Return the float32 output. `bugs` maps layer indices to values of the key `mistake`."""
    for layer_index, kernel in enumerate(KERNELS):
        bug = (bugs or {}).get(layer_index)
        new_channels = compute_new_channels(x, kernel, bug)
        parts = [new_channels, x] if bug == "new_channels_first" else [x, new_channels]
        x = np.concatenate(parts, axis=3).astype(np.float32)
    return x


EXPECTED = compute_output()


def replace_values(index, value, original=EXPECTED):
    array = original.copy()
    array[index] = value
    return array


COMMAND_LINE = "compare actual.npy expected.npy"
LAYERWISE = "--kernels k.npz"
END_TO_END = "--kernels k.npz --no-isolate"
NO_KERNELS = "--c0 6 --k 3"


def run_compare(densenet, actual, flags=LAYERWISE, expected=EXPECTED, code=1, kernels=KERNELS):
    """Save the files of `COMMAND_LINE`, assert the exit `code`, and return the JSON report."""
    np.savez("k.npz", *kernels)
    np.save("actual.npy", actual)
    np.save("expected.npy", expected)
    assert densenet(f"{COMMAND_LINE} {flags}").code == code
    return densenet.json(f"{COMMAND_LINE} {flags}", code=code)
