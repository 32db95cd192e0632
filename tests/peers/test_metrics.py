"""Metrics, intervals and curves against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import metrics

from densenet_cli.inference.curves import compute_curves
from densenet_cli.inference.intervals import AucAccumulator, estimate_auc, estimate_proportion
from densenet_cli.inference.metrics import compute_metrics
from tests.inference.sample_model import write_label_file
from tests.support import create_pixels, save_class_directories, save_model

RANDOM = np.random.RandomState(0)
# Class 2 is absent from both.
PRESENT_CLASSES = [0, 1, 3]
CLASS_INDICES = RANDOM.choice([0, 1, 1, 3], 90)
LABEL_ROWS = (RANDOM.random_sample((90, 4)) < [0.5, 0.2, 0, 0.7]).astype(np.int8)
UNCERTAIN_ROWS = np.where(RANDOM.random_sample((90, 4)) < 0.2, -1, LABEL_ROWS)
# Each image occurs three times, which creates tied scores.
IMAGES = np.tile(
    create_pixels(30, 32, 32, 3) // create_pixels(30, 1, 1, 3).clip(1, 9), (3, 1, 1, 1)
)


@pytest.fixture
def logits(densenet):
    save_model("m", labels=tuple("abcd"))
    np.save("x.npy", IMAGES)
    densenet.ok("predict m x.npy -o logits.npy")
    return np.load("logits.npy").astype(float)


def check_training_metrics(report, logits, labels):
    """The metrics of an epoch must be those of `eval`."""
    expected = [report[key] for key in ("loss", "top1", "balanced_accuracy", "auc")]
    assert compute_metrics(logits, labels)[:4] == pytest.approx(expected)


def test_single_label_metrics(densenet, logits):
    labels = CLASS_INDICES
    np.savez("data.npz", x_test=IMAGES, y_test=labels)
    report = densenet.json("eval m data.npz")
    probabilities = special.softmax(logits, axis=1)
    predictions = logits.argmax(axis=1)
    aucs = [metrics.roc_auc_score(labels == i, probabilities[:, i]) for i in PRESENT_CLASSES]
    assert [row["auc"] for row in report["per_class"]] == pytest.approx(aucs)
    assert report["auc"] == pytest.approx(np.mean(aucs))
    assert report["loss"] == pytest.approx(metrics.log_loss(labels, probabilities, labels=range(4)))
    balanced_accuracy = metrics.balanced_accuracy_score(labels, predictions)
    assert report["balanced_accuracy"] == pytest.approx(balanced_accuracy)
    confusion = metrics.confusion_matrix(labels, predictions, labels=range(4))
    assert report["confusion"] == confusion.tolist()
    for key, score in [("precision", metrics.precision_score), ("recall", metrics.recall_score)]:
        expected = score(labels, predictions, labels=PRESENT_CLASSES, average=None, zero_division=0)
        assert [row[key] or 0 for row in report["per_class"]] == pytest.approx(expected)
    interval = stats.binomtest(int(confusion.trace()), 90).proportion_ci(method="wilson")
    assert (report["top1_low"], report["top1_high"]) == pytest.approx(interval)
    check_training_metrics(report, logits, labels)

    curve_rows = densenet.json("plot roc m data.npz -o roc.svg")["per_class"]
    expected = [
        metrics.average_precision_score(labels == i, probabilities[:, i]) for i in PRESENT_CLASSES
    ]
    assert [row["average_precision"] for row in curve_rows] == pytest.approx(expected)


@pytest.mark.parametrize("labels", [LABEL_ROWS, UNCERTAIN_ROWS], ids=["certain", "uncertain"])
def test_multi_label_metrics(densenet, logits, labels):
    save_class_directories("images", IMAGES, [0] * 90, ["all"])
    rows = [(f"images/all/{index}.png", *row) for index, row in enumerate(labels)]
    write_label_file("data.csv", "path,a,b,c,d", rows)
    report = densenet.json("eval m data.csv --activation sigmoid --columns a,b,c,d")
    is_labeled = labels >= 0
    columns = [(labels[mask, i], logits[mask, i]) for i, mask in enumerate(is_labeled.T)]
    present_columns = [columns[index] for index in PRESENT_CLASSES]
    aucs = [metrics.roc_auc_score(truth, scores) for truth, scores in present_columns]
    assert report["auc"] == pytest.approx(np.mean(aucs))
    assert report["per_class"][2]["auc"] is None
    assert report["confusion"] == [
        metrics.confusion_matrix(truth, scores > 0, labels=[0, 1]).tolist()
        for truth, scores in columns
    ]
    accuracies = [metrics.balanced_accuracy_score(y, scores > 0) for y, scores in present_columns]
    assert report["balanced_accuracy"] == pytest.approx(np.mean(accuracies))
    probabilities = special.expit(logits[is_labeled])
    assert report["loss"] == pytest.approx(metrics.log_loss(labels[is_labeled], probabilities))
    accuracy = metrics.accuracy_score(labels[is_labeled], probabilities > 0.5)
    assert report["top1"] == pytest.approx(accuracy)
    check_training_metrics(report, logits, labels)


@pytest.mark.parametrize("seed", range(5))
def test_curves(seed):
    random = np.random.RandomState(seed)
    is_positive = random.random_sample(200) < 0.3
    scores = np.round(random.randn(200) + is_positive, 1)
    curves = compute_curves(scores[is_positive], scores[~is_positive])
    false_positive_rates, recalls, _ = metrics.roc_curve(
        is_positive, scores, drop_intermediate=False
    )
    np.testing.assert_allclose(curves.false_positive_rates, false_positive_rates)
    np.testing.assert_allclose(curves.recalls, recalls)
    precisions, recalls, _ = metrics.precision_recall_curve(is_positive, scores)
    np.testing.assert_allclose(curves.precisions, precisions[::-1])
    np.testing.assert_allclose(curves.recalls, recalls[::-1])


@pytest.mark.parametrize("sample_count", [1, 5, 48, 100_000])
def test_wilson_intervals(sample_count):
    for correct_count in {0, 1, sample_count // 3, sample_count}:
        expected = stats.binomtest(correct_count, sample_count).proportion_ci(method="wilson")
        actual = estimate_proportion(correct_count / sample_count, sample_count)
        assert actual[1:] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("auc", "m", "n"), [(0.5, 10, 10), (0.9, 7, 300), (0.2, 50, 40)])
def test_auc_bounds_are_the_roots_of_the_score_equation(auc, m, n):
    """The variance is in Hanley and McNeil's form, with both class sizes at their mean."""

    def compute_residual(theta):
        q1 = theta / (2 - theta)
        q2 = 2 * theta**2 / (1 + theta)
        variance = (theta * (1 - theta) + ((m + n) / 2 - 1) * (q1 + q2 - 2 * theta**2)) / (m * n)
        return (auc - theta) ** 2 - stats.norm.ppf(0.975) ** 2 * variance

    expected = [optimize.brentq(compute_residual, bound, auc) for bound in (0, 1)]
    assert estimate_auc(auc, m, n)[1:] == pytest.approx(expected)


