"""The reference's block, network and training step, compared with PyTorch."""

import numpy as np
import pytest
import torch

from benchmarks.torch_models import PlainBlock, build_torch_network
from densenet_cli.backends.protocols import (
    BatchSpec,
    LossConfig,
    StepConfig,
    TrainingData,
    TrainingState,
)
from densenet_cli.backends.selection import create_backend
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.model.lowering import EMBEDDING, LOGITS
from densenet_cli.model.parameters import Parameters
from densenet_cli.reference.block import compute_dense_block
from densenet_cli.reference.loss import compute_loss
from densenet_cli.reference.network import compute_network_outputs
from densenet_cli.reference.training import compute_gradient, update_parameters
from tests.support import NETWORKS, create_kernels, create_normal_array, create_parameters

X = create_normal_array(3, 21, 18, 3, dtype=float)
LEARNING_RATE = 0.1
WEIGHT_DECAY = 1e-4


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("kernel_size", [(3, 3), (1, 1), (2, 2), (4, 7), (5, 1)])
def test_reference_block_matches_pytorch(kernel_size):
    kernels = create_kernels(3, 2, 3, kernel_size, float)
    expected = PlainBlock(kernels)(torch.from_numpy(X)).detach()
    actual = compute_dense_block(X, build_plain_block(kernels))
    np.testing.assert_allclose(actual, expected, atol=1e-13)


@pytest.mark.parametrize("name", NETWORKS)
def test_reference_network_matches_pytorch(name):
    network = create_parameters(NETWORKS[name], np.float64).network
    module = build_torch_network(network).eval()
    expected = {}
    module.features.denseblock2.register_forward_hook(
        lambda _, inputs, output: expected.update(block2=output.permute(0, 2, 3, 1).clone())
    )
    module.classifier.register_forward_hook(
        lambda _, inputs, output: expected.update({EMBEDDING: inputs[0], LOGITS: output})
    )
    with torch.no_grad():
        module(torch.from_numpy(X))
    outputs = compute_network_outputs(network, X)
    for output_name in ("block2", EMBEDDING, LOGITS):
        np.testing.assert_allclose(outputs[output_name], expected[output_name], atol=1e-13)


def create_initial_parameters(name, dtype):
    parameters = create_parameters(NETWORKS[name], dtype)
    if (stem_norm := parameters.network.stem.norm) is not None:
        # A zero scale makes all values of a max pool's window equal, where it has no derivative.
        stem_norm.weight[np.abs(stem_norm.weight) < 0.01] = 0.05
    return parameters


def create_batches(step_count, dtype):
    return [
        (create_normal_array(9, 30, 27, 3, seed=step, dtype=dtype), np.arange(step, step + 9) % 4)
        for step in range(step_count)
    ]


def train_with_pytorch(network, batches):
    """Return each step's loss and the final state dict, computed in float64."""
    module = build_torch_network(network).double().train()
    optimizer = torch.optim.SGD(
        module.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    losses = []
    for x, labels in batches:
        optimizer.zero_grad()
        logits = module(torch.from_numpy(x).double())
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, module.state_dict()


def assert_weights_close(network, expected_tensors, tolerance):
    for key, array in build_state_dict(network).items():
        if not key.endswith("num_batches_tracked"):
            np.testing.assert_allclose(array, expected_tensors[key], 0, tolerance, err_msg=key)


@pytest.mark.parametrize("name", NETWORKS)
def test_reference_training_steps_match_pytorch(name):
    parameters = create_initial_parameters(name, np.float64)
    velocity = Parameters(NETWORKS[name], np.dtype(np.float64))
    batches = create_batches(10, np.float64)
    expected_losses, expected_tensors = train_with_pytorch(parameters.network, batches)
    for (x, labels), expected_loss in zip(batches, expected_losses, strict=True):
        loss, _, gradient = compute_gradient(parameters.network, x, labels, compute_loss)
        update_parameters(parameters, gradient, velocity, LEARNING_RATE, WEIGHT_DECAY)
        assert loss == pytest.approx(expected_loss, abs=1e-9)
    assert_weights_close(parameters.network, expected_tensors, 1e-9)


@pytest.mark.parametrize("name", NETWORKS)
def test_cpu_training_step_in_float32_matches_pytorch(name):
    network = create_initial_parameters(name, np.float32).network
    ((x, labels),) = create_batches(1, np.float32)
    (expected_loss,), expected_tensors = train_with_pytorch(network, [(x, labels)])
    session = create_backend().create_session(
        TrainingState(network, Parameters(network.shape, np.dtype(np.float32)).network),
        StepConfig(LossConfig(), WEIGHT_DECAY),
        TrainingData(x, labels, None),
    )
    session.run_step(BatchSpec(np.arange(len(x)), None, (0, 0, 0), LEARNING_RATE))
    assert session.read_totals().loss_sum / len(x) == pytest.approx(expected_loss, abs=2e-6)
    assert_weights_close(session.export_state().network, expected_tensors, 2e-6)
