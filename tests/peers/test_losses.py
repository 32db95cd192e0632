"""The weighted and multi-label training losses against PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from densenet_cli.reference.loss import compute_balanced_weights, compute_loss
from tests.support import create_normal_array

RANDOM = np.random.RandomState(0)
# Class 2 is absent from both.
CLASS_INDICES = RANDOM.choice([0, 1, 1, 3], 90)
LABEL_ROWS = (RANDOM.random_sample((90, 4)) < [0.5, 0.2, 0, 0.7]).astype(np.int8)
UNCERTAIN_ROWS = np.where(RANDOM.random_sample((90, 4)) < 0.2, -1, LABEL_ROWS)
LOGITS = 3 * create_normal_array(90, 4, dtype=float)


def check_loss_and_gradient(actual, compute_expected_loss):
    logits = torch.tensor(LOGITS, requires_grad=True)
    expected_loss = compute_expected_loss(logits)
    expected_loss.backward()
    loss, gradient = actual
    assert loss == pytest.approx(expected_loss.item(), abs=1e-12)
    np.testing.assert_allclose(gradient, logits.grad, rtol=0, atol=1e-12)


@pytest.mark.parametrize("normalize_weights", [False, True])
def test_balanced_cross_entropy(normalize_weights):
    weights = compute_balanced_weights(CLASS_INDICES, 4)
    expected_weights = torch.tensor(90 / (4 * np.bincount(CLASS_INDICES).clip(1)))
    targets = torch.tensor(CLASS_INDICES)

    def compute_expected_loss(logits):
        if normalize_weights:
            return functional.cross_entropy(logits, targets, expected_weights)
        return functional.cross_entropy(logits, targets, expected_weights, reduction="none").mean()

    actual = compute_loss(LOGITS, CLASS_INDICES, weights, normalize_weights)
    check_loss_and_gradient(actual, compute_expected_loss)


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("labels", [LABEL_ROWS, UNCERTAIN_ROWS], ids=["certain", "uncertain"])
def test_binary_cross_entropy(labels, balance):
    weights = compute_balanced_weights(labels, 4) if balance else None
    negatives_per_positive = (labels == 0).sum(axis=0) / (labels == 1).sum(axis=0).clip(1)

    def compute_expected_loss(logits):
        return functional.binary_cross_entropy_with_logits(
            logits,
            torch.tensor(labels == 1).double(),
            weight=torch.tensor(labels >= 0).double(),
            pos_weight=torch.tensor(negatives_per_positive) if balance else None,
        )

    check_loss_and_gradient(compute_loss(LOGITS, labels, weights), compute_expected_loss)
