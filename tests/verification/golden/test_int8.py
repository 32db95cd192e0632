"""int8 golden files against an independent int64 implementation."""

import numpy as np

GENERATE = "generate --c0 8 --k 4 --layers 3 --size 16 --batch 2 --dtype int8 -o g"


def compute_int8_block(x, arrays):
    for layer_index in range(3):
        kernel, multiplier, shift = (
            arrays[f"layer{layer_index}.conv1.{name}"].astype(np.int64)
            for name in ("weight", "multiplier", "shift")
        )
        padded = np.pad(np.maximum(x, 0), [(0, 0), (1, 1), (1, 1), (0, 0)])
        sums = sum(padded[:, i : i + 16, j : j + 16] @ kernel[i, j] for i, j in np.ndindex(3, 3))
        output = np.clip((sums * multiplier + (1 << (shift - 1))) >> shift, -128, 127)
        x = np.concatenate([x, output], axis=3)
    return x.astype(np.int8)


def test_the_output_follows_the_documented_arithmetic_and_rarely_saturates(densenet):
    densenet.ok(GENERATE)
    actual = np.load("g/expected.npy")
    expected = compute_int8_block(np.load("g/input.npz")["input"], np.load("g/kernels.npz"))
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert 0.002 < np.isin(actual[..., 8:], [-128, 127]).mean() < 0.03
    assert densenet.json("inspect g/kernels.npz")["block"]["num_layers"] == 3
    densenet.ok("compare g/expected.npy g/input.npz --kernels g/kernels.npz --no-isolate")


def test_values_and_flags_outside_int8_are_refused(densenet):
    densenet.ok(GENERATE)
    np.save("x.npy", np.full((1, 4, 4, 8), 0.5))
    assert "0.5" in densenet.error("run x.npy g/kernels.npz")
    assert "an int8 block" in densenet.error("run g --dtype float32")
    assert "--precision" in densenet.error("compare g/expected.npy g --precision float16")
    assert "int8" in densenet.error("convert g/kernels.npz -o k.onnx")
    arrays = dict(np.load("g/kernels.npz"))
    for name, value in [("shift", 0), ("shift", 63), ("multiplier", 2**31), ("weight", 200)]:
        key = f"layer1.conv1.{name}"
        np.savez("k.npz", **arrays | {key: np.full(arrays[key].shape, value)})
        message = densenet.error("run g k.npz")
        assert "k.npz" in message and str(value) in message
