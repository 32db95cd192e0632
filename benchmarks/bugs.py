"""The kinds of bug that `benchmarks.verdict` injects, each with the diagnoses that are true of it.

An injector is a function that takes a `BugSite`, draws the bug's details and returns a `Bug`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.implementations import convolve_direct, round_to_precision
from densenet_cli.model.block_weights import Block

ALL_BLOCK_TYPES = ("plain", "plain", "bn", "bottleneck")  # Half of the blocks are plain.
BN_BLOCK_TYPES = ("bn", "bottleneck")
TILE_WIDTH = 8


class Bug(NamedTuple):
    #: The fields of `LayerImplementation` that the bug replaces.
    changes: dict
    #: Given the report's `cause`, returns whether it is true. By default, no cause is.
    is_true_cause: Callable = lambda cause: False
    #: The entries that the report's `where` must have to identify a bug that has no cause.
    location: dict | None = None


class BugSite(NamedTuple):
    """The layer into which a bug is injected."""

    rng: np.random.Generator
    block: Block
    layer_index: int
    input_shape: tuple
    precision: str

    @property
    def first_channel(self):
        return self.block.shape.count_input_channels(self.layer_index)

    def copy_kernel(self, conv_index=-1):
        return self.block.layers[self.layer_index][conv_index].kernel.copy()

    def draw_index(self, length):
        return int(self.rng.integers(length))

    def draw_distinct_indices(self, length, count):
        return sorted(self.rng.choice(length, count, replace=False).tolist())

    def replace_kernel(self, kernel, conv_index=-1):
        """Return the `Bug.changes` that apply `kernel` in one of the layer's convolutions."""
        kernels = [conv.kernel for conv in self.block.layers[self.layer_index]]
        kernels[conv_index] = kernel
        return {"kernels": tuple(kernels)}


class BugKind(NamedTuple):
    inject: Callable
    block_types: tuple = ALL_BLOCK_TYPES


def match_pattern(pattern):
    return re.compile(pattern).search


def match_factor(subject, factor):
    """Accept "SUBJECT is scaled by F" if F − 1 is within a quarter of `factor` − 1."""

    def is_true_cause(cause):
        match = re.fullmatch(f"{subject} is scaled by ([-.e\\d]+)", cause)
        return match and abs(float(match[1]) - factor) <= min(abs(factor - 1) / 4, 0.03)

    return is_true_cause


def change_weights(site, factor, weight_count=1, conv_index=-1):
    kernel = site.copy_kernel(conv_index)
    flat_indices = site.draw_distinct_indices(kernel.size, weight_count)
    kernel.flat[flat_indices] *= factor
    indices = np.transpose(np.unravel_index(flat_indices, kernel.shape)).tolist()
    name = f"conv{conv_index % 2 + 1}" if site.block.shape.bottleneck_channels else "kernel"
    # Of several wrong weights, those with too small an effect may be left out.
    clause = f"{name}({'|'.join(re.escape(str(index)) for index in indices)}) were \\S+ not \\S+"
    pattern = f"^the layer acts as if {clause}( and {clause})*$"
    return Bug(site.replace_kernel(kernel, conv_index), match_pattern(pattern))


def drop_input_channels(site, channels, conv_index):
    kernel = site.copy_kernel(conv_index)
    kernel[:, :, channels] = 0
    pattern = f"channels? (({'|'.join(map(str, channels))})(–|, | and )?)+ (is|are) ignored"
    return Bug(site.replace_kernel(kernel, conv_index), match_pattern(pattern))


def drop_last_input_channels(site):
    remainder = site.first_channel % 8 or 4
    return drop_input_channels(site, range(site.first_channel - remainder, site.first_channel), 0)


def drop_random_input_channels(site):
    start = site.draw_index(site.copy_kernel().shape[2] - 3)
    return drop_input_channels(site, range(start, start + 3), -1)


def swap_input_channels(site):
    kernel = site.copy_kernel()
    first, second = site.draw_distinct_indices(site.first_channel, 2)
    kernel[:, :, [first, second]] = kernel[:, :, [second, first]]
    pattern = f"channels {first} and {second} are swapped|weights differ"
    return Bug(site.replace_kernel(kernel), match_pattern(pattern))


def drop_tap(site):
    kernel = site.copy_kernel()
    tap = [site.draw_index(3), site.draw_index(3)]
    kernel[*tap] = 0
    return Bug(site.replace_kernel(kernel), match_pattern(re.escape(f"tap {tap} is ignored")))


def transform_kernel(site, transform, pattern):
    return Bug(site.replace_kernel(transform(site.copy_kernel())), match_pattern(pattern))


def quantize_to_6_bits(kernel):
    step_size = np.abs(kernel).max() / 31
    return np.rint(kernel / step_size) * step_size


