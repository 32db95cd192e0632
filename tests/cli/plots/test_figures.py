import csv
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from densenet_cli.cli.plots.features import build_feature_mosaic
from densenet_cli.model.block_shape import BlockShape
from tests.support import (
    create_colored_images,
    create_normal_array,
    create_pixels,
    run_shell,
    save_model,
    save_npz_dataset,
)

#: matplotlib would fail to parse this as math, and would hide a legend label that starts so.
NAME = r"_$\oops{$_x"
TRAIN_FLAGS = "--depth 7 --k 2 --epochs 3"


@pytest.fixture
def figures(monkeypatch):
    """The figures that have been saved, so that a test can read the plotted data."""
    saved_figures = []
    save_figure = Figure.savefig

    def record_figure(figure, *args, **kwargs):
        saved_figures.append(figure)
        save_figure(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved_figures


def get_lines_by_label(axes):
    return {line.get_label(): line for line in axes.lines}


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def save_multi_label_dataset(path):
    images, labels = create_colored_images(24)
    np.savez(path, x_train=images, y_train=np.stack([labels > 0, labels < 2], axis=1))


def test_the_mosaic_has_a_row_for_the_input_and_for_each_layer():
    sample = create_normal_array(4, 5, 2 + 3 * 3)
    mosaic = build_feature_mosaic(sample, BlockShape(2, 3, 3))
    assert np.array_equal(mosaic[2, :, 1], sample[..., 6])
    assert np.isnan(mosaic[0, :, 2]).all()


def test_the_training_figure_shows_each_splits_loss_and_error(densenet, figures):
    save_npz_dataset()
    densenet.ok(f"train data.npz --validation 9 {TRAIN_FLAGS} -o run")
    densenet.ok("plot training run -o p.png")
    (figure,) = figures
    loss_lines, error_lines = map(get_lines_by_label, figure.axes)
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    keys_by_label = {"train": "train", "validation": "val", "test": "test"}
    assert get_legend_labels(figure) == list(keys_by_label)
    for label, key in keys_by_label.items():
        losses = [float(row[f"{key}_loss"]) for row in rows]
        errors = [100 * (1 - float(row[f"{key}_top1"])) for row in rows]
        assert errors != [50] * 3, "accuracy and error must differ for this test to tell them apart"
        assert list(loss_lines[label].get_ydata()) == pytest.approx(losses)
        assert list(error_lines[label].get_ydata()) == pytest.approx(errors)
    lines = [error_lines[label] for label in keys_by_label]
    for get_property in ("get_color", "get_linestyle", "get_marker"):
        assert len({getattr(line, get_property)() for line in lines}) == 3
    assert figure.axes[1].get_ylabel() == "top-1 error (%)"


def test_the_training_figure_labels_multi_label_runs(densenet, figures):
    save_npz_dataset()
    save_multi_label_dataset("rows.npz")
    densenet.ok(f"train data.npz {TRAIN_FLAGS} -o single")
    densenet.ok(f"train rows.npz {TRAIN_FLAGS} -o multi")
    densenet.ok("plot training multi -o p.png")
    densenet.ok("plot training single multi -o p.png")
    assert figures[0].axes[1].get_ylabel().startswith("incorrect labels")
    assert get_legend_labels(figures[1]) == [
        "single, train",
        "single, test",
        "multi (multi-label), train",
        "multi (multi-label), validation",
    ]


def test_the_roc_figures_areas_are_the_reported_values(densenet, figures):
    save_model("m", size=(8, 8))
    save_npz_dataset()
    rows = densenet.json("plot roc m data.npz -o p.png")["per_class"]
    roc_axes, precision_axes = figures[0].axes
    assert [row["class"] for row in rows] == [0, 1, 2]
    roc_lines = roc_axes.lines[1:]  # The first is the diagonal.
    precision_lines = precision_axes.lines[::2]  # Each is followed by its chance level.
    for row, roc_line, precision_line in zip(rows, roc_lines, precision_lines, strict=True):
        false_positive_rates, recalls = roc_line.get_data()
        assert np.trapezoid(recalls, false_positive_rates) == pytest.approx(row["auc"])
        recalls, precisions = precision_line.get_data()
        assert np.diff(recalls) @ precisions[1:] == pytest.approx(row["average_precision"])


def test_the_roc_figure_requires_two_classes(densenet):
    save_model("m")
    np.savez("data.npz", x_test=create_pixels(3, 8, 8, 3), y_test=[1, 1, 1])
    assert "with and without the class" in densenet.error("plot roc m data.npz -o p.png")


def test_the_confusion_figure_has_a_row_for_each_true_class(densenet, figures):
    save_model("m", size=(8, 8))
    np.savez("data.npz", x_test=create_pixels(10, 8, 8, 3), y_test=[0, 0, 0, 0, 1, 1, 1, 2, 2, 3])
    counts = np.array(densenet.json("eval m data.npz")["confusion"])
    densenet.ok("plot confusion m data.npz -o p.png")
    (image,) = figures[0].axes[0].images
    np.testing.assert_allclose(image.get_array(), 100 * counts / [[4], [3], [2], [1]])


@pytest.mark.parametrize(
    "arguments",
    [
        "reuse {}.safetensors --bn-scales",
        "reuse {}.npz",
        "features {}.npy --kernels {}/kernels.npz",
        "errors {}.npy {}/expected.npy --kernels {}/kernels.npz",
        "errors {}.npy {}/expected.npy",
        "errors {}.npy {}.npy --c0 3 --k 2",
        "cam {}.safetensors {}.png",
        "confusion {}.safetensors data.npz",
        "roc {}.safetensors data.npz",
        "training {}-run {}-run",
    ],
)
def test_every_figure_in_every_format_shows_a_name_as_text(densenet, arguments):
    densenet.ok(f"generate --c0 3 --k 2 --layers 4 --size 8 -o {NAME}")
    Path(f"{NAME}.npz").write_bytes(Path(NAME, "kernels.npz").read_bytes())
    actual = np.load(f"{NAME}/expected.npy")
    actual[0, 2, 2, 6] = 9
    actual[0, 1, 1, 9] = np.nan
    np.save(f"{NAME}.npy", actual)
    save_model(f"{NAME}.safetensors", labels=[NAME] * 4)
    Image.fromarray(create_pixels(40, 40, 3)).save(f"{NAME}.png")
    save_npz_dataset()
    if arguments.startswith("training"):
        densenet.ok(f"train data.npz {TRAIN_FLAGS} -o {NAME}-run")
    command = f"plot {arguments.replace('{}', NAME)}"
    for suffix in ("png", "PDF", "svg"):
        densenet.ok(f"{command} -o p.{suffix}")
    assert np.asarray(Image.open("p.png")).std() > 5
    assert Path("p.PDF").read_bytes().startswith(b"%PDF")
    assert NAME in Path("p.svg").read_text()
    assert ".png, .svg, .pdf" in densenet.error(f"{command} -o p.jpg")


@pytest.mark.parametrize("arguments", ["cam m a.png", "confusion m data.npz"])
def test_names_in_another_script_stay_distinct(densenet, arguments):
    Image.fromarray(create_pixels(40, 40, 3)).save("a.png")
    save_npz_dataset()
    images = set()
    for name in "猫犬":
        save_model("m", labels=[name] * 4)
        for suffix in ("png", "svg"):
            densenet.ok(f"plot {arguments} -o p.{suffix}")
        assert name in Path("p.svg").read_text()
        images.add(Path("p.png").read_bytes())
    assert len(images) == 2


def test_a_missing_glyph_gives_no_warning(densenet):
    Image.fromarray(create_pixels(40, 40, 3)).save("a.png")
    save_model("m", labels=["猫"] * 4)
    result = run_shell("densenet plot cam m a.png -o p.svg")
    assert (result.returncode, result.stderr) == (0, b"")
