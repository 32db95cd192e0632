"""Class directories are read as they were meant, or refused with both interpretations."""

from pathlib import Path

import pytest
from PIL import Image

from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.image_directories import list_images
from densenet_cli.errors import DenseNetError
from tests.support import create_colored_images, create_pixels, save_class_directories, save_model

TRAIN_COMMAND = "train data --depth 7 --k 2 --epochs 1"


def save_two_images_in_each(*directories):
    for seed, directory in enumerate(directories):
        images, _ = create_colored_images(2, seed=seed)
        save_class_directories("data", images, [0, 0], [directory])


def list_class_paths(*splits):
    return [f"{split}/{name}" for split in splits for name in ("cat", "dog")]


@pytest.mark.parametrize(
    ("directories", "class_names", "split_names", "skipped_count"),
    [
        (list_class_paths("Training", "Testing"), "cat dog", "train test", 0),
        (list_class_paths("seg_train", "seg_test"), "cat dog", "train test", 0),
        (list_class_paths("TrainSet", "test"), "cat dog", "train test", 0),
        (list_class_paths("train", "valid"), "cat dog", "train val", 0),
        (list_class_paths("train", "VALIDATION", "test"), "cat dog", "train val test", 0),
        (list_class_paths("train", "test", "test_old", "extra"), "cat dog", "train test", 8),
        ([*list_class_paths("train"), "test"], "cat dog", "train", 2),
        (["boat", "car", "train"], "boat car train", "all", 0),
        (["train/boat/a", "train/train/a"], "boat train", "train", 0),
        (["freight_train/a", "test_tube/b"], "freight_train test_tube", "all", 0),
    ],
)
def test_layout(directories, class_names, split_names, skipped_count):
    save_two_images_in_each(*directories)
    with open_dataset("data") as dataset:
        assert set(dataset.split_readers) == set(split_names.split())
        assert dataset.skipped_count == skipped_count
        for split in map(dataset.read_split, dataset.split_readers):
            image_classes = [split.class_names[label] for label in split.labels]
            assert image_classes == sorted(class_names.split() * 2)


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        (["boat/a", "car/b", "train/c", "train/d"], "may be classes, or train may be a split"),
        (list_class_paths("first", "second"), "or splits with the classes cat, dog"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "or have the splits test, train"),
        (list_class_paths("train", "val", "valid"), "val and valid, which are both"),
    ],
)
def test_ambiguous_layout_is_refused(directories, cause):
    save_two_images_in_each(*directories)
    with pytest.raises(DenseNetError, match=cause), open_dataset("data"):
        pass


def test_listing_has_natural_order_and_no_hidden_files():
    for name in ["img10.JPG", "img2.png", "._img2.png", "Thumbs.db", "sub/a.jpeg", ".cache/b.png"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert list_images(Path()).images == [Path("img2.png"), Path("img10.JPG"), Path("sub/a.jpeg")]


def test_images_are_recognized_by_content_and_other_files_are_counted(densenet):
    save_two_images_in_each("cat", "dog")
    image_formats = {"a.jpe": "JPEG", "b.jp2": "JPEG2000", "c.pnm": "PPM"}
    image_formats |= dict.fromkeys(["1.2.840", "d", "0.png.bak"], "PNG")
    for name, image_format in image_formats.items():
        Image.fromarray(create_pixels(8, 8, 3)).save(f"data/cat/{name}", image_format)
    Path("data/cat/notes.txt").write_text("BM")
    Path("data/README").write_text("words")
    training = densenet.json(TRAIN_COMMAND, "-o", "run", "--validation", 0)
    assert ([row["train"] for row in training["classes"]], training["skipped"]) == ([7, 2], 3)
    prediction = densenet.json("predict run data")
    assert (len(prediction["predictions"]), prediction["skipped"]) == (9, 3)


def test_symbolic_links_lead_to_each_image_once():
    save_two_images_in_each("cat", "dog/deep")
    links = {"cat/up": "..", "cat/root": "../..", "dog/again": "deep", "dog/loop": "loop"}
    for link, target in links.items():
        Path("data", link).symlink_to(target)
    with open_dataset("data") as dataset:
        assert dataset.require_split("all").labels.tolist() == [0, 0, 1, 1]
    assert len(list_images(Path("data")).images) == 4


@pytest.mark.parametrize("run_directory", ["data/run", "data/runs/first", "data"])
def test_run_inside_its_data_is_not_class(densenet, run_directory):
    save_two_images_in_each("cat", "dog")
    densenet.ok(TRAIN_COMMAND, "-o", run_directory)
    densenet.ok(f"plot training {run_directory} -o {run_directory}/curves.png")
    assert len(densenet.json(TRAIN_COMMAND, "-o", run_directory, "--resume")["classes"]) == 2
    assert "images of data" in densenet.error(TRAIN_COMMAND, "-o", "data/cat")


@pytest.mark.parametrize(
    ("command", "splits"),
    [(f"{TRAIN_COMMAND} -o run", ["train", "test"]), ("eval model data", ["test"])],
)
def test_every_unreadable_image_is_named(densenet, command, splits):
    save_model("model", labels=("cat", "dog", "a", "b"))
    save_two_images_in_each(*list_class_paths("train", "test"))
    corrupt_paths = [f"data/{path}/0.png" for path in list_class_paths(*splits)]
    for path in corrupt_paths:
        Path(path).write_text("no image")
    message = densenet.error(command)
    assert all(path in message for path in corrupt_paths)
