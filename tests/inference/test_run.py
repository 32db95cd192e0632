"""The `run` and `inspect` commands."""

import re
import tracemalloc

import numpy as np
import pytest

from densenet_cli import DenseBlock, dense_net_block
from densenet_cli.backends import selection
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block
from tests.support import create_kernels, create_normal_array, run_shell


@pytest.fixture(autouse=True)
def block_files(densenet):
    np.save("x.npy", create_normal_array(70, 16, 16, 4))
    np.savez("k.npz", *create_kernels(4, 2, 3))


def test_the_report_and_the_output(densenet):
    report = densenet.json("run x.npy k.npz -o out --layers 2 --dtype float64 --threads 3")
    assert report["output_shape"] == [70, 16, 16, 8]
    assert report["dtype"] == "float64"
    assert report["device"] == "cpu"
    assert report["macs"] == sum(layer["macs"] for layer in report["layers"]) == 180 * 70 * 256
    expected = dense_net_block(np.load("x.npy").astype(float), 2, 2, create_kernels(4, 2, 3))
    np.testing.assert_allclose(np.load("out"), expected, atol=1e-13, strict=True)
    assert "k.npz: contains 3 layers" in densenet.error("run x.npy k.npz --layers 4")


@pytest.mark.parametrize(
    ("shape", "flags"), [((0, 4, 4, 4), ""), ((2, 0, 4, 4), ""), ((2, 4, 4, 4), "--layers 0")]
)
def test_an_empty_batch_image_or_block(densenet, shape, flags):
    np.save("x.npy", create_normal_array(*shape))
    report = densenet.json(f"run x.npy k.npz -o out --stats {flags}")
    assert list(np.load("out").shape) == report["output_shape"]
    assert densenet.json("compare out out")["match"]


@pytest.mark.parametrize(
    ("shape", "k", "layer_count", "flags", "is_exact"),
    [
        ((1, 100, 1000, 4), 2, 3, "", True),
        ((1, 100, 1001, 4), 2, 3, "", False),
        ((1, 100, 1001, 4), 2, 3, "--exact", True),
        ((1, 27, 100, 200), 50, 1, "", True),
        ((1, 28, 100, 200), 50, 1, "", False),
        ((1, 4, 4, 4), 1, 100, "", True),
        ((1, 4, 4, 4), 1, 101, "", False),
        ((1, 8, 8, 200), 50, 1, "--dtype float64", False),
    ],
)
def test_a_small_float32_run_is_exact_by_default(densenet, shape, k, layer_count, flags, is_exact):
    x = create_normal_array(*shape)
    kernels = create_kernels(shape[3], k, layer_count)
    np.save("x.npy", x)
    np.savez("k.npz", *kernels)
    assert densenet.json(f"run x.npy k.npz -o out.npy {flags}")["exact"] == is_exact
    actual = np.load("out.npy")
    expected = compute_dense_block(x, build_plain_block(kernels), actual.dtype)
    assert (actual.tobytes() == expected.tobytes()) == is_exact


class FakeGpuBackend:
    """Computes on the CPU, and records the mode of each compiled block."""

    def __init__(self, cpu_backend, device, compute_precision):
        self.device = device
        self.compute_precision = compute_precision
        self.modes = []
        self._cpu_backend = cpu_backend

    def compile_block(self, block, mode):
        self.modes.append(mode)
        return self._cpu_backend.compile_block(block, mode)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_small_run_on_a_gpu_is_not_exact(densenet, monkeypatch, dtype):
    cpu_backend = selection.create_backend()
    backends = []

    def create_fake_backend(device, *, thread_count, compute_precision):
        backends.append(FakeGpuBackend(cpu_backend, device, compute_precision))
        return backends[-1]

    monkeypatch.setattr(selection, "create_backend", create_fake_backend)
    flags = f"--dtype {dtype} --device cuda:1 --compute-precision tf32"
    report = densenet.json(f"run x.npy k.npz {flags}")
    assert [backend.modes for backend in backends] == [["accurate"]]
    assert report["exact"] is False
    assert report["device"] == "cuda:1"
    assert report["compute_precision"] == "tf32"


def test_flags_that_contradict_the_device_are_refused(densenet):
    densenet.ok("generate --c0 2 --k 2 --layers 1 --size 2 --dtype int8 -o g")
    assert "int8 block runs only on the CPU" in densenet.error("run g --device cuda")
    assert "--exact runs only on the CPU" in densenet.error("run x.npy k.npz --exact --device cuda")
    assert "only to a GPU" in densenet.error("run x.npy k.npz --compute-precision tf32")


