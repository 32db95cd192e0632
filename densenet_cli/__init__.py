"""Run, inspect and train DenseNets with NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from densenet_cli.api.convolution import conv2d as conv2d
    from densenet_cli.api.dense_block import DenseBlock as DenseBlock
    from densenet_cli.api.dense_block import dense_net_block as dense_net_block
    from densenet_cli.api.model import Model as Model
    from densenet_cli.api.model import load_model as load_model
    from densenet_cli.errors import DenseNetError as DenseNetError
    from densenet_cli.training.train import train as train

__version__ = "0.1.0"
# Each name is imported on first use, so that `densenet shapes` and `--help` do not load NumPy.
_MODULE_BY_NAME = {
    "DenseBlock": "api.dense_block",
    "DenseNetError": "errors",
    "Model": "api.model",
    "conv2d": "api.convolution",
    "dense_net_block": "api.dense_block",
    "load_model": "api.model",
    "train": "training.train",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
