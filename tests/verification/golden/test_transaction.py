"""`generate` and `extract` replace a directory as one transaction, and never lose a user's file."""

import errno
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from densenet_cli.model.presets import build_network_shape
from densenet_cli.verification.golden import extract
from tests.support import create_environment, save_model

GENERATE = "generate --c0 3 --k 2 --layers 2 --size 4"
EXTRACT_THREE = "extract three --size 4 --block all"
EXTRACT_TWO = "extract two --size 4 --block all"


@pytest.fixture(autouse=True)
def models(densenet):
    save_model("three", build_network_shape([1, 1, 1], 2, classes=2))
    save_model("two", build_network_shape([2, 1], 3, classes=2))


def read_tree(root):
    """Return the content of every file below `root`, and None for every directory."""
    return {
        path.relative_to(root).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(root).rglob("*")
    }


@pytest.mark.parametrize("command_line", [GENERATE, "extract two --size 4 --block 1"])
@pytest.mark.parametrize("name", ["input.npz", "kernels.npz", "expected.npy", "manifest.json"])
@pytest.mark.parametrize("has_previous_output", [False, True])
def test_a_users_file_is_replaced_only_with_force(
    densenet, command_line, name, has_previous_output
):
    if has_previous_output:
        densenet.ok(command_line, "-o", ".")
    Path(name).write_text("{}")
    original_tree = read_tree(".")
    assert f"{name}: would be replaced" in densenet.error(command_line, "-o", ".")
    assert "empty" in densenet.error(command_line, "-o", "", "--force")
    assert read_tree(".") == original_tree
    densenet.ok(command_line, "-o", ".", "--force")
    assert Path(name).read_bytes() != b"{}"


def test_obsolete_files_are_removed_only_if_unmodified(densenet):
    densenet.ok(f"{GENERATE} -o g")
    manifest = json.loads(Path("g/manifest.json").read_text())
    for name, entry in manifest["files"].items():
        assert entry["sha256"] == hashlib.sha256(Path("g", name).read_bytes()).hexdigest()
    for name, text in {"old.bin": "listed", "edited.bin": "edited", "../outside": "listed"}.items():
        Path("g", name).write_text(text)
        manifest["files"][name] = {"sha256": hashlib.sha256(b"listed").hexdigest()}
    Path("g/manifest.json").write_text(json.dumps(manifest))
    Path("g/golden.h").write_text("unlisted")
    Path("g/notes.txt").write_text("unrelated")
    report = densenet.json(f"{GENERATE} --seed 1 -o g")
    assert report["leftover_files"] == ["edited.bin", "golden.h"]
    assert not Path("g/old.bin").exists() and Path("outside").exists()


def test_without_a_manifest_only_identical_files_are_replaced(densenet):
    densenet.ok(f"{GENERATE} -o g")
    Path("g/manifest.json").unlink()
    assert "--force" in densenet.error(f"{GENERATE} --seed 1 -o g")
    densenet.ok(f"{GENERATE} -o g")


@pytest.mark.parametrize(
    "arguments",
    [
        "net/model.safetensors --block 1",
        "net/model.safetensors --block all",
        "three --size 4 --block 1 --image net/input.npz --normalized",
        "two --size 4 --block all --image net/input.npz --normalized",
    ],
)
def test_an_input_is_neither_removed_nor_replaced(densenet, arguments):
    densenet.ok(f"{EXTRACT_THREE} -o net")
    original_tree = read_tree("net")
    assert "is also the input" in densenet.error(f"extract {arguments} -o net --force")
    assert read_tree("net") == original_tree


@pytest.mark.parametrize("name", ["block2/expected.npy", "block2/manifest.json", "stages.npz"])
def test_one_modified_file_prevents_every_replacement(densenet, name):
    densenet.ok(f"{EXTRACT_THREE} -o net")
    Path("net", name).write_text("edited")
    original_tree = read_tree("net")
    assert f"net/{name}" in densenet.error(f"{EXTRACT_TWO} -o net")
    assert read_tree("net") == original_tree


def test_a_failure_while_staging_changes_nothing(densenet, monkeypatch):
    densenet.ok(f"{EXTRACT_TWO} -o net")
    original_tree = read_tree(".")
    write_npz = extract.write_npz

    def fail_on_stages(file, arrays):
        if len(arrays) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_npz(file, arrays)

    monkeypatch.setattr(extract, "write_npz", fail_on_stages)
    for directory in ("net", "new/net"):
        message = densenet.error(f"{EXTRACT_THREE} -o {directory}")
        assert f"{directory}/stages.npz: No space left" in message
    assert read_tree(".") == original_tree


@pytest.mark.parametrize("command_line", [EXTRACT_TWO, GENERATE])
def test_the_blocks_of_an_earlier_network_are_removed(densenet, command_line):
    densenet.ok(f"{EXTRACT_THREE} --format hex -o net")
    assert densenet.json(f"{command_line} -o net")["leftover_files"] == []
    densenet.ok(f"{command_line} -o clean")
    assert read_tree("net") == read_tree("clean")


