"""Read the DenseNets of keras.applications from .h5, .weights.h5 and .keras files."""

import hashlib
import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from densenet_cli.checkpoints.checkpoint import (
    Checkpoint,
    LayerDescription,
    check_expansion_ratio,
    create_no_densenet_error,
    decode_floats,
)
from densenet_cli.checkpoints.keys import get_module_names
from densenet_cli.checkpoints.readers.keras_layers import (
    WeightCounts,
    check_layer_groups,
    describe_config,
)
from densenet_cli.common.arrays import Array
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError, import_optional_module
from densenet_cli.io.streams import File
from densenet_cli.model.block_weights import BatchNorm
from densenet_cli.model.stages import ConvPosition

PYTHON_VERSION = sys.version_info[:2]
KERAS_EPS = 1.001e-5
#: The digests with which keras.applications verifies its six ImageNet downloads. These files were
#: saved before Keras added the last ReLU to its model, but Keras runs them with it.
OFFICIAL_DOWNLOAD_MD5_DIGESTS = {
    "9d60b8095a5708f2dcce2bca79d332c7",
    "d699b8f76981ab1b30698df4c175e90b",
    "1ceb130c1ea1b78c3bf6114dbdfd8807",
    "30ee3e1110167f948a6b9946edeeb738",
    "b8c4d4c20dd625c148057b9ff1c1176b",
    "c13680b51ded0fb44dff2d8f86ac8bb1",
}
#: The index that Keras 3 gives to each variable that Keras 2 stores by name.
_VARIABLE_INDICES = {
    "kernel": 0,
    "bias": 1,
    "gamma": 0,
    "beta": 1,
    "moving_mean": 2,
    "moving_variance": 3,
}
# Keras 3 keys a layer by its class and a counter, which follows the execution order.
_KERAS_3_PATH = re.compile(
    r"(?P<model>.*?)(?P<class_name>[a-z_]+(?:\dd)?)(?:_(?P<counter>\d+))?/vars/(?P<index>\d+)"
)
_STRUCTURAL_GROUP_NAMES = ("vars", "layers", "top_level_model_weights")
_NORM_CLASS = "batch_normalization"
_CONV_CLASS = "conv2d"
_DENSE_CLASS = "dense"
#: A sort key that follows every layer number.
_LAST = 1 << 30

#: A layer's arrays, by their index in Keras 3.
_Variables = dict[int, Array]


class _VariableLocation(NamedTuple):
    sort_key: list[int]
    class_name: str
    layer_path: str
    variable_index: int


def _import_h5py() -> ModuleType:
    try:
        return import_optional_module("h5py", "keras")
    except DenseNetError as error:
        if PYTHON_VERSION != (3, 15):
            raise
        raise DenseNetError(
            "is a Keras file. Reading it needs h5py, which has no build for Python 3.15.",
            'On Python 3.14, run `pip install ".[keras]"` in your clone of densenet. There, '
            "`densenet convert` writes a .safetensors file that opens on any Python.",
        ) from error


