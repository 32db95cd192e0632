"""Describe the layers of a TorchScript archive from the syntax tree of its code.

Nothing in the archive is executed. `_AbstractInterpreter` follows `forward` with a placeholder for
the input, and records each operation on a value that derives from it.
"""

import ast
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from densenet_cli.checkpoints.checkpoint import COMPLETE_GRAPH, LayerDescription
from densenet_cli.errors import DenseNetError
from densenet_cli.io.pickles import PickledObject

MAX_EVALUATED_NODES = 5_000_000
#: Each operator's layer type, and the names of its arguments after the first. "_" is ignored.
_OPERATOR_SIGNATURES = {
    "conv2d": ("conv", "_ _ stride padding dilation groups"),
    "convolution": ("conv", "_ _ stride padding dilation transposed _ groups"),
    "convolution_mode": ("conv", "_ _ stride padding dilation groups"),
    "batch_norm": ("norm", "_ _ _ _ batch_statistics _ eps"),
    "linear": ("linear", ""),
    "addmm": ("linear", ""),
    "relu": ("relu", ""),
    "max_pool2d": ("max pool", "kernel_size stride padding dilation ceil_mode"),
    "avg_pool2d": ("average pool", "kernel_size stride padding ceil_mode _ divisor_override"),
    "adaptive_avg_pool2d": ("global pool", "output_size"),
    "sigmoid": ("sigmoid", ""),
    "softmax": ("softmax", ""),
    "log_softmax": ("softmax", ""),
}
_DEFAULT_SETTINGS: dict[str | None, dict[str, Any]] = {
    "conv": {"stride": 1},
    "max pool": {"padding": 0},
}
_VALUE_PRESERVING_OPERATORS = (
    r"cat|append|flatten|view|reshape|squeeze|contiguous|\w*dropout\w*|unchecked_cast|annotate"
)
_METADATA_OPERATORS = r"len|dim|size|is|isnot|isinstance|requires_grad|dtype|device"
_SPATIAL_AXES = ([2, 3], [3, 2], [-2, -1], [-1, -2])
_UNKNOWN = object()

_Variables = dict[str, Any]


@dataclass(frozen=True)
class _Features:
    """A tensor, or a collection of tensors, that derives from the network's input."""

    #: The BNs whose outputs it contains, with no convolution or pooling applied since.
    norm_paths: frozenset[str] = frozenset()


class _Module(NamedTuple):
    pickled: PickledObject
    key_prefix: str


class _Function(NamedTuple):
    name: str
    owner: _Module | None = None


def is_script_module(value: Any) -> bool:
    return isinstance(value, PickledObject) and value.qualified_name.startswith("__torch__.")


def _merge_features(values: Iterable[Any]) -> _Features | None:
    """Return the union of the features among `values`, or None if there are none."""
    path_sets = [value.norm_paths for value in values if isinstance(value, _Features)]
    return _Features(frozenset().union(*path_sets)) if path_sets else None


def _get_attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, _Module):
        return _Function(name)
    if name not in owner.pickled.state:
        return _Function(name, owner)
    value: Any = False if name == "training" else owner.pickled.state[name]
    return _Module(value, f"{owner.key_prefix}{name}.") if is_script_module(value) else value


def _describe_operator(name: str, arguments: list[Any], path: str) -> LayerDescription:
    if name == "mean" and len(arguments) > 1 and arguments[1] in _SPATIAL_AXES:
        return LayerDescription(path, name, "global pool", {}, COMPLETE_GRAPH)
    layer_type, parameter_names = _OPERATOR_SIGNATURES.get(name, (None, ""))
    settings = dict(zip(parameter_names.split(), arguments[1:], strict=False))
    settings.pop("_", None)
    if not settings.get("stride") and "kernel_size" in settings:
        settings["stride"] = settings["kernel_size"]
    if settings.get("batch_statistics") is _UNKNOWN:
        del settings["batch_statistics"]
    settings = _DEFAULT_SETTINGS.get(layer_type, {}) | settings
    return LayerDescription(path, name, layer_type, settings, COMPLETE_GRAPH)