def use_adjacent_kernel(site):
    is_last_layer = site.layer_index == site.block.shape.layer_count - 1
    other_index = site.layer_index - 1 if is_last_layer else site.layer_index + 1
    other_kernel = site.block.layers[other_index][-1].kernel
    kernel = np.zeros_like(site.copy_kernel())
    kernel[:, :, : other_kernel.shape[2]] = other_kernel[:, :, : kernel.shape[2]]
    return Bug(site.replace_kernel(kernel), match_pattern(f"layer {other_index}'s kernel"))


def scale_kernel(site, factors):
    factor = factors[site.draw_index(len(factors))]
    return Bug(site.replace_kernel(factor * site.copy_kernel()), match_factor("the kernel", factor))


def scale_output_channel(site):
    kernel = site.copy_kernel()
    channel = site.draw_index(site.block.shape.k)
    kernel[..., channel] *= 2
    subject = f"output channel {site.first_channel + channel}"
    return Bug(site.replace_kernel(kernel), match_factor(subject, 2))


def swap_output_channels(site):
    kernel = site.copy_kernel()
    first, second = site.draw_distinct_indices(site.block.shape.k, 2)
    kernel[..., [first, second]] = kernel[..., [second, first]]
    pattern = f"{site.first_channel + first} and {site.first_channel + second} are swapped"
    return Bug(site.replace_kernel(kernel), match_pattern(pattern))


def zero_last_output_channels(site, channel_count=None):
    """Without `channel_count`, the whole layer is zero."""
    k = site.block.shape.k
    start = k - (channel_count or k)
    kernel = site.copy_kernel()
    kernel[..., start:] = 0
    channels = range(site.first_channel + start, site.first_channel + k)
    pattern = f"^output channels {channels[0]}–{channels[-1]} are left at zero$"
    return Bug(site.replace_kernel(kernel), match_pattern(pattern), {"channels": list(channels)})


def create_fixed_injector(pattern, **changes):
    """Return an injector of `changes`, whose true cause matches `pattern`."""
    return lambda site: Bug(changes, match_pattern(pattern))


def pad_only_after(x, pad_widths):
    return np.pad(x, [(0, before + after) for before, after in pad_widths])


def add_bias(site):
    biases = site.rng.normal(0, 0.3, site.block.shape.k)
    return Bug({"postprocess": partial(np.add, biases)}, match_pattern("bias"))


def accumulate_in_half_precision(site):
    precision = "bfloat16" if site.precision == "bfloat16" else "float16"
    _, height, width, _ = site.input_shape

    def convolve(padded, kernel):
        accumulator = 0
        for i, j, channel in np.ndindex(kernel.shape[:3]):
            term = padded[:, i : i + height, j : j + width, channel, None] * kernel[i, j, channel]
            accumulator = round_to_precision(accumulator + term, precision)
        return accumulator

    return Bug({"convolve": convolve}, match_pattern(f"sum is kept in {precision}"))


def omit_tile_halos(site):
    boundaries = range(TILE_WIDTH, site.input_shape[2], TILE_WIDTH)

    def convolve(padded, kernel):
        if kernel.shape[1] == 1:
            return convolve_direct(padded, kernel)
        tiles = np.split(padded[:, :, 1:-1], boundaries, axis=2)
        padded_tiles = [np.pad(tile, [(0, 0), (0, 0), (1, 1), (0, 0)]) for tile in tiles]
        return np.concatenate([convolve_direct(tile, kernel) for tile in padded_tiles], axis=2)

    columns = [column for boundary in boundaries for column in (boundary - 1, boundary)]
    return Bug({"convolve": convolve}, location={"columns": columns})


def overwrite_output(index, compute_values, **location):
    """Return a bug that replaces `output[index]` with `compute_values(output[index])`."""

    def postprocess(output):
        output[index] = compute_values(output[index])
        return output

    return Bug({"postprocess": postprocess}, location=location)


def swap_samples(site):
    samples = site.draw_distinct_indices(site.input_shape[0], 2)
    return overwrite_output(samples, lambda values: values[::-1], samples=samples)


def zero_last_sample(site):
    return overwrite_output(-1, np.zeros_like, samples=[site.input_shape[0] - 1])


def set_last_row_to_nan(site):
    return overwrite_output(np.s_[:, -1], lambda values: np.nan, rows=[site.input_shape[1] - 1])


def zero_last_column(site):
    return overwrite_output(np.s_[:, :, -1], np.zeros_like, columns=[site.input_shape[2] - 1])


def change_one_value(site):
    sample, row, column = map(site.draw_index, site.input_shape[:3])
    index = (sample, row, column, site.draw_index(site.block.shape.k))
    return overwrite_output(
        index, lambda value: value + 1, samples=[sample], rows=[row], columns=[column]
    )