def test_what_remains_of_an_earlier_block_is_reported(densenet):
    densenet.ok(f"{EXTRACT_THREE} -o net")
    Path("net/block3/expected.npy").write_text("edited")
    Path("net/block3/notes.txt").write_text("mine")
    densenet.ok(f"{GENERATE} -o net/block7")
    report = " ".join(densenet.ok(f"{EXTRACT_TWO} -o net --force").split())
    assert "not part of this output: block3, block3/expected.npy, block7." in report
    assert sorted(os.listdir("net/block3")) == ["expected.npy", "notes.txt"]
    densenet.ok("run net/block7")


def test_a_symbolic_link_to_another_directory_is_not_emptied(densenet):
    densenet.ok(f"{EXTRACT_THREE} -o net")
    shutil.move("net/block3", "saved")
    Path("net/block3").symlink_to("../saved")
    assert densenet.json(f"{EXTRACT_TWO} -o net")["leftover_files"] == ["block3"]
    densenet.ok("run saved --expect saved")


def test_two_outputs_that_are_one_file_are_refused(densenet):
    densenet.ok(f"{GENERATE} -o g")
    Path("g/kernels.npz").unlink()
    Path("g/kernels.npz").symlink_to("input.npz")
    assert "linked to the same file" in densenet.error(f"{GENERATE} -o g --force")


def test_data_is_synced_before_each_manifest_and_the_root_manifest_is_last(densenet, monkeypatch):
    events = []
    replace = Path.replace

    def record_replace(source, target):
        events.append(("replace", os.path.relpath(target), source.stat().st_ino))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", record_replace)
    monkeypatch.setattr(os, "fsync", lambda file: events.append(("sync", os.fstat(file).st_ino)))
    densenet.ok(f"{EXTRACT_TWO} -o net")
    renames = [(index, *event[1:]) for index, event in enumerate(events) if event[0] == "replace"]
    manifest_paths = ["net/block1/manifest.json", "net/block2/manifest.json", "net/manifest.json"]
    assert [path for _, path, _ in renames[-3:]] == manifest_paths
    first_manifest_index = renames[-3][0]
    for index, path, inode in renames:
        assert ("sync", inode) in events[:index]
        end = None if path in manifest_paths else first_manifest_index
        assert ("sync", Path(path).parent.stat().st_ino) in events[index:end]


def record_crash_states(densenet, monkeypatch, command_line, directory):
    """Run a command, and return a copy of `directory` from just before each rename or removal."""
    copies = []

    def copy_before(function):
        def call(path, *args):
            if os.path.lexists(path):
                copies.append(shutil.copytree(directory, f"crash{len(copies)}"))
            return function(path, *args)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copy_before(getattr(os, name)))
        densenet.ok(f"{command_line} -o {directory}")
    return copies


@pytest.mark.parametrize(
    ("old_command", "new_command", "block_name"),
    [
        (None, f"{GENERATE} --dtype float16", ""),
        (f"{GENERATE} --format c", f"{GENERATE} --seed 1", ""),
        (EXTRACT_TWO, "extract one --size 4 --block all", "block1"),
    ],
)
def test_a_crash_at_any_step_is_detected_and_recovered(
    densenet, monkeypatch, old_command, new_command, block_name
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only to save time.
    save_model("one", build_network_shape([1], 2, classes=2))
    other_command = f"{GENERATE} --seed 2"
    densenet.ok(f"{new_command} -o new")
    densenet.ok(f"{other_command} -o other")
    if old_command:
        densenet.ok(f"{old_command} -o g")
    directories = record_crash_states(densenet, monkeypatch, new_command, "g")
    assert len(directories) > 5
    for directory in directories:
        block_directory = Path(directory, block_name)
        result = densenet(f"run {block_directory} --expect {block_directory}")
        assert result.code == 0 or re.search("interrupted|without input.npz", result.err)
        shutil.copytree(directory, f"{directory}-copy")
        densenet.ok(f"{new_command} -o {directory}")
        assert read_tree(directory) == read_tree("new")
        densenet.ok(f"{other_command} -o {directory}-copy")
        assert read_tree(f"{directory}-copy") == read_tree("other")


KILL_BEFORE_EXPECTED_IS_REPLACED = """
import os, signal
from densenet_cli.cli.app import main

def replace(source, target, replace=os.replace):
    if str(target).endswith("expected.npy"):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)

os.replace = replace
main()
"""


def test_the_same_command_recovers_from_sigkill(densenet):
    densenet.ok(f"{GENERATE} -o g")
    command_line = f"{GENERATE} --seed 1 -o g"
    arguments = [sys.executable, "-c", KILL_BEFORE_EXPECTED_IS_REPLACED, *command_line.split()]
    assert subprocess.run(arguments, env=create_environment()).returncode == -signal.SIGKILL
    assert "interrupted" in densenet.error("run g")
    densenet.ok(command_line)
    densenet.ok("run g --expect g")
    assert not list(Path("g").glob(".*"))
