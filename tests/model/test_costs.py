import pytest

from densenet_cli.model.costs import compute_costs
from densenet_cli.model.presets import PRESETS, build_network_shape


@pytest.mark.parametrize(
    ("name", "parameter_count", "giga_macs", "decimals"),
    [
        ("densenet121", 7_978_856, 2.834, 3),
        ("densenet169", 14_149_480, 3.36, 2),
        ("densenet201", 20_013_928, 4.291, 3),
    ],
)
@pytest.mark.parametrize("per_layer", [False, True])
def test_imagenet_networks_have_the_published_costs(
    name, parameter_count, giga_macs, decimals, per_layer
):
    costs = list(compute_costs(PRESETS[name], (224, 224), per_layer=per_layer))
    assert sum(cost.parameter_count for cost in costs) == parameter_count
    assert round(sum(cost.mac_count for cost in costs) / 1e9, decimals) == giga_macs


def test_the_peak_is_the_largest_input_and_output_of_one_step():
    shape = build_network_shape([1, 1], 2, bottleneck=True, compression=0.5, stem="imagenet")
    peaks = {cost.name: cost.peak_value_count for cost in compute_costs(shape, (16, 16))}
    assert peaks == {
        "stem": 16 * 16 * 3 + 8 * 8 * 4,
        "block 1": 4 * 4 * (4 + 8 + 2),
        "transition 1": 4 * 4 * (6 + 3),
        "block 2": 2 * 2 * (3 + 8 + 2),
        "classifier": 2 * 2 * 5 + 5,
    }


def test_summary_sizes_an_image_that_is_too_large_to_run(densenet):
    report = densenet.json("summary densenet121 --size 40000")
    assert report["stages"][0]["output_shape"] == [10_000, 10_000, 64]