def test_statistics_match_numpy(densenet):
    x = np.load("x.npy") + 1000
    x[3, 5, 5, 0] = np.nan
    x[60, 0, 0, 1] = np.inf
    np.save("x.npy", x)
    report = densenet.json("run x.npy k.npz -o out --stats")
    layer_outputs = np.split(np.load("out").astype(float), [4, 6, 8], axis=3)
    for row, values in zip([report["input"], *report["layers"]], layer_outputs, strict=True):
        finite = values[np.isfinite(values)]
        expected = [finite.min(), finite.max(), finite.mean(), finite.std(), (values <= 0).mean()]
        actual = [row[name] for name in ("min", "max", "mean", "std", "zeroed")]
        assert actual == pytest.approx(expected)
        assert row["nan"] == np.isnan(values).sum()
        assert row["inf"] == np.isinf(values).sum()


def test_expect_compares_the_output_with_a_file(densenet):
    densenet.ok("run x.npy k.npz -o out.npy --exact")
    assert densenet.json("run x.npy k.npz --expect out.npy")["match"]
    wrong_output = np.load("out.npy")
    wrong_output[66, 1, 2, 7] += 1
    np.save("wrong.npy", wrong_output)
    report = densenet.json("run x.npy k.npz --expect wrong.npy", code=1)
    assert report["first_bad_layer"] == 1
    assert report["comparison"]["worst"]["index"] == [66, 1, 2, 7]
    densenet.ok("run x.npy k.npz --expect wrong.npy --atol 1.1")
    assert "--expect" in densenet.error("run x.npy k.npz --atol 1")
    assert not densenet.json("run x.npy k.npz --expect x.npy", code=1)["match"]


def measure_peak_bytes(densenet, command_line, exit_code=0):
    tracemalloc.start()
    try:
        assert densenet(command_line).code == exit_code
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "command_line",
    ["run x.npz k.npz -o out --stats --threads 2", "compare x.npz x.npz --threads 2"],
)
def test_memory_does_not_grow_with_the_batch(densenet, command_line):
    peaks = []
    for sample_count in (2000, 10_000):
        np.savez_compressed("x.npz", np.ones((sample_count, 32, 32, 4), np.float32))
        peaks.append(measure_peak_bytes(densenet, command_line))
    added_input_bytes = 8000 * 32 * 32 * 4 * 4
    assert peaks[1] - peaks[0] < added_input_bytes / 8


def test_the_memory_of_a_failing_comparison_does_not_grow_with_the_batch(densenet):
    peaks = []
    for sample_count in (200, 1000):
        np.save("x.npy", create_normal_array(sample_count, 16, 16, 4))
        wrong_output = DenseBlock(create_kernels(4, 2, 3))(np.load("x.npy"))
        wrong_output[..., -1] += 1
        np.save("wrong.npy", wrong_output)
        command_line = "compare wrong.npy x.npy --kernels k.npz --threads 1"
        peaks.append(measure_peak_bytes(densenet, command_line, exit_code=1))
    assert peaks[1] - peaks[0] < wrong_output.nbytes / 10


def test_inspect_classifies_inputs_and_kernels(densenet):
    report = densenet.json("inspect x.npy")
    assert report["kind"] == "input"
    assert report["arrays"][0]["shape"] == [70, 16, 16, 4]
    assert report["arrays"][0]["std"] == pytest.approx(np.load("x.npy").std())
    assert densenet.json("inspect k.npz")["block"] == {"c0": 4, "k": 2, "num_layers": 3}
    np.savez("oihw.npz", *(kernel.transpose(3, 2, 0, 1) for kernel in create_kernels(4, 2, 3)))
    assert "--layout nchw" in densenet.ok("inspect oihw.npz")
    np.savez("gap.npz", *create_kernels(4, 2, 3)[::2])
    assert "may be missing" in " ".join(densenet.ok("inspect gap.npz").split())


def test_keys_are_never_interpreted_as_markup_or_formulas(densenet):
    np.savez("keys.npz", **{"[red]:smile:\x1b[2J": np.array("words"), "=1+1": np.ones(2)})
    assert "[red]:smile:\\x1b[2J" in densenet.ok("inspect keys.npz")
    assert "\n'=1+1," in densenet.ok("inspect keys.npz --csv")
    np.savez("keys.npz", **{"a\r=1+1\n\x1b[2J": 0, " @x": 0, "10\u202fAM": 0})
    cells = [line.partition(",")[0] for line in densenet.ok("inspect keys.npz --csv").splitlines()]
    assert cells == ["key", r"a\r=1+1\n\x1b[2J", "' @x", "10\u202fAM"]


def test_a_small_run_imports_only_what_it_needs():
    result = run_shell("PYTHONPROFILEIMPORTTIME=1 densenet run x.npy k.npz -o out.npy")
    import_log = result.stderr.decode()
    assert result.returncode == 0 and "densenet_cli.backends.cpu.block.exact" in import_log
    unnecessary_modules = (
        r"block\.fast|cpu\.inference|cpu\.training|conv2d|cuda|concurrent|PIL|safetensors"
    )
    assert not re.findall(unnecessary_modules, import_log)
