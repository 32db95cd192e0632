"""Pipes, devices, links and failures, through a real process."""

import io
import os
import pty
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from densenet_cli.errors import DenseNetError
from densenet_cli.io.input_guard import protect_inputs
from densenet_cli.io.streams import open_input_file, open_output_file
from tests.support import (
    COMMAND,
    create_environment,
    create_kernels,
    create_normal_array,
    run_shell,
)

SLOW_FLAGS = ["--exact", "--dtype", "float64"]


@pytest.fixture(autouse=True)
def block_files(densenet):
    np.savez("x.npz", create_normal_array(40, 32, 32, 4))
    np.savez("k.npz", *create_kernels(4, 4, 3))
    densenet.ok("run x.npz k.npz -o expected.npy")


@pytest.mark.parametrize(
    "script",
    [
        "cat x.npz | densenet run - k.npz -o - | cat > out",
        "densenet run x.npz - -o - < k.npz > out",
        "densenet run <(cat x.npz) <(cat k.npz) -o /dev/stdout > out",
        "mkfifo a b; cat x.npz > a & cat b > out & densenet run a k.npz -o b >&2; wait",
    ],
)
def test_run_reads_and_writes_pipes(script):
    result = run_shell(script)
    assert result.returncode == 0 and b"growth" in result.stderr
    assert Path("out").read_bytes() == Path("expected.npy").read_bytes()


def test_compare_and_inspect_read_stdin():
    assert (
        run_shell("densenet run x.npz k.npz -o - -q | densenet compare - expected.npy").returncode
        == 0
    )
    assert b"kernel list" in run_shell("cat k.npz | densenet inspect -").stdout


@pytest.mark.parametrize(
    "command_line",
    [
        "run x.npz k.npz -o -",
        "shapes --c0 1 --k 1 --layers 9000 --csv",
        "shapes --c0 1 --k 1 --layers 9000 --json",
        "shapes --c0 1 --k 1 --layers 3000",
    ],
)
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_quietly(command_line, unbuffered):
    result = run_shell(f"densenet {command_line} | head -c 1", PYTHONUNBUFFERED=unbuffered)
    assert (result.returncode, result.stderr) == (141, b"")


def test_binary_output_never_reaches_a_terminal():
    controller, terminal = pty.openpty()
    command = [*COMMAND, "run", "x.npz", "k.npz", "-o", "-"]
    result = subprocess.run(command, stdout=terminal, stderr=subprocess.PIPE, timeout=60)
    os.close(controller)
    os.close(terminal)
    assert result.returncode == 2 and b"terminal" in result.stderr


def test_output_preserves_devices_symlinks_and_permissions(densenet):
    Path("target").touch(0o600)
    Path("link").symlink_to("target")
    densenet.ok("run x.npz k.npz -o link")
    densenet.ok("run x.npz k.npz -o /dev/null")
    assert Path("link").is_symlink() and Path("/dev/null").is_char_device()
    assert Path("target").read_bytes() == Path("expected.npy").read_bytes()
    assert Path("target").stat().st_mode & 0o777 == 0o600


def test_an_output_that_is_an_input_is_refused(densenet):
    Path("link").symlink_to("k.npz")
    for output in ("x.npz", "./k.npz", "link", "expected.npy --expect expected.npy"):
        assert "is also the input" in densenet.error(f"run x.npz k.npz -o {output}")
    assert "twice" in densenet.error("run - -")


@pytest.mark.parametrize(
    "script",
    [
        "densenet run - k.npz -o x.npz < x.npz",
        "densenet run x.npz k.npz -o - >> x.npz",
        "ln x.npz alias; densenet run x.npz k.npz -o alias",
    ],
)
def test_redirections_and_hard_links_cannot_overwrite_an_input(script):
    original = Path("x.npz").read_bytes()
    result = run_shell(script)
    assert result.returncode == 2 and b"is also the input" in result.stderr
    assert Path("x.npz").read_bytes() == original


