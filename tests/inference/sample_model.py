"""A small saved model with five images, and their logits from the reference implementation."""

from pathlib import Path

import numpy as np

from densenet_cli.model.lowering import LOGITS
from densenet_cli.reference.network import compute_network_outputs
from tests.support import create_pixels, save_class_directories, save_model

IMAGES = create_pixels(5, 32, 32, 3)
CLASS_NAMES = ("ant", "bee", "cat", "dog")


def normalize_pixels(pixels):
    """Apply the mean and std that `save_model` stores."""
    return (pixels / 255 - 0.5) / 0.25


def compute_reference_logits(network, pixels=IMAGES):
    return compute_network_outputs(network, normalize_pixels(pixels))[LOGITS]


def save_model_and_images():
    """Write the model `m`, and `IMAGES` as x.npy and as images/all/N.png. Return their logits."""
    np.save("x.npy", IMAGES)
    save_class_directories("images", IMAGES, [0] * len(IMAGES), ["all"])
    return compute_reference_logits(save_model("m", labels=CLASS_NAMES))


def write_label_file(path, header, rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path(path).write_text("\n".join(lines) + "\n")
