"""The README's CI script passes the C sample, and diagnoses a bug that is injected into it."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, run_shell
from tests.test_docs import extract_code_blocks

CHANNEL_LOOP_CONDITION = "c < channels;"


def run_ci_script(dtype, loop_condition):
    source = (ROOT / "samples/dense_block.c").read_text()
    Path("samples").mkdir()
    Path("samples/dense_block.c").write_text(source.replace(CHANNEL_LOOP_CONDITION, loop_condition))
    code_blocks = extract_code_blocks(ROOT / "README.md", "sh")
    (script,) = (code_block for code_block in code_blocks if "./my_block" in code_block)
    script = script.replace("generate", f"generate --dtype {dtype}")
    return run_shell("set -e\n" + script.replace("cc ", "cc -std=c99 -Wall -Wextra -Werror "))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_sample_matches(densenet, dtype):
    result = run_ci_script(dtype, CHANNEL_LOOP_CONDITION)
    assert result.returncode == 0 and b"Match" in result.stdout, result


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_skipped_channel_remainder_is_diagnosed(densenet, dtype):
    result = run_ci_script(dtype, "c < channels / 8 * 8;")
    assert result.returncode == 1, result
    block = json.loads(Path("golden/manifest.json").read_text())["block"]
    first_unaligned_layer = 0 if block["c0"] % 8 else 1
    report = densenet.json("compare out.bin golden", code=1)
    assert report["first_bad_layer"] == first_unaligned_layer
    assert report["mistake"] == "ignored_inputs"