def test_a_file_that_is_read_after_staging_began_is_not_replaced():
    original = Path("x.npz").read_bytes()
    with (
        pytest.raises(DenseNetError, match="also the input"),
        protect_inputs(),
        open_output_file("x.npz") as output_file,
        open_input_file("x.npz") as input_file,
    ):
        output_file.write(input_file.read(10))
    assert Path("x.npz").read_bytes() == original


def test_an_unprotected_input_can_be_replaced():
    with protect_inputs():
        with open_input_file("x.npz", protect=False) as input_file:
            signature = input_file.read(2)
        with open_output_file("x.npz") as output_file:
            output_file.write(signature)
    assert Path("x.npz").read_bytes() == b"PK"


def test_a_durable_write_syncs_the_file_and_then_its_directory(monkeypatch):
    sync_calls = []

    def record_sync(descriptor):
        sync_calls.append((os.fstat(descriptor).st_ino, Path("out").exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    with open_output_file("out", durable=True) as file:
        file.write(b"data")
    assert sync_calls == [(os.stat("out").st_ino, False), (os.stat(".").st_ino, True)]


def test_a_full_disk_leaves_the_old_file():
    Path("out").write_text("old")
    result = run_shell("ulimit -f 100; densenet run x.npz k.npz -o out")
    assert result.returncode == 2 and b"error: out: File too large" in result.stderr
    assert Path("out").read_text() == "old" and not list(Path().glob(".*"))
    for command_line in (
        "run x.npz k.npz -o /dev/full",
        "shapes --c0 1 --k 1 --layers 1 > /dev/full",
    ):
        result = run_shell(f"densenet {command_line}")
        assert result.returncode == 2 and b"No space left" in result.stderr


def test_a_late_failure_truncates_stdout():
    data = bytearray(Path("x.npz").read_bytes())
    data[-1000] ^= 1
    Path("x.npz").write_bytes(data)
    result = run_shell("densenet run x.npz k.npz -o -")
    assert (
        result.returncode == 2
        and b"CRC" in result.stderr
        and result.stdout.startswith(b"\x93NUMPY")
    )
    with pytest.raises(ValueError, match=r"EOF|truncated"):
        np.load(io.BytesIO(result.stdout))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_the_old_file(signal_number):
    np.savez("k.npz", *create_kernels(4, 12, 40))
    Path("out").write_text("old")
    command = [*COMMAND, "run", "x.npz", "k.npz", "-o", "out", *SLOW_FLAGS]
    restore_default_handler = partial(signal.signal, signal_number, signal.SIG_DFL)
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env=create_environment(),
        preexec_fn=restore_default_handler,
    )
    while not list(Path().glob(".out*")) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    assert Path("out").read_text() == "old" and not list(Path().glob(".*"))


def test_staging_files_are_removed_only_after_their_process_dies(densenet):
    np.savez("slow.npz", *create_kernels(4, 12, 60))
    process = subprocess.Popen([*COMMAND, "run", "x.npz", "slow.npz", "-o", "out", *SLOW_FLAGS])
    while not any(path.stat().st_size for path in Path().glob(".out*")):
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    densenet.ok("run x.npz k.npz -o out")
    assert len(list(Path().glob(".*"))) == 1
    process.kill()
    process.wait()
    densenet.ok("run x.npz k.npz -o out")
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("densenet compare x.npz x.npz 2>&-", 0),
        ("densenet compare x.npz x.npz -q <&- >&- 2>&-", 0),
        ("densenet compare x.npz expected.npy 2>&-", 1),
        ("densenet compare x.npz x.npz >&-", 2),
        ("densenet compare - x.npz <&-", 2),
        ("densenet compare x.npz absent 2>/dev/full", 2),
        ("densenet compare --nonsense 2>/dev/full", 2),
        ("echo 1/0 > typer.py; PYTHONPATH=.:$PYTHONPATH densenet compare x.npz x.npz", 2),
        # As OpenBLAS does when it runs out of memory.
        (
            "echo 'import ctypes; ctypes.CDLL(None).exit(1)' > numpy.py;"
            "PYTHONPATH=.:$PYTHONPATH densenet run x.npz k.npz",
            2,
        ),
    ],
)
def test_only_a_mismatch_exits_with_1(script, code):
    assert run_shell(script).returncode == code
