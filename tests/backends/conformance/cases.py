"""The description of a backend under test, and the cases that the suites run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

from densenet_cli.backends.protocols import Backend
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Block, Conv
from densenet_cli.model.presets import build_network_shape
from densenet_cli.reference.inputs import Normalization
from tests.support import create_normal_array, create_parameters

NORMALIZATION = Normalization(mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))


def _create_conv(shape, random):
    fan_in = np.prod(shape.hwio[:3])
    kernel = random.normal(0, np.sqrt(2 / fan_in), shape.hwio)
    if not shape.has_batch_norm:
        return Conv(kernel)
    weight, variance = random.uniform(0.5, 1.5, (2, shape.in_channels))
    bias, mean = random.normal(0, 0.3, (2, shape.in_channels))
    weight[1::4] *= -1
    weight[2::7] = 0
    return Conv(kernel, BatchNorm(weight, bias, mean, variance))


@dataclass(frozen=True)
class BlockCase:
    image_count: int = 2
    height: int = 5
    width: int = 6
    c0: int = 5
    k: int = 3
    layer_count: int = 2
    kernel_size: tuple[int, int] = (3, 3)
    has_batch_norm: bool = False
    bottleneck_channels: int = 0

    def create_block(self, dtype=np.float32):
        """Return seeded weights, which include negative and zero BN scales."""
        shape = BlockShape(
            self.c0,
            self.k,
            self.layer_count,
            self.kernel_size,
            self.has_batch_norm,
            self.bottleneck_channels,
        )
        random = np.random.RandomState(1)
        layers = tuple(
            tuple(_create_conv(conv, random) for conv in shape.get_conv_shapes(layer_index))
            for layer_index in range(self.layer_count)
        )
        return Block(shape, layers).astype(np.dtype(dtype))

    def create_input(self, dtype=np.float32):
        """Return an input with a positive mean, so that a backend's guards allow every path."""
        shape = (self.image_count, self.height, self.width, self.c0)
        x = create_normal_array(*shape, dtype=dtype)
        x[..., 0] = np.abs(x[..., 0]) + 1
        return x


@dataclass(frozen=True)
class NetworkCase:
    image_count: int = 3
    height: int = 7
    width: int = 10
    in_channels: int = 3
    stem: str = "cifar"
    c0: int = 5
    k: int = 3
    layer_counts: tuple[int, ...] = (2, 1)
    bottleneck: bool = False
    compression: float = 1.0
    class_count: int = 4

    def create_network(self, dtype=np.float32):
        """Return seeded weights, which include negative, zero and tiny BN scales."""
        shape = build_network_shape(
            self.layer_counts,
            self.k,
            bottleneck=self.bottleneck,
            compression=self.compression,
            c0=self.c0,
            stem=self.stem,
            in_channels=self.in_channels,
        )
        return create_parameters(replace(shape, class_count=self.class_count), dtype).network

    def create_images(self, dtype=np.float32, seed=0):
        shape = (self.image_count, self.height, self.width, self.in_channels)
        return create_normal_array(*shape, seed=seed, dtype=dtype)


#: One small network for each stem and each kind of layer.
STANDARD_NETWORK_CASES = (
    NetworkCase(),
    NetworkCase(layer_counts=(1, 2, 1), bottleneck=True, compression=0.5, height=9, width=8),
    NetworkCase(stem="cifar with BN", in_channels=1, k=4, layer_counts=(1,)),
    NetworkCase(stem="imagenet", height=19, width=14, bottleneck=True, compression=0.5),
)


def sweep_boundaries(case, **boundaries):
    """Return copies of `case` with one field at a time below, at and above each boundary.

    For example, `sweep_boundaries(BlockCase(), width=[16])` has the widths 15, 16 and 17.
    """
    return [
        replace(case, **{field_name: boundary + offset})
        for field_name, field_boundaries in boundaries.items()
        for boundary in field_boundaries
        for offset in (-1, 0, 1)
    ]


def format_case(case):
    """Return a test id that lists the fields of `case` that differ from their defaults."""
    changes = [
        f"{field.name}={getattr(case, field.name)}"
        for field in fields(case)
        if getattr(case, field.name) != field.default
    ]
    return ",".join(changes).replace(" ", "") or "default"


@dataclass(frozen=True)
class BackendSpec:
    create_backend: Callable[[], Backend]
    #: The largest error of an output, relative to the largest expected value.
    block_tolerance: float = 1e-5
    network_tolerance: float = 1e-5
    #: The 2-norm of a tensor's error after one step, relative to that of its gradient.
    gradient_tolerance: float = 1e-4
    #: The relative error of a step's loss and of its BN statistics.
    loss_tolerance: float = 1e-5
    #: Whether `compile_block` takes the mode "exact". If not, it must raise `DenseNetError`.
    supports_exact: bool = False
    #: Cases to run besides the standard ones, on both sides of each tile and chunk boundary.
    block_cases: Sequence[BlockCase] = ()
    network_cases: Sequence[NetworkCase] = ()
    training_cases: Sequence[NetworkCase] = ()


class ConformanceSuite:
    """A test with a parameter named `case` runs once for each result of `list_cases`."""

    spec: BackendSpec

    def list_cases(self):
        raise NotImplementedError

    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", list(dict.fromkeys(self.list_cases())), ids=format_case)

    @pytest.fixture
    def backend(self):
        return self.spec.create_backend()


def assert_close(actual, expected, tolerance, name="output"):
    """Assert equal shapes, and an error of at most `tolerance` × the largest expected value."""
    assert actual.shape == expected.shape, f"{name} is {actual.shape}, not {expected.shape}"
    max_error = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=max_error, err_msg=name)


def assert_same_nonfinite_values(actual, expected, name="output"):
    """Assert that NaNs and infinities of each sign are at the same indices."""
    np.testing.assert_array_equal(
        np.where(np.isfinite(actual), 0, actual),
        np.where(np.isfinite(expected), 0, expected),
        err_msg=name,
    )
