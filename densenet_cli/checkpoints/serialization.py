"""Read and write safetensors files, and densenet's own model format on top of them."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from densenet_cli.checkpoints.checkpoint import Checkpoint
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.common.arrays import Array, get_dtype
from densenet_cli.data.preprocessing import (
    Preprocessing,
    deserialize_preprocessing,
    serialize_preprocessing,
)
from densenet_cli.data.training_record import (
    TrainingRecord,
    deserialize_training_record,
    serialize_training_record,
)
from densenet_cli.errors import DenseNetError, check_format_version
from densenet_cli.io.streams import File, PathLike, open_output_file
from densenet_cli.model.network_weights import Network

MODEL_FORMAT_VERSION = 2
#: All metadata is JSON under this one key, because safetensors writes keys in no fixed order.
METADATA_KEY = "densenet"
_TRAINING_RECORD_KEY = "training_data"
_NUMPY_FLOAT_DTYPES = ("F64", "F32", "F16")

Metadata = dict[str, Any]


def _open_safetensors(file: File) -> Any:
    # The library maps a file by its path, which the temporary copy of a pipe lacks.
    path = f"/dev/fd/{file.fileno()}" if os.name == "posix" else file.name
    return safetensors.safe_open(path, "numpy")


def _parse_metadata(reader: Any) -> Metadata:
    return dict(json.loads((reader.metadata() or {}).get(METADATA_KEY, "{}")))


def read_tensors(file: File) -> tuple[dict[str, Array], Metadata]:
    """Return the floating-point tensors of `file` and densenet's metadata, which may be empty."""
    tensors = {}
    with _open_safetensors(file) as reader:
        for key in reader.keys():  # noqa: SIM118
            dtype_name = reader.get_slice(key).get_dtype()
            if dtype_name == "BF16":
                get_dtype("bfloat16")  # Registers the dtype with NumPy, where the library looks.
                tensors[key] = reader.get_tensor(key).astype(np.float32)
            elif dtype_name in _NUMPY_FLOAT_DTYPES:
                tensors[key] = reader.get_tensor(key)
            elif key.endswith(".weight"):
                raise DenseNetError(f"{key} is stored as {dtype_name}, but weights must be floats.")
        return tensors, _parse_metadata(reader)


def read_metadata(file: File) -> Metadata:
    """Return densenet's metadata from a safetensors file without reading its tensors."""
    with _open_safetensors(file) as reader:
        return _parse_metadata(reader)


def _serialize_tensors(tensors: Mapping[str, Array], metadata: Metadata) -> bytes:
    # safetensors would write a non-contiguous array in memory order, not in index order.
    contiguous_tensors = {key: np.ascontiguousarray(array) for key, array in tensors.items()}
    return safetensors.numpy.save(contiguous_tensors, {METADATA_KEY: json.dumps(metadata)})


def write_tensors(path: PathLike, tensors: Mapping[str, Array], metadata: Metadata) -> None:
    with open_output_file(path, durable=True) as file:
        file.write(_serialize_tensors(tensors, metadata))


def build_model_metadata(
    network: Network, preprocessing: Preprocessing, training_record: TrainingRecord | None = None
) -> Metadata:
    metadata = {
        "format_version": MODEL_FORMAT_VERSION,
        "eps": network.eps,
        **serialize_preprocessing(preprocessing),
    }
    if training_record is not None:
        metadata[_TRAINING_RECORD_KEY] = serialize_training_record(training_record)
    return metadata


def build_checkpoint(tensors: dict[str, Array], metadata: Metadata) -> Checkpoint:
    """Interpret the result of `read_tensors`. Without `metadata`, another program wrote it."""
    if not metadata:
        return Checkpoint(tensors, preserves_key_order=False)
    check_format_version(metadata["format_version"], MODEL_FORMAT_VERSION)
    record_fields = metadata.get(_TRAINING_RECORD_KEY)
    return Checkpoint(
        tensors,
        preprocessing=deserialize_preprocessing(metadata),
        eps=float(metadata["eps"]),
        is_native_format=True,
        training_record=deserialize_training_record(record_fields) if record_fields else None,
    )


def serialize_model(
    network: Network, preprocessing: Preprocessing, training_record: TrainingRecord | None = None
) -> bytes:
    """Return the bytes that `write_model` writes."""
    metadata = build_model_metadata(network, preprocessing, training_record)
    return _serialize_tensors(build_state_dict(network), metadata)


def write_model(
    path: PathLike,
    network: Network,
    preprocessing: Preprocessing,
    training_record: TrainingRecord | None = None,
) -> None:
    metadata = build_model_metadata(network, preprocessing, training_record)
    write_tensors(path, build_state_dict(network), metadata)
