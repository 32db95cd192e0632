from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli import load_model
from densenet_cli.model.lowering import EMBEDDING
from densenet_cli.reference.network import compute_network_outputs
from tests.inference.sample_model import (
    CLASS_NAMES,
    IMAGES,
    compute_reference_logits,
    normalize_pixels,
    save_model_and_images,
)
from tests.support import NETWORKS, NORMALIZATION_FLAGS, create_pixels, measure_peak_mib, save_model


@pytest.fixture(autouse=True)
def logits(densenet):
    return save_model_and_images()


@pytest.mark.parametrize("thread_count", [1, 2])
def test_files_directories_and_arrays_keep_argument_order(densenet, logits, thread_count):
    np.save("one.npy", IMAGES[1])
    report = densenet.json(
        f"predict m images/all/3.png x.npy one.npy images --top 2 -o out --threads {thread_count}"
    )
    expected = logits[[3, 0, 1, 2, 3, 4, 1, 0, 1, 2, 3, 4]]
    np.testing.assert_allclose(np.load("out"), expected, atol=1e-5)
    assert [row["image"] for row in report["predictions"][:2]] == ["images/all/3.png", "x.npy[0]"]
    top_class, _ = report["predictions"][0]["top"]
    assert top_class["label"] == CLASS_NAMES[logits[3].argmax()]
    expected_probability = np.exp(logits[3]).max() / np.exp(logits[3]).sum()
    assert top_class["probability"] == pytest.approx(expected_probability, rel=1e-4)


def test_embeddings_and_logits_are_written_together(densenet, logits):
    report = densenet.json("predict m x.npy -o out --embeddings features")
    assert report == densenet.json("predict m x.npy")
    expected = compute_network_outputs(load_model("m").network, normalize_pixels(IMAGES))[EMBEDDING]
    np.testing.assert_allclose(np.load("features"), expected, atol=1e-5)
    np.testing.assert_allclose(np.load("out"), logits, atol=1e-5)
    assert "same file" in densenet.error("predict m x.npy -o out --embeddings ./out")


def test_a_two_dimensional_array_is_one_grayscale_image(densenet):
    np.save("gray.npy", IMAGES[0, ..., 0])
    Image.fromarray(IMAGES[0, ..., 0]).save("gray.png")
    from_array, from_file = densenet.json("predict m gray.npy gray.png")["predictions"]
    assert from_array["top"] == from_file["top"]


def test_unreadable_images_are_named_and_the_others_are_classified(densenet):
    Path("images/all/2.png").write_bytes(Path("images/all/2.png").read_bytes()[:200])
    result = densenet("predict m images missing.jpg -o out")
    assert result.code == 2
    assert "2.png" in result.err and "missing.jpg" in result.err
    assert "4.png" in result.out and "2.png" not in result.out
    assert not Path("out").exists()


def test_float_arrays_require_the_normalized_flag(densenet, logits):
    np.save("floats.npy", normalize_pixels(IMAGES))
    assert "--normalized" in densenet.error("predict m floats.npy")
    densenet.ok("predict m floats.npy --normalized -o out")
    np.testing.assert_allclose(np.load("out"), logits, atol=1e-5)


def test_nchw_arrays_are_rejected(densenet):
    np.save("nchw.npy", IMAGES.transpose(0, 3, 1, 2))
    assert "(N, H, W, C)" in densenet.error("predict m nchw.npy")


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("", "--mean and --std"),
        ("--mean 123.675,116.28,103.53 --std 0.2", "0.4850"),
        ("--mean 0 --std 0", "above 0"),
        ("--mean 0,0 --std 1", "2 values"),
    ],
)
def test_a_missing_or_invalid_normalization_is_rejected(densenet, flags, expected_message):
    save_model("m", mean=None, std=None)
    assert expected_message in densenet.error(f"predict m x.npy {flags}")


@pytest.mark.parametrize(
    ("flags", "size", "resize"),
    [("", 224, 256), ("--size 112", 112, 128), ("--size 32 --resize 32", 32, 32)],
)
def test_resize_follows_size_in_proportion(densenet, flags, size, resize):
    save_model("m", NETWORKS["imagenet"], mean=None, std=None)
    settings = densenet.json(f"predict m x.npy {NORMALIZATION_FLAGS} {flags}")["preprocessing"]
    assert settings["size"] == [size, size]
    assert settings["resize"] == resize
    assert settings["mean"] == [0.5, 0.4, 0.3]


def test_a_single_output_model_of_grayscale_images_uses_a_sigmoid(densenet):
    network = save_model("m", replace(NETWORKS["bc"], class_count=1, in_channels=1))
    gray_image = np.asarray(Image.fromarray(IMAGES[0]).convert("L"))
    logit = compute_reference_logits(network, gray_image[None, ..., None]).item()
    (top_class,) = densenet.json("predict m images/all/0.png")["predictions"][0]["top"]
    assert top_class["probability"] == pytest.approx(1 / (1 + np.exp(-logit)), rel=1e-4)
    np.savez("data.npz", x_test=gray_image[None], y_test=[1])
    report = densenet.json("eval m data.npz")
    assert report["loss"] == pytest.approx(np.log1p(np.exp(-logit)), rel=1e-4)
    assert report["top1"] == (logit > 0)


def test_the_device_flags_reach_the_backend(densenet):
    np.savez("data.npz", x_test=IMAGES, y_test=[0] * 5)
    for command in ("predict m x.npy", "eval m data.npz"):
        assert "'tpu'" in densenet.error(f"{command} --device tpu")
        assert "only to a GPU" in densenet.error(f"{command} --compute-precision tf32")


def test_conversion_to_safetensors_preserves_the_predictions(densenet):
    densenet.ok(f"convert m -o a.safetensors {NORMALIZATION_FLAGS} --size 16")
    densenet.ok("convert a.safetensors -o b.safetensors")
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    expected = densenet.json(f"predict m x.npy {NORMALIZATION_FLAGS} --size 16")
    assert densenet.json("predict b.safetensors x.npy") == expected
    assert ".safetensors, .onnx" in densenet.error("convert m -o m.pt")


def test_an_output_never_replaces_the_model_or_its_labels(densenet):
    Path("m").rename("model.safetensors")
    assert "is also the input" in densenet.error("predict . x.npy -o model.safetensors")
    assert "is also the input" in densenet.error("convert . -o model.safetensors")
    Path("names").write_text("a\nb\nc\nd")
    assert "is also the input" in densenet.error("predict . x.npy --labels names -o names")


def test_an_ambiguous_bit_depth_is_required_and_stored(densenet):
    plane = IMAGES[0, ..., 0]
    Image.fromarray(plane).save("8.png")
    Image.fromarray(np.rint(plane * (4095 / 255)).astype(np.uint16)).save("12.png")
    assert "--bit-depth" in densenet.error("predict m 12.png")
    densenet.ok("convert m --bit-depth 12 -o m.safetensors")
    from_8_bits, from_12_bits = densenet.json("predict m.safetensors 8.png 12.png")["predictions"]
    assert from_8_bits["top"] == from_12_bits["top"]


@pytest.mark.parametrize("format_flag", ["--json", "--csv", ""])
def test_a_report_streams_its_rows(format_flag):
    save_model("m", NETWORKS["plain"], size=(2, 2))
    peaks_mib = []
    for image_count in (3000, 15_000):
        np.save("x.npy", create_pixels(image_count, 2, 2, 3))
        peaks_mib.append(measure_peak_mib(f"predict m x.npy {format_flag}"))
    assert peaks_mib[1] - peaks_mib[0] < 12
