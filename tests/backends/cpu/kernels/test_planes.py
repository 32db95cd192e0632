import numpy as np
import pytest

from densenet_cli.backends.cpu.kernels.planes import Convolver, convert_to_planes, view_as_nhwc
from densenet_cli.reference.block import convolve
from tests.support import create_normal_array


@pytest.mark.parametrize("first_weight", [1, np.nan, np.inf])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("shape", [(2, 5, 6), (3, 40, 200)], ids=["one band", "three bands"])
def test_convolver_matches_reference(first_weight, dtype, tolerance, shape):
    x = create_normal_array(*shape, 3)
    kernel = create_normal_array(4, 3, 3, 2, seed=1)
    kernel[0, 0, 0, 0] = first_weight
    actual = view_as_nhwc(Convolver()(convert_to_planes(x, dtype), kernel))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, convolve(x, kernel), atol=tolerance)
