"""The values of `--recipe`: the networks and data sets of Table 2 in the DenseNet paper.

Huang, Liu, van der Maaten and Weinberger, "Densely Connected Convolutional Networks", 2017.
"""

from typing import Any, NamedTuple

from densenet_cli.errors import DenseNetError, format_list

# The networks without bottlenecks start with 16 channels, and the others with the default 2k.
_NETWORKS: dict[str, dict[str, Any]] = {
    "densenet-40-12": {"depth": 40, "k": 12, "c0": 16},
    "densenet-100-12": {"depth": 100, "k": 12, "c0": 16},
    "densenet-100-24": {"depth": 100, "k": 24, "c0": 16},
    "densenet-bc-100-12": {"depth": 100, "k": 12, "bc": True},
    "densenet-bc-250-24": {"depth": 250, "k": 24, "bc": True},
    "densenet-bc-190-40": {"depth": 190, "k": 40, "bc": True},
}
# The paper's final CIFAR runs use all training images, and report the last epoch.
_CIFAR_SETTINGS: dict[str, Any] = {"epochs": 300, "normalize": "channels", "validation": 0}
SVHN_SETTINGS: dict[str, Any] = {"epochs": 40, "normalize": "255", "validation": 6000}
#: Each data set's class count, and the fields of `Recipe` for it.
_DATASETS: dict[str, tuple[int, dict[str, Any]]] = {
    "c10": (10, _CIFAR_SETTINGS | {"augment": False}),
    "c10+": (10, _CIFAR_SETTINGS | {"augment": True}),
    "c100": (100, _CIFAR_SETTINGS | {"augment": False}),
    "c100+": (100, _CIFAR_SETTINGS | {"augment": True}),
    "svhn": (10, SVHN_SETTINGS | {"augment": False}),
}


class PaperRecipe(NamedTuple):
    name: str
    #: The keyword arguments of `build_paper_shape`.
    architecture: dict[str, Any]
    class_count: int
    #: The fields of `Recipe` that depend on the data set.
    settings: dict[str, Any]


def get_paper_recipe(name: str) -> PaperRecipe:
    """Look up `name`, which is NETWORK-DATASET, such as "densenet-bc-100-12-c10+"."""
    network_name, _, dataset_name = str(name).lower().rpartition("-")
    if network_name not in _NETWORKS or dataset_name not in _DATASETS:
        raise DenseNetError(
            f"--recipe is {name}, but must be NETWORK-DATASET, such as densenet-bc-100-12-c10+.",
            f"The networks are {format_list(_NETWORKS)}. "
            f"The data sets are {format_list(_DATASETS)}.",
        )
    return PaperRecipe(name, _NETWORKS[network_name], *_DATASETS[dataset_name])
