"""A network's weights."""

from dataclasses import dataclass, replace

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import DEFAULT_EPS, Block, Conv
from densenet_cli.model.stages import ConvPosition, NetworkShape, list_layer_positions


@dataclass(frozen=True)
class Network:
    """The convolutions of `shape` by position, in execution order, and the classifier's `bias`.

    The stem's BN follows its kernel, and every other BN precedes its kernel. The head's kernel is
    the classifier's weight, (1, 1, features, classes).
    """

    shape: NetworkShape
    convs: dict[ConvPosition, Conv]
    bias: Array
    eps: float = DEFAULT_EPS

    @property
    def stem(self) -> Conv:
        return self.convs[ConvPosition("stem")]

    @property
    def head(self) -> Conv:
        return self.convs[ConvPosition("head")]

    def get_block(self, index: int) -> Block:
        """Return the dense block at the zero-based `index`. It shares this network's arrays."""
        layers = tuple(
            tuple(self.convs[position] for position in positions)
            for positions in list_layer_positions(self.shape.blocks[index], index)
        )
        return Block(self.shape.blocks[index], layers, self.eps)

    def replace_classifier(self, weights: Array, bias: Array) -> "Network":
        """Return a network with the classifier `weights` (features, classes) and `bias`."""
        head = self.head._replace(kernel=weights[None, None])
        shape = replace(self.shape, class_count=len(bias))
        return Network(shape, self.convs | {ConvPosition("head"): head}, bias, self.eps)
