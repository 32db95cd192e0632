"""Headerless array files: little-endian bytes, and hex text for Verilog's $readmemh."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from string import hexdigits

import numpy as np

from densenet_cli.common.arrays import Array, DType, split_range
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray, Shape, encode_array_data
from densenet_cli.io.streams import File

CHUNK_VALUE_COUNT = 1 << 18
_TEXT_CHUNK_BYTES = 1 << 18
_DETECTION_BYTES = 4096
# The group matches only for a block comment that the text does not close.
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/|(/\*).*", re.DOTALL)
# A final slash may start a comment that lies beyond the text.
_HEX_TEXT = re.compile(rb"[\s\da-fxz_@]*/?", re.IGNORECASE)
_UNDEFINED_WORD = re.compile(rb"(?!0x)[\da-f]*[xz][\da-fxz]*", re.IGNORECASE)


def iter_value_chunks(arrays: Iterable[LazyArray]) -> Iterator[Array]:
    """Yield the values of all `arrays` in order, in flat chunks."""
    return (values for array in arrays for values in array.iter_values(CHUNK_VALUE_COUNT))


def _swap_byte_order(data: bytes | memoryview, word_bytes: int) -> bytes:
    return np.frombuffer(data, f"u{word_bytes}").byteswap().tobytes()


def write_raw(file: File, arrays: Iterable[LazyArray]) -> None:
    file.writelines(map(encode_array_data, iter_value_chunks(arrays)))


def write_hex(file: File, arrays: Iterable[LazyArray]) -> None:
    """Write the bits of each value as one line of hex digits."""
    for values in iter_value_chunks(arrays):
        big_endian_data = _swap_byte_order(encode_array_data(values), values.itemsize)
        file.write((big_endian_data.hex("\n", values.itemsize) + "\n").encode())


def _strip_comments(text: bytes) -> tuple[bytes, bool]:
    """Return `text` with a space for each comment, and whether it ends inside a block comment."""
    parts = _COMMENT.split(text)  # Text alternates with the value of the pattern's group.
    return b" ".join(parts[::2]), any(parts[1::2])


def is_hex(file: File) -> bool:
    """Return whether `file` starts with hex text."""
    file.seek(0)
    text = file.read(_DETECTION_BYTES)
    return b"\0" not in text and _HEX_TEXT.fullmatch(_strip_comments(text)[0]) is not None


def _iter_uncommented_text(file: File) -> Iterator[bytes]:
    """Yield the text of `file` without its comments, in chunks that end at line ends."""
    file.seek(0)
    is_in_comment = False
    while text := file.read(_TEXT_CHUNK_BYTES) + file.readline():
        text, is_in_comment = _strip_comments(b"/*" + text if is_in_comment else text)
        yield text
    if is_in_comment:
        raise DenseNetError(
            "ends inside a /* comment.", "Close the comment, or check that the file is complete."
        )


def _check_address(address: bytes, value_index: int) -> None:
    if not re.fullmatch(rb"0*%x" % value_index, address, re.IGNORECASE):
        raise DenseNetError(
            f"jumps to the address {ascii(address[:20])[1:]} after {value_index:,} values, but "
            f"the next address is '{value_index:x}'.",
            "Write every value, in order.",
        )


def _decode_words(words: list[bytes], dtype: DType, first_index: int) -> bytes:
    """Return the little-endian bytes of hex `words`, the first of which is value `first_index`."""
    digit_count = 2 * dtype.itemsize
    digits = b"".join(map(bytes.rjust, words, repeat(digit_count), repeat(b"0")))
    if len(digits) == digit_count * len(words) and not digits.translate(None, hexdigits.encode()):
        return _swap_byte_order(bytes.fromhex(digits.decode()), dtype.itemsize)
    valid_word = re.compile(rb"[\da-fA-F]{1,%d}" % digit_count)
    index, word = next(
        (index, word)
        for index, word in enumerate(words, first_index)
        if not valid_word.fullmatch(word)
    )
    raise DenseNetError(
        f"value {index:,} is {ascii(word[:20])[1:]}, but {dtype} has {digit_count} hex digits.",
        "The simulation never set this value."
        if _UNDEFINED_WORD.fullmatch(word)
        else "Write only the bits of each value, without a prefix or a sign.",
    )


def convert_hex_to_raw(source: File, target: File, dtype: DType) -> None:
    """Write the hex values of `source` to `target` as little-endian `dtype`.

    Comments and underscores are ignored. An `@` address must equal the next value's index.
    """
    value_count = 0
    for text in _iter_uncommented_text(source):
        for section_index, section in enumerate(text.replace(b"_", b"").split(b"@")):
            words = section.split()
            if section_index > 0:
                _check_address(words.pop(0) if words else b"", value_count)
            target.write(_decode_words(words, dtype, value_count))
            value_count += len(words)


def wrap_raw_file(file: File, path: str, shape: Shape, dtype: DType) -> LazyArray:
    """Return `file`, which contains exactly the values of `shape` and `dtype`, as an array."""

    def iter_values(value_count: int) -> Iterator[Array]:
        file.seek(0)
        for index_range in split_range(math.prod(shape), value_count):
            chunk_size = len(index_range)
            yield np.frombuffer(file.read(chunk_size * dtype.itemsize), dtype, chunk_size)

    return LazyArray(path, "array", shape, dtype, iter_values)
