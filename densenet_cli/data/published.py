"""Read CIFAR-10, CIFAR-100 and SVHN in the formats that their authors distribute."""

import io
import math
import re
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.image_directories import list_files, list_subdirectories
from densenet_cli.data.splits import Dataset, DatasetFormat, Split
from densenet_cli.errors import (
    DenseNetError,
    add_error_context,
    format_list,
    import_optional_module,
    translate_parse_errors,
)
from densenet_cli.io.input_guard import register_input
from densenet_cli.io.npy import wrap_array
from densenet_cli.io.pickles import decode_latin1, read_pickle, rebuild_array
from densenet_cli.io.streams import File, open_input_file, read_signature

#: The patterns of each split's file names. A split exists if a file matches its first pattern.
_SPLIT_FILE_PATTERNS: dict[DatasetFormat, dict[str, list[str]]] = {
    "cifar": {"train": [r"(data_batch_\d|train)(\.bin)?"], "test": [r"(test_batch|test)(\.bin)?"]},
    "svhn": {"train": [r"train_32x32\.mat", r"extra_32x32\.mat"], "test": [r"test_32x32\.mat"]},
}
_CIFAR_CLASS_LIST_PATTERN = r"batches\.meta(\.txt)?|meta|fine_label_names\.txt"
_CIFAR_ARCHIVE_PATTERN = r"cifar.*\.(tar|tar\.gz|tgz)"
_CIFAR_IMAGE_SHAPE = (3, 32, 32)
_CIFAR_10_BATCH_COUNT = 5
# The largest real member, CIFAR-100's training file, has 155 million bytes.
MAX_CIFAR_MEMBER_BYTES = 1 << 28
_SVHN_LABEL_OF_ZERO = 10

#: For the name of each file in a directory or an archive, a function that reads it.
FileReaders = Mapping[str, Callable[[], bytes]]


def read_published_directory(root: Path) -> Dataset | None:
    """Read the files in `root`, in a CIFAR directory unpacked there, or in CIFAR's archive."""
    subdirectories = list_subdirectories(root)
    unpacked_directories = [path for path in subdirectories if path.name.startswith("cifar-10")]
    datasets: dict[str, Dataset] = {}
    for directory in [root, *unpacked_directories]:
        files = {path.name: partial(_read_file, path) for path in list_files(directory)}
        for data_format in _SPLIT_FILE_PATTERNS:
            if dataset := _find_dataset(str(root), data_format, files):
                datasets[f"{data_format.upper()} in {directory}"] = dataset
    if len(datasets) > 1:
        raise DenseNetError(
            f"contains several data sets: {format_list(datasets)}.",
            "Name the directory of one of them as DATA.",
        )
    if datasets or subdirectories:
        return next(iter(datasets.values()), None)
    return _read_only_archive(root)


def _read_only_archive(root: Path) -> Dataset | None:
    archives = [
        path for path in list_files(root) if re.fullmatch(_CIFAR_ARCHIVE_PATTERN, path.name.lower())
    ]
    if len(archives) > 1:
        raise DenseNetError(
            f"contains several data sets: {format_list(archives)}.", "Name one of them as DATA."
        )
    if not archives:
        return None
    with open_input_file(archives[0]) as file, add_error_context(archives[0]):
        return replace(read_published_file(file, archives[0]), path=str(root))


def _read_file(path: Path) -> bytes:
    register_input(path)
    return path.read_bytes()


def read_published_file(file: File, path: Path) -> Dataset:
    """Read one SVHN file, one CIFAR batch, or CIFAR's archive."""
    files: FileReaders = {path.name: file.read}
    if read_signature(file).startswith(b"MATLAB"):
        read_split = partial(_read_svhn_split, "all", [path.name], files)
        return Dataset(str(path), "svhn", {"all": read_split})
    with translate_parse_errors("archive"):
        if not _find_dataset(str(path), "cifar", files) and tarfile.is_tarfile(file):
            files = _read_cifar_archive(file)
    file.seek(0)
    if dataset := _find_dataset(str(path), "cifar", files):
        return dataset
    raise DenseNetError(
        "is not a data set.",
        "DATA is class directories, a .csv or .tsv label file, an .npz file, CIFAR or SVHN.",
    )


