"""The paper's networks at their real sizes, which select tiles that small cases do not."""

import numpy as np
import pytest
import torch

from benchmarks.gpu.workloads import STEP_CONFIG, WORKLOADS, create_batch
from benchmarks.torch_models import build_torch_network
from densenet_cli.backends.selection import create_backend
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.model.lowering import LOGITS
from densenet_cli.reference.inputs import normalize_images
from tests.backends.conformance.training import serialize_state
from tests.support import create_parameters

NAMES = ["DenseNet-40-12", "DenseNet-BC-100-12", "DenseNet-121"]


def upload_images(data, dtype):
    return torch.from_numpy(normalize_images(data.images, data.normalization)).to("cuda", dtype)


def compute_torch_gradient(network, data, dtype, autocast=False):
    module = build_torch_network(network).to("cuda", dtype)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        logits = module(upload_images(data, dtype))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.labels).cuda())
    loss.backward()
    return {key: value.grad.double().cpu().numpy() for key, value in module.named_parameters()}


def compute_relative_errors(actual, expected):
    return np.array(
        [
            np.linalg.norm(actual[key] - value) / np.linalg.norm(value)
            for key, value in expected.items()
        ]
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", NAMES)
def test_gradient_is_as_accurate_as_pytorch(name, precision):
    state = WORKLOADS[name].create_state()
    is_half = precision == "bfloat16"
    data = WORKLOADS[name].create_data(64 if is_half else 8)
    backend = create_backend("cuda", compute_precision=precision)
    session = backend.create_session(state, STEP_CONFIG._replace(weight_decay=0.0), data)
    session.run_step(create_batch(len(data.labels)))
    # After one step from zero velocity, the velocity is the gradient.
    actual = build_state_dict(session.export_state().velocity)
    oracle_dtype = torch.float32 if is_half else torch.float64
    expected = compute_torch_gradient(state.network, data, oracle_dtype)
    peer = compute_torch_gradient(state.network, data, torch.float32, autocast=is_half)
    errors = compute_relative_errors(actual, expected)
    peer_errors = compute_relative_errors(peer, expected)
    print(name, precision, "median error", np.median(errors), "PyTorch's", np.median(peer_errors))
    # In float32, a few ReLU inputs round across zero, and which ones do is a matter of chance.
    floor = 0 if is_half else 1e-2
    assert np.median(errors) <= max(1.25 * np.median(peer_errors), floor)
    assert np.quantile(errors, 0.98) <= max(1.5 * np.quantile(peer_errors, 0.98), 3 * floor)


@pytest.mark.parametrize("name", NAMES)
def test_graph_replays_give_the_bits_of_resumed_sessions(name):
    """A session's first step launches kernels one by one, and later steps replay a graph."""
    data = WORKLOADS[name].create_data()
    backend = create_backend("cuda", compute_precision="bfloat16")
    state = WORKLOADS[name].create_state()
    uninterrupted = backend.create_session(state, STEP_CONFIG, data)
    batches = [create_batch(image_count, augment=True) for image_count in (64, 64, 63, 63, 64)]
    for _ in range(3):
        resumed = backend.create_session(state, STEP_CONFIG, data)
        for batch in batches:
            uninterrupted.run_step(batch)
            resumed.run_step(batch)
        state = resumed.export_state()
    assert np.isfinite(state.totals.loss_sum)
    assert serialize_state(state) == serialize_state(uninterrupted.export_state())


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("tf32", 1e-2), ("bfloat16", 3e-2)]
)
@pytest.mark.parametrize("name", NAMES)
def test_logits_match_float64(name, precision, tolerance):
    network = create_parameters(WORKLOADS[name].shape).network
    data = WORKLOADS[name].create_data(32)
    backend = create_backend("cuda", compute_precision=precision)
    executor = backend.compile_network(network, data.normalization)
    actual = executor.compute_outputs(data.images, [LOGITS])[LOGITS]
    with torch.no_grad():
        module = build_torch_network(network).to("cuda", torch.float64).eval()
        expected = module(upload_images(data, torch.float64)).cpu().numpy()
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(name, precision, "logit error", error)
    assert error <= tolerance
