"""CIFAR and SVHN are read in the formats that their authors distribute."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from densenet_cli.data.datasets import open_dataset
from tests.support import create_pixels, save_class_directories

IMAGES = create_pixels(20, 32, 32, 3)
LABELS = np.arange(20) % 10
CIFAR_ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(20, -1)
CLASS_NAMES = [f"class_{index}" for index in range(10)]


def read_split(path, name):
    with open_dataset(path) as dataset:
        split = dataset.require_split(name)
        return np.stack(list(split.iterate_samples())), split.labels.tolist(), split.class_names


def write_cifar(directory, is_cifar_100=False, pickle_protocol=None):
    """Write the Python version with `pickle_protocol`, or the binary version if that is None."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    batches = {f"data_batch_{index + 1}": slice(4 * index, 4 * index + 4) for index in range(5)}
    batches["test_batch"] = slice(3)
    if is_cifar_100:
        batches = {"train": slice(20), "test": slice(3)}
    for name, rows in batches.items():
        if pickle_protocol is None:
            coarse_labels = [np.zeros_like(LABELS[rows])] if is_cifar_100 else []
            records = np.column_stack([*coarse_labels, LABELS[rows], CIFAR_ROWS[rows]])
            records.astype(np.uint8).tofile(directory / f"{name}.bin")
        else:
            label_key = b"fine_labels" if is_cifar_100 else b"labels"
            fields = {b"data": CIFAR_ROWS[rows], label_key: LABELS[rows].tolist()}
            (directory / name).write_bytes(pickle.dumps(fields, pickle_protocol))
    if pickle_protocol is None:
        name = "fine_label_names.txt" if is_cifar_100 else "batches.meta.txt"
        (directory / name).write_text("\n".join(CLASS_NAMES) + "\n\n")
    else:
        name = "meta" if is_cifar_100 else "batches.meta"
        fields = {"fine_label_names" if is_cifar_100 else "label_names": CLASS_NAMES}
        (directory / name).write_bytes(pickle.dumps(fields, pickle_protocol))


def write_svhn(directory):
    Path(directory).mkdir()
    for name, rows in {"train": slice(12), "extra": slice(12, 20), "test": slice(3)}.items():
        labels = np.where(LABELS[rows] == 0, 10, LABELS[rows]).astype(np.uint8)
        fields = {"X": IMAGES[rows].transpose(1, 2, 3, 0), "y": labels[:, None]}
        savemat(Path(directory, f"{name}_32x32.mat"), fields)


@pytest.mark.parametrize("is_cifar_100", [False, True])
@pytest.mark.parametrize("pickle_protocol", [None, 2, 5])
@pytest.mark.parametrize(
    "path", ["data/cifar-10-x", "data", "download/cifar-10.tar.gz", "download"]
)
def test_cifar_is_read_packed_or_unpacked(is_cifar_100, pickle_protocol, path):
    write_cifar("data/cifar-10-x", is_cifar_100, pickle_protocol)
    shutil.make_archive("download/cifar-10", "gztar", "data")
    for name, count in [("train", 20), ("test", 3)]:
        images, labels, class_names = read_split(path, name)
        np.testing.assert_array_equal(images, IMAGES[:count])
        assert (labels, list(class_names)) == (LABELS[:count].tolist(), CLASS_NAMES)


def test_svhn_appends_extra_and_maps_ten_to_zero():
    write_svhn("svhn")
    images, labels, _ = read_split("svhn", "train")
    np.testing.assert_array_equal(images, IMAGES)
    assert labels == LABELS.tolist()
    assert read_split("svhn/test_32x32.mat", "all")[1] == [0, 1, 2]


def test_published_data_set_selects_its_recipe(densenet):
    write_cifar("cifar")
    write_svhn("svhn")
    save_class_directories("photos", IMAGES, LABELS, CLASS_NAMES)

    def train_for_settings(data, *flags):
        report = densenet.json(f"train {data} --depth 7 --k 2 --epochs 1 -o {data}-run", *flags)
        return [report["settings"][name] for name in ("augment", "dropout", "normalize")]

    assert train_for_settings("cifar") == [True, 0, "channels"]
    assert train_for_settings("photos") == [False, 0.2, "channels"]
    assert "--validation 6000" in densenet.error("train svhn -o run")
    assert train_for_settings("svhn", "--validation", 4) == [False, 0.2, "255"]


@pytest.mark.parametrize(
    ("directory", "is_cifar_100", "pickle_protocol"),
    [("cifar-100-python", True, 2), ("cifar-10-batches-bin", False, None)],
)
def test_two_data_sets_together_are_refused(densenet, directory, is_cifar_100, pickle_protocol):
    write_cifar("data/cifar-10-batches-py", pickle_protocol=2)
    write_cifar(f"data/{directory}", is_cifar_100, pickle_protocol)
    shutil.make_archive("both", "gztar", "data")
    for path in Path("data").iterdir():
        shutil.make_archive(f"download/{path.name}", "gztar", path)
    for path in ("data", "both.tar.gz", "download"):
        assert "several data sets" in densenet.error(f"train {path} -o run")
