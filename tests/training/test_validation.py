"""The hold-out, and the report of what splits share."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli import load_model
from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.training_record import compute_image_digests, find_hold_out
from tests.support import create_colored_images, save_class_directories, save_npz_dataset
from tests.training.support import COLOR_NAMES, TINY_RUN, get_batch_indices, spy_on_session


def save_training_arrays(labels):
    np.savez("data.npz", x_train=create_colored_images(len(labels))[0], y_train=labels)


def save_label_file(header, rows):
    """Write data.csv for new images. Each of `rows` has the cells that follow the file name."""
    images = create_colored_images(len(rows))[0]
    save_class_directories(".", images, [0] * len(rows), ["images"])
    lines = [f"{index}.png,{','.join(map(str, row))}" for index, row in enumerate(rows)]
    Path("data.csv").write_text("\n".join([f"image,{header}", *lines]))


def read_hold_out(data):
    """Return the training split of `data`, and the indices that the model in run/ held out."""
    with open_dataset(data) as dataset:
        split = dataset.require_split("train", "all")
        record = load_model("run/model.safetensors").training_record
        return split, find_hold_out(record, compute_image_digests(split))


def get_class_counts(report):
    return [(row["train"], row.get("val")) for row in report["classes"]]


def test_the_default_hold_out_is_a_stratified_fifth_that_is_never_trained_on(densenet):
    save_training_arrays([0] * 40 + [1] * 10)
    with spy_on_session() as spies:
        report = densenet.json(f"train data.npz {TINY_RUN} -o run")
    assert get_class_counts(report) == [(32, 8), (8, 2)]
    assert report["hold_out"] == report["settings"]["validation"] == 10
    _, hold_out_indices = read_hold_out("data.npz")
    (trained_indices,) = get_batch_indices(spies[0])
    assert sorted([*trained_indices, *hold_out_indices]) == list(range(50))


@pytest.mark.parametrize("split_name", ["val", "valid"])
def test_a_given_validation_split_selects_the_model(densenet, split_name):
    """Its labels are wrong, so its score falls as the network learns."""
    images, labels = create_colored_images(48)
    validation_images = create_colored_images(48, seed=1)[0]
    validation_arrays = {f"x_{split_name}": validation_images, f"y_{split_name}": (labels + 1) % 3}
    np.savez("data.npz", x_train=images, y_train=labels, **validation_arrays)
    command = "train data.npz --depth 7 --k 2 --epochs 6 --batch-size 8"
    report = densenet.json(f"{command} -o run")
    assert report["epoch"] < 6
    assert (report["hold_out"], report["test_top1"]) == (0, None)
    evaluation = densenet.json("eval run data.npz")
    assert evaluation["split"] == "val"
    assert evaluation["loss"] == pytest.approx(report["val_loss"], rel=1e-4)
    assert densenet.json(f"{command} --validation 0 -o last")["epoch"] == 6
    assert "has a validation split" in densenet.error(f"{command} --validation 4 -o both")


@pytest.mark.parametrize(
    ("image_count", "flags", "expected_metric"),
    [
        (12, "", "epoch"),
        (12, "--validation 2", "val_top1"),
        (12, "--balance", "val_balanced_accuracy"),
        (150, "", "val_top1"),
    ],
)
def test_a_small_default_hold_out_does_not_select_the_epoch(
    densenet, image_count, flags, expected_metric
):
    save_training_arrays(np.arange(image_count) % 2)
    report = densenet.json(f"train data.npz {TINY_RUN} {flags} -o run")
    assert report["selected_by"] == expected_metric
    assert report["val_top1"] is not None


def test_a_test_split_or_validation_0_disables_the_default_hold_out(densenet):
    save_npz_dataset()
    assert densenet.json(f"train data.npz {TINY_RUN} -o with_test")["hold_out"] == 0
    save_training_arrays([0, 1] * 10)
    output = densenet.ok(f"train data.npz {TINY_RUN} --validation 0 -o run")
    assert "No images are held out" in output


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2, 3, 4]])
def test_too_few_images_for_a_hold_out_are_reported(densenet, labels):
    save_training_arrays(labels)
    assert "too few images" in densenet.ok(f"train data.npz {TINY_RUN} -o run")


def test_a_rare_class_is_validated_and_an_oversized_hold_out_is_refused(densenet):
    save_training_arrays([0] * 57 + [1] * 4)
    command = f"train data.npz {TINY_RUN} --batch-size 10"
    assert get_class_counts(densenet.json(f"{command} --validation 8 -o run")) == [(50, 7), (3, 1)]
    assert "At most 51" in densenet.error(f"{command} --validation 52 -o other")
    assert not Path("other").exists()


def test_fine_tuning_on_the_same_images_keeps_the_hold_out_of_the_source(densenet):
    save_training_arrays([0, 1] * 20)
    densenet.ok(f"train data.npz {TINY_RUN} -o source")
    command = "train data.npz --from source --epochs 1 --seed 1"
    assert "was trained on" not in densenet.ok(f"{command} -o run")
    assert load_model("run").training_record == load_model("source").training_record
    assert "--from was trained on: " in densenet.ok(f"{command} --validation 12 -o other")


def test_fine_tuning_on_extended_data_reports_the_overlap_with_the_source(densenet):
    images, labels = create_colored_images(45)
    np.savez("first.npz", x_train=images[:36], y_train=labels[:36])
    np.savez("extended.npz", x_train=images, y_train=labels)
    np.savez("new.npz", x_train=images[36:], y_train=labels[36:])
    densenet.ok(f"train first.npz {TINY_RUN} -o source")
    note = "trained on some of these images"
    assert note in densenet.ok("train extended.npz --from source --epochs 1 -o extended")
    assert note not in densenet.ok("train new.npz --from source --epochs 1 -o new")


def test_patients_stay_on_one_side(densenet):
    patients = np.arange(60) // 4
    save_label_file("label,Patient ID", [("ab"[patient % 2], patient) for patient in patients])
    command = f"train data.csv {TINY_RUN} --validation 13 -o run"
    assert 'whole groups by "Patient ID"' in densenet.ok(command)
    _, hold_out_indices = read_hold_out("data.csv")
    assert np.unique(patients[hold_out_indices], return_counts=True)[1].tolist() == [4, 4, 4]
    densenet.ok(f"{command} --resume")


def test_a_single_group_allows_no_hold_out(densenet):
    save_label_file("label,patient_id", [("ab"[index % 2], 7) for index in range(20)])
    command = f"train data.csv {TINY_RUN} --columns label --group-column patient_id"
    assert "too few images or groups" in densenet.ok(f"{command} -o run")
    assert "--validation 4 can hold out" in densenet.error(f"{command} --validation 4 -o other")


def test_identical_images_stay_on_one_side_in_any_file_format(densenet):
    images, labels = create_colored_images(30)
    save_class_directories("data", images, labels, COLOR_NAMES)
    for path in list(Path("data").glob("*/*.png")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
    assert densenet.json(f"train data {TINY_RUN} -o run")["duplicate_images"] == 30
    split, hold_out_indices = read_hold_out("data")
    stems = [split.images[index].stem for index in hold_out_indices]
    assert np.unique(stems, return_counts=True)[1].tolist() == [2] * 6


@pytest.mark.parametrize("data", ["data", "data.npz"])
def test_images_shared_by_the_given_splits_are_counted(densenet, data):
    images, labels = create_colored_images(18)
    save_class_directories("data/train", images[:12], labels[:12], COLOR_NAMES)
    save_class_directories("data/test", images[10:], labels[10:], COLOR_NAMES)
    np.savez(
        "data.npz", x_train=images[:12], y_train=labels[:12], x_test=images[10:], y_test=labels[10:]
    )
    command = f"train {data} {TINY_RUN} -o run --resume"
    assert "test split that are also in the train split: 2." in densenet.ok(command)
    assert densenet.json(command)["split_overlaps"] == [
        {"splits": ["train", "test"], "identical_images": 2, "shared_group_images": 0}
    ]


def test_patients_shared_by_the_given_splits_are_counted(densenet):
    rows = [("ab"[index % 2], index // 4, "train" if index < 9 else "test") for index in range(16)]
    save_label_file("label,patient_id,split", rows)
    (overlap,) = densenet.json(f"train data.csv {TINY_RUN} -o run")["split_overlaps"]
    assert (overlap["identical_images"], overlap["shared_group_images"]) == (0, 3)
