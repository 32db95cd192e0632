"""The benchmark inputs: fixed block shapes, random block shapes and real images."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densenet_cli.model.block_shape import BlockShape

REPOSITORY_DIRECTORY = Path(__file__).resolve().parent.parent
SHARED_DATA_DIRECTORY = REPOSITORY_DIRECTORY.parent / "shared/data"
PRETRAINED_MODELS = ["hf:timm/densenet121.tv_in1k", "hf:timm/densenet121.ra_in1k"]

MAX_OUTPUT_BYTES = 512 << 20
MAX_FLOP_COUNT = 100e9
#: The range from which each field of a random `Case` is drawn, log-uniformly.
RANDOM_FIELD_RANGES = {
    "batch_size": (1, 500),
    "height": (7, 512),
    "width": (7, 512),
    "c0": (3, 512),
    "k": (4, 48),
    "layer_count": (2, 64),
}


class Case(NamedTuple):
    """The dimensions of a plain block with square kernels, and of its input."""

    batch_size: int
    height: int
    width: int
    c0: int
    k: int
    layer_count: int
    kernel_size: int = 3

    def __str__(self):
        size = f"{self.batch_size}×{self.height}×{self.width}"
        return f"{size}, C0 {self.c0}, k {self.k}, L {self.layer_count}"

    @property
    def shape(self):
        return BlockShape(self.c0, self.k, self.layer_count, (self.kernel_size, self.kernel_size))

    @property
    def pixel_count(self):
        return self.batch_size * self.height * self.width

    @property
    def flop_count(self):
        """The floating-point operations of direct convolution."""
        return 2 * self.pixel_count * self.shape.weight_count

    def generate_arrays(self, dtype=np.float32):
        """Return a Gaussian NHWC input and MSRA-initialized HWIO kernels, seeded by the case."""
        rng = np.random.default_rng(self)
        kernels = [
            rng.standard_normal(conv.hwio, dtype) * math.sqrt(2 / math.prod(conv.hwio[:3]))
            for conv in self.shape.iterate_conv_shapes()
        ]
        x = rng.standard_normal((self.batch_size, self.height, self.width, self.c0), dtype)
        return x, kernels


CASES = {
    "A": Case(64, 32, 32, 24, 12, 16),
    "B": Case(1, 32, 32, 24, 12, 16),
    "C": Case(64, 8, 8, 312, 12, 12),
    "D": Case(8, 56, 56, 64, 32, 6),
    "E": Case(1, 256, 256, 48, 16, 8),
}
TINY_CASE = Case(1, 8, 8, 8, 4, 3)


def draw_log_uniform(rng, min_value, max_value):
    """Return an integer from `min_value` to `max_value` whose logarithm is about uniform."""
    return round(math.exp(rng.uniform(math.log(min_value), math.log(max_value))))


def generate_random_cases(seed, case_count=30, max_flop_count=MAX_FLOP_COUNT):
    """Return `case_count` random cases within `max_flop_count` and `MAX_OUTPUT_BYTES`."""
    rng = np.random.default_rng(seed)
    cases = []
    while len(cases) < case_count:
        fields = {
            name: draw_log_uniform(rng, *limits) for name, limits in RANDOM_FIELD_RANGES.items()
        }
        case = Case(**fields)
        output_bytes = np.dtype(np.float32).itemsize * case.pixel_count * case.shape.out_channels
        if output_bytes <= MAX_OUTPUT_BYTES and case.flop_count <= max_flop_count:
            cases.append(case)
    return cases


def list_photos():
    return sorted((SHARED_DATA_DIRECTORY / "photos/images").iterdir())


def load_cifar_images():
    """Return 64 normalized CIFAR-10 test images as float32 NHWC."""
    pixels = np.load(SHARED_DATA_DIRECTORY / "cifar10/subset.npz")["x_test"][:64]
    return (pixels / np.float32(255) - 0.48) / 0.25
