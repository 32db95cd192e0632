"""The definitions of input normalization and augmentation."""

from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array

AUGMENTATION_PADDING = 4


class Normalization(NamedTuple):
    """The mean and standard deviation of each channel, on the scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def normalize_images(images: Array, normalization: Normalization | None) -> Array:
    """Convert uint8 (..., W, C) `images` to float32. Float images are already normalized."""
    if images.dtype != np.uint8:
        return images
    assert normalization is not None, "uint8 images require a normalization"
    # Whole rows make NumPy's inner loop W·C long instead of C.
    mean = np.tile(np.array(normalization.mean, np.float32), images.shape[-2])
    std = np.tile(np.array(normalization.std, np.float32), images.shape[-2])
    rows = images.reshape(-1, len(mean)).astype(np.float32)
    return np.asarray((rows / 255 - mean) / std).reshape(images.shape)


def augment_images(x: Array, draws: Array) -> Array:
    """Pad the normalized NHWC images `x` with zeros, mirror them and crop them to their size.

    Row i of `draws` is image i's (mirror, top, left). `mirror` is 0 or 1, and the crop's offsets
    range from 0 to 2 · `AUGMENTATION_PADDING`.
    """
    _, height, width, _ = x.shape
    border = (AUGMENTATION_PADDING, AUGMENTATION_PADDING)
    padded = np.pad(x, [(0, 0), border, border, (0, 0)])
    augmented = np.empty_like(x)
    for source, target, (mirror, top, left) in zip(padded, augmented, draws.tolist(), strict=True):
        oriented = source[:, ::-1] if mirror else source
        target[...] = oriented[top : top + height, left : left + width]
    return augmented