def _read_hdf5_tree(root: Any, file_bytes: int) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays by path, and the paths of the groups, without the training state."""
    nodes = {}

    def collect_node(path: str, node: Any) -> None:
        if not re.match("optimizer|metrics", path) and "seed_generator" not in path:
            nodes[path] = node

    root.visititems(collect_node)
    datasets = {path: node for path, node in nodes.items() if hasattr(node, "dtype")}
    check_expansion_ratio(sum(dataset.nbytes for dataset in datasets.values()), file_bytes)
    arrays = {}
    for path, dataset in datasets.items():
        if dataset.external or dataset.is_virtual:
            raise DenseNetError(f"{path} refers to another file, which densenet does not open.")
        arrays[path] = dataset[()]
        if dataset.dtype.kind == "V":
            # Keras stores bfloat16 as an opaque type.
            arrays[path] = decode_floats(arrays[path].tobytes(), "bfloat16").reshape(dataset.shape)
    return arrays, [path for path in nodes if path not in datasets]


def _list_weightless_layers(group_paths: Sequence[str], arrays: dict[str, Array]) -> list[str]:
    """Return the names of the groups that contain neither arrays nor other layers."""
    parents = {path.rpartition("/")[0] for path in arrays}
    parents |= {path.rpartition("/")[0] for path in group_paths if not path.endswith("/vars")}
    names = (
        path.rpartition("/")[2]
        for path in group_paths
        if path not in parents and f"{path}/vars" not in parents
    )
    return [name for name in names if name not in _STRUCTURAL_GROUP_NAMES]


def _compute_sort_key(layer_name: str) -> list[int]:
    """Order Keras 2's names: conv1, conv2_block1_0, ..., pool2, ..., bn, then any head's."""
    numbers = [int(number) for number in re.findall(r"\d+", layer_name)]
    if layer_name.startswith("conv"):
        return numbers
    if layer_name.startswith("pool"):
        return [*numbers, _LAST]
    return [_LAST] if layer_name == "bn" else [_LAST, _LAST, *numbers]


def _locate_variable(path: str, arrays: dict[str, Array]) -> _VariableLocation:
    if match := _KERAS_3_PATH.fullmatch(path):
        # A nested model, whose paths are longer, precedes the head that wraps it.
        sort_key = [-len(match["model"]), int(match["counter"] or 0)]
        layer_path = path.rpartition("/vars")[0]
        return _VariableLocation(sort_key, match["class_name"], layer_path, int(match["index"]))
    layer_path, _, variable_name = path.removesuffix(":0").rpartition("/")
    if variable_name not in _VARIABLE_INDICES:
        raise DenseNetError(f"{path} would go unused.")
    kernel = arrays.get(f"{layer_path}/kernel", arrays.get(f"{layer_path}/kernel:0"))
    if kernel is None:
        class_name = _NORM_CLASS
    elif kernel.ndim > 2:
        class_name = _CONV_CLASS
    else:
        class_name = _DENSE_CLASS
    # Keras 2 calls the stem's layers conv1/conv and conv1/bn.
    layer_name = layer_path.replace("conv1/", "conv1_").rpartition("/")[2]
    sort_key = _compute_sort_key(layer_name)
    return _VariableLocation(sort_key, class_name, layer_path, _VARIABLE_INDICES[variable_name])


def _group_variables(arrays: dict[str, Array]) -> dict[str, list[_Variables]]:
    """Return, for each layer class, the variables of its instances in execution order."""
    locations = {path: _locate_variable(path, arrays) for path in arrays}
    classes: dict[str, dict[str, _Variables]] = defaultdict(lambda: defaultdict(dict))
    for path, location in sorted(locations.items(), key=lambda item: item[1].sort_key):
        classes[location.class_name][location.layer_path][location.variable_index] = arrays[path]
    return {class_name: list(layers.values()) for class_name, layers in classes.items()}


def _assign_positions(kernels: Sequence[Array]) -> Iterator[ConvPosition]:
    """Yield the position of each HWIO kernel, and then the head's.

    After the stem, a 1×1 kernel is a bottleneck if a larger one follows it, and else a transition.
    """
    yield ConvPosition("stem")
    block_index = 0
    layer_index = 0
    for kernel, next_kernel in zip(kernels[1:], [*kernels[2:], kernels[-1]], strict=True):
        if len(kernel) > 1:
            yield ConvPosition("layer", block_index, layer_index, 2)
            layer_index += 1
        elif len(next_kernel) > 1:
            yield ConvPosition("layer", block_index, layer_index, 1)
        else:
            yield ConvPosition("transition", block_index)
            block_index += 1
            layer_index = 0
    yield ConvPosition("head")


def _assign_module_paths(
    positions: Sequence[ConvPosition], norm_count: int, dense_count: int
) -> tuple[list[str], list[str]]:
    """Return PyTorch-style paths for the layers with kernels and for the BNs, each in order."""
    kernel_paths = [get_module_names(position)[0] for position in positions]
    norm_paths = [get_module_names(position)[1] for position in positions]
    if dense_count != 1:
        kernel_paths[-1:] = [f"head.dense{index}" for index in range(dense_count)]
    norm_paths += [f"head.norm{index}" for index in range(norm_count - len(positions))]
    return kernel_paths, norm_paths


def _convert_variables(
    kernel_layers: dict[str, _Variables], norm_layers: dict[str, _Variables]
) -> dict[str, Array]:
    """Return the layers' variables with PyTorch's keys and axis order."""
    tensors = {}
    for path, variables in kernel_layers.items():
        kernel = variables[0]
        tensors[f"{path}.weight"] = kernel.T if kernel.ndim == 2 else kernel.transpose(3, 2, 0, 1)
        if 1 in variables:
            tensors[f"{path}.bias"] = variables[1]
    for path, variables in norm_layers.items():
        for index, array in variables.items():
            tensors[f"{path}.{BatchNorm._fields[index]}"] = array
    return tensors


def _rename_weighted_layers(
    layers: Sequence[LayerDescription], kernel_paths: Sequence[str], norm_paths: Sequence[str]
) -> Iterator[LayerDescription]:
    """Give each layer with weights the path of its tensors. Its own name remains for messages."""
    kernel_iterator = iter(kernel_paths)
    iterators = {"conv": kernel_iterator, "linear": kernel_iterator, "norm": iter(norm_paths)}
    for layer in layers:
        if layer.layer_type in iterators:
            path = next(iterators[layer.layer_type], layer.path)
            yield layer._replace(path=path, name=f"{layer.name} {layer.path}")
        else:
            yield layer


def _is_official_download(file: File) -> bool:
    file.seek(0)
    digest = hashlib.md5(file.read(), usedforsecurity=False)
    return digest.hexdigest() in OFFICIAL_DOWNLOAD_MD5_DIGESTS


def read_keras(file: File, config_json: str = "") -> Checkpoint:
    """Read an HDF5 `file`. `config_json` is the configuration that a .keras archive has too."""
    file_bytes = file.seek(0, io.SEEK_END)
    with _import_h5py().File(file, "r") as root:
        arrays, group_paths = _read_hdf5_tree(root, file_bytes)
        config_json = config_json or root.attrs.get("model_config", "")
    layers_by_class = _group_variables(arrays)
    convs = layers_by_class.pop(_CONV_CLASS, [])
    norms = layers_by_class.pop(_NORM_CLASS, [])
    dense_layers = layers_by_class.pop(_DENSE_CLASS, [])
    if len(convs) < 3 or len(norms) <= len(convs):
        raise create_no_densenet_error()
    if layers_by_class:
        raise DenseNetError(f"the weights of a {min(layers_by_class)} layer would go unused.")
    positions = list(_assign_positions([conv[0] for conv in convs]))
    image_channel_count = convs[0][0].shape[2]
    if any(norm[0].size == image_channel_count for norm in norms[len(positions) :]):
        raise DenseNetError(f"a BN of the {image_channel_count} image channels would go unused.")
    kernel_paths, norm_paths = _assign_module_paths(positions, len(norms), len(dense_layers))
    tensors = _convert_variables(
        dict(zip(kernel_paths, convs + dense_layers, strict=True)),
        dict(zip(norm_paths, norms, strict=True)),
    )
    if config_json:
        layers, input_size = describe_config(json.loads(config_json))
        descriptions = {"": list(_rename_weighted_layers(layers, kernel_paths, norm_paths))}
        return Checkpoint(tensors, Preprocessing(input_size), KERAS_EPS, descriptions=descriptions)
    if not _is_official_download(file):
        transition_count = sum(position.part == "transition" for position in positions)
        check_layer_groups(
            _list_weightless_layers(group_paths, arrays),
            WeightCounts(len(positions), transition_count, len(dense_layers)),
            named_by_class=any(path.endswith("/vars") for path in group_paths),
        )
    return Checkpoint(tensors, eps=KERAS_EPS)
