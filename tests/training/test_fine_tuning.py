"""Training with --from and --freeze."""

import numpy as np
import pytest

from densenet_cli import load_model, train
from densenet_cli.checkpoints.keys import build_state_dict
from tests.support import (
    NETWORKS,
    create_colored_images,
    create_pixels,
    save_class_directories,
    save_model,
    save_npz_dataset,
)
from tests.training.support import COLOR_NAMES, read_model_bytes

pytestmark = pytest.mark.usefixtures("densenet")


@pytest.mark.parametrize("flags", ["", "--freeze"])
def test_fine_tuning_learns_new_classes(densenet, flags):
    source = build_state_dict(save_model("source", NETWORKS["imagenet"], size=(24, 24), resize=24))
    save_class_directories("data/train", *create_colored_images(48), COLOR_NAMES)
    save_class_directories("data/val", *create_colored_images(9, seed=1), COLOR_NAMES)
    report = densenet.json(f"train data --from source -o run --lr 0.2 --epochs 20 {flags}")
    assert report["classifier"] == "replaced"
    assert report["val_top1"] == 1
    assert report["preprocessing"]["size"] == [24, 24]
    validation_loss = densenet.json("eval run data")["loss"]
    assert validation_loss == pytest.approx(report["val_loss"], rel=1e-3, abs=1e-6)
    tuned = build_state_dict(load_model("run").network)
    unchanged_keys = [key for key in source if np.array_equal(source[key], tuned[key])]
    assert len(unchanged_keys) == (len(source) - 2 if flags else 0)


def test_a_frozen_run_does_not_depend_on_the_thread_count():
    save_model("source")
    images, labels = create_colored_images(90)
    np.savez("data.npz", x_train=images, y_train=labels)
    for thread_count in (1, 3):
        flags = {"source": "source", "freeze": True, "epochs": 2, "threads": thread_count}
        train("data.npz", f"run{thread_count}", **flags)
    assert read_model_bytes("run1") == read_model_bytes("run3")


@pytest.mark.parametrize(
    ("data", "source_labels", "flags", "expected_outputs", "expected_labels"),
    [
        ("data", "dcba", {}, [0, 1, 2, 3], "dcba"),
        ("data", None, {}, None, "abcd"),
        ("data", "wxyz", {}, None, "abcd"),
        ("data", "wxyz", {"classifier": "keep"}, [0, 1, 2, 3], "abcd"),
        ("data", "abcd", {"classifier": "replace"}, None, "abcd"),
        ("data.npz", None, {}, [0, 1, 2, 3], None),
        ("data.npz", "abcd", {}, None, None),
        ("data.npz", "abcd", {"classifier": "keep"}, [0, 1, 2, 3], "abcd"),
        ("data.npz", "abcd", {"labels": list("bcda")}, [1, 2, 3, 0], "bcda"),
    ],
)
def test_the_classifier_is_kept_only_for_the_same_classes(
    data, source_labels, flags, expected_outputs, expected_labels
):
    images = create_colored_images(12)[0]
    labels = np.arange(12) % 4
    save_class_directories("data", images, labels, "bcad")
    np.savez("data.npz", x_train=images, y_train=labels)
    source = save_model("source", labels=source_labels and tuple(source_labels))
    run = train(data, "run", source="source", freeze=True, lr=0, epochs=1, **flags)
    assert run.classifier_origin == ("kept" if expected_outputs else "replaced")
    source_kernel = source.head.kernel[..., expected_outputs or slice(None)]
    assert np.array_equal(run.model.network.head.kernel, source_kernel) == bool(expected_outputs)
    assert run.model.preprocessing.labels == (expected_labels and tuple(expected_labels))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--from source --classifier keep", "4 classes"),
        ("--classifier keep", "requires --from"),
        ("--from source --depth 10", "excludes --depth"),
        ("--from source --recipe densenet-40-12-c10", "excludes --recipe"),
        ("--from source --freeze --augment", "excludes --augment"),
    ],
)
def test_conflicting_flags_are_refused(densenet, flags, expected_message):
    save_npz_dataset()
    save_model("source")
    assert expected_message in densenet.error(f"train data.npz -o run {flags}")


@pytest.mark.parametrize(
    "flags", [{"source": "source", "freeze": True}, {"depth": 7, "k": 2, "size": 8}]
)
def test_arrays_and_image_files_are_resized_alike(flags):
    save_model("source", size=(8, 8), resize=12)
    images = create_pixels(8, 16, 24, 3)
    labels = np.arange(8) // 4
    np.savez("data.npz", x_train=images, y_train=labels)
    save_class_directories("data", images, labels, ["a", "b"])
    from_arrays = train("data.npz", "arrays", epochs=2, **flags).model
    from_files = train("data", "files", epochs=2, **flags).model
    assert from_arrays.preprocessing.fit == from_files.preprocessing.fit == "stretch"
    np.testing.assert_array_equal(from_arrays.network.head.kernel, from_files.network.head.kernel)
