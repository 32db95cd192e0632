"""What the conformance suite does not cover: memory limits, and agreement with the CPU backend."""

import numpy as np
import pytest
import torch

from densenet_cli.backends.cuda import batches, layers
from densenet_cli.backends.cuda.device import Device
from densenet_cli.backends.selection import create_backend
from densenet_cli.errors import DenseNetError
from tests.backends.conformance.cases import NORMALIZATION, NetworkCase, assert_close
from tests.backends.conformance.training import (
    CONFIG,
    create_batch,
    create_data,
    create_state,
    list_tensors,
    serialize_state,
)
from tests.support import create_pixels

CASE = NetworkCase(image_count=5, height=4, width=6, layer_counts=(1,))
BATCHES = [
    create_batch([4, 0, 2], 0, np.array([[1, 4, 3], [0, 5, 4], [1, 3, 6]])),
    create_batch([3, 1], 1),
]


def run_steps(device, **options):
    data = create_data(CASE)
    data = data._replace(images=create_pixels(*data.images.shape), normalization=NORMALIZATION)
    session = create_backend(device, **options).create_session(create_state(CASE), CONFIG, data)
    for batch in BATCHES:
        session.run_step(batch)
    return session.export_state()


def test_steps_match_the_cpu_backend():
    actual = run_steps("cuda", compute_precision="float32")
    expected = run_steps("cpu")
    np.testing.assert_allclose(actual.totals, expected.totals, 1e-5)
    for tensors, expected_tensors in zip(
        list_tensors(actual.network), list_tensors(expected.network), strict=True
    ):
        for name, values in tensors.items():
            assert_close(values, expected_tensors[name], 1e-4, name)


def test_images_that_exceed_the_device_memory_give_the_same_bits(monkeypatch):
    resident = run_steps("cuda")
    monkeypatch.setattr(Device, "get_free_bytes", lambda device: 1000)
    images = create_pixels(*create_data(CASE).images.shape)
    assert batches.upload_resident_images(create_backend("cuda")._device, images) is None
    assert serialize_state(run_steps("cuda")) == serialize_state(resident)


def test_variance_is_accurate_beside_a_large_mean():
    """The stem copies one input channel, whose mean is 3,000 times its deviation."""
    state = create_state(CASE)
    state.network.stem.kernel[...] = 0
    state.network.stem.kernel[1, 1, 0] = 1
    state.network.head.norm.running_var[:] = 0
    data = create_data(CASE)
    data.images[...] += 3000
    session = create_backend("cuda").create_session(state, CONFIG, data)
    session.run_step(create_batch(range(CASE.image_count)))
    variance = session.export_state().network.head.norm.running_var[0] / 0.1
    np.testing.assert_allclose(variance, data.images[..., 0].var(dtype=float, ddof=1), 1e-3)


def test_exhausted_memory_is_reported_with_a_remedy(monkeypatch):
    def fail_allocation(*shape, dtype):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    session = create_backend("cuda").create_session(create_state(CASE), CONFIG, create_data(CASE))
    monkeypatch.setattr(Device, "allocate_zeros", fail_allocation)
    with pytest.raises(DenseNetError, match="cuda:0 ran out of memory") as error:
        session.run_step(BATCHES[1])
    assert "smaller batch" in error.value.hint


def test_batch_beyond_the_pixel_limit_is_refused(monkeypatch):
    monkeypatch.setattr(layers, "MAX_PIXEL_COUNT", 50)
    with pytest.raises(DenseNetError, match="3×4×6 pixels exceeds"):
        run_steps("cuda")