def sample_scores(random, image_count, class_count, separation):
    """Return independent normal scores, shifted by `separation` for each image's class."""
    is_positive = (random.permutation(image_count) % class_count)[:, None] == np.arange(class_count)
    return random.randn(image_count, class_count) + separation * is_positive, is_positive


def estimate_mean_auc(scores, is_positive):
    accumulator = AucAccumulator(len(scores))
    for class_scores, class_mask in zip(scores.T, is_positive.T, strict=True):
        accumulator.add_class(class_scores, class_mask, ~class_mask)
    return accumulator.estimate_mean()


@pytest.mark.parametrize("class_count", [2, 4])
def test_the_mean_aucs_interval_is_close_to_scipys_bootstrap(class_count):
    logits, is_positive = sample_scores(np.random.RandomState(0), 600, class_count, 1)
    scores = special.softmax(logits, axis=1)  # This correlates the classes.

    def compute_mean_auc(indices):
        ranks = stats.rankdata(scores[indices], axis=0)
        m = is_positive[indices].sum(axis=0)
        u_statistics = (ranks * is_positive[indices]).sum(axis=0) - m * (m + 1) / 2
        return (u_statistics / (m * (len(indices) - m))).mean()

    expected = stats.bootstrap([np.arange(600)], compute_mean_auc, n_resamples=2000, rng=0)
    actual = estimate_mean_auc(scores, is_positive)
    assert actual[1:] == pytest.approx(expected.confidence_interval, abs=0.005)


@pytest.mark.parametrize(("image_count", "class_count", "separation"), [(10, 2, 0), (60, 3, 2)])
def test_the_mean_aucs_interval_covers_the_true_value(image_count, class_count, separation):
    true_auc = stats.norm.cdf(separation / np.sqrt(2))
    random = np.random.RandomState(0)
    estimates = [
        estimate_mean_auc(*sample_scores(random, image_count, class_count, separation))
        for _ in range(500)
    ]
    coverage = np.mean([low <= true_auc <= high for _, low, high in estimates])
    assert 0.92 < coverage < 0.99
