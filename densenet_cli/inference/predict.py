"""Classify the images in image files, directories and array files."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.block_files.features import select_feature_array
from densenet_cli.data.image_directories import list_images
from densenet_cli.data.images import decode_image
from densenet_cli.data.pixels import ImageSource, check_pixel_array, iterate_array_samples
from densenet_cli.data.preprocessor import Preprocessor
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import LazyArray, is_array_file, list_arrays, write_npy
from densenet_cli.io.streams import (
    PathLike,
    check_output_is_not_input,
    get_display_name,
    open_input_file,
    open_output_file,
)
from densenet_cli.model.lowering import EMBEDDING, LOGITS


class Ranking(NamedTuple):
    """The top classes of a batch. The arrays are (N, top), in descending order of probability."""

    image_names: Sequence[str]
    class_indices: Array
    probabilities: Array


@dataclass
class Predictions:
    rankings: list[Ranking] = field(default_factory=list)
    failures: list[DenseNetError] = field(default_factory=list)
    #: The files in the directories that are not images.
    skipped_count: int = 0


def _expand_directories(paths: Sequence[PathLike]) -> tuple[list[PathLike], int]:
    """Replace each directory by its images. Also return the number of other files in them."""
    files: list[PathLike] = []
    skipped_count = 0
    for path in paths:
        if not Path(path).is_dir():
            files.append(path)
            continue
        listing = list_images(Path(path))
        if not listing.images:
            raise DenseNetError("contains no images.", subject=path)
        files.extend(map(str, listing.images))
        skipped_count += listing.skipped_count
    return files, skipped_count


def _select_image_array(arrays: dict[str, LazyArray], preprocessor: Preprocessor) -> LazyArray:
    """Return the images of an array file as (N, H, W, C)."""
    array = next(iter(arrays.values()))
    if len(arrays) == 1 and len(array.shape) == 2:
        return replace(array, shape=(1, *array.shape, 1))
    array = select_feature_array(arrays, None)
    if len(array.shape) != 3:
        return array
    # (3, H, W) is taken as one image, so that the error for NCHW arrays applies to it.
    is_single_image = preprocessor.is_channel_axis(array.shape[2]) or array.shape[0] == 3
    return replace(array, shape=(1, *array.shape) if is_single_image else (*array.shape, 1))


def _read_file_samples(
    preprocessor: Preprocessor, path: PathLike, normalized: bool
) -> Iterator[tuple[str, ImageSource]]:
    """Yield the name and the source of each image in the image file or array file `path`."""
    name = get_display_name(path)
    with open_input_file(path) as file, add_error_context(name):
        if is_array_file(file):
            images = _select_image_array(list_arrays(file, name), preprocessor)
            check_pixel_array(images, preprocessor.channel_count, normalized)
            for index, sample in enumerate(iterate_array_samples(images)):
                yield name if images.shape[0] == 1 else f"{name}[{index}]", sample
        elif Path(path).is_file():
            yield name, Path(path)  # The loader's threads decode it.
        else:  # A pipe cannot be opened again.
            yield name, decode_image(file, preprocessor.settings.bit_depth)


def load_first_image(model: Model, path: PathLike, normalized: bool) -> Array:
    """Return the first image in `path`, resized and cropped but not normalized."""
    for _, sample in _read_file_samples(model.preprocessor, path, normalized):
        return model.preprocessor.load_image(sample)
    raise DenseNetError("contains no images.", subject=path)


def _iterate_batches(
    model: Model,
    files: Sequence[PathLike],
    normalized: bool,
    failures: list[DenseNetError],
    progress: ProgressCallback,
) -> Generator[tuple[Sequence[str], Array]]:
    """Yield the names and pixels of batches of readable images, and append to `failures`."""

    def iterate_samples() -> Iterator[tuple[tuple[int, str], ImageSource]]:
        for file_number, path in enumerate(files, 1):
            try:
                for name, sample in _read_file_samples(model.preprocessor, path, normalized):
                    yield (file_number, name), sample
            except DenseNetError as error:
                failures.append(error)

    image_count = 0
    with model.create_loader().load_keyed_batches(iterate_samples()) as batches:
        for batch in batches:
            failures.extend(result for _, result in batch if isinstance(result, DenseNetError))
            images = [(name, image) for (_, name), image in batch if isinstance(image, np.ndarray)]
            # Float arrays keep their own size and type, so a batch may have to be split.
            for _, group in groupby(images, lambda item: (item[1].shape, item[1].dtype)):
                names, pixels = zip(*group, strict=True)
                yield names, np.stack(pixels)
            image_count += len(images)
            (file_number, _), _ = batch[-1]
            progress(f"Classified {image_count:,}", file_number, len(files))


def _check_output_paths(output_paths: Sequence[PathLike], input_files: Sequence[PathLike]) -> None:
    for path in output_paths:
        check_output_is_not_input(path, input_files)
    if len({Path(path).resolve() for path in output_paths}) < len(output_paths):
        raise DenseNetError(f"-o and --embeddings name the same file, {output_paths[0]}.")


def classify_images(
    model: Model,
    paths: Sequence[PathLike],
    *,
    top_count: int = 5,
    logits_path: PathLike | None = None,
    embeddings_path: PathLike | None = None,
    normalized: bool = False,
    progress: ProgressCallback,
) -> Predictions:
    """Rank the classes of each image, and write the logits and embeddings that have a path.

    If an image is unreadable, the others are still classified, but no file is written.
    """
    files, skipped_count = _expand_directories(paths)
    requested_paths = {EMBEDDING: embeddings_path, LOGITS: logits_path}
    output_paths = {name: path for name, path in requested_paths.items() if path is not None}
    _check_output_paths(list(output_paths.values()), [*files, *model.source_files])
    if embeddings_path is None or logits_path is not None:
        model.check_classifier()
    if not normalized:
        model.preprocessor.get_normalization()  # Fail before any image is decoded.

    class_count = model.network.shape.class_count
    output_names = list({*output_paths, LOGITS} if class_count else output_paths)
    widths = {EMBEDDING: model.network.head.shape.in_channels, LOGITS: class_count}
    saved_outputs = {name: [np.empty((0, widths[name]), np.float32)] for name in output_paths}
    predictions = Predictions(skipped_count=skipped_count)
    batches = _iterate_batches(model, files, normalized, predictions.failures, progress)
    with closing(batches):
        for names, images in batches:
            outputs = model.compute_outputs(images, output_names)
            for name, arrays in saved_outputs.items():
                arrays.append(outputs[name])
            if class_count:
                probabilities, ranking = model.rank_outputs(outputs[LOGITS])
                top_classes = ranking[:, :top_count].astype(np.int32)
                top_probabilities = np.take_along_axis(probabilities, top_classes, axis=1)
                predictions.rankings.append(Ranking(names, top_classes, top_probabilities))

    if not predictions.failures:
        for name, path in output_paths.items():
            with open_output_file(path) as file:
                write_npy(file, np.concatenate(saved_outputs[name]))
    return predictions
