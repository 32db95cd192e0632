"""Find the one DenseNet among a checkpoint's tensors, and the head that follows it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from densenet_cli.checkpoints.checkpoint import create_no_densenet_error
from densenet_cli.checkpoints.grammar import Assignment, WeightedModule
from densenet_cli.checkpoints.tool_artifacts import check_no_reparametrization
from densenet_cli.checkpoints.topology_parser import parse_topology
from densenet_cli.common.arrays import Array, check_real_dtype
from densenet_cli.common.shapes import check_layer_count
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.model.block_weights import BatchNorm

Tensors = Mapping[str, Array]

#: The smallest DenseNet has a stem, one layer's BN and convolution, and the head's BN.
_MIN_MODULE_COUNT = 4
#: A dense layer has at most four modules. One more allows for the stem and the transitions.
_MAX_MODULES_PER_LAYER = 5
_EMA_PREFIX = "state_dict_ema."
_HEADLESS_USES = "It still serves train --from, extract, summary and predict --embeddings."


class Head(NamedTuple):
    """The modules after the global pooling."""

    paths: list[str]
    #: Why they are not a classifier that densenet computes, or None if they are one.
    error: DenseNetError | None


def get_tensor(tensors: Tensors, key: str, shape: tuple[int, ...]) -> Array:
    """Return `tensors[key]`, which must have `shape`, as float32 or float64."""
    if key not in tensors:
        raise DenseNetError(f"{key} is missing.", "The checkpoint must hold the whole network.")
    array = tensors[key]
    check_real_dtype(array.dtype, key)
    if array.shape != shape:
        raise DenseNetError(f"{key} has shape {array.shape}, but its layer needs {shape}.")
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def find_common_prefix(paths: Iterable[str]) -> str:
    """Return the key prefix of the innermost module that contains all `paths`."""
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    common_levels = takewhile(lambda names: len(set(names)) == 1, levels)
    return "".join(f"{names[0]}." for names in common_levels)


def filter_by_key(tensors: Tensors, key: str | None) -> Tensors:
    """Return the tensors under the module `key`, or all of them if it is None."""
    if key is None:
        return tensors
    selected = {name: array for name, array in tensors.items() if name.startswith(f"{key}.")}
    if not selected:
        top_level_names = dict.fromkeys(name.partition(".")[0] for name in tensors)
        raise DenseNetError(
            f"has no weights under {key}, only under {format_list(top_level_names)}.",
            "Choose one with --key.",
        )
    return selected


def _iterate_modules(tensors: Tensors) -> Iterator[WeightedModule]:
    """Yield the convolutions and BNs, in the order of `tensors`."""
    for path in dict.fromkeys(key.rpartition(".")[0] for key in tensors):
        statistic_keys = (f"{path}.running_mean", f"{path}.running_var")
        sizes = [tensors[key].size for key in statistic_keys if key in tensors]
        weight = tensors.get(f"{path}.weight")
        if sizes:
            shape = (sizes[-1],)
            statistics = [get_tensor(tensors, key, shape) for key in statistic_keys]
            yield WeightedModule(path, shape, np.array(statistics, np.float64))
        elif weight is not None and weight.ndim == 4 and weight.size:
            yield WeightedModule(path, weight.shape)


def _check_architecture(tensors: Tensors, modules: Sequence[WeightedModule]) -> None:
    """Refuse by name the architectures whose failure to parse would be hard to understand."""
    check_layer_count(len(modules) // _MAX_MODULES_PER_LAYER)
    for key, array in tensors.items():
        if modules and key.endswith(".weight") and array.ndim in (3, 5):
            raise DenseNetError(
                f"{key} belongs to a {array.ndim - 2}-D DenseNet, but only 2-D ones are read."
            )
    if {module.is_norm for module in modules} != {False, True}:
        check_no_reparametrization(tensors)
        raise create_no_densenet_error()
    has_deep_stem = any(module.path.endswith("features.conv1") for module in modules)
    if has_deep_stem and any("denseblock" in key for key in tensors):
        raise DenseNetError(
            "has the deep stem of timm's densenetblur121d, whose blur pool is not supported."
        )


def _find_nested_networks(
    modules: Sequence[WeightedModule], *, use_file_order: bool
) -> Iterator[tuple[str, Assignment]]:
    """Yield the key prefix and the parse of each subtree of `modules` that is a DenseNet."""
    prefix_length = len(find_common_prefix(module.path for module in modules))
    subtrees = defaultdict(list)
    for module in modules:
        subtrees[module.path[: module.path.find(".", prefix_length) + 1]].append(module)
    for key_prefix, subtree in subtrees.items():
        if key_prefix and _MIN_MODULE_COUNT <= len(subtree) < len(modules):
            try:
                yield key_prefix, parse_topology(subtree, use_file_order=use_file_order)
            except DenseNetError:
                yield from _find_nested_networks(subtree, use_file_order=use_file_order)


def select_network(tensors: Tensors, *, use_file_order: bool) -> tuple[Assignment, Tensors]:
    """Return the parse of one DenseNet, and `tensors` without those of any other DenseNet.

    Among several networks, only a moving average of the weights is selected, as timm does.
    """
    modules = list(_iterate_modules(tensors))
    _check_architecture(tensors, modules)
    try:
        return parse_topology(modules, use_file_order=use_file_order), tensors
    except DenseNetError as error:
        networks = dict(_find_nested_networks(modules, use_file_order=use_file_order))
        if not networks:
            check_no_reparametrization(tensors)
        if len(networks) == 1:
            error.hint = f"--key {min(networks).removesuffix('.')} runs the network there alone."
        if len(networks) < 2:
            raise
    ema_prefixes = [prefix for prefix in networks if prefix.startswith(_EMA_PREFIX)]
    if len(ema_prefixes) != 1:
        names = format_list(prefix.removesuffix(".") for prefix in networks)
        raise DenseNetError(f"holds its networks under {names}.", "Choose one with --key.")
    assignment = networks.pop(ema_prefixes[0])
    other_prefixes = tuple(networks)
    return assignment, {
        key: array for key, array in tensors.items() if not key.startswith(other_prefixes)
    }


def find_head(tensors: Tensors, assignment: Assignment) -> Head:
    """Find the linear layers and BNs that follow the network which `assignment` describes."""
    body_paths = {module.path for _, module in assignment}
    feature_count = assignment[-1][1].shape[0]
    linear_shapes = {
        key.removesuffix(".weight"): array.shape
        for key, array in tensors.items()
        if key.endswith(".weight") and array.ndim == 2
    }
    if not linear_shapes:
        return Head([], DenseNetError("has no classifier.", _HEADLESS_USES))
    widths = {feature_count, *(width for shape in linear_shapes.values() for width in shape)}
    norm_paths = (
        key.removesuffix(".running_var")
        for key, array in tensors.items()
        if key.endswith(".running_var") and array.size in widths
    )
    paths = [*linear_shapes, *(path for path in norm_paths if path not in body_paths)]
    if len(paths) == 1:
        class_count, input_count = linear_shapes[paths[0]]
        if input_count != feature_count:
            message = (
                f"{paths[0]}.weight takes {input_count} features, but the global pooling "
                f"produces {feature_count}."
            )
            return Head(paths, DenseNetError(message, _HEADLESS_USES))
        if class_count == 0:
            return Head(paths, DenseNetError(f"{paths[0]}.weight has 0 outputs.", _HEADLESS_USES))
        return Head(paths, None)
    # The DenseNet may have its own classifier inside a larger model, where --key can select it.
    candidate_prefixes = (
        find_common_prefix([path, *body_paths])
        for path, shape in linear_shapes.items()
        if shape[1] == feature_count
    )
    inner_prefix = max(candidate_prefixes, key=len, default="")
    if all(path.startswith(inner_prefix) for path in paths):
        hint = _HEADLESS_USES
    else:
        hint = f"--key {inner_prefix.removesuffix('.')} runs the network alone."
    message = (
        f"{format_list(f'{path}.weight' for path in paths)} make a head, but only one linear "
        f"layer on the {feature_count} features is computed."
    )
    return Head(paths, DenseNetError(message, hint))


def check_all_tensors_used(
    tensors: Tensors, body_paths: set[str], head_paths: Sequence[str], key_prefix: str
) -> None:
    """Refuse any unused tensor inside the network, and any that could be a layer beside it."""
    body_prefixes = tuple(
        {f"{key_prefix}{path.removeprefix(key_prefix).partition('.')[0]}." for path in body_paths}
    )

    def is_unused(key: str, array: Array) -> bool:
        path, _, name = key.rpartition(".")
        is_in_norm = f"{path}.running_var" in tensors
        is_in_body = key.startswith(body_prefixes)
        if name == "num_batches_tracked":
            return False
        if path in head_paths and not (is_in_body and is_in_norm):
            return False
        if path in body_paths and (name == "weight" or (is_in_norm and name in BatchNorm._fields)):
            return False
        is_in_network = bool(path) and key.startswith(key_prefix) and name in BatchNorm._fields
        is_layer = name == "running_var" or (name.endswith("weight") and array.ndim > 1)
        return is_in_body or is_in_network or is_layer

    unused_keys = [key for key, array in tensors.items() if is_unused(key, array)]
    if not unused_keys:
        return
    if any(key.startswith(key_prefix) for key in unused_keys):
        hint = "This network has layers that the paper's DenseNet lacks."
    else:
        hint = f"--key {key_prefix.removesuffix('.')} runs the network alone."
    raise DenseNetError(f"{format_list(unused_keys)} would go unused.", hint)
