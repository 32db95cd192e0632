"""Training from scratch, through the command line and the library."""

from pathlib import Path

import numpy as np
import pytest

from densenet_cli import load_model, train
from densenet_cli.checkpoints.keys import build_state_dict
from tests.support import (
    create_colored_images,
    create_normal_array,
    create_pixels,
    run_shell,
    save_class_directories,
    save_npz_dataset,
)
from tests.training.support import (
    COLOR_NAMES,
    SMALL_NETWORK,
    TINY_RUN,
    read_metric_rows,
    read_model_bytes,
)

TRAIN = f"train data.npz {SMALL_NETWORK}"


@pytest.fixture(autouse=True)
def dataset(densenet):
    save_npz_dataset()


def test_training_converges_and_the_saved_model_matches_the_metrics(densenet):
    result = densenet(f"{TRAIN} --epochs 8 -o run")
    assert result.code == 0
    assert result.err.count("Expected time") == 1
    assert result.err.count("\nepoch ") == 8
    assert "--device cuda" not in result.err
    rows = read_metric_rows("run")
    report = densenet.json("eval run data.npz")
    assert [float(row["lr"]) for row in rows] == [0.1] * 4 + [0.01] * 2 + [0.001] * 2
    assert report["top1"] == float(rows[-1]["test_top1"]) == 1
    assert report["loss"] == pytest.approx(float(rows[-1]["test_loss"]), rel=1e-4)
    images = np.load("data.npz")["x_train"] / 255
    assert report["preprocessing"]["mean"] == pytest.approx(images.mean(axis=(0, 1, 2)))
    assert report["preprocessing"]["std"] == pytest.approx(images.std(axis=(0, 1, 2)))


def test_metrics_file_ends_with_balanced_accuracy_and_auc(densenet):
    densenet.ok(f"{TRAIN} --epochs 8 --validation 6 -o run")
    last_row = read_metric_rows("run")[-1]
    assert ",".join(last_row) == (
        "epoch,lr,train_loss,train_top1,val_loss,val_top1,test_loss,test_top1,seconds,"
        "val_balanced_accuracy,val_auc,test_balanced_accuracy,test_auc"
    )
    assert list(last_row.values())[-4:] == ["1.0"] * 4


def test_the_seed_alone_determines_the_model(densenet):
    command = f"{TRAIN} --epochs 2 --augment --dropout 0.1"
    for flags in ("-o a --threads 1", "-o b --threads 3", "-o c --seed 1"):
        densenet.ok(f"{command} {flags}")
    train(
        "data.npz", "d", depth=10, k=3, bc=True, batch_size=10, epochs=2, augment=True, dropout=0.1
    )
    assert read_model_bytes("a") == read_model_bytes("b") == read_model_bytes("d")
    assert read_model_bytes("a") != read_model_bytes("c")


def test_validation_selects_the_model_and_the_test_split_does_not(densenet):
    command = f"{TRAIN} --epochs 6 --validation 12 --lr 2 --schedule cosine"
    report = densenet.json(command, "-o", "a")
    assert report["val_top1"] == max(row["val_top1"] for row in report["history"])
    test_loss = densenet.json("eval a data.npz")["loss"]
    assert test_loss == pytest.approx(report["test_loss"], rel=1e-3, abs=1e-6)
    np.savez("data.npz", **dict(np.load("data.npz")) | {"y_test": np.zeros(12, int)})
    densenet.ok(command, "-o", "b")
    assert read_model_bytes("a") == read_model_bytes("b")


def test_divergence_stops_the_run_and_keeps_the_last_finite_state(densenet):
    assert "lower --lr" in densenet.error(f"{TRAIN} --epochs 3 --lr 1e30 -o run")
    network = load_model("run/state.safetensors", key="current").network
    assert all(np.isfinite(array).all() for array in build_state_dict(network).values())


