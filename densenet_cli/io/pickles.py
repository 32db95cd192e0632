"""Read pickles without executing them.

Every class or function that a pickle names is replaced by a subclass of `PickledObject`, which only
records its arguments and state. The functions below rebuild arrays and dicts from those records.
"""

import pickle
from typing import Any, ClassVar

import numpy as np

from densenet_cli.common.arrays import Array, DType
from densenet_cli.errors import DenseNetError
from densenet_cli.io.streams import File

# Chained attribute lookups would otherwise make the names' total length quadratic in the file size.
_MAX_OWNER_NAME_LENGTH = 200


class PickledObject:
    """An inert record of a call or an instantiation that a pickle requested.

    `qualified_name` names the callable and `args` holds its arguments. `state` is what the pickle
    passed to `__setstate__`, and `entries` holds the items that it assigned or appended.
    """

    qualified_name: ClassVar[str]
    args: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "PickledObject":
        instance = super().__new__(cls)
        instance.args = args
        instance.entries = {}
        return instance

    def __call__(self, *args: Any) -> "PickledObject":
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append

    @property
    def name(self) -> str:
        """The callable's name without its module."""
        return self.qualified_name.rpartition(".")[2]


def _create_inert_class(owner: Any, name: str) -> type[PickledObject]:
    """Return the stand-in for attribute `name` of `owner`, a module name or a pickled object."""
    if isinstance(owner, str):
        owner_name = owner
    else:
        owner_name = getattr(owner, "qualified_name", type(owner).__name__)
    qualified_name = f"{owner_name[-_MAX_OWNER_NAME_LENGTH:]}.{name}"
    return type("PickledObject", (PickledObject,), {"qualified_name": qualified_name})


# The C unpickler would allocate and fill a memo table as large as any index that a file claims.
class _InertUnpickler(pickle._Unpickler):
    storage_references: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name == "getattr":
            # Protocols before 4 refer to a nested class or a method through getattr.
            return _create_inert_class
        return _create_inert_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        """Resolve PyTorch's reference to a tensor storage or to the class of a pickled module."""
        if reference[0] == "module":
            return reference[1]
        self.storage_references.append(reference)
        return reference


def read_pickle(file: File, storage_references: list[Any] | None = None) -> Any:
    """Read one pickle. PyTorch's references to tensor data are appended to `storage_references`."""
    unpickler = _InertUnpickler(file, encoding="latin1")
    unpickler.storage_references = [] if storage_references is None else storage_references
    return unpickler.load()


def _rebuild_bytes(data: Any) -> bytes:
    """Return a pickled byte string, which Python 2 and protocol 2 store as Latin-1 text."""
    if isinstance(data, PickledObject):
        data = data.args[0] if data.args else b""
    return data.encode("latin1") if isinstance(data, str) else memoryview(data).tobytes()


def _rebuild_dtype(pickled_dtype: PickledObject) -> DType:
    return np.dtype(str(pickled_dtype.args[0])).newbyteorder(pickled_dtype.state[1])


def decode_latin1(data: Any) -> str:
    """Return a pickled string or byte string as text."""
    return _rebuild_bytes(data).decode("latin1")


def _is_numpy_call(value: Any, *function_names: str) -> bool:
    return (
        isinstance(value, PickledObject)
        and value.qualified_name.startswith("numpy")
        and value.name in function_names
    )


def is_pickled_array(value: Any) -> bool:
    return _is_numpy_call(value, "_reconstruct", "_frombuffer")


def rebuild_array(value: Any) -> Array | list[Any]:
    """Return a pickled ndarray or, for an array of objects or strings, the list of its items."""
    if _is_numpy_call(value, "_reconstruct"):
        shape, pickled_dtype, is_fortran_order, data = value.state[-4:]
    elif _is_numpy_call(value, "_frombuffer"):
        data, pickled_dtype, shape, order = value.args[:4]
        is_fortran_order = order == "F"
    else:
        is_inert = isinstance(value, PickledObject)
        type_name = value.qualified_name if is_inert else f"a {type(value).__name__}"
        raise DenseNetError(
            f"its pickle holds {type_name}, and only arrays are read. Nothing was run.",
            "Save the arrays with np.savez(file, *arrays).",
        )
    if isinstance(data, list):
        # Object arrays and StringDType arrays pickle their items instead of their bytes.
        return data
    values = np.frombuffer(_rebuild_bytes(data), _rebuild_dtype(pickled_dtype))
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def convert_to_builtin(value: Any) -> Any:
    """Convert a pickled OrderedDict, NumPy array or NumPy scalar to a dict, list or scalar.

    Any other value is returned unchanged.
    """
    if isinstance(value, PickledObject) and value.name == "OrderedDict":
        return dict(value.args[0]) if value.args else value.entries
    if _is_numpy_call(value, "scalar"):
        pickled_dtype, pickled_data = value.args
        data = _rebuild_bytes(pickled_data)
        return np.frombuffer(data, _rebuild_dtype(pickled_dtype))[0].item() if data else ""
    if is_pickled_array(value):
        items = rebuild_array(value)
        return items if isinstance(items, list) else items.tolist()
    return value
