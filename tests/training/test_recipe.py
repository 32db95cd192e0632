"""Learning rate schedules, and the recipes of the paper's Table 2."""

import numpy as np
import pytest

from densenet_cli.model.presets import build_paper_shape
from densenet_cli.training.paper_recipes import get_paper_recipe
from densenet_cli.training.recipe import Recipe
from tests.support import create_pixels


@pytest.fixture
def ten_classes(densenet):
    np.savez("data.npz", x_train=create_pixels(20, 4, 4, 3), y_train=np.arange(20) % 10)


def test_the_step_schedule_drops_at_a_half_and_at_three_quarters():
    learning_rates = [Recipe().compute_learning_rate(epoch) for epoch in (149, 150, 224, 225)]
    assert learning_rates == [0.1, 0.01, 0.01, 0.001]


def test_the_cosine_schedule():
    recipe = Recipe(epochs=4, lr=1, schedule="cosine")
    learning_rates = [recipe.compute_learning_rate(epoch) for epoch in range(4)]
    assert learning_rates == pytest.approx([1, 0.853553, 0.5, 0.146447], abs=1e-6)


@pytest.mark.parametrize(
    ("network", "expected_millions"),
    [
        ("densenet-40-12", 1.0),
        ("densenet-100-12", 7.0),
        ("densenet-100-24", 27.2),
        ("densenet-bc-100-12", 0.8),
        ("densenet-bc-250-24", 15.3),
        ("densenet-bc-190-40", 25.6),
    ],
)
def test_parameter_counts_match_the_paper(network, expected_millions):
    shape = build_paper_shape(**get_paper_recipe(f"{network}-c10").architecture)
    assert round(shape.parameter_count / 1e6, 1) == expected_millions


@pytest.mark.parametrize(
    ("dataset", "flags", "expected_settings"),
    [
        ("c10+", "", {"augment": True, "dropout": 0, "normalize": "channels", "validation": 0}),
        ("C10", "", {"augment": False, "dropout": 0.2, "normalize": "channels", "validation": 0}),
        ("svhn", "--validation 5", {"augment": False, "dropout": 0.2, "normalize": "255"}),
    ],
)
def test_a_recipe_applies_to_arrays(densenet, ten_classes, dataset, flags, expected_settings):
    command = f"train data.npz --recipe densenet-40-12-{dataset} --epochs 1 {flags} -o run"
    report = densenet.json(command)
    assert report["params"] == 1_019_722
    assert report["settings"].items() >= (expected_settings | {"batch_size": 64, "lr": 0.1}).items()
    assert densenet.json(f"{command} --resume")["resumed"]


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("densenet-40-12-c100+", "has 10 classes, but"),
        ("densenet-40-12-svhn", "too few for --validation 6000"),
        ("densenet-40-12", "The data sets are c10, c10+"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(densenet, ten_classes, name, expected_message):
    assert expected_message in densenet.error(f"train data.npz --recipe {name} -o run")
