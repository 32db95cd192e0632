"""Whatever a checkpoint's names and key order, it gives PyTorch's logits or is refused."""

import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.torch_models import DenseNet
from densenet_cli import DenseNetError, load_model
from densenet_cli.model.presets import build_network_shape
from tests.support import create_normal_array

INPUT = create_normal_array(4, 32, 32, 3)
CASE_COUNT = 30


def create_random_network(generator):
    """Return the state dict and the logits of a network with recorded running statistics.

    Small widths make many shapes equal, so that names and statistics have to decide.
    """
    if generator.random() < 0.8:
        layer_counts = [generator.randint(1, 4) for _ in range(generator.randint(1, 3))]
    else:
        layer_counts = [11, 2]  # Layer 10 sorts before layer 2 as text.
    shape = build_network_shape(
        layer_counts,
        generator.choice([2, 4]),
        bottleneck=generator.random() < 0.6,
        compression=generator.choice([0.5, 1]),
        stem=generator.choice(["cifar", "cifar with BN", "imagenet"]),
        classes=5,
    )
    torch.manual_seed(generator.randrange(99))
    module = DenseNet(shape, new_first=generator.random() < 0.5)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        for seed in range(3):
            module.train()(torch.from_numpy(create_normal_array(*INPUT.shape, seed=seed)))
        return module.state_dict(), module.eval()(torch.from_numpy(INPUT)).numpy()


@pytest.fixture(scope="module")
def networks():
    return [create_random_network(random.Random(seed)) for seed in range(CASE_COUNT)]


def draw_word(generator):
    return "".join(generator.choices("abcdefghijklmnop", k=5))


def replace_words(paths, generator):
    words = sorted(set(re.findall("[a-z]+", " ".join(paths))))
    replacements = {word: draw_word(generator) for word in words}
    separator = generator.choice([".", "_", ".inner."])
    prefix = generator.choice(["", "module.", "a.b."])
    return [
        prefix
        + re.sub("[a-z]+", lambda match: replacements[match[0]], path).replace(".", separator)
        for path in paths
    ]


def number_consecutively(paths, generator):
    step = generator.randint(1, 3)
    return [str(step * index) for index in range(len(paths))]


def number_within_parents(paths, generator):
    """Name the modules as nested nn.Sequential containers do."""
    children_by_parent = {}
    numbered_paths = []
    for path in paths:
        names = path.split(".")
        numbers = []
        for depth, name in enumerate(names):
            siblings = children_by_parent.setdefault(tuple(names[:depth]), {})
            numbers.append(str(siblings.setdefault(name, len(siblings))))
        numbered_paths.append(".".join(numbers))
    return numbered_paths


def number_within_types(paths, generator):
    types = ["bn" if "norm" in path else "conv" if "conv" in path else "fc" for path in paths]
    return [f"{name}_{types[:index].count(name)}" for index, name in enumerate(types)]


def group_into_module_lists(paths, generator):
    """Put the dense layers' first BNs in one list, their first kernels in another, and so on."""
    return [
        re.sub(r"features.denseblock(\d+).denselayer(\d+).(\w+)", r"\3s.\1.\2", path)
        .replace("1s", "_a")
        .replace("2s", "_b")
        for path in paths
    ]


def randomize_components(paths, generator):
    replacements = {
        name: draw_word(generator) + generator.choice(["", str(generator.randrange(20))])
        for path in paths
        for name in path.split(".")
    }
    return [".".join(map(replacements.get, path.split("."))) for path in paths]


def randomize_paths(paths, generator):
    return [draw_word(generator) for _ in paths]


def swap_numbers(paths, generator):
    word = generator.choice(["norm", "conv", "denselayer", "denseblock", "transition"])
    return [
        re.sub(f"{word}([12])", lambda match: f"{word}{3 - int(match[1])}", path) for path in paths
    ]


#: The naming schemes that preserve the execution order, and so must always open.
ORDERED_SCHEMES = [
    replace_words,
    number_consecutively,
    number_within_parents,
    number_within_types,
    group_into_module_lists,
]


def rename_keys(state_dict, rename_paths, generator):
    paths = list(dict.fromkeys(key.rpartition(".")[0] for key in state_dict))
    new_paths = dict(zip(paths, rename_paths(paths, generator), strict=True))
    renamed = {}
    for key, tensor in state_dict.items():
        path, _, name = key.rpartition(".")
        renamed[f"{new_paths[path]}.{name}"] = tensor.contiguous()
    return renamed


@pytest.mark.parametrize(
    "rename_paths", [*ORDERED_SCHEMES, randomize_components, randomize_paths, swap_numbers]
)
def test_any_names_give_the_logits_or_an_error(tmp_path, networks, rename_paths):
    opened_count = 0
    for seed, (state_dict, expected) in enumerate(networks):
        renamed = rename_keys(state_dict, rename_paths, random.Random(seed))
        torch.save(renamed, tmp_path / "model.pth")
        save_file(renamed, tmp_path / "model.safetensors")
        for file_name in ("model.pth", "model.safetensors"):
            try:
                actual = load_model(tmp_path / file_name)(INPUT)
            except DenseNetError as error:
                assert rename_paths not in ORDERED_SCHEMES, (seed, file_name, error)
                continue
            np.testing.assert_allclose(
                actual, expected, rtol=1e-3, atol=1e-3, err_msg=f"seed {seed}, {file_name}"
            )
            opened_count += 1
    assert opened_count >= 10
