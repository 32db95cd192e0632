"""Groups of flags that describe a network's architecture, its images and its outputs."""

from dataclasses import dataclass
from typing import Annotated, Any

from densenet_cli.cli import options
from densenet_cli.data.preprocessing import get_setting_choices


def _create_setting_option(name: str, help: str) -> Any:
    """Return the flag for the `Preprocessing` field `name`, with that field's choices."""
    return options.create_choice_option(f"--{name}", "|".join(get_setting_choices(name)), help)


@dataclass
class ImageFlags:
    size: Annotated[
        Any, options.create_size_option("--size", "Size of the network's input, after cropping.")
    ] = None
    resize: Annotated[
        int | None,
        options.create_integer_option(
            "--resize", "Length to which the shorter side is resized before cropping."
        ),
    ] = None
    fit: Annotated[
        Any,
        _create_setting_option(
            "fit", "Crop the center, or stretch the whole image. Default: the model's setting."
        ),
    ] = None
    mean: options.PerChannel = None
    std: options.PerChannel = None
    orientation: Annotated[
        Any, _create_setting_option("orientation", "Whether height and width are swapped.")
    ] = None
    bit_depth: Annotated[
        int | None,
        options.create_integer_option(
            "--bit-depth",
            "Significant bits of 16-bit images whose files do not specify them.",
            max_value=max(map(int, get_setting_choices("bit_depth"))),
        ),
    ] = None
    key: options.Key = None


@dataclass
class LabelFlags(ImageFlags):
    labels: Annotated[
        str | None, options.create_file_option("--labels", "Class names, one on each line.")
    ] = None


@dataclass
class ModelFlags(LabelFlags):
    # The setting's third value, "calibrated", needs thresholds that only a checkpoint provides.
    activation: Annotated[
        Any,
        options.create_choice_option(
            "--activation", "softmax|sigmoid", "The function that maps logits to probabilities."
        ),
    ] = None


@dataclass
class ArchitectureFlags:
    """The arguments of `build_paper_shape`."""

    depth: Annotated[
        int | None,
        options.create_integer_option("--depth", "Number of layers with weights: the paper's L."),
    ] = None
    k: Annotated[int | None, options.create_integer_option("--k", "Growth rate. Default: 12.")] = (
        None
    )
    bc: Annotated[
        bool, options.create_flag_option("--bc", "Use bottlenecks and a compression of 0.5.")
    ] = False
    bottleneck: Annotated[
        bool, options.create_flag_option("--bottleneck", "Use bottleneck layers of 4k channels.")
    ] = False
    compression: Annotated[
        float | None,
        options.create_float_option("Fraction of the channels that a transition keeps.", "θ"),
    ] = None
    blocks: Annotated[
        int | None, options.create_integer_option("--blocks", "Number of dense blocks. Default: 3.")
    ] = None
    c0: Annotated[
        int | None,
        options.create_integer_option("--c0", "Channels of the first block's input. Default: 2k."),
    ] = None
    classes: Annotated[
        int | None, options.create_integer_option("--classes", "Number of classes.")
    ] = None

    def get_specified_values(self) -> dict[str, Any]:
        """Return the flags that the user passed, by name."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and value is not False
        }
