"""`run` and `compare` verify a golden directory against its manifest."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import NORMALIZATION_FLAGS, ROOT, save_model

GENERATE = "generate --c0 3 --k 2 --layers 3 --size 4 --dtype float16"
RUN = "run g"
RUN_EXPECT = "run g/input.npz g/kernels.npz --dtype float16 --expect g"
COMPARE = "compare out.npy g"


@pytest.fixture(autouse=True)
def golden_directory(densenet):
    densenet.ok(f"{GENERATE} -o g")
    shutil.copy("g/expected.npy", "out.npy")


@pytest.mark.parametrize(
    ("name", "command_line"),
    [
        ("input.npz", RUN),
        ("kernels.npz", RUN),
        ("expected.npy", RUN_EXPECT),
        ("kernels.npz", COMPARE),
        ("expected.npy", COMPARE),
    ],
)
def test_a_file_of_another_output_is_refused(densenet, name, command_line):
    densenet.ok(command_line)
    densenet.ok(f"{GENERATE} --seed 1 -o other")
    shutil.copy(Path("other", name), "g")
    assert f"g/{name}: differs from its SHA-256 checksum" in densenet.error(command_line)


def test_a_truncated_expected_output_does_not_match_itself(densenet):
    densenet.ok("run g --layers 1 -o g/expected.npy")
    assert "g/expected.npy: differs" in densenet.error("compare g/expected.npy g")
    # The individual files are not checked, as the error's hint says.
    densenet.ok("compare g/expected.npy g/expected.npy --kernels g/kernels.npz")


@pytest.mark.parametrize("name", ["input.npz", "stages.npz", "model.safetensors"])
def test_the_files_of_a_network_are_verified(densenet, name):
    save_model("m")
    densenet.ok(f"extract m {NORMALIZATION_FLAGS} --block all -o net")
    shutil.copy("net/stages.npz", "dumps.npz")
    with open(Path("net", name), "ab") as file:
        file.write(b" ")
    assert f"net/{name}: differs" in densenet.error("compare dumps.npz net")


def test_a_git_lfs_pointer_keeps_its_specific_error(densenet):
    Path("g/input.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in densenet.error(RUN)


def replace_fields(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda text: f"<<<<<<< HEAD\n{text}", "not valid JSON"),
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (replace_fields(format="densenet"), "format is 'densenet'"),
        (replace_fields(format_version=2), "Upgrade"),
        (replace_fields(layout="chwn"), "layout is 'chwn'"),
        (replace_fields(dtype=["half"]), "dtype is ['half']"),
        (replace_fields(stages=3), "stages is 3"),
        (replace_fields(files=[]), "sha256"),
        (replace_fields(files={}), "not listed in"),
    ],
)
def test_a_corrupt_manifest_is_an_error(densenet, corrupt, expected_message):
    manifest_path = Path("g/manifest.json")
    manifest_path.write_text(corrupt(manifest_path.read_text()))
    for command_line in (RUN, RUN_EXPECT, COMPARE, f"{GENERATE} --seed 1 -o g"):
        assert "manifest.json" in densenet.error(command_line)
    assert expected_message in densenet.error(RUN)
    densenet.ok(f"{GENERATE} -o g --force")
    densenet.ok(COMPARE)


def test_a_manifest_saved_by_a_windows_editor_is_read(densenet):
    text = Path("g/manifest.json").read_text()
    Path("g/manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert densenet.json(RUN)["dtype"] == "float16"


@pytest.mark.parametrize("name", ["manifest.json", "input.npz", "kernels.npz"])
def test_run_does_not_overwrite_a_file_that_it_read(densenet, name):
    original = Path("g", name).read_bytes()
    assert "is also the input" in densenet.error(f"run g -o g/{name}")
    assert Path("g", name).read_bytes() == original


@pytest.mark.parametrize("manifest_text", [None, '{"name": "another program"}'])
def test_a_directory_without_densenets_manifest(densenet, manifest_text):
    shutil.copytree(ROOT / "samples", "own", ignore=shutil.ignore_patterns("*.json"))
    if manifest_text:
        Path("own/manifest.json").write_text(manifest_text)
    densenet.ok("run own -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.load("own/expected.npy"))
    assert densenet.json("compare own/buggy.npy own", code=1)["mistake"] == "wrong_weights"
    assert "without input.npz" in densenet.error("compare out.npy .")
