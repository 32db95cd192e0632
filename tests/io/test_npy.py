"""Variants of array files give the clean file's result, and invalid files a specific error."""

import io
import os
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

from densenet_cli import DenseBlock
from densenet_cli.io.npy import encode_npy_header
from tests.support import create_kernels, create_normal_array

X = create_normal_array(2, 5, 6, 4)
KERNELS = create_kernels(4, 2, 12)
EXPECTED = DenseBlock(KERNELS, exact=True)(X)


@pytest.fixture(autouse=True)
def clean_files(densenet):
    np.savez("x.npz", X)
    np.savez("k.npz", *KERNELS)


def create_object_array(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def save_to_bytes(save, *arrays, **named_arrays):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # NumPy warns that it pickles StringDType.
        save(file, *arrays, **named_arrays)
    return file.getvalue()


def create_zip(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


class CodeExecutingPickle:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


INPUT_FILES = {
    "npy": save_to_bytes(np.save, X),
    "npy version 3": save_to_bytes(np.lib.format.write_array, X, version=(3, 0)),
    "compressed": save_to_bytes(np.savez_compressed, X),
    "any key": save_to_bytes(np.savez, **{"my größe/[1]": X}),
    "Fortran order": save_to_bytes(np.save, np.asfortranarray(X)),
    "big-endian": save_to_bytes(np.savez, X.astype(">f4")),
    "beside labels": save_to_bytes(np.savez, x=X, y=np.arange(2), note="hello"),
    "beside kernels": save_to_bytes(np.savez, *KERNELS, x=X),
    "zipped on a Mac": create_zip(
        **{"x.npy": save_to_bytes(np.save, X), "__MACOSX/._x.npy": b"\0"}
    ),
}
KERNEL_FILES = {
    "reversed": save_to_bytes(np.savez, *KERNELS[::-1]),
    "any names": save_to_bytes(
        np.savez_compressed, **dict(zip("qwertzuiopas", KERNELS, strict=True))
    ),
    "beside scalars": save_to_bytes(
        np.savez, *KERNELS, growth_rate=2, kernel_size=(3, 3), name="mine"
    ),
    "beside notes": save_to_bytes(
        np.savez,
        *KERNELS,
        seed=None,
        how={"a": [1]},
        by=Path("me"),
        tags=["a", None],
        names=["a", "b"],
    ),
    "beside StringDType notes": save_to_bytes(
        np.savez,
        *KERNELS,
        note=np.array("hello", np.dtypes.StringDType()),
        names=np.array(["a", "größe"], np.dtypes.StringDType()),
    ),
    "Fortran, big-endian": save_to_bytes(
        np.savez, *(np.asfortranarray(kernel, ">f4") for kernel in KERNELS)
    ),
    "ragged npy": save_to_bytes(np.save, create_object_array(KERNELS)),
    "ragged npz": save_to_bytes(
        np.savez,
        kernels=create_object_array([np.asfortranarray(kernel, ">f4") for kernel in KERNELS]),
    ),
    "beside input and output": save_to_bytes(np.savez, *KERNELS, x=X, expected=EXPECTED),
}


@pytest.mark.parametrize(
    ("role", "variant"),
    [
        *(("input", variant) for variant in INPUT_FILES),
        *(("kernels", variant) for variant in KERNEL_FILES),
    ],
)
def test_file_variants_give_the_clean_result(densenet, role, variant):
    name = "my [red] fïle (1).NPY.txt"
    Path(name).write_bytes((INPUT_FILES if role == "input" else KERNEL_FILES)[variant])
    densenet.ok("run -o out", *([name, "k.npz"] if role == "input" else ["x.npz", name]))
    np.testing.assert_array_equal(np.load("out"), EXPECTED, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "i8", "u1", "?"])
def test_input_dtypes(densenet, dtype):
    x = np.abs(X * 50).astype(dtype)
    np.save("x.npy", x)
    densenet.ok("run x.npy k.npz -o out")
    expected = DenseBlock(KERNELS, exact=dtype == "f2")(x)
    np.testing.assert_array_equal(np.load("out"), expected, strict=True)


def test_one_image_is_a_batch_of_one(densenet):
    np.save("x.npy", X[0])
    densenet.ok("run x.npy k.npz -o out")
    np.testing.assert_allclose(np.load("out"), EXPECTED[:1], atol=1e-5, strict=True)


@pytest.mark.parametrize("layer_count", [1, 2, 12])
@pytest.mark.parametrize("command_line", ["run both.npz", "run both.npz both.npz"])
def test_one_file_with_input_and_kernels(densenet, layer_count, command_line):
    np.savez("both.npz", *KERNELS[:layer_count], data=X)
    densenet.ok(command_line, "-o", "out")
    np.testing.assert_array_equal(np.load("out"), EXPECTED[..., : 4 + 2 * layer_count])


def test_a_list_of_one_kernel(densenet):
    np.save("k.npy", KERNELS[:1])
    assert densenet.json("run x.npz k.npy")["out_channels"] == 6


@pytest.mark.parametrize("other_array", [-X, X[:1], X[..., :2]])
def test_several_inputs_need_a_key(densenet, other_array):
    np.savez("x.npz", first=other_array, second=X)
    message = densenet.error("run x.npz k.npz")
    assert "first" in message and "second" in message and "--key" in message
    densenet.ok("run x.npz k.npz --key second -o out")
    np.testing.assert_array_equal(np.load("out"), EXPECTED)
    assert "no array named third" in densenet.error("run x.npz k.npz --key third")


@pytest.mark.parametrize("layer_count", [1, 12])
def test_nchw(densenet, layer_count):
    np.save("x.npy", X.transpose(0, 3, 1, 2))
    np.savez("k.npz", *(kernel.transpose(3, 2, 0, 1) for kernel in KERNELS[:layer_count]))
    assert "--layout nchw" in densenet.error("run x.npy k.npz")
    expected = EXPECTED[..., : 4 + 2 * layer_count].transpose(0, 3, 1, 2)
    assert densenet.json("run x.npy k.npz --layout nchw -o out")["output_shape"] == list(
        expected.shape
    )
    np.testing.assert_array_equal(np.load("out"), expected)


def flip_bit(data):
    return data[:400] + bytes([data[400] ^ 1]) + data[401:]


INVALID_INPUT_FILES = {
    "is empty": b"",
    "truncated": save_to_bytes(np.save, X)[:-9],
    "not a readable": save_to_bytes(np.savez, X)[:-30],
    "CRC": flip_bit(save_to_bytes(np.savez, X)),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "declares": encode_npy_header((10**9, 5, 6, 4), X.dtype) + X.tobytes(),
    "one array": save_to_bytes(np.save, X) * 2,
    "exceeds the limit of 10,000": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{",
    "complex": save_to_bytes(np.save, X * 1j),
    "text": save_to_bytes(np.save, X.astype(str)),
    "mkdir": save_to_bytes(np.save, create_object_array([CodeExecutingPickle()])),
    "a dict": save_to_bytes(np.save, {"x": X}),
    "not a .npy or .npz": pickle.dumps(CodeExecutingPickle()),
    "no array of images": save_to_bytes(np.save, X[0, 0]),
    "3 channels": save_to_bytes(np.save, X[..., :3]),
}
INVALID_KERNEL_FILES = {
    "layer may be missing": save_to_bytes(np.savez, *KERNELS[:3], *KERNELS[4:]),
    "first layer is not missing": save_to_bytes(np.savez, *KERNELS[1:]),
    "bias (2,) would be ignored": save_to_bytes(np.savez, *KERNELS, bias=np.ones(2)),
    "stem (3, 3, 3, 4) would be ignored": save_to_bytes(
        np.savez, *KERNELS, stem=create_normal_array(3, 3, 3, 4)
    ),
    "takes 4 input channels": save_to_bytes(np.savez, *KERNELS, KERNELS[0]),
    "complex": save_to_bytes(np.savez, KERNELS[0] * 1j),
    "mkdir": save_to_bytes(
        np.savez, kernels=create_object_array([KERNELS[0], CodeExecutingPickle()])
    ),
    "no kernels": save_to_bytes(np.savez),
}


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        *(("x.npz", message) for message in INVALID_INPUT_FILES),
        *(("k.npz", message) for message in INVALID_KERNEL_FILES),
    ],
)
def test_invalid_files_are_named_and_leave_the_output_unchanged(densenet, name, expected_message):
    Path(name).write_bytes(
        (INVALID_INPUT_FILES if name == "x.npz" else INVALID_KERNEL_FILES)[expected_message]
    )
    Path("out").write_text("old")
    message = densenet.error("run x.npz k.npz -o out")
    assert name in message and expected_message in message
    assert Path("out").read_text() == "old"
    assert sorted(os.listdir()) == ["k.npz", "out", "x.npz"]


