"""Images of any size are resized and cropped to a network's input."""

import numpy as np
import pytest

from densenet_cli.data.pixels import resize_sample
from densenet_cli.data.preprocessing import Preprocessing
from tests.support import create_pixels


@pytest.mark.parametrize("image_size", [(50, 80), (81, 33), (7, 7), (20, 20)])
@pytest.mark.parametrize("size", [(16, 16), (16, 30), (23, 16)])
@pytest.mark.parametrize("resize", [16, 19])
def test_any_image_fills_any_crop(image_size, size, resize):
    image = np.full((*image_size, 3), 200, np.uint8)
    actual = resize_sample(image, Preprocessing(size, resize), 3)
    np.testing.assert_array_equal(actual, np.full((*size, 3), 200))


def test_crop_is_centered():
    image = create_pixels(20, 30, 3)
    actual = resize_sample(image, Preprocessing((16, 16), 20, "bicubic"), 3)
    np.testing.assert_array_equal(actual, image[2:18, 7:23])


def test_crop_of_thin_image_is_centered():
    image = np.zeros((2001, 1, 3), np.uint8)
    image[990:1011] = 200
    assert (resize_sample(image, Preprocessing((16, 16), 16, "bicubic"), 3) == 200).all()


def test_gray_and_color_are_converted():
    gray = create_pixels(8, 8, 1)
    color = np.repeat(gray, 3, axis=2)
    settings = Preprocessing((8, 8), 8)
    np.testing.assert_array_equal(resize_sample(gray, settings, 3), color)
    np.testing.assert_array_equal(resize_sample(color, settings, 1), gray)
    assert resize_sample(color, settings, 3) is color
