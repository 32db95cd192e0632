"""Groups of flags that describe a block, its output or its golden directory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from densenet_cli.cli.options import (
    KernelFile,
    Key,
    LayoutFlag,
    OptionalLayoutFlag,
    Threads,
    create_choice_option,
    create_flag_option,
    create_integer_option,
    create_output_option,
    create_size_option,
)
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.common.shapes import MAX_LAYERS
from densenet_cli.model.block_shape import BOTTLENECK_FACTOR, BlockShape

if TYPE_CHECKING:
    from densenet_cli.data.block_files.outputs import BlockOptions
    from densenet_cli.verification.actual import OutputSelection
    from densenet_cli.verification.golden.generate import GoldenOptions

_C0 = create_integer_option("--c0", "The number of channels of the block's input.")
_K = create_integer_option("--k", "The growth rate: the number of channels that a layer adds.")


@dataclass
class GoldenOutputFlags:
    """The flags that `generate` and `extract` share."""

    output: Annotated[
        str, create_output_option("The directory for the golden files and their manifest.", "DIR")
    ]
    formats: Annotated[
        list[str] | None,
        create_choice_option(
            "--format", "raw|c|hex", "An additional file format to write. Repeatable."
        ),
    ] = None
    layout: LayoutFlag = "nhwc"
    force: Annotated[
        bool, create_flag_option("--force", "Replace files that densenet did not write.")
    ] = False
    threads: Threads = None

    def create_options(self, progress: ProgressCallback) -> "GoldenOptions":
        from densenet_cli.verification.golden.generate import GoldenOptions

        return GoldenOptions(
            self.output, self.formats or (), self.layout, self.force, self.threads, progress
        )


@dataclass
class ShapeFlags:
    """The flags that define a block's shape."""

    c0: Annotated[int, _C0]
    k: Annotated[int, _K]
    layers: Annotated[
        int, create_integer_option("--layers", "The number of layers.", 0, MAX_LAYERS)
    ]
    kernel: Annotated[
        Any, create_size_option("--kernel", "The kernels' height and width.", "KH[xKW]")
    ] = "3"
    bn: Annotated[
        bool, create_flag_option("--bn", "Apply batch normalization (BN) before each ReLU.")
    ] = False
    bottleneck: Annotated[
        bool, create_flag_option("--bottleneck", "Use bottleneck layers of width 4k. Implies --bn.")
    ] = False

    @property
    def shape(self) -> BlockShape:
        return BlockShape(
            c0=self.c0,
            k=self.k,
            layer_count=self.layers,
            kernel_size=self.kernel,
            has_batch_norm=self.bn or self.bottleneck,
            bottleneck_channels=BOTTLENECK_FACTOR * self.k if self.bottleneck else 0,
        )


@dataclass
class BlockFlags:
    """The flags that determine which channels of an output belong to which layer."""

    kernels: KernelFile = None
    c0: Annotated[int | None, _C0] = None
    k: Annotated[int | None, _K] = None
    layout: OptionalLayoutFlag = None
    key: Key = None

    @property
    def block_options(self) -> "BlockOptions":
        from densenet_cli.data.block_files.outputs import BlockOptions

        return BlockOptions(self.kernels, self.c0, self.k, self.layout or "nhwc", self.key)


@dataclass
class LayerSelectionFlags:
    """The flags for comparing a part of a block's output."""

    layers: Annotated[
        int | None,
        create_integer_option(
            "--layers", "ACTUAL contains only the input and the first N layers.", 0
        ),
    ] = None
    layer: Annotated[
        int | None,
        create_integer_option("--layer", "ACTUAL contains only the new channels of layer N.", 0),
    ] = None

    def create_selection(self, block_flags: BlockFlags) -> "OutputSelection":
        from densenet_cli.verification.actual import OutputSelection

        return OutputSelection(self.layers, self.layer, block_flags.layout)