class _AbstractInterpreter:
    def __init__(self, archive: zipfile.ZipFile, directory: str) -> None:
        self.layers: list[LayerDescription] = []
        self._parse_file = cache(lambda name: ast.parse(archive.read(f"{directory}code/{name}.py")))
        self._node_count = 0

    def call_method(self, module: _Module, method_name: str, arguments: list[Any]) -> Any:
        file_name, _, class_name = module.pickled.qualified_name.rpartition(".")
        definition: Any = self._parse_file(file_name.replace(".", "/"))
        for name in (class_name, method_name):
            definition = next(node for node in definition.body if getattr(node, "name", "") == name)
        parameter_names = [parameter.arg for parameter in definition.args.args]
        variables = dict(zip(parameter_names, [module, *arguments], strict=False))
        self._visit_statements(definition.body, variables)
        return variables.get("return")

    def _visit_statements(self, statements: list[ast.stmt], variables: _Variables) -> None:
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._visit_assignment(target, value, variables)
                case ast.Return(value=ast.expr() as value):
                    variables["return"] = self._evaluate_expression(value, variables)
                case ast.Expr(value=value):
                    self._evaluate_expression(value, variables)
                case ast.If():
                    self._visit_conditional(statement, variables)
                case ast.While(body=body) | ast.For(body=body) | ast.With(body=body):
                    self._visit_statements(body, variables)

    def _visit_assignment(self, target: ast.expr, value: ast.expr, variables: _Variables) -> None:
        result = self._evaluate_expression(value, variables)
        if isinstance(target, ast.Attribute):
            return
        if not isinstance(target, ast.Name) and not isinstance(result, _Features):
            result = _UNKNOWN
        names = (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
        variables.update(dict.fromkeys(names, result))

    def _visit_conditional(self, statement: ast.If, variables: _Variables) -> None:
        """Follow the branch that is taken or, if the condition is unknown, both branches."""
        condition = self._evaluate_expression(statement.test, variables)
        if isinstance(condition, bool):
            self._visit_statements(statement.body if condition else statement.orelse, variables)
            return
        body_variables = dict(variables)
        body_start = len(self.layers)
        self._visit_statements(statement.body, body_variables)
        else_start = len(self.layers)
        self._visit_statements(statement.orelse, variables)
        if self.layers[body_start:else_start] == self.layers[else_start:]:
            del self.layers[else_start:]
        for name, value in body_variables.items():
            if variables.setdefault(name, value) is not value:
                variables[name] = _merge_features([value, variables[name]]) or _UNKNOWN

    def _evaluate_expression(self, node: ast.expr, variables: _Variables) -> Any:
        self._node_count += 1
        if self._node_count > MAX_EVALUATED_NODES:
            raise DenseNetError(
                f"its TorchScript code exceeds the limit of {MAX_EVALUATED_NODES:,} expressions."
            )
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
                return -value
            case ast.Name(id=name):
                return variables.get(name, _Function(name))
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name))])
            ):
                return _get_attribute(self._evaluate_expression(owner, variables), name)
            case ast.Call(func=callee, args=argument_nodes):
                arguments = [self._evaluate_expression(item, variables) for item in argument_nodes]
                function = self._evaluate_expression(callee, variables)
                return self._call_function(function, arguments, variables["self"])
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        items = [self._evaluate_expression(child, variables) for child in children]
        if features := _merge_features(items):
            return features
        return items if isinstance(node, ast.List | ast.Tuple) else _UNKNOWN

    def _call_function(self, function: _Function, arguments: list[Any], caller: _Module) -> Any:
        if function.owner:
            return self.call_method(function.owner, function.name, arguments)
        name = function.name.strip("_")
        features = _merge_features(arguments)
        if features is None or re.fullmatch(_METADATA_OPERATORS, name):
            return _UNKNOWN
        path = caller.key_prefix.removesuffix(".")
        if name == "cat" and features.norm_paths:
            settings = {"norm_paths": features.norm_paths}
            self.layers.append(LayerDescription(path, name, "concat", settings, COMPLETE_GRAPH))
        if re.fullmatch(_VALUE_PRESERVING_OPERATORS, name):
            return features
        layer = _describe_operator(name, arguments, path)
        self.layers.append(layer)
        if layer.layer_type == "norm":
            return _Features(frozenset([path]))
        return features if layer.layer_type == "relu" else _Features()


def describe_script(
    archive: zipfile.ZipFile, directory: str, module: PickledObject
) -> list[LayerDescription]:
    """Return `module` as a container, followed by the layers that its `forward` executes."""
    interpreter = _AbstractInterpreter(archive, directory)
    interpreter.call_method(_Module(module, ""), "forward", [_Features()])
    return [LayerDescription("", module.name, "container", module.state), *interpreter.layers]
