"""Check the layers that a file describes against those that densenet computes.

The weights already give each convolution, each BN and the classifier a position in the network.
Every other layer must be one that belongs between the weighted layer before it and the next one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from densenet_cli.checkpoints.assembly import AssembledNetwork
from densenet_cli.checkpoints.checkpoint import COMPLETE_GRAPH, LayerDescription
from densenet_cli.common.shapes import Size, get_same_padding
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError
from densenet_cli.model.stages import ConvPosition, NetworkShape

UNSUPPORTED_LAYER_HINT = (
    "densenet computes only the paper's layers, so its result would be another network's."
)
_WEIGHTED_TYPES = ("conv", "norm", "linear")
_TRANSPARENT_TYPES = ("container", "identity")
_POOL_SETTINGS = {"stride": 2, "dilation": 1, "ceil_mode": False, "divisor_override": None}
#: For each layer type, the only value of each setting that densenet computes.
_REQUIRED_SETTINGS: dict[str | None, dict[str, Any]] = {
    "conv": {"dilation": 1, "groups": 1, "padding_mode": "zeros", "transposed": False},
    "norm": {"batch_statistics": False},
    "relu": {"max_value": None, "negative_slope": 0, "threshold": 0},
    "max pool": _POOL_SETTINGS | {"kernel_size": 3, "padding": 1},
    "average pool": _POOL_SETTINGS | {"kernel_size": 2, "padding": 0},
    "global pool": {"output_size": 1},
}
#: Stands for the network's input before the first weighted layer, and its output after the last.
_BOUNDARY = LayerDescription("", "", None)


class _Segment(NamedTuple):
    """Two consecutive weighted layers, and the layers between them."""

    start: LayerDescription
    layers: list[LayerDescription]
    end: LayerDescription


def _create_layer_error(layer: LayerDescription, problem: str) -> DenseNetError:
    message = f"{layer.path or 'the model'} ({layer.name}) {problem}."
    return DenseNetError(message, UNSUPPORTED_LAYER_HINT)


def _expand_to_pair(value: Any) -> tuple[Any, ...]:
    """Expand a setting that applies to both spatial axes."""
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    return items * 2 if len(items) == 1 else items


def _check_settings(layer: LayerDescription, required_settings: Mapping[str, Any]) -> None:
    for name, required_value in required_settings.items():
        value = layer.settings.get(name, required_value)
        if _expand_to_pair(value) != _expand_to_pair(required_value):
            raise _create_layer_error(
                layer, f"has {name} {value}, but only {required_value} is computed"
            )


def _check_convolution(
    layer: LayerDescription, position: ConvPosition, shape: NetworkShape
) -> None:
    stride = shape.stem_config.stride if position.part == "stem" else 1
    _check_settings(layer, {"stride": stride})
    padding = layer.settings.get("padding", 0)
    if padding == "same" and stride == 1:
        return
    kernel_size = shape.conv_shapes[position].kernel_size
    before, after = zip(*map(get_same_padding, kernel_size), strict=True)
    padded_layer = layer._replace(settings={"padding": 0 if padding == "valid" else padding})
    _check_settings(padded_layer, {"padding": before if before == after else "same"})


def _split_into_segments(layers: Sequence[LayerDescription]) -> Iterator[_Segment]:
    start = _BOUNDARY
    inner_layers: list[LayerDescription] = []
    for layer in layers:
        if layer.layer_type in _WEIGHTED_TYPES:
            yield _Segment(start, inner_layers, layer)
            start = layer
            inner_layers = []
        elif layer.layer_type not in _TRANSPARENT_TYPES:
            inner_layers.append(layer)
    yield _Segment(start, inner_layers, _BOUNDARY)


def _is_fully_described(segment: _Segment, missing_types: Sequence[str]) -> bool:
    """Return whether no unrecorded code in `segment` could apply `missing_types` as functions."""
    sequence = segment.start.sequence
    # A Sequential without a global pool cannot run, so other code must call its parts.
    if sequence is None or "global pool" in missing_types:
        return sequence == COMPLETE_GRAPH
    return segment.end.sequence == sequence or segment.end.path.startswith(sequence)


def _replace_head(layers: Sequence[LayerDescription], norm_path: str) -> list[LayerDescription]:
    """Replace what follows the last BN, `norm_path`, by the layers that compute embeddings."""
    paths = [layer.path for layer in layers]
    if norm_path not in paths:
        return list(layers)
    end = len(paths) - paths[::-1].index(norm_path)
    head = [layer for layer in layers[end:] if layer.layer_type not in _TRANSPARENT_TYPES]
    if head and head[0].layer_type == "global pool" and head[0].sequence == COMPLETE_GRAPH:
        raise _create_layer_error(layers[end - 1], "has no ReLU after it")
    embedding_layers = [LayerDescription(norm_path, name, name) for name in ("relu", "global pool")]
    return [*layers[:end], *embedding_layers]


class _LayerValidator:
    """Checks segments in execution order, and collects the settings that they specify."""

    def __init__(self, assembled: AssembledNetwork, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._shape = assembled.network.shape
        self._positions = {
            path: position
            for paths in (assembled.kernel_paths, assembled.norm_paths)
            for position, path in paths.items()
        }
        #: Transitions that pool before their 1×1 convolution, with which the pooling commutes.
        self._pooled_transitions: set[ConvPosition] = set()

    def check_weighted_layers(self, layers: Sequence[LayerDescription]) -> None:
        """Check that every layer is supported, and that each weighted module runs once."""
        run_counts = dict.fromkeys(self._positions, 0)
        for layer in layers:
            is_weighted = layer.layer_type in _WEIGHTED_TYPES
            if layer.layer_type is None or (is_weighted and layer.path not in run_counts):
                raise _create_layer_error(layer, "is not a layer of a DenseNet")
            if is_weighted:
                run_counts[layer.path] += 1
        for path, run_count in run_counts.items():
            if run_count != 1:
                raise DenseNetError(
                    f"{path} is run {run_count} times, not once.", UNSUPPORTED_LAYER_HINT
                )

    def _list_expected_types(self, start: LayerDescription) -> list[str]:
        """Return the types of the layers between `start` and the next weighted layer."""
        if start.layer_type not in ("norm", "conv"):
            return []
        position = self._positions[start.path]
        if start.layer_type == "conv":
            needs_pool = position.part == "transition" and position not in self._pooled_transitions
            return ["average pool"] if needs_pool else []
        if position.part == "head":
            return ["relu", "global pool"]
        if position.part == "stem" and self._shape.stem_config.has_max_pool:
            return ["relu", "max pool"]
        return ["relu"]

    def _infer_image_size(self, pool: LayerDescription) -> Size:
        """Return the image size at which `pool`, which precedes the classifier, is global."""
        _check_settings(pool, {"padding": 0, "divisor_override": None})
        height, width = _expand_to_pair(pool.settings["kernel_size"])
        stride = self._shape.compute_block_stride(-1)
        return height * stride, width * stride

    def _check_concatenation(self, layer: LayerDescription) -> None:
        """Only the stem's BN may have produced a tensor that a dense layer concatenates."""
        for path in sorted(layer.settings["norm_paths"]):
            if self._positions[path].part != "stem":
                problem = f"concatenates the output of {path} instead of its input"
                raise _create_layer_error(layer, problem)

    def _check_inner_layer(
        self, layer: LayerDescription, start: LayerDescription, missing_types: list[str]
    ) -> None:
        """Check `layer`, which follows `start`, and remove its type from `missing_types`."""
        layer_type = layer.layer_type
        if layer_type == "average pool" and "global pool" in missing_types:
            self.preprocessing = replace(self.preprocessing, size=self._infer_image_size(layer))
            layer_type = "global pool"
        else:
            _check_settings(layer, _REQUIRED_SETTINGS.get(layer_type, {}))
        # Unrecorded code may call such a layer anywhere, several times or never.
        is_unordered = layer.sequence is None
        is_at_input = start is _BOUNDARY
        is_at_output = start.layer_type == "linear"
        position = None if is_at_input else self._positions[start.path]
        pools_before_relu = layer_type == "global pool" and "relu" in missing_types

        if layer_type == "concat":
            self._check_concatenation(layer)
        elif layer_type in ("sigmoid", "softmax") and is_at_output:
            self.preprocessing = replace(self.preprocessing, activation=layer_type)
        elif (
            layer_type == "resize" and (is_unordered or is_at_input) and layer.settings.get("size")
        ):
            height, width = _expand_to_pair(layer.settings["size"])
            self.preprocessing = replace(
                self.preprocessing, size=(height, width), resize=min(height, width)
            )
        elif layer_type in missing_types and (is_unordered or not pools_before_relu):
            missing_types.remove(layer_type)
        elif (
            layer_type == "average pool"
            and start.layer_type == "norm"
            and position is not None
            and position.part == "transition"
            and position not in self._pooled_transitions
            and not missing_types
        ):
            self._pooled_transitions.add(position)
        else:
            is_reusable = layer_type == "relu" or (
                (is_at_input or is_at_output) and layer_type in _REQUIRED_SETTINGS
            )
            if not (is_unordered and is_reusable):
                raise _create_layer_error(layer, "is not computed at that position")

    def check_segment(self, segment: _Segment) -> None:
        start = segment.start
        if start.layer_type == "conv":
            _check_convolution(start, self._positions[start.path], self._shape)
        _check_settings(start, _REQUIRED_SETTINGS.get(start.layer_type, {}))
        missing_types = self._list_expected_types(start)
        for layer in segment.layers:
            self._check_inner_layer(layer, start, missing_types)
        if missing_types and _is_fully_described(segment, missing_types):
            missing_name = missing_types[0].replace("relu", "ReLU")
            raise _create_layer_error(start, f"has no {missing_name} after it")


def validate_layers(
    layers: Sequence[LayerDescription], assembled: AssembledNetwork, preprocessing: Preprocessing
) -> tuple[float, Preprocessing]:
    """Check `layers`. Return their BN eps, and `preprocessing` with their size and activation."""
    if assembled.classifier_error:
        layers = _replace_head(layers, assembled.norm_paths[ConvPosition("head")])
    validator = _LayerValidator(assembled, preprocessing)
    validator.check_weighted_layers(layers)
    for segment in _split_into_segments(layers):
        validator.check_segment(segment)
    eps_values = {
        layer.settings.get("eps", assembled.network.eps)
        for layer in layers
        if layer.layer_type == "norm"
    }
    if len(eps_values) > 1:
        raise DenseNetError(
            f"its BN layers differ in eps, {sorted(eps_values)}, but must share one value."
        )
    return float(eps_values.pop()), validator.preprocessing
