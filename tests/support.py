"""Small seeded blocks, networks and data sets, and helpers that run the command in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from densenet_cli.checkpoints.serialization import write_model
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.model.presets import build_network_shape
from densenet_cli.reference.optimizer import initialize_parameters

ROOT = Path(__file__).parent.parent
STORED_DIRECTORY = ROOT / "tests/stored"
SHARED_DATA_DIRECTORY = ROOT.parent / "shared/data"
COMMAND = [sys.executable, "-m", "densenet_cli"]
NETWORKS = {
    "plain": build_network_shape([2, 2], 3, classes=4),
    "bc": build_network_shape([2, 1, 2], 3, bottleneck=True, compression=0.5, classes=4),
    "stem with BN": build_network_shape([1, 2], 3, stem="cifar with BN", classes=4),
    "imagenet": build_network_shape(
        [2, 2], 3, bottleneck=True, compression=0.5, stem="imagenet", classes=4
    ),
}
NORMALIZATION_FLAGS = "--mean 0.5,0.4,0.3 --std 0.2,0.25,0.3"


def create_normal_array(*shape, seed=0, dtype=np.float32):
    return np.random.RandomState(seed).standard_normal(shape).astype(dtype)


def create_kernels(c0, k, layer_count, kernel_size=(3, 3), dtype=np.float32, seed=1):
    """Return a plain block's HWIO kernels with He initialization."""
    shapes = [(*kernel_size, c0 + layer_index * k, k) for layer_index in range(layer_count)]
    scales = [np.sqrt(2 / np.prod(shape[:3])) for shape in shapes]
    return [
        (create_normal_array(*shape, seed=seed + index, dtype=float) * scale).astype(dtype)
        for index, (shape, scale) in enumerate(zip(shapes, scales, strict=True))
    ]


def create_parameters(shape, dtype=np.float32, seed=0):
    """Return random parameters that, like trained ones, have negative, zero and tiny BN scales."""
    random = np.random.RandomState(seed)
    parameters = initialize_parameters(shape, np.dtype(dtype), random)
    parameters.network.bias[:] = random.normal(0, 0.3, shape.class_count)
    for _, norm in parameters.network.convs.values():
        if norm:
            channels = len(norm.weight)
            norm.weight[:], norm.running_var[:] = random.uniform(0.5, 1.5, (2, channels))
            norm.bias[:], norm.running_mean[:] = random.normal(0, 0.3, (2, channels))
            norm.weight[random.permutation(channels)[:3]] = [-0.7, 0, 1e-9][:channels]
    return parameters


def save_model(path="model.safetensors", shape=NETWORKS["bc"], **settings):
    """Write a random model with the `Preprocessing` fields `settings`, and return its network."""
    network = create_parameters(shape).network
    defaults = {"mean": (0.5,) * shape.in_channels, "std": (0.25,) * shape.in_channels}
    write_model(path, network, Preprocessing(**defaults | settings))
    return network


def create_pixels(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)


def create_colored_images(count, size=8, seed=0):
    """Return (images, labels): noise whose class, 0 to 2, is its channel with the largest mean."""
    labels = np.arange(count) % 3
    images = create_pixels(count, size, size, 3, seed=seed) // 2
    images[np.arange(count), :, :, labels] += 100
    return images, labels


def save_npz_dataset(path="data.npz", count=48):
    x_train, y_train = create_colored_images(count)
    x_test, y_test = create_colored_images(12, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def save_class_directories(root, images, labels, names):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(root, names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, names[label], f"{index}.png"))


def create_environment(**overrides):
    """Return environment variables for a subprocess, with this interpreter's scripts on PATH."""
    variables = dict(os.environ)
    variables.pop("PYTHONUNBUFFERED", None)  # It would hide bugs in writing to pipes.
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    return variables | overrides


def run_shell(script, **variables):
    """Run `script` in Bash with the additional environment `variables`, capturing its output."""
    command = ["bash", "-o", "pipefail", "-c", script]
    return subprocess.run(
        command,
        capture_output=True,
        env=create_environment(**variables),
        timeout=900,
        stdin=subprocess.DEVNULL,
    )


def measure_peak_mib(command_line):
    """Return the peak resident memory of a command, which must succeed with an empty stderr."""
    # A direct child would inherit the test process's peak, so an intermediate process measures.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *COMMAND, *command_line.split()], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    return int(result.stdout) / 1024
