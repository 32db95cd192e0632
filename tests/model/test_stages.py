import pytest

from densenet_cli.errors import DenseNetError
from densenet_cli.model.presets import PRESETS

SHAPE = PRESETS["densenet121"]


def test_the_stem_rounds_sizes_up_and_transitions_round_them_down():
    heights = [height for height, _ in SHAPE.compute_output_sizes((105, 224))]
    assert heights == [27, 27, 13, 13, 6, 6, 3, 3, 1]


def test_the_error_names_the_smallest_valid_image():
    assert SHAPE.compute_output_sizes((29, 29))[-2] == (1, 1)
    with pytest.raises(DenseNetError, match="too small") as error_info:
        SHAPE.compute_output_sizes((28, 224))
    assert "29×29" in error_info.value.hint


def test_an_image_past_the_memory_limit_is_refused():
    with pytest.raises(DenseNetError, match="limit of 2 GiB"):
        SHAPE.compute_output_sizes((40_000, 40_000))
