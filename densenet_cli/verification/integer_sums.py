"""Compute a layer's integer sums, which BLAS adds exactly in float64."""

import numpy as np

from densenet_cli.backends.convolution import conv2d
from densenet_cli.common.arrays import Array
from densenet_cli.common.windows import pad_same


def compute_integer_sums(x: Array, kernel: Array, thread_count: int | None = None) -> Array:
    """Return the int64 convolution of ReLU(`x`) with `kernel`. Both must contain integers."""
    padded = pad_same(np.maximum(x, 0), kernel.shape)
    return conv2d(padded, kernel.astype(np.float64), thread_count=thread_count).astype(np.int64)
