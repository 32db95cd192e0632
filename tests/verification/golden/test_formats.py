"""Raw and hex files, and golden directories in place of their files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support import ROOT, measure_peak_mib, run_shell

GENERATE = "generate --c0 5 --k 3 --layers 4 --size 6x7 --batch 2 -o g --format raw --format hex"
BLOCK_FLAGS = [
    "",
    "--dtype float64 --layout nchw",
    "--dtype float16 --bn",
    "--dtype bfloat16 --bottleneck --layout nchw",
    "--dtype int8",
    "--dtype int8 --layout nchw",
]


@pytest.mark.parametrize("flags", BLOCK_FLAGS)
def test_every_format_contains_the_same_values(densenet, flags):
    densenet.ok(f"{GENERATE} {flags}")
    manifest = json.loads(Path("g/manifest.json").read_text())
    arrays = {
        **np.load("g/input.npz"),
        **np.load("g/kernels.npz"),
        "expected": np.load("g/expected.npy"),
    }
    for entry in manifest["arrays"]:
        name = entry["name"]
        if name not in arrays:  # A plain kernel list has np.savez's keys.
            array = arrays[name.partition(".")[0].replace("layer", "arr_")]
        elif name.endswith("weight") and arrays[name].ndim == 4 and "nchw" in flags:
            array = arrays[name].transpose(3, 2, 0, 1)
        else:
            array = arrays[name]
        raw_path = Path("g", entry["file"])
        assert list(array.shape) == entry["shape"]
        assert raw_path.read_bytes()[entry["offset"] :][: array.nbytes] == array.tobytes()
        hex_lines = raw_path.with_suffix(".hex").read_text().splitlines()
        assert hex_lines[entry["offset"] // array.itemsize :][: array.size] == [
            f"{bits:0{2 * array.itemsize}x}" for bits in array.view(f"u{array.itemsize}").flat
        ]
    densenet.ok("run g --exact -o out.npy --expect g")
    assert Path("out.npy").read_bytes() == Path("g/expected.npy").read_bytes()
    for actual in ("out.npy", "g/expected.bin", "g/expected.hex"):
        assert densenet.json(f"compare {actual} g")["precision"] == manifest["dtype"]


@pytest.mark.parametrize("extension", ["bin", "hex"])
def test_headerless_values_are_read_from_a_pipe(densenet, extension):
    densenet.ok(GENERATE)
    assert run_shell(f"cat g/expected.{extension} | densenet compare - g").returncode == 0


def test_hex_as_simulators_write_it(densenet):
    densenet.ok(f"{GENERATE} --dtype int8")
    words = [word.lstrip("0").upper() or "0" for word in Path("g/expected.hex").read_text().split()]
    text = f"/* memory\r\ndump */\r\n@0000 {' '.join(words[:16])} // row\r\n@10\r\n"
    text += "\r\n".join(words[16:])
    Path("dump.txt").write_text(text)
    densenet.ok("compare dump.txt g")
    for invalid_text, expected_message in [
        (text.replace("@10", "@11"), "address '11' after 16 values"),
        (text.replace("@10", "xx"), "never set"),
        (text.replace("@10", "123"), "value 16 is '123'"),
        (text + " 0", "1,429 hex values"),
    ]:
        Path("dump.txt").write_text(invalid_text)
        assert expected_message in densenet.error("compare dump.txt g")


@pytest.mark.parametrize(
    ("transform", "expected_hint"),
    [
        (lambda x: x[..., :11], "add --layers 2"),
        (lambda x: x[..., 8:11], "add --layer with"),
        (lambda x: x[..., 5:], "lacks the input's 5 channels"),
        (lambda x: x[:1], "1, not 2"),
        (lambda x: x.astype(float), "64 bits"),
        (lambda x: x.ravel()[:-1], "truncated"),
    ],
)
def test_a_wrong_length_reports_both_sizes_and_a_cause(densenet, transform, expected_hint):
    densenet.ok(GENERATE)
    actual = transform(np.load("g/expected.npy"))
    actual.tofile("out.bin")
    message = densenet.error("compare out.bin g")
    assert expected_hint in message and f"{actual.nbytes:,} bytes" in message and "5,712" in message


@pytest.mark.parametrize("flags", ["", "--dtype int8", "--bottleneck"])
def test_partial_outputs_are_compared_layer_by_layer(densenet, flags):
    densenet.ok(f"{GENERATE} {flags}")
    expected = np.load("g/expected.npy")
    np.save("two.npy", expected[..., :11])
    expected[..., 8:11].tofile("one.bin")
    assert "--layers 2" in densenet.json("compare two.npy g", code=1)["hint"]
    assert "--layers 2" in densenet.json("run g --expect two.npy", code=1)["comparison"]["hint"]
    for command_line in [
        "compare two.npy g --layers 2",
        "compare two.npy g/input.npz --kernels g/kernels.npz --layers 2",
        "compare one.bin g --layer 1",
        "compare one.bin g/expected.npy --c0 5 --k 3 --layer 1",
        "run g --layers 2 --expect two.npy",
        "run g --layers 2 --expect g",
    ]:
        densenet.ok(command_line)
    report = densenet.json("compare one.bin g --layer 2", code=1)
    assert report["first_bad_layer"] == 2 and report["worst"]["index"][3] < 3
    assert [row["layer"] for row in report["layers"]] == [2]
    assert "4 layers" in densenet.error("compare one.bin g --layer 4")


@pytest.mark.parametrize(
    ("layout", "other_layout", "axes"),
    [("nhwc", "nchw", (0, 3, 1, 2)), ("nchw", "nhwc", (0, 2, 3, 1))],
)
def test_the_other_layout_fails_with_a_hint(densenet, layout, other_layout, axes):
    densenet.ok(f"{GENERATE} --layout {layout}")
    actual = np.load("g/expected.npy").transpose(axes)
    np.save("out.npy", actual)
    actual.tofile("out.bin")
    assert f"--layout {other_layout}" in densenet.json("compare out.npy g", code=1)["hint"]
    assert other_layout.upper() in densenet.json("compare out.bin g", code=1)["cause"]
    densenet.ok(f"compare out.bin g --layout {other_layout}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_each_half_precision_layer_is_rounded_before_the_next(densenet, dtype):
    densenet.ok("run --dtype", np.dtype(dtype).name, ROOT / "samples", "-o", "out.npy")
    output = np.load("out.npy").view(dtype)
    np.save("x.npy", output[..., :20])
    np.savez("k.npz", np.load(ROOT / "samples/kernels.npz")["arr_3"].astype(dtype))
    densenet.ok("run x.npy k.npz --exact -o last.npy")
    assert (np.load("last.npy").astype(dtype) == output).mean() > 0.999
    assert densenet.json("inspect out.npy")["arrays"][0]["dtype"] == np.dtype(dtype).name


# conv2d's buffers vary with the last chunk's size. The features of --integers would be 120 MiB.
@pytest.mark.parametrize(
    ("flags", "tolerance_mib"),
    [("--layout nchw", 25), ("--dtype int8 --format c", 25), ("--integers", 50)],
)
def test_memory_does_not_grow_with_the_batch(densenet, flags, tolerance_mib):
    command_line = "generate --c0 16 --k 8 --layers 1 --size 32 -o g --format raw --format hex"
    small_peak = measure_peak_mib(f"{command_line} {flags} --batch 320")
    large_peak = measure_peak_mib(f"{command_line} {flags} --batch 960")
    assert large_peak < small_peak + tolerance_mib
