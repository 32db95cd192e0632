"""Write small label files with their images, and read them back as plain values."""

import io
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.options import DatasetOptions
from densenet_cli.errors import DenseNetError
from tests.support import create_pixels

LABEL_FILE = "data/labels.csv"


class SplitContents(NamedTuple):
    images: list[str]
    labels: list
    class_names: tuple[str, ...]
    group_ids: list[int] | None


@cache
def encode_image(seed):
    file = io.BytesIO()
    Image.fromarray(create_pixels(8, 8, 3, seed=seed)).save(file, "PNG")
    return file.getvalue()


def write_file(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else data.encode())


def write_images(*paths):
    for seed, path in enumerate(paths):
        write_file(path, encode_image(seed))


def write_label_file(header, *rows):
    """Write `LABEL_FILE` with an image column before `header`, and an image for each row."""
    write_images(*(f"data/images/{index}.png" for index in range(len(rows))))
    lines = [f"images/{index}.png,{row}" for index, row in enumerate(rows)]
    write_file(LABEL_FILE, "\n".join([f"image,{header}", *lines]))


def read_splits(path=LABEL_FILE, **options):
    """Return the `SplitContents` of each split, by its name."""
    with open_dataset(path, DatasetOptions(**options)) as dataset:
        return {
            split.name: SplitContents(
                list(map(str, split.images)),
                split.labels.tolist(),
                split.class_names,
                None if split.group_ids is None else split.group_ids.tolist(),
            )
            for split in map(dataset.read_split, dataset.split_readers)
        }


def read_only_split(path=LABEL_FILE, **options):
    (contents,) = read_splits(path, **options).values()
    return contents


def read_summary(path=LABEL_FILE, **options):
    with open_dataset(path, DatasetOptions(**options)) as dataset:
        return dataset.label_summary


def read_error(path=LABEL_FILE, **options):
    """Return the message and the hint with which the data set is refused."""
    with pytest.raises(DenseNetError) as error:
        read_splits(path, **options)
    return f"{error.value} {error.value.hint}"
