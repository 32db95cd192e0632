"""The comparison accepts other runtimes' outputs on trained blocks and photos."""

import pytest

from benchmarks.cases import PRETRAINED_MODELS, list_photos
from benchmarks.correct_implementations import CORRECT_IMPLEMENTATIONS
from benchmarks.verdict import run_compare
from densenet_cli import load_model
from densenet_cli.io.npy import wrap_array
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.verification.vectors.floats import generate_uniform_block

pytestmark = pytest.mark.real


def assert_all_implementations_pass(block, x):
    failed_names = [
        name
        for name, (implementation, precision) in CORRECT_IMPLEMENTATIONS.items()
        if not run_compare(implementation(x, block), x, block, precision)["match"]
    ]
    assert failed_names == []


@pytest.mark.parametrize(("model_index", "block_index"), [(0, 0), (0, 3), (1, 1), (1, 2)])
def test_trained_block(densenet, model_index, block_index):
    model = load_model(PRETRAINED_MODELS[model_index])
    block = model.network.get_block(block_index)
    name = f"block{block_index + 1}"
    output = model.compute_outputs(model.preprocess(list_photos()[1]), [name])[name]
    assert_all_implementations_pass(block, output[:, :14, :14, : block.shape.c0].copy())


def test_generated_block_on_a_photo(densenet):
    x = load_model(PRETRAINED_MODELS[0]).preprocess(list_photos()[1])[:, 60:156, 60:156].copy()
    block = generate_uniform_block(BlockShape(3, 12, 6), 0, wrap_array("", "x", x))
    assert_all_implementations_pass(block, x)
