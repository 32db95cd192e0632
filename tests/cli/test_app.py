"""The entry point: help, start-up imports, exit codes and errors in flags."""

import re
import sys
from unittest import mock

import pytest

from densenet_cli import __version__
from densenet_cli.cli.commands import plot
from densenet_cli.cli.registry import COMMANDS
from tests.support import run_shell

PLOT_COMMANDS = [f"plot {command.name}" for command in plot.app.registered_commands]


@pytest.mark.parametrize("name", [*COMMANDS, *PLOT_COMMANDS])
def test_help_has_an_example_and_no_python_syntax(densenet, name):
    text = densenet.ok(f"{name} --help")
    assert f"Example:\n    densenet {name} " in text
    assert not re.search(r"[{}]|<\w", text)


def test_help_lists_the_block_commands_first(densenet):
    lines = densenet.ok("--help").partition("Commands:\n")[2].splitlines()
    names = [line.split()[0] for line in lines]
    assert names[:6] == ["run", "shapes", "generate", "compare", "inspect", "summary"]


def test_version():
    output = run_shell(f"{sys.executable} -m densenet_cli --version").stdout.decode()
    assert output == f"densenet {__version__}\n"


def test_shell_completion():
    variables = {"COMP_WORDS": "densenet generate --form", "COMP_CWORD": "2"}
    result = run_shell("densenet", _DENSENET_COMPLETE="complete_bash", **variables)
    assert result.stdout == b"--format\n"


@pytest.mark.parametrize(
    "command_line", ["--help", "shapes --c0 1 --k 1 --layers 1", "summary densenet121"]
)
def test_commands_without_arrays_do_not_import_numpy(command_line):
    result = run_shell(f"densenet {command_line}", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0 and b"typer" in result.stderr and b"numpy" not in result.stderr


def test_crash_does_not_exit_with_the_code_of_a_mismatch(densenet):
    target = "densenet_cli.cli.commands.shapes.build_shapes_report"
    with mock.patch(target, side_effect=KeyError("oops")):
        result = densenet("shapes --c0 1 --k 1 --layers 1")
    assert result.code == 2 and "unexpected KeyError" in result.err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("shapes --c0 1 --k 1 --layers 10001", "10,000"),
        ("generate --c0 1 --k 1 --layers 1 --size 99999 -o g", "limit of 2 GiB"),
        ("shapes --c0 0 --k 1 --layers 1", "--c0"),
        ("shapes --c0 1 --k 1 --layers 1 --size 3x", "'3x' is not a size"),
        ("shapes --c0 1 --k 1 --layers 1 --json --csv", "exclude"),
        ("generate --c0 1 --k 48 --layers 9999 --size 1 -o g", "weights exceed the limit"),
        ("summary --depth 999999994", "10,000"),
        ("summary --depth 41", "40 or 43"),
        ("summary densenet122", "densenet121"),
        ("summary densenet121 --k 3", "--k"),
        ("summary", "--depth"),
        ("shapes --k 1 --layers 1", "Missing option"),
        ("inspect", "Missing argument"),
    ],
)
def test_invalid_flags_are_explained(densenet, command_line, message):
    assert message in densenet.error(command_line)


@pytest.mark.parametrize("signal_number", [2, 15])
def test_signal_inside_a_c_callback_is_not_lost(tmp_path, signal_number):
    (tmp_path / "job.py").write_text(
        "import ctypes, signal, time\n"
        "from densenet_cli.cli import app\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"callback = ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal({signal_number}))\n"
        "app._dispatch_command = lambda _: (callback(), time.sleep(20))\n"
        "app.main()\n"
    )
    result = run_shell(f"python {tmp_path}/job.py")
    assert (result.returncode, result.stderr) == (128 + signal_number, b"")
