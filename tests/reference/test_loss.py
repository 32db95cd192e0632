import numpy as np
import pytest

from densenet_cli.reference.loss import compute_balanced_weights, compute_loss, count_correct
from tests.support import create_normal_array

CLASS_INDICES = np.array([0, 2, 2, 1, 2])
MULTI_LABEL_ROWS = np.array([[1, 0, -1], [0, 0, 1], [-1, -1, -1], [0, 1, 1], [0, -1, 0]], np.int8)


@pytest.mark.parametrize("labels", [CLASS_INDICES, MULTI_LABEL_ROWS])
@pytest.mark.parametrize("config", [(), (np.array([0.5, 2, 3]),), (np.array([0.5, 2, 3]), True)])
def test_the_gradient_matches_finite_differences(labels, config):
    logits = create_normal_array(5, 3, dtype=np.float64)
    _, gradient = compute_loss(logits, labels, *config)
    for index in np.ndindex(logits.shape):
        offset = np.zeros_like(logits)
        offset[index] = 1e-6
        upper_loss, _ = compute_loss(logits + offset, labels, *config)
        lower_loss, _ = compute_loss(logits - offset, labels, *config)
        assert gradient[index] == pytest.approx((upper_loss - lower_loss) / 2e-6, abs=1e-8)


def test_ignored_labels_contribute_nothing():
    logits = np.full((5, 3), -1.0)
    loss, gradient = compute_loss(logits, MULTI_LABEL_ROWS)
    assert loss == pytest.approx((4 * np.logaddexp(0, 1) + 6 * np.logaddexp(0, -1)) / 15)
    np.testing.assert_array_equal(gradient == 0, MULTI_LABEL_ROWS == -1)
    assert count_correct(logits, MULTI_LABEL_ROWS) == 6 / 3


def test_balanced_weights():
    assert compute_balanced_weights(CLASS_INDICES, 3) == pytest.approx([5 / 3, 5 / 3, 5 / 9])
    assert compute_balanced_weights(MULTI_LABEL_ROWS, 3) == pytest.approx([3, 2, 0.5])
