import numpy as np
import pytest

from densenet_cli import DenseNetError, conv2d
from densenet_cli.reference.block import convolve
from tests.support import create_normal_array

X = create_normal_array(2, 6, 300, 3, dtype=float)


@pytest.mark.parametrize(
    ("padding", "vertical", "horizontal"),
    [
        (np.uint8(2), 2, 2),
        (np.int64(1), 1, 1),
        (np.array(1), 1, 1),
        ((1, 1), 1, 1),
        ([0, 2], 0, 2),
        (np.array([3, 1], np.uint8), 3, 1),
        ("valid", 0, 0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("k", [2, 5])
def test_each_padding_form_equals_explicit_padding(padding, vertical, horizontal, k):
    kernel = create_normal_array(3, 3, 3, k)
    padded = np.pad(X, [(0, 0), (vertical, vertical), (horizontal, horizontal), (0, 0)])
    expected = convolve(padded, kernel)[:, 1:-1, 1:-1]
    np.testing.assert_allclose(conv2d(X, kernel, padding), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("kernel_size", [(3, 3), (1, 1), (2, 2), (4, 7), (9, 1)])
def test_same_padding_is_that_of_dense_block(kernel_size):
    kernel = create_normal_array(*kernel_size, 3, 2)
    actual = conv2d(X, kernel, "same")
    np.testing.assert_allclose(actual, convolve(X, kernel), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel": np.ones((3, 3, 2, 1))}, "3 channels.* 2"),
        ({"kernel": np.ones((7, 5, 3, 1))}, "7×5 kernel does not fit"),
        ({"kernel": np.ones((0, 3, 3, 1)), "padding": "same"}, "0×3 kernel does not fit"),
        ({"kernel": None}, "kernel .*object"),
        ({"x": [[1], [1, 2]]}, "x cannot be converted to an array"),
        ({"padding": -1}, "padding is -1, but cannot be negative"),
        ({"padding": (1, -1)}, r"padding\[1\] is -1, but cannot be negative"),
        ({"padding": 1.5}, "padding is 1.5, but must be an integer"),
        ({"padding": None}, "padding is None"),
        ({"padding": "full"}, "padding is 'full'.*'same' or 'valid'"),
        ({"padding": (1, 1, 1, 1)}, r"padding is \(1, 1, 1, 1\)"),
        ({"padding": ((1, 1), (1, 1))}, r"padding\[0\] is \(1, 1\)"),
        ({"padding": 10**30}, "limit"),
        ({"threads": 0}, "threads is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(DenseNetError, match=message):
        conv2d(**{"x": X, "kernel": np.ones((3, 3, 3, 1))} | arguments)