@pytest.mark.parametrize(
    ("labels", "flags", "expected_message"),
    [
        ([0, 1, 2, -1], "", "label -1"),
        ([0, 1, 2, 3], "--classes 3", "label 3"),
        ([0, 1, 3, 3], "", "no image of class 2"),
        ([0, 1, 2], "", "4 images but 3 labels"),
        ([0, 1, 2, 0.5], "", "y_train"),
        ([0, 1, 0, 1], "--freeze", "requires --from"),
        ([0, 1, 0, 1], "--dropout 1", "--dropout is 1.0"),
        ([0, 1, 0, 1], "--compute-precision tf32", "only to a GPU"),
    ],
)
def test_invalid_input_is_reported_before_training(densenet, labels, flags, expected_message):
    np.savez("data.npz", x_train=create_colored_images(4)[0], y_train=labels)
    assert expected_message in densenet.error(f"{TRAIN} -o run {flags}")
    assert not Path("run").exists()


def test_invalid_directories_are_reported_before_training(densenet):
    save_class_directories("data", *create_colored_images(60), COLOR_NAMES)
    Path("data/red/57.png").write_text("not an image")
    assert "57.png" in densenet.error("train data -o run")
    Path("data/pink").mkdir()
    assert "no image of class pink" in densenet.error("train data -o run")


def test_a_non_finite_value_is_reported_with_its_image(densenet):
    images = create_normal_array(6, 8, 8, 3, dtype=np.float64)
    np.savez("data.npz", x_train=images, y_train=[0, 1] * 3)
    densenet.ok(f"train data.npz {TINY_RUN} --normalized -o finite")
    images[4, 2, 3, 1] = 1e300
    np.savez("data.npz", x_train=images, y_train=[0, 1] * 3)
    assert "x_train[4] contains inf" in densenet.error("train data.npz --normalized -o run")


@pytest.mark.parametrize(
    ("odd_size", "expected_message"), [((8, 9), "differ in size"), ((200, 200), "200×200")]
)
def test_mixed_or_large_images_require_a_size(densenet, odd_size, expected_message):
    images, labels = create_colored_images(90)
    images = [*images[:31], create_pixels(*odd_size, 3), *images[32:]]
    save_class_directories("data", images, labels, COLOR_NAMES)
    error = densenet.error(f"train data {TINY_RUN} -o run")
    assert expected_message in error and "31.png" in error and "--size" in error
    report = densenet.json(f"train data {TINY_RUN} --size 12 -o run")
    assert report["preprocessing"]["size"] == [12, 12]


def test_uniformly_large_images_require_a_size(densenet):
    save_class_directories("data", create_pixels(2, 130, 140, 3), [0, 1], COLOR_NAMES)
    assert "130×140, at which" in densenet.error("train data -o run")


def test_the_model_keeps_the_edges_of_wide_images(densenet):
    images = np.zeros((4, 130, 400, 3), np.uint8)
    images[:, :, :20] = 255
    save_class_directories("data", images, [0, 1, 0, 1], COLOR_NAMES)
    densenet.ok(f"train data {TINY_RUN} --size 16 -o run")
    assert np.ptp(load_model("run").preprocess(images[0])) > 0
    assert np.ptp(load_model("run", fit="crop").preprocess(images[0])) == 0


def test_numpy_scalars_are_accepted_as_options():
    flags = {"depth": 7, "k": 2, "epochs": 1, "lr": 0.5, "size": 8, "mean": 0.5, "augment": True}
    train("data.npz", "a", **flags)
    train("data.npz", "b", **{name: np.array(value)[()] for name, value in flags.items()})
    assert read_model_bytes("a") == read_model_bytes("b")


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'epoch'"):
        train("data.npz", "run", epoch=3)


@pytest.mark.parametrize(
    ("limit_kib", "expected_name"), [(4, "image cache in run"), (12, "run/state.safetensors")]
)
def test_a_failed_write_names_the_file(limit_kib, expected_name):
    """A file size limit fails a write as a full disk does. The training images take 9 KiB."""
    result = run_shell(f"ulimit -f {limit_kib}; densenet {TRAIN} --epochs 1 -o run")
    assert result.returncode == 2
    assert expected_name in result.stderr.decode()


def test_a_long_cpu_run_mentions_the_gpu(densenet, monkeypatch):
    monkeypatch.setattr("densenet_cli.cli.reports.training_display.LONG_RUN_SECONDS", 0)
    assert "--device cuda" in densenet(f"{TRAIN} --epochs 2 -o run").err
