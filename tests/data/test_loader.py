import itertools
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli.data.loader import ImageLoader, prefetch_batches
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.data.preprocessor import Preprocessor
from densenet_cli.data.splits import Split
from densenet_cli.io.npy import wrap_array
from tests.support import create_pixels

# Only a failing test waits this long.
TIMEOUT_SECONDS = 30


def count_loader_threads():
    return sum(thread.name.startswith("densenet-loader") for thread in threading.enumerate())


def create_loader(side, thread_count):
    preprocessor = Preprocessor(Preprocessing(size=(side, side), resize=side), 3)
    return ImageLoader(preprocessor, 2, thread_count)


def create_split(images, image_count):
    return Split("all", images, np.zeros(image_count, int), None)


def save_images(directory, pixels):
    paths = [directory / f"{index}.png" for index in range(len(pixels))]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    return paths


def test_results_keep_their_order_when_a_later_item_finishes_first():
    second_item_loaded = threading.Event()

    def load_item(item):
        if item == 0:
            assert second_item_loaded.wait(TIMEOUT_SECONDS)
        second_item_loaded.set()
        return -item

    assert list(prefetch_batches(load_item, range(5), 2, 2)) == [[0, -1], [-2, -3], [-4]]


def test_exactly_one_batch_is_loaded_while_the_consumer_works():
    items = itertools.count()
    next_batch_loaded = threading.Event()

    def load_item(item):
        if item == 5:
            next_batch_loaded.set()
        return item

    with closing(prefetch_batches(load_item, items, 3, 1)) as batches:
        assert next(batches) == [0, 1, 2]
        assert next_batch_loaded.wait(TIMEOUT_SECONDS)
        assert next(items) == 6


def test_a_workers_exception_reaches_the_consumer_in_order():
    batches = prefetch_batches(lambda item: 6 // item, [1, 2, 0, 3], 2, 2)
    assert next(batches) == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert count_loader_threads() == 0


def test_an_interrupt_of_the_consumer_stops_the_workers(tmp_path):
    split = create_split(save_images(tmp_path, create_pixels(6, 70, 70, 3)), 6)
    with pytest.raises(KeyboardInterrupt), create_loader(70, 2).load_batches(split, []) as batches:
        next(batches)
        assert count_loader_threads() > 0
        raise KeyboardInterrupt
    assert count_loader_threads() == 0


def test_a_single_thread_starts_no_worker(tmp_path):
    split = create_split(save_images(tmp_path, create_pixels(3, 8, 8, 3)), 3)
    with create_loader(8, 1).load_batches(split, []) as batches:
        assert [count_loader_threads() for _ in batches] == [0, 0]


@pytest.mark.parametrize("side", [8, 4])
def test_arrays_and_files_give_the_same_batches(tmp_path, side):
    pixels = create_pixels(5, 8, 8, 3)
    results = []
    for images in (save_images(tmp_path, pixels), wrap_array("", "x", pixels)):
        with create_loader(side, 2).load_batches(create_split(images, 5), []) as batches:
            results.append(np.concatenate(list(batches)))
    assert results[0].shape == (5, side, side, 3)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_all_unreadable_images_are_reported_and_no_batch_follows_one(tmp_path, thread_count):
    paths = save_images(tmp_path, create_pixels(8, 8, 8, 3))
    for index in (2, 7):
        paths[index].write_bytes(b"not an image")
    failures = []
    with create_loader(8, thread_count).load_batches(create_split(paths, 8), failures) as batches:
        assert len(list(batches)) == 1
    assert [Path(error.subject).name for error in failures] == ["2.png", "7.png"]
