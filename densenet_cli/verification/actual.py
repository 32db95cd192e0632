"""Open the output under test, which may have no header, and explain an unexpected size."""

import io
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import DType
from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import FeatureBatch, to_nhwc_shape
from densenet_cli.data.block_files.outputs import select_output_array
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import LazyArray, Shape, list_arrays
from densenet_cli.io.raw import convert_hex_to_raw, is_hex, wrap_raw_file
from densenet_cli.io.streams import (
    File,
    PathLike,
    create_temporary_file,
    get_display_name,
    open_input_file,
    read_signature,
)
from densenet_cli.model.block_shape import BlockShape

# The signatures of an .npy file, a ZIP archive and an empty ZIP archive.
_NUMPY_SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK\x03\x04", b"PK\x05\x06")


class OutputSelection(NamedTuple):
    """The part of a block's output that the actual file holds, according to the user."""

    layer_count: int | None = None  # The input and this many layers.
    layer_index: int | None = None  # Only this layer's new channels.
    layout: Layout | None = None  # None selects the layout of the expected output.

    def get_channels(self, shape: BlockShape | None) -> slice | None:
        """Return the selected channels of the block's output, or None for all of them."""
        if self.layer_count is not None and self.layer_index is not None:
            raise DenseNetError(
                f"--layers {self.layer_count} and --layer {self.layer_index} exclude each other."
            )
        if self.layer_index is not None:
            flag, last_layer = f"--layer {self.layer_index}", self.layer_index
        elif self.layer_count is not None:
            flag, last_layer = f"--layers {self.layer_count}", self.layer_count - 1
        else:
            return None
        if shape is None:
            raise DenseNetError(
                f"{flag} requires the block's shape, which is unknown.",
                "Pass a golden directory, --kernels, or --c0 with --k.",
            )
        if last_layer >= shape.layer_count:
            raise DenseNetError(
                f"{flag} is out of range: the block has only {shape.layer_count} layers, "
                "counted from 0."
            )
        channels = shape.get_output_slice(last_layer)
        return slice(0, channels.stop) if self.layer_index is None else channels


class OutputSpec(NamedTuple):
    """What the actual file is expected to hold. `shape` is in the order of `layout`."""

    shape: Shape
    dtype: DType
    layout: Layout
    block_shape: BlockShape | None
    #: Whether hints may name --layer and --layout, with which `compare` reads the actual file.
    has_selection_flags: bool = True

    def accepts_shape(self, shape: Shape) -> bool:
        """Return whether `shape` is the expected one. A batch of one may omit its first axis."""
        return _add_batch_axis(shape) == _add_batch_axis(self.shape)

    def _explain_channel_count(self, channel_count: float) -> Iterator[str]:
        block = self.block_shape
        if block is None:
            return
        layer_count = (channel_count - block.c0) / block.k
        if layer_count.is_integer() and 0 <= layer_count <= block.layer_count:
            yield (
                f"the file has only {layer_count:.0f} of the {block.layer_count} layers: "
                f"add --layers {layer_count:.0f}"
            )
        if channel_count == block.k:
            remedy = ": add --layer with that layer's number" if self.has_selection_flags else ""
            yield f"the file has one layer's new channels{remedy}"
        elif channel_count == block.out_channels - block.c0:
            yield f"the file lacks the input's {block.c0} channels, which come first"

    def explain_shape(self, actual_shape: Shape) -> str | None:
        """Return a hint at why an array has `actual_shape`, if there is a likely reason."""
        expected = to_nhwc_shape(self.shape, self.layout)
        reasons: list[str] = []
        layouts: tuple[Layout, ...] = ("nhwc", "nchw") if len(actual_shape) in (3, 4) else ()
        for layout in layouts:
            actual = to_nhwc_shape(actual_shape, layout)
            batch_size, height, width, channel_count = actual
            if actual == expected:
                remedy = "transpose it"
                if self.has_selection_flags:
                    remedy += f", or name the golden directory and add --layout {layout}"
                reasons.append(f"the file's layout is {layout.upper()}: {remedy}")
            elif layout != self.layout:
                continue
            elif (batch_size, width, height, channel_count) == expected:
                reasons.append("the file's rows and columns are swapped")
            elif actual[:3] == expected[:3]:
                reasons += self._explain_channel_count(channel_count)
            elif actual[1:] == expected[1:]:
                reasons.append(f"the file's batch size is {batch_size}, not {expected[0]}")
        return _format_hint(reasons) if reasons else None

    def explain_byte_count(self, byte_count: int, *, is_dtype_known: bool) -> str:
        """Return a hint at why a file without a header has `byte_count` bytes."""
        batch_size, height, width, channel_count = to_nhwc_shape(self.shape, self.layout)
        value_count = byte_count / self.dtype.itemsize
        expected_count = math.prod(self.shape)
        reasons = [
            f"the file's values have {8 * item_size} bits"
            for item_size in (1, 2, 4, 8)
            if not is_dtype_known and item_size * expected_count == byte_count
        ]
        reasons += self._explain_channel_count(value_count / max(1, batch_size * height * width))
        sample_count = value_count / max(1, height * width * channel_count)
        if sample_count.is_integer():
            reasons.append(f"the file's batch size is {sample_count:.0f}, not {batch_size}")
        if reasons:
            return _format_hint(reasons)
        if value_count < expected_count:
            return _format_hint(["the file is truncated, as when it is not closed"])
        return _format_hint(["the file has a header or padding"])


def _add_batch_axis(shape: Shape) -> Shape:
    return (1, *shape) if len(shape) == 3 else shape


def _format_hint(reasons: list[str]) -> str:
    return f"It seems that {'. Or '.join(reasons)}."


def _open_headerless_array(file: File, name: str, spec: OutputSpec, stack: ExitStack) -> LazyArray:
    """Interpret `file` as the raw little-endian or hexadecimal values of `spec`."""
    value_count = math.prod(spec.shape)
    dtype = spec.dtype if spec.dtype.kind == "V" else spec.dtype.newbyteorder("<")
    expected_bytes = value_count * dtype.itemsize
    has_raw_size = file.seek(0, io.SEEK_END) == expected_bytes
    is_hex_file = name.endswith(".hex") or (not has_raw_size and is_hex(file))
    if is_hex_file:
        raw_file = stack.enter_context(create_temporary_file())
        convert_hex_to_raw(file, raw_file, dtype)
        file = raw_file
    byte_count = file.seek(0, io.SEEK_END)
    if byte_count == expected_bytes:
        return wrap_raw_file(file, name, spec.shape, dtype)
    if is_hex_file:
        message = (
            f"has {byte_count // dtype.itemsize:,} hex values, "
            f"but the shape {spec.shape} has {value_count:,}."
        )
    else:
        message = (
            f"is not an .npy or .npz file. It has {byte_count:,} bytes, "
            f"but raw {dtype.name} of shape {spec.shape} has {expected_bytes:,}."
        )
    raise DenseNetError(message, spec.explain_byte_count(byte_count, is_dtype_known=is_hex_file))


@contextmanager
def open_actual(path: PathLike, key: str | None, spec: OutputSpec) -> Iterator[FeatureBatch]:
    """Open a NumPy file, which may have any shape, or a raw or hex file that fits `spec`."""
    name = get_display_name(path)
    with open_input_file(path) as file, ExitStack() as stack:
        with add_error_context(name):
            if read_signature(file).startswith(_NUMPY_SIGNATURES):
                array = select_output_array(list_arrays(file, name), key)
            else:
                array = _open_headerless_array(file, name, spec, stack)
            batch = FeatureBatch(array, spec.layout)
        yield batch
