"""Read PyTorch's ZIP container and its legacy sequence of pickles, without PyTorch."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from densenet_cli.checkpoints.checkpoint import Checkpoint, decode_floats
from densenet_cli.checkpoints.readers.pickled_modules import (
    describe_module,
    is_module,
    unwrap_compiled_module,
)
from densenet_cli.checkpoints.readers.torchscript import describe_script, is_script_module
from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError
from densenet_cli.io.pickles import PickledObject, convert_to_builtin, read_pickle
from densenet_cli.io.streams import File

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
#: The dtype of each storage type that can hold weights.
_FLOAT_DTYPE_NAMES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
}
#: The item size of each storage type whose items exceed one byte.
_ITEM_BYTES = {
    **dict.fromkeys(["Half", "BFloat16", "Short"], 2),
    **dict.fromkeys(["Float", "Int"], 4),
    **dict.fromkeys(["Double", "Long", "ComplexFloat"], 8),
    "ComplexDouble": 16,
}
# A module keeps its tensors and children in these attributes, which do not appear in keys.
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
_TENSOR_CONSTRUCTORS = re.compile(
    r"torch\..*(_rebuild_(tensor|parameter)\w*|Tensor|Parameter|Variable)"
)
_TENSOR_WITH_ATTRIBUTES = re.compile(r"torch\..*_rebuild_from_type(_v2)?")


class _TensorReference(NamedTuple):
    """A tensor as a view of a storage. The offset and the strides count items."""

    storage: tuple[Any, ...]
    offset: int
    shape: Any
    strides: tuple[int, ...]


def _parse_tensor(value: Any) -> _TensorReference | None:
    """Recognize a tensor in any form that PyTorch has pickled one."""
    if not isinstance(value, PickledObject):
        return None
    if _TENSOR_WITH_ATTRIBUTES.fullmatch(value.qualified_name):
        inert_constructor, _, arguments, _ = value.args
        return _parse_tensor(inert_constructor(*arguments))
    if not _TENSOR_CONSTRUCTORS.fullmatch(value.qualified_name):
        return None
    arguments = tuple(value.args or value.state)
    if isinstance(arguments[0], PickledObject):
        # A parameter or a variable wraps another tensor.
        return _parse_tensor(arguments[0])
    return _TensorReference(*arguments[:4])


def _iterate_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys, indices or attribute names of `value`, each with its item."""
    value = convert_to_builtin(value) if getattr(value, "name", "") == "OrderedDict" else value
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, PickledObject):
        yield from value.entries.items()
        yield from _iterate_children(value.state)


def _find_tensors_and_modules(
    value: Any, key_prefix: str, visited_ids: set[int]
) -> Iterator[tuple[str, _TensorReference | PickledObject]]:
    """Yield each tensor and each module below `value`, with its key followed by a dot."""
    value = unwrap_compiled_module(value)
    if tensor := _parse_tensor(value):
        yield key_prefix, tensor
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        if is_module(value):
            yield key_prefix, value
        for name, child in _iterate_children(value):
            child_prefix = key_prefix if name in _MODULE_REGISTRIES else f"{key_prefix}{name}."
            yield from _find_tensors_and_modules(child, child_prefix, visited_ids)


def _get_storage_type_name(storage_class: type[PickledObject]) -> str:
    """Return "Float" for torch.FloatStorage, and so on."""
    return storage_class.qualified_name.rpartition(".")[2].removesuffix("Storage")


def _create_view(values: Array, tensor: _TensorReference) -> Array:
    """Return `tensor` as a view of its storage's `values`. np.ndarray checks the bounds."""
    offset = tensor.offset
    if len(tensor.storage) > 5 and tensor.storage[5]:
        # In the legacy container, a storage may itself be a view: (key, offset, size).
        offset += tensor.storage[5][1]
    is_torch_size = isinstance(tensor.shape, PickledObject)
    shape = tensor.shape.args[0] if is_torch_size else tensor.shape
    byte_strides = [stride * values.itemsize for stride in tensor.strides]
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, byte_strides)


def _collect_checkpoint(
    root: Any, read_storage: Callable[[str], bytes], *, is_big_endian: bool = False
) -> Checkpoint:
    @cache
    def decode_storage(storage_key: str, dtype_name: str) -> Array:
        return decode_floats(read_storage(storage_key), dtype_name, is_big_endian=is_big_endian)

    checkpoint = Checkpoint({})
    for key_prefix, item in _find_tensors_and_modules(root, "", set()):
        if isinstance(item, _TensorReference):
            key = key_prefix.removesuffix(".")
            _, storage_class, storage_key, *_ = item.storage
            type_name = _get_storage_type_name(storage_class)
            if type_name in _FLOAT_DTYPE_NAMES:
                values = decode_storage(storage_key, _FLOAT_DTYPE_NAMES[type_name])
                checkpoint.tensors[key] = _create_view(values, item)
            elif key.endswith(".weight"):
                raise DenseNetError(f"{key} is stored as {type_name}, but weights must be floats.")
        elif not key_prefix.startswith(tuple(checkpoint.descriptions)):
            checkpoint.descriptions[key_prefix] = list(describe_module(item, key_prefix, set()))
    return checkpoint


def read_zip_container(archive: zipfile.ZipFile, pickle_name: str) -> Checkpoint:
    """Read what torch.save or torch.jit.save wrote. `pickle_name` is its data.pkl member."""
    directory = pickle_name.removesuffix("data.pkl")
    for member in archive.infolist():
        if not member.CRC:
            # PyTorch can be configured to omit checksums. zipfile skips a missing one.
            del member.CRC
    byte_order_name = f"{directory}byteorder"
    is_big_endian = (
        byte_order_name in archive.namelist() and archive.read(byte_order_name) == b"big"
    )
    root = read_pickle(io.BytesIO(archive.read(pickle_name)))
    checkpoint = _collect_checkpoint(
        root, lambda key: archive.read(f"{directory}data/{key}"), is_big_endian=is_big_endian
    )
    if is_script_module(root):
        checkpoint.descriptions[""] = describe_script(archive, directory, root)
    return checkpoint


def read_legacy_container(file: File) -> Checkpoint:
    """Read the container of PyTorch before 1.6.

    It has five pickles (a magic number, a version, system information, the saved object and its
    storages' keys), followed by each storage's item count and data.
    """
    if read_pickle(file) != _LEGACY_MAGIC_NUMBER:
        raise DenseNetError(
            "is a pickle, but not a PyTorch checkpoint. Nothing was run.",
            "Save it with torch.save.",
        )
    references: list[Any] = []
    _, _, root, storage_keys = (read_pickle(file, references) for _ in range(4))
    item_bytes = {
        key: _ITEM_BYTES.get(_get_storage_type_name(storage_class), 1)
        for _, storage_class, key, *_ in references
    }
    storages = {}
    for key in storage_keys:
        byte_count = int.from_bytes(file.read(8), "little") * item_bytes[key]
        storages[key] = file.read(byte_count)
        if len(storages[key]) < byte_count:
            raise EOFError(f"storage {key} has {len(storages[key]):,} of its {byte_count:,} bytes")
    return _collect_checkpoint(root, storages.__getitem__)
