"""Read each image once before training: validate it, resize it and cache it."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from densenet_cli.api.model import Model
from densenet_cli.backends.protocols import NetworkExecutor
from densenet_cli.common.arrays import Array, split_range
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.loader import ImageLoader
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.data.sample_cache import cache_samples
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError, MultipleErrors
from densenet_cli.inference.class_mapping import map_labels_to_outputs
from densenet_cli.model.lowering import EMBEDDING

READ_BATCH_PIXELS = 1 << 20
HISTOGRAM_CHUNK_PIXELS = 1 << 18


class PreparedSplit(NamedTuple):
    """A split in the form that training reads. A hold-out shares the training split's arrays."""

    #: (N, H, W, C) uint8 pixels or normalized float32, or (N, features) embeddings with `--freeze`.
    samples: Array
    #: The labels of `samples`, in the order of the model's outputs.
    labels: Array
    #: The rows of `samples` and `labels` that belong to this split.
    indices: Array


def prepare_splits(
    dataset: Dataset,
    splits: Mapping[str, Split],
    model: Model,
    is_normalized: bool,
    cache_directory: Path,
    progress: ProgressCallback,
) -> dict[str, PreparedSplit]:
    """Cache the images of `splits` at the size of `model`. All unreadable images form one error."""
    # The labels of all splits are checked first, since reading the images may take hours.
    labels = {
        name: map_labels_to_outputs(model, dataset, split, is_normalized)
        for name, split in splits.items()
    }
    failures: list[DenseNetError] = []
    prepared = {}
    for name, split in splits.items():
        image_count = len(split.labels)
        batches = load_split_batches(dataset, split, model, failures)
        batches = _report_progress(batches, f"Reading the {name} split", image_count, progress)
        samples = cache_samples(batches, cache_directory)
        prepared[name] = PreparedSplit(samples, labels[name], np.arange(image_count))
    if failures:
        raise MultipleErrors(failures)
    return prepared


def load_split_batches(
    dataset: Dataset, split: Split, model: Model, failures: list[DenseNetError]
) -> Iterator[Array]:
    """Yield the images of `split` as contiguous uint8 pixels or finite float32 values."""
    first_index = 0
    height, width = model.preprocessor.image_size
    batch_size = max(READ_BATCH_PIXELS // (height * width), model.thread_count)
    loader = ImageLoader(model.preprocessor, batch_size, model.thread_count)
    with loader.load_batches(split, failures) as batches:
        for batch in batches:
            if batch.dtype != np.uint8:
                with np.errstate(over="ignore"):
                    batch = batch.astype(np.float32)
                is_finite = np.isfinite(batch)
                if not is_finite.all():
                    position = np.unravel_index(is_finite.argmin(), batch.shape)
                    image_name = split.get_image_name(first_index + int(position[0]))
                    raise DenseNetError(
                        f"{image_name} contains {batch[position]} as a float32 value.",
                        subject=dataset.path,
                    )
            first_index += len(batch)
            yield np.ascontiguousarray(batch)


def _report_progress(
    batches: Iterable[Array], description: str, total_count: int, progress: ProgressCallback
) -> Iterator[Array]:
    completed_count = 0
    for batch in batches:
        yield batch
        completed_count += len(batch)
        progress(description, completed_count, total_count)


def compute_training_checksum(labels: Array, image_batches: Iterable[Array]) -> int:
    """Return the CRC-32 of the labels and the resized images, which a resumed run must match."""
    checksum = zlib.crc32(np.ascontiguousarray(labels, "<i8").data)
    for batch in image_batches:
        checksum = zlib.crc32(batch.data, checksum)
    return checksum


def _compute_histograms(pixels: Array) -> Array:
    """Return the (C, 256) value counts of the uint8 (N, H, W, C) array `pixels`."""
    channel_count = pixels.shape[-1]
    rows = pixels.reshape(1, -1, channel_count)
    histograms = np.zeros((channel_count, 256), np.int64)
    # Pillow counts bytes in place, whereas `np.bincount` first widens them to 64 bits.
    for start in range(0, rows.shape[1], HISTOGRAM_CHUNK_PIXELS):
        chunk = rows[:, start : start + HISTOGRAM_CHUNK_PIXELS]
        for channel in range(channel_count):
            plane = np.ascontiguousarray(chunk[:, :, channel])
            histograms[channel] += Image.fromarray(plane).histogram()
    return histograms


def fill_normalization(preprocessing: Preprocessing, mode: str, images: Array) -> Preprocessing:
    """Set the mean and std that `preprocessing` lacks, for the `--normalize` value `mode`."""
    if images.dtype != np.uint8 or (preprocessing.mean and preprocessing.std):
        return preprocessing
    mean = np.zeros(images.shape[-1])
    std = np.ones(images.shape[-1])
    if mode == "channels":
        histograms = _compute_histograms(images)
        frequencies = histograms / histograms.sum(axis=1, keepdims=True)
        values = np.arange(256) / 255
        mean = (frequencies * values).sum(axis=1)
        std = np.sqrt((frequencies * (values - mean[:, None]) ** 2).sum(axis=1))
        std[std == 0] = 1
    return replace(
        preprocessing,
        mean=preprocessing.mean or tuple(mean.tolist()),
        std=preprocessing.std or tuple(std.tolist()),
    )


def embed_splits(
    splits: Mapping[str, PreparedSplit],
    executor: NetworkExecutor,
    cache_directory: Path,
    progress: ProgressCallback,
) -> dict[str, PreparedSplit]:
    """Replace the images of `splits` by their cached embeddings."""

    def embed_images(images: Array) -> Array:
        batch_size = executor.choose_batch_size((images.shape[1], images.shape[2]))
        batches = (
            executor.compute_outputs(images[rows.start : rows.stop], [EMBEDDING])[EMBEDDING]
            for rows in split_range(len(images), batch_size)
        )
        tracked_batches = _report_progress(batches, "Computing features", len(images), progress)
        return cache_samples(tracked_batches, cache_directory)

    training_embeddings = embed_images(splits["train"].samples)
    embedded_splits = {}
    for name, split in splits.items():
        has_training_images = split.samples is splits["train"].samples
        embeddings = training_embeddings if has_training_images else embed_images(split.samples)
        embedded_splits[name] = split._replace(samples=embeddings)
    return embedded_splits
