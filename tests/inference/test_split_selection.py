"""`eval` on the data that a model was trained on."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from densenet_cli.model.presets import build_network_shape
from tests.inference.sample_model import write_label_file
from tests.support import (
    NETWORKS,
    STORED_DIRECTORY,
    create_colored_images,
    create_pixels,
    save_class_directories,
    save_model,
    save_npz_dataset,
)
from tests.test_stored import VERSION_2_HOLD_OUT, save_imbalanced_dataset

TRAIN_FLAGS = "--depth 7 --k 2 --epochs 1 -o run"
CLASS_NAMES = ["red", "green", "blue"]


def list_scored_images(densenet, arguments):
    densenet.ok(f"eval {arguments} -o rows.csv")
    return [row["image"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())]


@pytest.fixture
def directories(densenet):
    save_class_directories("data", *create_colored_images(30), CLASS_NAMES)


def test_the_hold_out_is_scored_from_the_run_and_from_a_copy_of_its_model(densenet, directories):
    training_report = densenet.json(f"train data {TRAIN_FLAGS}")
    shutil.copy("run/model.safetensors", "shared.safetensors")
    densenet.ok("convert run -o converted.safetensors")
    for arguments in ("run data", "shared.safetensors data", "converted.safetensors data"):
        report = densenet.json(f"eval {arguments}")
        assert (report["split"], report["training_role"], report["count"]) == ("val", "hold-out", 6)
        assert report["loss"] == pytest.approx(training_report["val_loss"], rel=1e-5)


def test_the_val_and_train_splits_partition_the_data(densenet, directories):
    densenet.ok(f"train data --validation 9 {TRAIN_FLAGS}")
    held_out = list_scored_images(densenet, "run data --split val")
    trained = list_scored_images(densenet, "run data --split train")
    assert (len(held_out), len(trained)) == (9, 21)
    assert sorted(held_out + trained) == sorted(
        list_scored_images(densenet, "run data --split all")
    )
    assert "was trained on images of this split" in densenet.ok("eval run data --split all")


def test_the_data_is_recognized_in_another_layout_and_at_another_size(densenet, directories):
    densenet.ok(f"train data {TRAIN_FLAGS}")
    expected = sorted(list_scored_images(densenet, "run data"))
    paths = sorted(Path("data").glob("*/*.png"), reverse=True)
    write_label_file("list.csv", "label,path", [(path.parent.name, path) for path in paths])
    assert sorted(list_scored_images(densenet, "run list.csv --size 16")) == expected


@pytest.mark.parametrize("split_flag", ["", "--split val"])
def test_data_without_a_hold_out_is_scored_only_on_request(densenet, directories, split_flag):
    densenet.ok(f"train data --validation 0 {TRAIN_FLAGS}")
    assert "--split train" in densenet.error(f"eval run/model.safetensors data {split_flag}")
    assert "--split train" in densenet.error(f"plot confusion run data -o p.png {split_flag}")
    report = densenet.json("eval run data --split train")
    assert (report["split"], report["training_role"], report["count"]) == ("train", "training", 30)


def test_a_training_directory_is_recognized_without_its_parent(densenet):
    for seed, split_name in enumerate(["train", "test"]):
        images = create_colored_images(9, seed=seed)
        save_class_directories(f"data/{split_name}", *images, CLASS_NAMES)
    densenet.ok(f"train data {TRAIN_FLAGS}")
    assert "--split train" in densenet.error("eval run data/train")
    report = densenet.json("eval run data/test")
    assert (report["split"], report["training_role"]) == ("all", None)


def test_a_test_split_takes_precedence_over_the_hold_out(densenet):
    save_npz_dataset()
    densenet.ok(f"train data.npz --validation 6 {TRAIN_FLAGS}")
    assert densenet.json("eval run data.npz")["split"] == "test"
    held_out = list_scored_images(densenet, "run data.npz --split val")
    assert len(held_out) == 6 and all(name.startswith("x_train[") for name in held_out)
    assert not set(held_out) & set(list_scored_images(densenet, "run data.npz --split train"))


def test_other_label_options_do_not_expose_the_training_images(densenet, directories):
    paths = sorted(Path("data").glob("*/*.png"))
    write_label_file("list.csv", "path,finding", zip(paths, [0, 1, -1] * 10, strict=True))
    densenet.ok(f"train list.csv --uncertain 1 {TRAIN_FLAGS}")
    assert "--uncertain of the training run" in densenet.error("eval run list.csv")
    assert densenet.json("eval run list.csv --uncertain 1")["training_role"] == "hold-out"


@pytest.mark.parametrize("change", ["add", "remove", "replace"])
def test_changed_training_data_is_scored_only_on_request(densenet, directories, change):
    densenet.ok(f"train data {TRAIN_FLAGS}")
    shutil.copy("run/model.safetensors", "shared.safetensors")
    save_class_directories("new", *create_colored_images(9, seed=1), CLASS_NAMES)
    if change != "add":
        min(Path("data/red").iterdir()).unlink()
    if change != "remove":
        shutil.copy(min(Path("new/red").iterdir()), "data/red/added.png")
    for command in ("eval shared.safetensors data", "plot roc run data -o roc.png"):
        assert "was trained on some of these" in densenet.error(command)
    assert densenet.json("eval run data --split all")["training_role"] == "training"
    assert densenet.json("eval run new")["training_role"] is None


def test_a_model_without_a_record_scores_all_images_and_says_so(densenet, directories):
    save_model("m", labels=(*CLASS_NAMES, "gray"))
    assert densenet.json("eval m data")["count"] == 30
    assert "does not record its training data" in densenet.ok("eval m data")
    assert "--split all" in densenet.error("eval m data --split val")


def test_the_hold_out_of_a_run_of_format_version_2_is_scored(densenet):
    """Its model file has no training record, so the run's state must identify the data."""
    save_imbalanced_dataset()
    state = STORED_DIRECTORY / "state-v2-balance.safetensors"
    Path("run").mkdir()
    shutil.copy(state, "run/state.safetensors")
    save_model("run/model.safetensors", replace(NETWORKS["plain"], class_count=2), size=(8, 8))
    expected = [f"x_train[{index}]" for index in VERSION_2_HOLD_OUT]
    for model_path in ("run", "run/model.safetensors"):
        assert list_scored_images(densenet, f"{model_path} data.npz --split val") == expected


def test_fine_tuning_on_random_labels_scores_near_chance(densenet):
    """The README's commands. tests/real repeats them with a backbone that memorizes the images."""
    save_model("backbone", build_network_shape([2], 48), size=(2, 2))
    images = create_pixels(500, 2, 2, 3)
    labels = np.random.RandomState(1).permutation(500) % 2
    save_class_directories("pets", images, labels, ["cat", "dog"])
    densenet.ok("train pets --from backbone --freeze -o run")
    report = densenet.json("eval run pets")
    assert report["count"] == 100
    # Both have a standard deviation of about 0.05.
    assert (report["top1"], report["auc"]) == pytest.approx((0.5, 0.5), abs=0.15)