def _read_cifar_archive(file: File) -> FileReaders:
    """Read the members into memory in one pass, because a compressed archive cannot seek."""
    patterns = chain(*_SPLIT_FILE_PATTERNS["cifar"].values(), [_CIFAR_CLASS_LIST_PATTERN])
    member_pattern = "|".join(patterns)
    files = {}
    file.seek(0)
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            name = Path(member.name).name
            if not member.isfile() or not re.fullmatch(member_pattern, name):
                continue
            if member.size > MAX_CIFAR_MEMBER_BYTES:
                raise DenseNetError(
                    f"{member.name} has {member.size:,} bytes, which exceeds the limit of "
                    f"{MAX_CIFAR_MEMBER_BYTES:,}."
                )
            if name in files:
                raise DenseNetError(f"contains several data sets, each with {name}.", "Unpack it.")
            if member_file := archive.extractfile(member):
                files[name] = io.BytesIO(member_file.read()).getvalue
    return files


def _find_dataset(path: str, data_format: DatasetFormat, files: FileReaders) -> Dataset | None:
    """Return the data set of `data_format` that `files` form, if any, without reading them."""
    read_split = _read_cifar_split if data_format == "cifar" else _read_svhn_split
    split_readers = {}
    for split_name, patterns in _SPLIT_FILE_PATTERNS[data_format].items():
        matches = [
            sorted(name for name in files if re.fullmatch(pattern, name)) for pattern in patterns
        ]
        if matches[0]:
            split_readers[split_name] = partial(
                read_split, split_name, list(chain(*matches)), files
            )
    return Dataset(path, data_format, split_readers) if split_readers else None


def _read_cifar_split(split_name: str, file_names: list[str], files: FileReaders) -> Split:
    variants = {("batch" in name, name.endswith(".bin")) for name in file_names}
    if len(variants) > 1:
        raise DenseNetError(
            f"mixes several data sets: {format_list(file_names)}.", "Give each its own directory."
        )
    if file_names[0].startswith("data_batch") and len(file_names) < _CIFAR_10_BATCH_COUNT:
        raise DenseNetError(
            f"has {len(file_names)} of CIFAR-10's {_CIFAR_10_BATCH_COUNT} training batches."
        )
    with translate_parse_errors("CIFAR data set"):
        batches = (_parse_cifar_batch(name, files[name]()) for name in file_names)
        pixel_rows, labels = zip(*batches, strict=True)
        images = np.concatenate(pixel_rows).reshape(-1, *_CIFAR_IMAGE_SHAPE).transpose(0, 2, 3, 1)
        class_names = _read_cifar_class_names(files)
    return Split(split_name, wrap_array("", "data", images), np.concatenate(labels), class_names)


def _unpickle_fields(data: bytes) -> dict[str, Any]:
    return {decode_latin1(key): value for key, value in read_pickle(io.BytesIO(data)).items()}


def _parse_cifar_batch(file_name: str, data: bytes) -> tuple[Array, Array]:
    """Return the (N, 3072) pixels and the (N,) labels."""
    if file_name.endswith(".bin"):
        # CIFAR-100 has a coarse label before the fine one.
        label_bytes = 1 if "batch" in file_name else 2
        record_bytes = label_bytes + math.prod(_CIFAR_IMAGE_SHAPE)
        records = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
        return records[:, label_bytes:], records[:, label_bytes - 1].astype(np.int64)
    fields = _unpickle_fields(data)
    labels = np.array(fields.get("fine_labels") or fields["labels"], np.int64)
    return np.asarray(rebuild_array(fields["data"])), labels


def _read_cifar_class_names(files: FileReaders) -> tuple[str, ...] | None:
    for name, read_file in files.items():
        if not re.fullmatch(_CIFAR_CLASS_LIST_PATTERN, name):
            continue
        if name.endswith(".txt"):
            return tuple(read_file().decode().split())
        fields = _unpickle_fields(read_file())
        return tuple(map(decode_latin1, fields.get("fine_label_names") or fields["label_names"]))
    return None


def _read_svhn_split(split_name: str, file_names: list[str], files: FileReaders) -> Split:
    scipy_io = import_optional_module("scipy.io", "svhn")
    image_arrays = []
    label_arrays = []
    for name in file_names:
        with add_error_context(name), translate_parse_errors("SVHN file"):
            fields = scipy_io.loadmat(io.BytesIO(files[name]()), variable_names=["X", "y"])
            # X is (H, W, C, N), and MATLAB omits the last axis if N is 1.
            pixels = fields["X"].reshape(*fields["X"].shape[:3], -1)
            image_arrays.append(pixels.transpose(3, 0, 1, 2))
            label_arrays.append(fields["y"].reshape(-1).astype(np.int64))
    labels = np.concatenate(label_arrays)
    labels[labels == _SVHN_LABEL_OF_ZERO] = 0
    images = wrap_array("", "X", np.concatenate(image_arrays))
    return Split(split_name, images, labels, tuple("0123456789"))
