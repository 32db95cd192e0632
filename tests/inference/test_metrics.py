import numpy as np
import pytest

from densenet_cli.inference import results
from densenet_cli.inference.curves import compute_curves
from densenet_cli.inference.intervals import AucAccumulator, estimate_auc, estimate_proportion
from densenet_cli.inference.metrics import compute_auc, compute_metrics
from densenet_cli.io.streams import create_temporary_file


def test_a_tie_counts_as_half_a_correct_pair():
    assert compute_auc(np.array([1.0, 3.0]), np.array([1.0, 2.0])) == (0.5 + 2) / 4


def test_a_constant_prediction_has_chance_level_balanced_accuracy():
    metrics = compute_metrics(np.tile([1.0, 0.0], (10, 1)), np.array([0] * 9 + [1]))
    assert (metrics.accuracy, metrics.balanced_accuracy, metrics.auc) == (0.9, 0.5, 0.5)
    assert metrics.unpredicted_classes == [1]


def test_ignored_labels_affect_no_metric():
    logits = np.array([[2.0, -1.0], [-1.0, 3.0], [1.0, -2.0]])
    labels = np.array([[1, -1], [0, 1], [-1, 0]], np.int8)
    metrics = compute_metrics(logits, labels)
    assert metrics == compute_metrics(np.where(labels < 0, -9 * logits, logits), labels)
    assert (metrics.accuracy, metrics.balanced_accuracy, metrics.auc) == (1, 1, 1)
    assert metrics.loss == pytest.approx(np.log1p(np.exp([-2, -1, -3, -2])).mean())


@pytest.mark.parametrize("labels", [np.array([0, 1]), np.eye(2, dtype=np.int8)])
def test_nan_logits_are_incorrect_and_have_no_auc(labels):
    metrics = compute_metrics(np.full((2, 2), np.nan), labels)
    assert (metrics.accuracy, metrics.auc) == (0, None)


def test_a_perfect_score_on_few_images_has_a_wide_interval():
    assert estimate_proportion(1.0, 5) == pytest.approx((1, 0.5655, 1), abs=1e-4)
    lower_bounds = [estimate_auc(1.0, count, count).low for count in (2, 5, 500)]
    assert lower_bounds[0] < 0.5 < lower_bounds[1] < 0.75 < 0.99 < lower_bounds[2] < 1


@pytest.mark.parametrize("separation", [1, 100])
def test_two_complementary_classes_have_the_interval_of_either(separation):
    is_positive = np.arange(30) < 10
    scores = np.random.RandomState(0).randn(30) + separation * is_positive
    accumulator = AucAccumulator(30)
    expected = accumulator.add_class(scores, is_positive, ~is_positive)
    accumulator.add_class(-scores, ~is_positive, is_positive)
    assert accumulator.estimate_mean() == pytest.approx(expected)


def test_the_curves_have_one_point_for_each_distinct_score():
    curves = compute_curves(np.array([0.9, 0.5]), np.array([0.5, 0.1]))
    assert curves.false_positive_rates.tolist() == [0, 0, 0.5, 1]
    assert curves.recalls.tolist() == [0, 0.5, 1, 1]
    assert curves.average_precision == pytest.approx((1 + 2 / 3) / 2)
    assert curves.prevalence == 0.5


def test_the_spool_returns_columns_across_several_flushes(monkeypatch):
    monkeypatch.setattr(results, "MAX_BUFFERED_VALUES", 10)
    matrix = np.arange(33.0).reshape(11, 3)
    with create_temporary_file() as file:
        spool = results.ColumnSpool(file, len(matrix))
        for rows in np.array_split(matrix, 5):
            spool.append_rows(rows)
        columns = [spool.read_column(index) for index in range(3)]
    np.testing.assert_array_equal(columns, matrix.T)
