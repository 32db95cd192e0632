import sys

import pytest

from densenet_cli.backends.selection import create_backend
from densenet_cli.errors import DenseNetError
from tests.support import ROOT, run_shell

RUN = f"run {ROOT}/samples/input.npz {ROOT}/samples/kernels.npz"


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda0", "", None])
def test_unknown_device_is_refused(device):
    with pytest.raises(DenseNetError, match="must be cpu, cuda or cuda:N"):
        create_backend(device)


def test_compute_precision_requires_a_gpu(densenet):
    assert "Add --device cuda" in densenet.error(f"{RUN} --compute-precision tf32")


def test_unknown_compute_precision_is_refused():
    with pytest.raises(DenseNetError, match="'float16', but must be one of"):
        create_backend("cuda", compute_precision="float16")


def test_missing_extra_is_reported_with_its_install_command(densenet, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert 'pip install ".[gpu]"' in densenet.error(f"{RUN} --device cuda")


def test_cpu_job_imports_neither_torch_nor_triton():
    result = run_shell(f"python -X importtime -m densenet_cli {RUN} -q")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert result.returncode == 0
    assert "numpy" in modules
    assert not modules & {"torch", "triton"}
