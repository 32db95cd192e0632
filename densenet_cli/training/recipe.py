"""The hyperparameters of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from densenet_cli.errors import DenseNetError

#: The fields of `Recipe`, which are also keys in state files and in the JSON report.
RECIPE_KEYS = (
    "epochs",
    "batch_size",
    "lr",
    "weight_decay",
    "dropout",
    "augment",
    "schedule",
    "normalize",
    "validation",
    "freeze",
    "balance",
    "multi_label",
    "seed",
)


@dataclass(frozen=True)
class Recipe:
    """Each field is named after its flag. The defaults are the paper's for CIFAR."""

    epochs: int = 300
    batch_size: int = 64
    lr: float = 0.1
    weight_decay: float = 1e-4
    dropout: float = 0.0
    augment: bool = False
    schedule: str = "step"
    normalize: str = "channels"
    #: The number of validation images. With 0, the last epoch is saved.
    validation: int = 0
    freeze: bool = False
    balance: bool = False
    #: This has no flag: it follows from the labels.
    multi_label: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, requirement in [
            ("epochs", self.epochs >= 1, "at least 1"),
            ("batch_size", self.batch_size >= 1, "at least 1"),
            ("lr", 0 <= self.lr < math.inf, "finite and not negative"),
            ("weight_decay", 0 <= self.weight_decay < math.inf, "finite and not negative"),
            ("dropout", 0 <= self.dropout < 1, "at least 0 and less than 1"),
            ("schedule", self.schedule in ("step", "cosine"), "step or cosine"),
            ("normalize", self.normalize in ("channels", "255"), "channels or 255"),
            ("validation", self.validation >= 0, "at least 0"),
            ("seed", 0 <= self.seed < 1 << 32, "at least 0 and less than 2³²"),
        ]:
            if not is_valid:
                raise DenseNetError(
                    f"{format_flag(name)} is {getattr(self, name)}, but must be {requirement}."
                )
        if self.freeze and (self.augment or self.dropout):
            conflict = "--augment" if self.augment else f"--dropout {self.dropout}"
            raise DenseNetError(
                f"--freeze computes each image's features once, so it excludes {conflict}."
            )

    def compute_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of `epoch`, which counts from 0."""
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        if epoch >= 0.75 * self.epochs:
            return self.lr / 100
        if epoch >= 0.5 * self.epochs:
            return self.lr / 10
        return float(self.lr)


def format_flag(keyword: str) -> str:
    """Return the command-line flag for a keyword argument of `train`."""
    return "--from" if keyword == "source" else f"--{keyword.replace('_', '-')}"


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in RECIPE_KEYS}


def deserialize_recipe(fields: Mapping[str, Any]) -> Recipe:
    return Recipe(**{key: fields[key] for key in RECIPE_KEYS})
