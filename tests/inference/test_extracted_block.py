import numpy as np
import pytest

from densenet_cli import load_model
from densenet_cli.reference.block import convolve
from tests.inference.sample_model import IMAGES, normalize_pixels, save_model_and_images


@pytest.mark.parametrize("image_flag", ["", "--image images/all/0.png"])
def test_an_extracted_block_runs_and_matches(densenet, image_flag):
    save_model_and_images()
    densenet.ok(f"extract m --block 3 -o g {image_flag}")
    densenet.ok("run g/input.npz g/kernels.npz -o out.npy")
    report = densenet.json("compare out.npy g/expected.npy --kernels g/kernels.npz --isolate")
    assert report["wrong_layers"] == []
    assert "blocks 1 to 3" in densenet.error("extract m --block 4 -o g")


def test_the_first_blocks_input_is_the_stems_output_for_the_first_image(densenet):
    save_model_and_images()
    densenet.ok("extract m --block 1 -o g --image x.npy")
    expected = convolve(normalize_pixels(IMAGES[:1]), load_model("m").network.stem.kernel)
    np.testing.assert_allclose(np.load("g/input.npz")["input"], expected, atol=1e-5)
