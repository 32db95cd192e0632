"""Real data, with expected values that other implementations computed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from densenet_cli import DenseBlock, load_model
from densenet_cli.data.images import read_image
from tests.support import ROOT, SHARED_DATA_DIRECTORY, create_kernels
from tests.test_docs import run_examples

pytestmark = pytest.mark.real
BLOCK_DIRECTORY = SHARED_DATA_DIRECTORY / "block"
CIFAR_DIRECTORY = SHARED_DATA_DIRECTORY / "cifar10"
PHOTO_DIRECTORY = SHARED_DATA_DIRECTORY / "photos"
CIFAR_SUBSET = CIFAR_DIRECTORY / "subset.npz"
CIFAR_CHECKPOINT = CIFAR_DIRECTORY / "densenet_bc_100_12.pth.tar"
CIFAR_NORMALIZATION_FLAGS = "--mean .4914,.4822,.4465 --std .2023,.1994,.2010"
TIMM_MODEL = "hf:timm/densenet121.tv_in1k"
TIMM_REFERENCE = PHOTO_DIRECTORY / "timm_densenet121_tv_in1k.npz"
#: ImageNet lists its animals first.
IMAGENET_ANIMAL_COUNT = 398


def copy_photos_to_class_directories(class_names):
    """Copy each photo of `TIMM_REFERENCE` to data/CLASS, where `class_names` gives its class."""
    for file_name, class_name in zip(np.load(TIMM_REFERENCE)["files"], class_names, strict=True):
        directory = Path("data", class_name)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(PHOTO_DIRECTORY / "images" / file_name, directory)


def test_a_block_matches_its_published_output(densenet):
    input_path = BLOCK_DIRECTORY / "input.npz"
    kernel_path = BLOCK_DIRECTORY / "kernels.npz"
    densenet.ok("run -o out.npy", input_path, kernel_path)
    expected = np.load(BLOCK_DIRECTORY / "expected.npy")
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1.3e-6, atol=1e-5)
    (x,) = np.load(input_path).values()
    actual = DenseBlock(np.load(kernel_path).values())(np.tile(x, (32, 1, 1, 1)))
    assert np.abs(actual - np.tile(expected, (32, 1, 1, 1))).max() < 1e-5 * np.abs(expected).max()


def test_npy_files_that_matlab_wrote(densenet):
    np.savez("k.npz", *create_kernels(3, 2, 2))
    image_path = SHARED_DATA_DIRECTORY / "npy/matlab_chelsea_uint8.npy"
    densenet.ok("run -o out.npy", image_path, "k.npz")
    assert np.array_equal(np.load("out.npy")[0, ..., :3], np.load(image_path))
    signal_path = SHARED_DATA_DIRECTORY / "npy/matlab_sine_float32.npy"
    assert "no array of images" in densenet.error("run", signal_path, "k.npz")


def test_the_exif_orientation_is_applied():
    upright = np.array(read_image(SHARED_DATA_DIRECTORY / "exif/Landscape_1.jpg"), float)
    rotated = np.array(read_image(SHARED_DATA_DIRECTORY / "exif/Landscape_6.jpg"), float)
    assert np.abs(upright - rotated).mean() < 20 < np.abs(upright - rotated[::-1, ::-1]).mean()


def test_the_logits_match_timms(densenet):
    reference = np.load(TIMM_REFERENCE)
    files = [PHOTO_DIRECTORY / "images" / name for name in reference["files"]]
    labels_path = PHOTO_DIRECTORY / "class_index.tsv"
    report = densenet.json(f"predict {TIMM_MODEL} -o out.npy --labels", labels_path, *files)
    assert np.abs(np.load("out.npy") - reference["logits"]).max() < 1e-3
    assert report["predictions"][0]["top"][0]["label"].startswith("tench")


def test_a_block_with_subnormal_weights_runs_within_tolerance(densenet):
    image_path = SHARED_DATA_DIRECTORY / "exif/Landscape_1.jpg"
    densenet.ok("extract hf:timm/densenet121.ra_in1k --block 4 -o g --image", image_path)
    assert densenet.json("run g/input.npz g/kernels.npz --expect g/expected.npy")["match"]


def test_an_unknown_hub_model_is_an_error(densenet):
    assert "hf:OWNER/NAME" in densenet.error("summary hf:timm/densenet121.no_such_weights")


def test_the_cifar_checkpoint_matches_pytorchs_logits(densenet):
    report = densenet.json(f"eval {CIFAR_NORMALIZATION_FLAGS}", CIFAR_CHECKPOINT, CIFAR_SUBSET)
    assert (report["count"], report["top1"]) == (1000, 0.94)
    np.save("x.npy", np.load(CIFAR_SUBSET)["x_test"])
    densenet.ok(f"predict -q -o out.npy {CIFAR_NORMALIZATION_FLAGS}", CIFAR_CHECKPOINT, "x.npy")
    assert np.abs(np.load("out.npy") - np.load(CIFAR_DIRECTORY / "test_logits.npy")).max() < 1e-3


def test_train_eval_and_predict_agree_on_the_cifar_subset(densenet):
    labels_path = CIFAR_DIRECTORY / "classes.txt"
    command = "train --depth 10 --k 8 --epochs 3 --dropout 0 -o run --labels"
    accuracy = densenet.json(command, labels_path, CIFAR_SUBSET)["test_top1"]
    assert accuracy > 0.3
    assert densenet.json("eval run", CIFAR_SUBSET)["top1"] == accuracy
    subset = np.load(CIFAR_SUBSET)
    np.save("x.npy", subset["x_test"])
    predictions = densenet.json("predict run x.npy")["predictions"]
    actual_names = np.array([prediction["top"][0]["label"] for prediction in predictions])
    expected_names = np.array(labels_path.read_text().split())[subset["y_test"]]
    assert np.mean(actual_names == expected_names) == accuracy


@pytest.mark.parametrize("flags", ["--freeze", "--epochs 4"])
def test_fine_tuning_fits_its_training_photos(densenet, flags):
    is_animal = np.load(TIMM_REFERENCE)["labels"] < IMAGENET_ANIMAL_COUNT
    copy_photos_to_class_directories(np.where(is_animal, "animal", "object"))
    densenet.ok(f"train data --from {TIMM_MODEL} --validation 0 -o run {flags}")
    assert densenet.json("eval run data --split train")["top1"] > 0.9


@pytest.mark.parametrize("flags", ["--freeze", "--epochs 2"])
def test_fine_tuning_generalizes_to_held_out_images(densenet, flags):
    """The 42 photos would give a hold-out of only eight, so this uses CIFAR's frogs and ships."""
    subset = np.load(CIFAR_SUBSET)
    class_names = np.array((CIFAR_DIRECTORY / "classes.txt").read_text().split())[subset["y_test"]]
    is_selected = np.isin(class_names, ["frog", "ship"])
    np.savez("data.npz", x_train=subset["x_test"][is_selected], y_train=class_names[is_selected])
    densenet.ok(f"train data.npz --from {TIMM_MODEL} --size 64 -o run {flags}")
    report = densenet.json("eval run data.npz")
    assert report["training_role"] == "hold-out"
    assert report["top1"] > 0.9


def test_fine_tuning_on_random_labels_scores_near_chance(densenet):
    labels = np.random.RandomState(0).permutation(len(np.load(TIMM_REFERENCE)["files"])) % 2
    copy_photos_to_class_directories(np.where(labels, "cat", "dog"))
    densenet.ok(f"train data --from {TIMM_MODEL} --freeze -o run")
    report = densenet.json("eval run data")
    assert report["top1_low"] < 0.5
    assert densenet.json("eval run data --split train")["top1_low"] > 0.6


@pytest.mark.parametrize("page", ["README.md", "docs/networks.md"])
def test_the_documented_examples_with_the_real_model(densenet, page):
    run_examples(ROOT / page)


@pytest.mark.parametrize("source", [f"{TIMM_MODEL}@main", "hf-hub:timm/densenet121.ra_in1k"])
def test_imagenet_classes_have_names(source):
    model = load_model(source)
    assert model.label(0) == "tench"
    assert "Tinca tinca" in model.class_names[0]
