"""The shapes of the paper's networks, by their depth or their name."""

from collections.abc import Sequence
from typing import Any

from densenet_cli.common.shapes import check_layer_count
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BOTTLENECK_FACTOR, BlockShape
from densenet_cli.model.stages import IMAGENET_CLASS_COUNT, NetworkShape

#: The compression of the paper's "BC" networks, which also have bottlenecks.
BC_COMPRESSION = 0.5


def build_network_shape(
    layer_counts: Sequence[int],
    k: int,
    *,
    bottleneck: bool = False,
    compression: float = 1.0,
    c0: int | None = None,
    stem: str = "cifar",
    in_channels: int = 3,
    classes: int = 10,
) -> NetworkShape:
    """Return a network with `layer_counts[i]` dense layers in block i. `c0` defaults to 2k."""
    if not 0 < compression <= 1:
        raise DenseNetError(
            f"compression {compression} is outside (0, 1].", f"BC networks use {BC_COMPRESSION}."
        )
    check_layer_count(sum(layer_counts))
    bottleneck_channels = BOTTLENECK_FACTOR * k if bottleneck else 0
    channel_count = c0 or 2 * k
    blocks: list[BlockShape] = []
    for layer_count in layer_counts:
        if channel_count < 1:
            raise DenseNetError(
                f"compression {compression} leaves transition {len(blocks)} with no channels."
            )
        block = BlockShape(
            channel_count,
            k,
            layer_count,
            has_batch_norm=True,
            bottleneck_channels=bottleneck_channels,
        )
        blocks.append(block)
        channel_count = int(block.out_channels * compression)
    return NetworkShape(stem, in_channels, tuple(blocks), classes)


def _compute_layer_counts(depth: int, block_count: int, *, bottleneck: bool) -> list[int]:
    """Divide `depth`, which includes the stem, transitions and classifier, among equal blocks."""
    check_layer_count(block_count)
    depth_outside_blocks = block_count + 1
    depth_step = 2 * block_count if bottleneck else block_count
    layer_count, remainder = divmod(depth - depth_outside_blocks, depth_step)
    if remainder or layer_count < 1:
        nearest_counts = sorted({max(layer_count, 1), max(layer_count + 1, 1)})
        nearest_depths = (
            str(count * depth_step + depth_outside_blocks) for count in nearest_counts
        )
        layer_type = "bottleneck" if bottleneck else "plain"
        raise DenseNetError(
            f"depth {depth} does not divide into {block_count} equal blocks "
            f"of {layer_type} layers.",
            f"The nearest that fit: --depth {' or '.join(nearest_depths)}.",
        )
    return [layer_count] * block_count


def build_paper_shape(
    depth: int,
    k: int = 12,
    *,
    bc: bool = False,
    bottleneck: bool = False,
    compression: float | None = None,
    blocks: int = 3,
    **shape_options: Any,
) -> NetworkShape:
    """Return the CIFAR network of `depth`. The parameters are named after the command-line flags.

    `shape_options` are passed to `build_network_shape`.
    """
    has_bottlenecks = bc or bottleneck
    if compression is None:
        compression = BC_COMPRESSION if bc else 1
    return build_network_shape(
        _compute_layer_counts(depth, blocks, bottleneck=has_bottlenecks),
        k,
        bottleneck=has_bottlenecks,
        compression=compression,
        **shape_options,
    )


#: The paper's ImageNet networks.
PRESETS = {
    f"densenet{depth}": build_network_shape(
        layer_counts,
        k,
        bottleneck=True,
        compression=BC_COMPRESSION,
        stem="imagenet",
        classes=IMAGENET_CLASS_COUNT,
    )
    for depth, layer_counts, k in [
        (121, (6, 12, 24, 16), 32),
        (161, (6, 12, 36, 24), 48),
        (169, (6, 12, 32, 32), 32),
        (201, (6, 12, 48, 32), 32),
        (264, (6, 12, 64, 48), 32),
    ]
}