@pytest.mark.parametrize("layer_count", [1, 2, 12])
def test_swapped_and_missing_arguments(densenet, layer_count):
    np.savez("k.npz", *KERNELS[:layer_count])
    assert "swapped" in densenet.error("run k.npz x.npz")
    assert "nothing.npz: No such file" in densenet.error("run nothing.npz k.npz")
    assert "kernel file" in densenet.error("run x.npz")


def test_limits_are_checked_before_any_data_is_read(densenet):
    with open("huge.npy", "wb") as file:
        file.write(encode_npy_header((1, 12_000, 12_000, 4), X.dtype))
        file.truncate(file.tell() + 12_000**2 * 16)
    assert "limit of 2 GiB" in densenet.error("run huge.npy k.npz")
    np.savez("many.npz", *[np.ones((1, 1, 4, 1), "f4")] * 10_001)
    assert "10,001 layers" in densenet.error("run x.npz many.npz")


@pytest.mark.parametrize(
    "variant", ["npy", "compressed", "ragged npy", "ragged npz", "beside scalars"]
)
def test_corrupt_files_give_a_result_or_a_densenet_error(densenet, variant):
    rng = np.random.RandomState(0)
    original = (INPUT_FILES | KERNEL_FILES)[variant]
    for _ in range(120):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            data[rng.randint(-200, 400)] = rng.randint(256)
        Path("fuzzed").write_bytes(
            data[: rng.choice([len(data), rng.randint(len(data))], p=[0.9, 0.1])]
        )
        for command_line in [
            "run fuzzed k.npz" if variant in INPUT_FILES else "run x.npz fuzzed",
            "inspect fuzzed",
        ]:
            result = densenet(command_line, "--json")
            assert result.code in (0, 2) and "bug in densenet" not in result.err, result.err
