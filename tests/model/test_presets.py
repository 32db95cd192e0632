import pytest

from densenet_cli.errors import DenseNetError
from densenet_cli.model.presets import build_paper_shape


@pytest.mark.parametrize(
    ("flags", "name", "parameter_count"),
    [
        ({"depth": 40}, "DenseNet-40-12", 1_059_298),
        ({"depth": 40, "c0": 16}, "DenseNet-40-12", 1_019_722),
        ({"depth": 100}, "DenseNet-100-12", 7_083_538),
        ({"depth": 100, "c0": 16}, "DenseNet-100-12", 6_979_642),
        ({"depth": 100, "bc": True}, "DenseNet-BC-100-12", 769_162),
        ({"depth": 250, "k": 24, "bc": True}, "DenseNet-BC-250-24", 15_324_406),
    ],
)
def test_cifar_networks_have_the_published_parameter_counts(flags, name, parameter_count):
    shape = build_paper_shape(**flags)
    assert (shape.name, shape.parameter_count) == (name, parameter_count)


def test_an_indivisible_depth_names_the_nearest_valid_depths():
    with pytest.raises(DenseNetError, match="depth 101") as error_info:
        build_paper_shape(101, bc=True)
    assert "100 or 106" in error_info.value.hint
