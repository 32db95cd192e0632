"""The seeded Hypothesis profile, and the `densenet` fixture that runs the command line."""

import json
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from densenet_cli.cli.app import run_command

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


class CommandRunner:
    """Runs the command line in this process.

    Each method splits `command_line` at spaces, and appends `arguments` without splitting them.
    """

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, command_line, *arguments):
        self._capture.readouterr()
        code = run_command([*command_line.split(), *map(str, arguments)])
        return CommandResult(code, *self._capture.readouterr())

    def ok(self, command_line, *arguments):
        """Assert exit code 0, and return stdout."""
        result = self(command_line, *arguments)
        assert result.code == 0, result.err
        return result.out

    def json(self, command_line, *arguments, code=0):
        """Add --json, assert the exit `code`, and return the parsed report."""
        result = self(command_line, *arguments, "--json")
        assert result.code == code, result.err
        return json.loads(result.out, parse_constant=pytest.fail)

    def error(self, command_line, *arguments):
        """Assert that the input is refused with exit code 2, and return stderr."""
        result = self(command_line, *arguments)
        assert result.code == 2, result
        assert "bug in densenet" not in result.err
        return result.err


@pytest.fixture
def densenet(capsys, tmp_path, monkeypatch):
    """A `CommandRunner` whose working directory is empty."""
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys)
