import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli import DenseNetError, load_model
from tests.inference.sample_model import CLASS_NAMES, IMAGES, save_model_and_images
from tests.support import save_model


@pytest.fixture(autouse=True)
def logits(densenet):
    return save_model_and_images()


def test_preprocessed_images_give_the_reference_logits(logits):
    model = load_model("m")
    x = model.preprocess(["images/all/0.png", IMAGES[1]])
    np.testing.assert_allclose(model(x), logits[:2], atol=1e-5)
    classifier = model.network.head.kernel[0, 0]
    actual = model.embed(x) @ classifier + model.network.bias
    np.testing.assert_allclose(actual, logits[:2], atol=1e-5)


def test_a_model_can_be_pickled_after_it_has_run():
    model = load_model("m", threads=1)
    x = model.preprocess(IMAGES)
    expected = model(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), expected)


def test_preprocess_accepts_each_form_of_a_color_image():
    model = load_model("m")
    expected = model.preprocess([IMAGES[0]])
    path = "images/all/0.png"
    for image in (path, Path(path), Image.fromarray(IMAGES[0]), IMAGES[0], IMAGES[:1]):
        np.testing.assert_array_equal(model.preprocess(image), expected, strict=True)


def test_preprocess_accepts_each_form_of_a_grayscale_image():
    model = load_model("m")
    plane = IMAGES[0, ..., 0]
    expected = model.preprocess([np.dstack([plane] * 3)])
    for image in (plane, [plane], plane[None], [Image.fromarray(plane)]):
        np.testing.assert_array_equal(model.preprocess(image), expected, strict=True)


def test_an_empty_batch_gives_no_logits():
    model = load_model("m")
    assert model(model.preprocess([])).shape == (0, 4)


@pytest.mark.parametrize("image", [IMAGES[0] / 255, IMAGES[0].astype(int)])
def test_preprocess_rejects_arrays_that_are_not_uint8(image):
    with pytest.raises(DenseNetError, match="uint8 is needed"):
        load_model("m").preprocess([image])


@pytest.mark.parametrize(
    ("x", "expected_message"),
    [(IMAGES, "is uint8"), (np.zeros((1, 32, 32, 2)), "2 channels"), (np.zeros(3), "N, H, W, C")],
)
def test_a_call_rejects_anything_but_normalized_nhwc_floats(x, expected_message):
    model = load_model("m")
    for function in (model, model.embed):
        with pytest.raises(DenseNetError, match=expected_message):
            function(x)


def test_overrides_accept_zero_scalars_and_numpy_values():
    model = load_model(
        "m",
        threads=np.int64(2),
        mean=0,
        std=np.full(3, 0.5, np.float32),
        size=np.int64(16),
        resize=np.int32(20),
        labels=np.array(CLASS_NAMES[::-1]),
    )
    settings = model.preprocessing
    assert (settings.mean, settings.std) == ((0,) * 3, (0.5,) * 3)
    assert (settings.size, settings.resize) == ((16, 16), 20)
    assert json.dumps(model.label(np.int64(0))) == '"dog"'


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"fit": "pad"}, "fit is 'pad', but must be one of crop, stretch"),
        ({"size": 1.5}, "size is 1.5"),
        ({"size": "32"}, "size is 32"),
        ({"size": (8, 8, 3)}, "one or two positive integers"),
        ({"bit_depth": 17}, "bit_depth is 17"),
        ({"labels": ["a"]}, "1 labels for 4 classes"),
        ({"activation": "calibrated"}, "0 thresholds"),
        ({"fit": "stretch", "resize": 40}, "--resize 40"),
    ],
)
def test_invalid_overrides_are_named(overrides, expected_message):
    with pytest.raises(DenseNetError, match=expected_message):
        load_model("m", **overrides)


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="interpolation"):
        load_model("m", interpolation="nearest")


def test_calibration_maps_each_threshold_to_one_half_and_skips_untrained_outputs():
    save_model("m", activation="calibrated", thresholds=(0.1, 0.9, None, 0.5))
    sigmoids = np.array([[0.1, 0.45, 0.99, 0.75]])
    probabilities, ranking = load_model("m").rank_outputs(np.log(sigmoids / (1 - sigmoids)))
    assert probabilities[0, [0, 1, 3]] == pytest.approx([0.5, 0.25, 0.75])
    assert ranking.tolist() == [[3, 0, 1]]
