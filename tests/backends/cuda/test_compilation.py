"""The interpreter cannot see a compiler's errors, so every kernel is also compiled."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.backends.cuda.compile_kernels import MAX_SHARED_BYTES
from tests.support import ROOT


def list_kernel_names():
    """Return the Triton functions that are launched, which are those that wait for a launch."""
    names = set()
    for path in ROOT.glob("densenet_cli/backends/cuda/kernels/*.py"):
        for definition in path.read_text().split("\ndef ")[1:]:
            if "    wait_for_previous_kernel(" in definition:
                names.add(re.match(r"\w+", definition)[0])
    return names


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_within_the_shared_memory_limit(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.cuda.compile_kernels", str(capability)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == list_kernel_names()
    assert max(kernel["shared_bytes"] for kernel in kernels) <= MAX_SHARED_BYTES
