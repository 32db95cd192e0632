"""Hex files with Verilog's comments and addresses."""

import io

import numpy as np
import pytest

from densenet_cli.errors import DenseNetError
from densenet_cli.io.raw import convert_hex_to_raw, is_hex


def decode_hex(text):
    raw_file = io.BytesIO()
    convert_hex_to_raw(io.BytesIO(text.encode()), raw_file, np.dtype(np.int8))
    return list(raw_file.getvalue())


@pytest.mark.parametrize(
    "text",
    [
        "/* dump */ 01 02 03",
        "01/**/02/*/ 07 */03",
        "/* first line\r\n @7 04 // x\r\n*/ 01 @1 02 03 /** last **/",
        "01 // not /* a block comment\n02 03",
        "01 /* not // a line comment */ 02 03 // größe",
        "01 /*" + "04 05\n" * 100_000 + "*/ 02 03",
    ],
    ids=range(6),
)
def test_comments_are_ignored(text):
    assert is_hex(io.BytesIO(text.encode()))
    assert decode_hex(text) == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("01 /* 02\n03", r"ends inside a /\* comment"),
        ("01 */ 02", r"value 1 is '\*/'"),
        ("01 @2 02", "address '2' after 1 values"),
        ("01 @", "address '' after 1 values"),
    ],
)
def test_malformed_text_is_refused(text, expected_message):
    with pytest.raises(DenseNetError, match=expected_message):
        decode_hex(text)


def test_binary_data_that_starts_like_a_comment_is_not_hex():
    assert not is_hex(io.BytesIO(b"/*" + bytes(range(256))))
