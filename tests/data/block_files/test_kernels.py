"""Kernel files with named arrays."""

import numpy as np
import pytest

from densenet_cli.data.block_files.kernels import serialize_block
from densenet_cli.reference import block as reference_block
from tests.support import NETWORKS, create_normal_array, create_parameters


@pytest.mark.parametrize("name", ["plain", "bc"])
def test_keys_determine_the_order_of_a_bn_block(densenet, name):
    block = create_parameters(NETWORKS[name]).network.get_block(0)
    x = create_normal_array(2, 5, 5, 6)
    np.savez("both.npz", x=x, **dict(reversed(serialize_block(block).items())))
    densenet.ok("run both.npz --exact -o out.npy")
    np.testing.assert_array_equal(
        np.load("out.npy"), reference_block.compute_dense_block(x, block, "f4")
    )
    assert densenet.json("inspect both.npz")["block"] == {"c0": 6, "k": 3, "num_layers": 2}


@pytest.mark.parametrize(
    ("replacements", "expected_message"),
    [
        ({"layer1.norm2.bias": None}, "layer1.norm2.bias is missing"),
        ({"format_version": None}, "format_version is missing"),
        ({"eps": None}, "eps is missing"),
        ({"format_version": 2}, "Upgrade"),
        ({"layer0.conv1.bias": np.ones(12)}, "layer0.conv1.bias (12,) would be ignored"),
        ({"layer1.conv1.weight": create_normal_array(1, 1, 8, 12)}, "requires (1, 1, 9, 12)"),
    ],
)
def test_invalid_bn_blocks_are_refused(densenet, replacements, expected_message):
    arrays = serialize_block(create_parameters(NETWORKS["bc"]).network.get_block(0)) | replacements
    np.savez("k.npz", **{key: value for key, value in arrays.items() if value is not None})
    np.save("x.npy", create_normal_array(1, 4, 4, 6))
    assert expected_message in densenet.error("run x.npy k.npz")
