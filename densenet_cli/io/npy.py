"""Read and write NumPy's .npy and .npz files in chunks, without executing pickles."""

import io
import math
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from densenet_cli.common.arrays import Array, DType, get_dtype
from densenet_cli.common.shapes import MAX_LAYERS
from densenet_cli.errors import (
    DenseNetError,
    add_error_context,
    format_list,
    translate_parse_errors,
)
from densenet_cli.io.pickles import (
    PickledObject,
    convert_to_builtin,
    is_pickled_array,
    read_pickle,
    rebuild_array,
)
from densenet_cli.io.streams import (
    File,
    PathLike,
    get_display_name,
    open_input_file,
    read_signature,
)

MAX_HEADER_BYTES = 10_000
MAX_TEXT_CHARACTERS = 1 << 26
# Keys are counted up to their first dot, which the arrays of one layer share. The margin is for
# settings and notes.
MAX_KEY_PREFIXES = MAX_LAYERS + 100
MAX_ARRAYS_PER_LAYER = 10
ZIP_MAGIC = b"PK"
_WRITE_CHUNK_VALUES = 1 << 20
_ZIP_SYSTEM_UNIX = 3

Shape = tuple[int, ...]
_MemberOpener = Callable[[], AbstractContextManager[File]]


@dataclass(frozen=True)
class LazyArray:
    """The array `key` of the file `path`, whose values are read only on demand.

    `iter_values(count)` yields the values flat and in C order, in chunks of `count` values. An
    array from `map_chunks` rounds the chunks to whole samples.
    """

    path: str
    key: str
    shape: Shape
    dtype: DType
    iter_values: Callable[[int], Iterator[Array]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Array:
        # Exhausting the iterator makes a ZIP member verify its CRC.
        chunks = list(self.iter_values(max(self.size, 1)))
        return chunks[0].reshape(self.shape) if chunks else np.empty(self.shape, self.dtype)

    def iter_chunks(self, sample_count: int) -> Iterator[Array]:
        """Yield `sample_count` entries of the first axis at a time."""
        for values in self.iter_values(max(1, sample_count * math.prod(self.shape[1:]))):
            yield values.reshape(-1, *self.shape[1:])


def wrap_array(path: str, key: str, array: Array) -> LazyArray:
    """Give an in-memory `array` the interface of an array in a file."""
    return LazyArray(path, key, array.shape, array.dtype, partial(_split_values, array))


def _split_values(array: Array, value_count: int) -> Iterator[Array]:
    values = array.reshape(-1)
    return (values[start : start + value_count] for start in range(0, values.size, value_count))


def map_chunks(source: LazyArray, shape: Shape, transform: Callable[[Array], Array]) -> LazyArray:
    """Return an array of `shape` whose samples are `transform` of the samples of `source`."""

    def iter_values(value_count: int) -> Iterator[Array]:
        sample_count = max(1, value_count // max(1, math.prod(shape[1:])))
        return (transform(chunk).reshape(-1) for chunk in source.iter_chunks(sample_count))

    return replace(source, shape=shape, iter_values=iter_values)


def describe_arrays(arrays: Mapping[str, LazyArray]) -> str:
    """List the keys and shapes of `arrays` for an error message."""
    return format_list(f"{key} {array.shape}" for key, array in arrays.items()) or "nothing"


def is_array_file(file: File) -> bool:
    """Return whether `file` is an .npy file or a ZIP archive with .npy members."""
    signature = read_signature(file)
    if not signature.startswith(ZIP_MAGIC):
        return signature.startswith(npy_format.MAGIC_PREFIX)
    with translate_parse_errors("zip archive"):
        return any(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())


@contextmanager
def open_arrays(path: PathLike) -> Iterator[dict[str, LazyArray]]:
    """Yield the arrays of `path` by key. They are readable until the `with` block ends."""
    with open_input_file(path) as file:
        yield list_arrays(file, get_display_name(path))


def list_arrays(file: File, path: str) -> dict[str, LazyArray]:
    """Return the arrays of `file` by key. The format is detected from the content."""
    with add_error_context(path), translate_parse_errors("NumPy file"):
        signature = read_signature(file)
        if signature.startswith(npy_format.MAGIC_PREFIX):
            byte_count = file.seek(0, io.SEEK_END)
            members = _parse_member(path, "array", lambda: nullcontext(file), byte_count)
        elif signature.startswith(ZIP_MAGIC):
            members = _parse_archive(path, zipfile.ZipFile(file))
        else:
            raise DenseNetError(
                "is not a .npy or .npz file.", "Save arrays with np.save or np.savez."
            )
        arrays: dict[str, LazyArray] = {}
        for array in members:
            if array.key in arrays:
                raise DenseNetError(
                    f"contains two arrays named {array.key}.", "Save it again with unique keys."
                )
            arrays[array.key] = array
        return arrays


def _parse_archive(path: str, archive: zipfile.ZipFile) -> Iterator[LazyArray]:
    members = [
        info
        for info in archive.infolist()
        if not info.is_dir() and not info.filename.startswith("__MACOSX/")
    ]
    prefix_count = len({info.filename.partition(".")[0] for info in members})
    if len(members) > MAX_ARRAYS_PER_LAYER * MAX_KEY_PREFIXES or prefix_count > MAX_KEY_PREFIXES:
        raise DenseNetError(
            f"contains {len(members):,} arrays, which exceeds the limit of {MAX_LAYERS:,} layers."
        )
    for info in members:
        key = info.filename.removesuffix(".npy")
        yield from _parse_member(path, key, partial(archive.open, info), info.file_size)


def _read_header(file: File, key: str) -> tuple[Shape, bool, DType]:
    """Return the shape, whether the order is Fortran's, and the dtype of the .npy data `file`."""
    file.seek(0)
    if file.read(len(npy_format.MAGIC_PREFIX)) != npy_format.MAGIC_PREFIX:
        raise DenseNetError(f"its member {key} is not a NumPy array.", "Save arrays with np.savez.")
    is_version_1 = file.read(2)[0] == 1
    length_field = file.read(2 if is_version_1 else 4)
    header_length = int.from_bytes(length_field, "little")
    if header_length > MAX_HEADER_BYTES:
        raise DenseNetError(
            f"{key} has a header of {header_length:,} bytes, which exceeds the limit of "
            f"{MAX_HEADER_BYTES:,}."
        )
    header = io.BytesIO(length_field + file.read(header_length))
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of valid Python 2 headers.
        if is_version_1:
            return npy_format.read_array_header_1_0(header)
        return npy_format.read_array_header_2_0(header)


def _convert_dict_values(note: Any) -> Any:
    """Convert the pickled NumPy scalars in `note`, if it is a dict."""
    if not isinstance(note, dict):
        return note
    return {name: convert_to_builtin(value) for name, value in note.items()}


def _convert_object_array(
    path: str, key: str, shape: Shape, items: list[Any]
) -> Iterator[LazyArray]:
    """Convert the unpickled `items` of an object array.

    Numbers or strings give one typed array. Arrays give one result each, named `key[index]`.
    Anything else is a note, and gives an object array of inert values.
    """
    values: list[Any] = [
        None if is_pickled_array(item) else convert_to_builtin(item) for item in items
    ]
    value_types = set(map(type, values))
    is_text = value_types in ({str}, {bytes})
    if is_text and len(values) * max(map(len, values)) > MAX_TEXT_CHARACTERS:
        raise DenseNetError(
            f"{key} contains text that exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters."
        )
    if is_text or (items and value_types <= {int, float, bool}):
        yield wrap_array(path, key, np.array(values).reshape(shape))
        return
    contains_arrays = any(
        is_pickled_array(element)
        for item in items
        for element in (item.values() if isinstance(item, dict) else [item])
    )
    contains_objects = any(isinstance(value, PickledObject | list) for value in values)
    if contains_arrays or (shape and contains_objects):
        for index, item in enumerate(items):
            yield wrap_array(path, f"{key}[{index}]", np.asarray(rebuild_array(item)))
    else:
        notes = np.fromiter(map(_convert_dict_values, values), object)
        yield wrap_array(path, key, notes.reshape(shape))


def _check_data_size(key: str, shape: Shape, dtype: DType, actual_bytes: int) -> None:
    expected_bytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or expected_bytes != actual_bytes:
        raise DenseNetError(
            f"the header of {key} declares {shape} of {dtype}, which is {expected_bytes:,} bytes, "
            f"but {actual_bytes:,} bytes follow it.",
            "The file is truncated: copy or save it again."
            if expected_bytes > actual_bytes
            else "Save only one array in a .npy file.",
        )


def _parse_member(
    path: str, key: str, open_member: _MemberOpener, byte_count: int
) -> Iterator[LazyArray]:
    """Yield the array in `byte_count` bytes of .npy data, or the arrays in a ragged one."""
    with open_member() as file:
        shape, is_fortran_order, dtype = _read_header(file, key)
        if dtype.hasobject:
            items = list(rebuild_array(read_pickle(file)))
            yield from _convert_object_array(path, key, shape, items)
            return
        data_offset = file.tell()
    if dtype == np.dtype("V2"):  # np.save records bfloat16 as two opaque bytes.
        dtype = get_dtype("bfloat16")
    _check_data_size(key, shape, dtype, byte_count - data_offset)
    size = math.prod(shape)

    def iter_stored_values(value_count: int) -> Iterator[Array]:
        with add_error_context(path), translate_parse_errors("NumPy file"), open_member() as source:
            source.seek(0)
            source.read(data_offset)  # Seeking past the header would disable ZIP's CRC check.
            for start in range(0, size, value_count):
                chunk_size = min(value_count, size - start)
                yield np.frombuffer(source.read(chunk_size * dtype.itemsize), dtype, chunk_size)

    def iter_transposed_values(value_count: int) -> Iterator[Array]:
        for values in iter_stored_values(max(size, 1)):
            yield from _split_values(values.reshape(shape, order="F"), value_count)

    iter_values = iter_transposed_values if is_fortran_order else iter_stored_values
    yield LazyArray(path, key, shape, dtype, iter_values)


def encode_npy_header(shape: Shape, dtype: DType) -> bytes:
    """Return the .npy header for a little-endian array in C order."""
    header = io.BytesIO()
    fields = {"descr": dtype.newbyteorder("<").str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def encode_array_data(array: Array) -> memoryview:
    """Return the values of `array` as little-endian bytes in C order."""
    dtype = array.dtype if array.dtype.kind == "V" else array.dtype.newbyteorder("<")
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def write_npy(file: File, array: Array) -> None:
    """Write `array` as .npy data. Unlike `np.save`, this works on a pipe."""
    file.writelines([encode_npy_header(array.shape, array.dtype), encode_array_data(array)])


def write_npz(file: File, arrays: Iterable[LazyArray]) -> None:
    """Write an .npz archive whose bytes depend only on `arrays`, not on the date or the system."""
    with zipfile.ZipFile(file, "w") as archive:
        for array in arrays:
            info = zipfile.ZipInfo(f"{array.key}.npy")
            info.create_system = _ZIP_SYSTEM_UNIX
            info.file_size = array.size * array.dtype.itemsize  # This selects ZIP64 if needed.
            with archive.open(info, "w") as member:
                member.write(encode_npy_header(array.shape, array.dtype))
                for values in array.iter_values(_WRITE_CHUNK_VALUES):
                    member.write(encode_array_data(values))
