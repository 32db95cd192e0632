"""Reader version 1 gives the data that a run of the first releases began with."""

import numpy as np
import pytest
from PIL import Image

from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.images import read_image
from densenet_cli.data.options import DatasetOptions
from tests.data.label_files.support import LABEL_FILE, write_file, write_images, write_label_file


def read_first_split(path, columns=None):
    with open_dataset(path, DatasetOptions(columns), reader_version=1) as dataset:
        return dataset.require_split("train", "all")


@pytest.mark.parametrize(
    ("header", "rows", "columns", "labels", "class_names"),
    [
        ("label", ["NA", "a|b", "-1"], None, [1, 2, 0], ("-1", "NA", "a|b")),
        ("label", ["2.0", "0"], None, [1, 0], ("0", "2.0")),
        ("label", ["TRUE", "0.0"], None, [1, 0], ("0", "1")),
        ("cat,is_valid", ["1,True", "0,False"], None, [[1, 1], [0, 0]], ("cat", "is_valid")),
        ("a,b", ["0,1", "1,0"], None, [1, 0], ("a", "b")),
        ("label,set", ["b,train", "a,test"], ["Label"], [1, 0], ("a", "b")),
        ("split,label", ["train,b", "test,a"], None, [0], ("b",)),
    ],
)
def test_every_cell_is_label(header, rows, columns, labels, class_names):
    write_label_file(header, *rows)
    split = read_first_split(LABEL_FILE, columns)
    assert (split.labels.tolist(), split.class_names) == (labels, class_names)
    assert str(split.images[0]) == "data/images/0.png"


def test_label_file_beside_directories_is_ignored():
    write_images("data/part_1/a.png", "data/part_2/b.png")
    write_file(LABEL_FILE, "image,label\na.png,cat\nb.png,dog")
    assert read_first_split("data").class_names == ("part_1", "part_2")


def test_deep_images_keep_their_pixels():
    write_file("data/cat/a.pgm", b"P5 1 1 65535 \x0f\xff")
    image = Image.fromarray(np.array([[0, 4095]], np.uint16))
    image.save("data/cat/b.png", transparency=0)
    images = [read_image(path, bit_depth=12) for path in read_first_split("data").images]
    assert [np.asarray(image).tolist() for image in images] == [[[16]], [[0, 255]]]
