"""An .npz file's images and labels are read in each of their usual forms."""

import numpy as np
import pytest

from densenet_cli.data.datasets import open_dataset
from densenet_cli.errors import DenseNetError
from tests.support import create_pixels

IMAGES = create_pixels(20, 8, 8)
LABELS = np.arange(20) % 10
CLASS_NAMES = [f"class_{index}" for index in range(10)]


@pytest.mark.parametrize(
    "y",
    [
        LABELS,
        LABELS[:, None].astype("u1"),
        LABELS.astype("f4"),
        LABELS.astype(object),
        np.eye(10)[LABELS],
        *(np.array(CLASS_NAMES, dtype)[LABELS] for dtype in "USO"),
    ],
)
def test_label_form(y):
    np.savez("data.npz", x_test=IMAGES, y_test=y)
    with open_dataset("data.npz") as dataset:
        split = dataset.require_split("test")
        np.testing.assert_array_equal(list(split.iterate_samples()), IMAGES[..., None])
    assert split.labels.tolist() == LABELS.tolist()


def test_split_that_is_one_hot_by_chance_stays_multi_label():
    one_hot = np.eye(10, dtype=np.uint8)[LABELS]
    arrays = {"train_labels": one_hot | one_hot[::-1], "Valid_labels": one_hot}
    np.savez("data.npz", train_images=IMAGES, Valid_images=IMAGES, **arrays)
    with open_dataset("data.npz") as dataset:
        np.testing.assert_array_equal(dataset.require_split("val").labels, one_hot)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_test": IMAGES}, "y_test is missing"),
        ({"test_images": IMAGES}, "test_labels is missing"),
        ({"x_test": IMAGES, "y_test": LABELS[:3]}, "20 images but 3 labels"),
        ({"x_test": IMAGES, "y_test": LABELS / 2}, "must give each image one class"),
        ({"x_train": IMAGES, "y_train": LABELS}, "no test split, only train"),
    ],
)
def test_invalid_arrays_are_refused(arrays, cause):
    np.savez("data.npz", **arrays)
    with pytest.raises(DenseNetError, match=cause), open_dataset("data.npz") as dataset:
        dataset.require_split("test")


def test_selected_images_keep_their_names():
    np.savez("data.npz", x_test=IMAGES, y_test=LABELS)
    with open_dataset("data.npz") as dataset:
        split = dataset.require_split("test").select_images(np.array([19, 2, 5]))
        split = split.select_images(np.array([1, 2]))
        np.testing.assert_array_equal(split.images.load()[..., 0], IMAGES[[5, 19]])
    assert (split.labels.tolist(), split.get_image_name(1)) == ([5, 9], "x_test[19]")
