"""Describe the layers of a pickled PyTorch module from their classes and attributes."""

import re
from collections.abc import Iterator
from typing import Any

from densenet_cli.checkpoints.checkpoint import LayerDescription
from densenet_cli.checkpoints.tool_artifacts import COMPILED_MODULE_ATTRIBUTE, PROFILER_BUFFER_NAMES
from densenet_cli.io.pickles import PickledObject, convert_to_builtin

#: For each layer type, a pattern for the qualified names of its classes.
_CLASS_PATTERNS = {
    "conv": r"torch\.nn\..*\.Conv2d",
    "norm": r"(torch\.nn|torchvision|timm)\..*\.(Sync|Frozen)?BatchNorm(Act)?(2d)?",
    "linear": r"(torch\.nn|timm)\..*\.Linear",
    "relu": r"torch\.nn\..*\.ReLU",
    "max pool": r"torch\.nn\..*\.MaxPool2d",
    "average pool": r"torch\.nn\..*\.AvgPool2d",
    "global pool": r"torch\.nn\..*\.AdaptiveAvgPool2d|timm\..*\.FastAdaptiveAvgPool(2d)?",
    "resize": r"torch\.nn\..*\.Upsample",
    "sigmoid": r"torch\.nn\..*\.Sigmoid",
    "softmax": r"torch\.nn\..*\.(Log)?Softmax",
    "identity": r"torch\.nn\..*\.(Identity|Flatten|\w*Dropout\w*|ModuleList|Sequential)",
}
# Training code keeps losses and metrics as attributes, but they are no part of the network.
_TRAINING_ONLY_CLASSES = r"torch\.nn\.modules\.loss\..*|torchmetrics\..*"
# These classes execute their children in order.
_SEQUENTIAL_CLASSES = (
    r"torch\.nn\..*\.Sequential|(torchvision|timm|monai|torchxrayvision)\..*Transition"
)
# Buffers that do not affect the logits. op_threshs is torchxrayvision's calibration.
_AUXILIARY_BUFFER_NAMES = ("op_threshs", *PROFILER_BUFFER_NAMES)


def is_module(value: Any) -> bool:
    return (
        isinstance(value, PickledObject)
        and isinstance(value.state, dict)
        and "_modules" in value.state
    )


def unwrap_compiled_module(value: Any) -> Any:
    """Return the module inside torch.compile's wrapper, or `value` if it is no such wrapper."""
    if not isinstance(value, PickledObject) or value.name != "OptimizedModule":
        return value
    if value.args:
        return unwrap_compiled_module(value.args[0])
    # Older PyTorch releases pickled the wrapper like any other module.
    children = convert_to_builtin(value.state["_modules"])
    return unwrap_compiled_module(children[COMPILED_MODULE_ATTRIBUTE])


def _get_children(module: PickledObject) -> dict[str, PickledObject]:
    registered = convert_to_builtin(module.state["_modules"])
    children = {name: unwrap_compiled_module(child) for name, child in registered.items()}
    return {name: child for name, child in children.items() if is_module(child)}


def _find_own_tensor(module: PickledObject) -> str | None:
    """Return the name of a parameter or buffer that `module` holds itself."""
    for registry in ("_parameters", "_buffers"):
        for name, tensor in convert_to_builtin(module.state.get(registry, {})).items():
            if tensor is not None and name not in _AUXILIARY_BUFFER_NAMES:
                return str(name)
    return None


def _has_forward_hook(module: PickledObject) -> bool:
    """Return whether a hook may change `module`'s result. Pruning's is applied to the tensors."""
    return any(
        not getattr(hook, "qualified_name", "").startswith("torch.nn.utils.prune.")
        for registry in ("_forward_hooks", "_forward_pre_hooks")
        for hook in convert_to_builtin(module.state.get(registry, {})).values()
    )


def _classify_module(
    module: PickledObject, path: str, *, has_children: bool
) -> tuple[str, str | None]:
    """Return `module`'s name for messages, and its layer type or None if it is unsupported."""
    if _has_forward_hook(module):
        return f"{module.name}, with a forward hook", None
    if module.name == "Identity" and re.search("relu|act|pool", path.rpartition(".")[2]):
        # Its attribute name shows that it replaces an activation or a pooling.
        return module.name, None
    for layer_type, pattern in _CLASS_PATTERNS.items():
        if re.fullmatch(pattern, module.qualified_name):
            return module.name, layer_type
    if not has_children:
        return module.name, None
    if tensor_name := _find_own_tensor(module):
        return f"{module.name}, with its own {tensor_name}", None
    return module.name, "container"


def describe_module(
    module: PickledObject, key_prefix: str, visited_ids: set[int], sequence: str | None = None
) -> Iterator[LayerDescription]:
    """Yield `module` and its descendants. `key_prefix` is empty or ends with a dot."""
    children = _get_children(module)
    if re.fullmatch(_TRAINING_ONLY_CLASSES, module.qualified_name):
        return
    if children and id(module) in visited_ids:
        return
    visited_ids.add(id(module))
    path = key_prefix.removesuffix(".")
    name, layer_type = _classify_module(module, path, has_children=bool(children))
    if layer_type == "norm" and children:
        # timm's BN holds its activation as a child, and executes it next.
        sequence = sequence or key_prefix
    yield LayerDescription(path, name, layer_type, module.state, sequence)
    child_sequence = None
    if layer_type == "norm" or re.fullmatch(_SEQUENTIAL_CLASSES, module.qualified_name):
        child_sequence = key_prefix if sequence is None else sequence
    for child_name, child in children.items():
        yield from describe_module(child, f"{key_prefix}{child_name}.", visited_ids, child_sequence)