def add_noise(site):
    """Add Gaussian noise of a random strength to a random fraction of the values."""
    shape = (*site.input_shape[:3], site.block.shape.k)
    fraction = 10 ** site.rng.uniform(-3, 0.5)
    standard_deviation = 10 ** site.rng.uniform(-3, 0)
    noise = site.rng.normal(0, standard_deviation, shape) * (site.rng.random(shape) < fraction)
    return Bug({"postprocess": partial(np.add, noise)})


def create_transform_injector(transform, pattern):
    return partial(transform_kernel, transform=transform, pattern=pattern)


def create_padding_injector(mode, verb):
    return create_fixed_injector(f"padding {verb}", pad=partial(np.pad, mode=mode))


BUG_KINDS = {
    "A weight is zero": BugKind(partial(change_weights, factor=0)),
    "A weight's sign is flipped": BugKind(partial(change_weights, factor=-1)),
    "A weight is 5% off": BugKind(partial(change_weights, factor=1.05)),
    "Three weights are doubled": BugKind(partial(change_weights, factor=2, weight_count=3)),
    "A bottleneck weight is zero": BugKind(
        partial(change_weights, factor=0, conv_index=0), ("bottleneck",)
    ),
    "The last input channels are dropped": BugKind(drop_last_input_channels),
    "Three input channels are dropped": BugKind(drop_random_input_channels),
    "Two input channels are swapped": BugKind(swap_input_channels, ("plain",)),
    "A tap is dropped": BugKind(drop_tap),
    "The taps are rotated by a column": BugKind(
        create_transform_injector(
            partial(np.roll, shift=1, axis=1), "shifted one column to the right"
        )
    ),
    "The kernel is flipped": BugKind(
        create_transform_injector(lambda kernel: kernel[::-1, ::-1], "flipped,")
    ),
    "The kernel is transposed": BugKind(
        create_transform_injector(lambda kernel: kernel.swapaxes(0, 1), "transposed")
    ),
    "OIHW is read as HWIO": BugKind(
        create_transform_injector(
            lambda kernel: kernel.transpose(3, 2, 0, 1).reshape(kernel.shape),
            "OIHW was read as HWIO",
        )
    ),
    "Another layer's kernel is used": BugKind(use_adjacent_kernel),
    "The kernel is scaled": BugKind(partial(scale_kernel, factors=(0.5, 1.25, 2))),
    "One output channel is scaled": BugKind(scale_output_channel),
    "Two output channels are swapped": BugKind(swap_output_channels),
    "The last output channels are not written": BugKind(
        partial(zero_last_output_channels, channel_count=3)
    ),
    "The kernel is quantized to 6 bits": BugKind(
        create_transform_injector(quantize_to_6_bits, "weights differ"), ("plain",)
    ),
    "The padding replicates": BugKind(create_padding_injector("edge", "replicates")),
    "The padding wraps": BugKind(create_padding_injector("wrap", "wraps")),
    "The padding mirrors": BugKind(create_padding_injector("reflect", "mirrors")),
    "The padding is all on one side": BugKind(
        create_fixed_injector(
            "shifted one row down and one column to the right", pad=pad_only_after
        )
    ),
    "The padding comes before BN": BugKind(
        create_fixed_injector("before BN", pad_before_batch_norm=True), BN_BLOCK_TYPES
    ),
    "The ReLU is missing": BugKind(
        create_fixed_injector("^the ReLU.*missing", activate=np.asarray)
    ),
    "The ReLU is clamped": BugKind(
        create_fixed_injector("clamped at 1$", activate=lambda x: np.clip(x, 0, 1))
    ),
    "The ReLU leaks": BugKind(
        create_fixed_injector("slope of 0.1$", activate=lambda x: np.maximum(x, 0.1 * x))
    ),
    "The output is rectified": BugKind(
        create_fixed_injector("rectified", postprocess=partial(np.maximum, 0))
    ),
    "BN's eps is 1e-3": BugKind(
        create_fixed_injector("eps acts as 0.001", eps=1e-3), BN_BLOCK_TYPES
    ),
    "A bias is added": BugKind(add_bias),
    "The sum is kept in half precision": BugKind(accumulate_in_half_precision, ("plain",)),
    "Tiles of 8 columns lack their halo": BugKind(omit_tile_halos),
    "Two samples are swapped": BugKind(swap_samples),
    "The last sample is not written": BugKind(zero_last_sample),
    "The last row is NaN": BugKind(set_last_row_to_nan),
    "The last column is not written": BugKind(zero_last_column),
    "One value is overwritten": BugKind(change_one_value),
}

#: Bugs that affect a whole layer. In a small BN block, they can stay within every value's bound.
WHOLE_LAYER_BUG_KINDS = {
    "A gain of 5% to 100%": BugKind(
        partial(scale_kernel, factors=(0.5, 0.9, 0.95, 1.05, 1.1, 2)), BN_BLOCK_TYPES
    ),
    "A zeroed layer": BugKind(zero_last_output_channels, BN_BLOCK_TYPES),
}
NOISE = BugKind(add_noise)
