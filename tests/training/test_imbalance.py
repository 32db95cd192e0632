"""Rare classes and uncertain labels."""

from pathlib import Path

import numpy as np
import pytest

from densenet_cli import load_model, train
from densenet_cli.reference.loss import compute_loss
from densenet_cli.training.metrics_file import select_epoch
from tests.support import create_colored_images, create_pixels, save_class_directories, save_model
from tests.training.support import get_batch_indices, spy_on_session

pytestmark = pytest.mark.usefixtures("densenet")


def test_balance_gives_a_rare_class_half_of_the_weight_with_small_batches():
    labels = np.array([0] * 317 + [1] * 3)
    np.savez("data.npz", x_train=create_pixels(320, 4, 4, 3), y_train=labels)
    with spy_on_session() as spies:
        train("data.npz", "run", depth=7, k=2, epochs=1, batch_size=16, balance=True, validation=0)
    class_totals = np.zeros(2)
    for indices in get_batch_indices(spies[0]):
        _, gradient = compute_loss(np.zeros((16, 2)), labels[indices], *spies[0].config.loss)
        np.add.at(class_totals, labels[indices], np.abs(gradient).sum(axis=1))
    assert class_totals == pytest.approx([10, 10])  # Each of the 20 steps has a mean weight of 1.


def test_balance_selects_the_epoch_by_balanced_accuracy(densenet):
    """The images are noise, so the epoch with the best top-1 favors the common class."""
    save_model("source")
    labels = np.arange(200) % 10 == 0
    np.savez("data.npz", x_train=create_pixels(200, 8, 8, 3), y_train=labels.astype(int))
    report = densenet.json("train data.npz --from source --freeze --balance --lr 0.5 -o run")
    history = report["history"]
    assert report["val_balanced_accuracy"] == max(row["val_balanced_accuracy"] for row in history)
    assert report["val_top1"] < max(row["val_top1"] for row in history)


@pytest.mark.parametrize(
    ("metric", "expected_epoch"),
    [("val_top1", 2), ("val_balanced_accuracy", 3), ("val_loss", 4), ("epoch", 5)],
)
def test_epoch_selection_breaks_ties_by_loss(metric, expected_epoch):
    columns = ("epoch", "val_top1", "val_balanced_accuracy", "val_loss")
    rows = [(1, 1, 0.5, 3), (2, 1, 0.5, 1), (3, 1, 0.7, 2), (4, 0.5, 0.5, 0.1), (5, 0.5, 0.7, 4)]
    history = [dict(zip(columns, row, strict=True)) for row in rows]
    assert select_epoch(history, metric)["epoch"] == expected_epoch


@pytest.mark.parametrize("flags", ["", "--validation 0"])
def test_a_class_that_is_never_predicted_is_reported(densenet, flags):
    save_model("source")
    labels = (np.arange(100) % 20 == 0).astype(int)
    save_class_directories("data", create_pixels(100, 8, 8, 3), labels, ["common", "rare"])
    command = f"train data --from source --freeze -o run --resume {flags}"
    assert "never predicts: rare." in densenet.ok(command)
    assert densenet.json(command)["unpredicted_classes"] == ["rare"]


def test_no_class_is_reported_if_all_are_predicted(densenet):
    images, labels = create_colored_images(60)
    np.savez("data.npz", x_train=images, y_train=labels)
    report = densenet.json("train data.npz --depth 7 --k 3 --batch-size 10 --epochs 8 -o run")
    assert report["unpredicted_classes"] == []


def test_uncertain_labels_are_left_out_of_the_loss_and_the_metrics():
    save_model("source")
    images = create_pixels(24, 8, 8, 3)
    labels = np.random.RandomState(0).randint(-1, 2, (24, 3))
    save_class_directories(".", images, [0] * 24, ["images"])
    lines = [
        f"{index}.png,{','.join(map(str, row))},{'train' if index < 16 else 'val'}"
        for index, row in enumerate(labels)
    ]
    Path("data.csv").write_text("\n".join(["image,a,b,c,split", *lines]))
    (metrics,) = train("data.csv", "run", source="source", freeze=True, lr=0, epochs=1).history

    model = load_model("run")
    logits = model(model.preprocess(images))
    for name, rows in [("train", slice(16)), ("val", slice(16, None))]:
        margins = np.where(labels == 1, logits, -logits)[rows][labels[rows] >= 0]
        assert metrics[f"{name}_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-4)
        assert metrics[f"{name}_top1"] == pytest.approx((margins > 0).mean())
