"""Open a data set in any supported format."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from densenet_cli.data.array_files import read_array_dataset
from densenet_cli.data.class_directories import read_class_directories
from densenet_cli.data.images import Version1ImagePath
from densenet_cli.data.label_files.discovery import is_label_file_name
from densenet_cli.data.label_files.reader import read_label_directory, read_label_file
from densenet_cli.data.label_files.version_1 import read_version_1_label_file
from densenet_cli.data.options import DATASET_OPTION_NAMES, DatasetOptions
from densenet_cli.data.published import read_published_directory, read_published_file
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import is_array_file, list_arrays
from densenet_cli.io.streams import PathLike, get_display_name, open_input_file

#: The version of the rules that turn files into images and labels. A training run stores it, so
#: that it resumes on the same data. Increase it when a data set that was accepted changes meaning.
READER_VERSION = 2


@contextmanager
def open_dataset(
    path: PathLike,
    options: DatasetOptions | None = None,
    *,
    reader_version: int = READER_VERSION,
) -> Iterator[Dataset]:
    """Open the data set at `path`. Its arrays can be read until the `with` block ends."""
    options = options or DatasetOptions()
    with ExitStack() as stack:
        with add_error_context(get_display_name(path)):
            dataset = _read_label_files(Path(path), options, reader_version)
            if dataset is None:
                _check_no_options(options)
                dataset = _read_other_format(path, stack)
        if reader_version == 1:
            split_readers = {
                name: partial(_read_version_1_split, read_split)
                for name, read_split in dataset.split_readers.items()
            }
            dataset = replace(dataset, split_readers=split_readers)
        yield dataset


def _read_label_files(path: Path, options: DatasetOptions, reader_version: int) -> Dataset | None:
    if path.is_dir():
        return None if reader_version == 1 else read_label_directory(path, options)
    if not is_label_file_name(path):
        return None
    if reader_version == 1:
        return read_version_1_label_file(path, options.columns)
    return read_label_file(path, options)


def _check_no_options(options: DatasetOptions) -> None:
    for name in DATASET_OPTION_NAMES:
        if getattr(options, name) is not None:
            flag = f"--{name.replace('_', '-')}"
            raise DenseNetError(
                f"{flag} needs a CSV file that names images, but this neither is nor contains one.",
                "Leave out the flag, or name the CSV file as DATA.",
            )


def _read_other_format(path: PathLike, stack: ExitStack) -> Dataset:
    if Path(path).is_dir():
        return read_published_directory(Path(path)) or read_class_directories(Path(path))
    name = get_display_name(path)
    file = stack.enter_context(open_input_file(path))
    if is_array_file(file):
        return read_array_dataset(list_arrays(file, name), name)
    return read_published_file(file, Path(name))


def _read_version_1_split(read_split: Callable[[], Split]) -> Split:
    split = read_split()
    if not isinstance(split.images, list):
        return split
    return replace(split, images=list(map(Version1ImagePath, split.images)))
