"""The container-independent form of a checkpoint, and helpers that all readers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, get_dtype
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.data.training_record import TrainingRecord
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_weights import DEFAULT_EPS

#: The `sequence` of every layer in a file that records the complete execution order.
COMPLETE_GRAPH = "*"
# Trained weights hardly compress, so a file that expands far beyond its size holds none.
MAX_EXPANSION_RATIO = 20
EXPANSION_ALLOWANCE_BYTES = 64 << 20


class LayerDescription(NamedTuple):
    """A layer as its file describes it.

    `name` is the layer's class or function. `layer_type` is the operation that densenet computes
    for it, such as "conv" or "max pool", or None if there is none. `settings` has PyTorch's names.
    `sequence` is the key prefix of the outermost container that is known to execute the layer in
    the listed order, or None if unrecorded code calls it.
    """

    path: str
    name: str
    layer_type: str | None
    settings: Mapping[str, Any] = {}
    sequence: str | None = None


@dataclass
class Checkpoint:
    """A file's floating-point tensors by key, and whatever else it records about the model."""

    tensors: dict[str, Array]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    eps: float = DEFAULT_EPS
    is_native_format: bool = False
    #: Whether `tensors` is in the order in which the model declared its modules.
    preserves_key_order: bool = True
    #: The layers of each top-level module, by the prefix of that module's keys.
    descriptions: dict[str, list[LayerDescription]] = field(default_factory=dict)
    training_record: TrainingRecord | None = None


def create_no_densenet_error() -> DenseNetError:
    return DenseNetError(
        "holds no DenseNet.",
        "A DenseNet's checkpoint has its convolutions and BNs, with their running statistics.",
    )


def check_expansion_ratio(expanded_bytes: int, file_bytes: int) -> None:
    """Refuse a file of `file_bytes` before `expanded_bytes` are allocated for its contents."""
    if expanded_bytes > max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO * file_bytes):
        raise DenseNetError(
            f"expands to {expanded_bytes:,} bytes of weights, which exceeds the limit of "
            f"{MAX_EXPANSION_RATIO} times its size of {file_bytes:,} bytes.",
            "It may be corrupt: save it again, without compression.",
        )


def decode_floats(data: bytes, dtype_name: str, *, is_big_endian: bool = False) -> Array:
    """Return `data` as a flat array of `dtype_name`. bfloat16 is widened to float32."""
    values = np.frombuffer(data, get_dtype(dtype_name))
    if is_big_endian:
        values = values.byteswap()
    return values.astype(np.float32) if dtype_name == "bfloat16" else values
