"""A DenseNet's convolutions and BNs as a grammar, which is parsed one module at a time:

    network = conv [BN] block {BN conv block} BN
    block   = {BN conv} | {BN conv BN conv}

Shapes constrain each step: a module's input width must equal the channel count so far, and all
layers of a block must have the same growth rate, kernel size and bottleneck width.
"""

import re
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from densenet_cli.common.arrays import Array
from densenet_cli.model.stages import ConvPosition


class WeightedModule(NamedTuple):
    """A convolution or a BN in a checkpoint."""

    path: str
    shape: tuple[int, ...]  # OIHW for a convolution, and (C,) for a BN.
    statistics: Array | None = None  # A BN's running mean and variance, (2, C).

    @property
    def is_norm(self) -> bool:
        return len(self.shape) == 1

    @property
    def is_spatial_conv(self) -> bool:
        """Whether it is a convolution with a kernel larger than 1×1."""
        return not self.is_norm and self.shape[2:] != (1, 1)

    def __str__(self) -> str:
        return f"{self.path} {self.shape}"


#: Modules in execution order, each with its position. A convolution and its BN share one.
Assignment = list[tuple[ConvPosition, WeightedModule]]


class Symbol(Enum):
    """What a parse expects next. The values are for error messages."""

    STEM_CONV = "the first convolution"
    STEM_NORM = "the stem's BN"
    FEATURE_NORM = "a BN"
    BOTTLENECK_NORM = "a bottleneck's BN"
    CONV = "a convolution"


class ParseState(NamedTuple):
    expected_symbol: Symbol = Symbol.STEM_CONV
    #: The channels of the current block's features so far.
    channel_count: int = 0
    #: The position of the next dense layer.
    position: ConvPosition = ConvPosition("layer")
    #: The (k, kh, kw, bottleneck width) of the current block, or () before its first layer.
    layer_shape: tuple[int, ...] = ()
    #: The modules consumed since the last complete layer or transition.
    pending_modules: tuple[WeightedModule, ...] = ()
    #: The BN that last read the current block's features.
    previous_norm: WeightedModule | None = None
    #: The positions that the step to this state assigned.
    assigned: Sequence[tuple[ConvPosition, WeightedModule]] = ()

    @property
    def input_width(self) -> int:
        """The input channels of the next module."""
        return self.pending_modules[-1].shape[0] if self.pending_modules else self.channel_count

    @property
    def can_end(self) -> bool:
        """Whether the pending module can be the head's BN."""
        return bool(self.layer_shape) and len(self.pending_modules) == 1

    def accepts_module(self, module: WeightedModule) -> bool:
        if self.expected_symbol is Symbol.STEM_CONV:
            return module.is_spatial_conv
        if self.expected_symbol is Symbol.CONV:
            return not module.is_norm and module.shape[1] == self.input_width
        return module.shape == (self.input_width,)


def split_path(path: str) -> tuple[str, ...]:
    """Split a module's path into its runs of letters and its runs of digits."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", path))


def _get_output_signature(module: WeightedModule) -> tuple[int, ...]:
    return module.shape[0], *module.shape[2:]


class Grammar:
    """The state transitions for one checkpoint's `modules`."""

    def __init__(self, modules: Sequence[WeightedModule]) -> None:
        self._tokens = {module.path: split_path(module.path) for module in modules}
        self._signature_prefixes = {
            (_get_output_signature(module), self._tokens[module.path][:length])
            for module in modules
            for length in range(len(self._tokens[module.path]) + 1)
        }
        # If only the stem is spatial, the dense layers have 1×1 kernels.
        self._has_spatial_layers = sum(module.is_spatial_conv for module in modules) > 1

    def count_common_tokens(self, first: WeightedModule, second: WeightedModule) -> int:
        """Return the length, in tokens, of the common prefix of two modules' paths."""
        pairs = zip(self._tokens[first.path], self._tokens[second.path], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def _is_nearest_source(self, source: WeightedModule, conv: WeightedModule) -> bool:
        """Return whether no module with `source`'s output shares more of `conv`'s path."""
        common_count = self.count_common_tokens(source, conv)
        longer_prefix = self._tokens[conv.path][: common_count + 1]
        return (
            len(longer_prefix) == common_count
            or (_get_output_signature(source), longer_prefix) not in self._signature_prefixes
        )

    def _complete_layer(self, state: ParseState, conv: WeightedModule) -> Iterator[ParseState]:
        """Yield the state in which `conv` ends a dense layer, if it can."""
        pending = state.pending_modules
        growth_rate = conv.shape[0]
        bottleneck_width = pending[1].shape[0] if len(pending) > 1 else 0
        layer_shape = (growth_rate, *conv.shape[2:], bottleneck_width)
        matches_block = state.layer_shape in ((), layer_shape)
        if matches_block and conv.is_spatial_conv == self._has_spatial_layers:
            yield ParseState(
                Symbol.FEATURE_NORM,
                channel_count=state.channel_count + growth_rate,
                position=state.position._replace(layer=state.position.layer + 1),
                layer_shape=layer_shape,
                previous_norm=pending[0],
                assigned=[
                    (state.position._replace(conv=1 + index // 2), module)
                    for index, module in enumerate((*pending, conv))
                ],
            )

    def _consume_conv(self, state: ParseState, conv: WeightedModule) -> Iterator[ParseState]:
        """Yield a state for each role of `conv`: a layer's end, a bottleneck or a transition."""
        yield from self._complete_layer(state, conv)
        if conv.is_spatial_conv or len(state.pending_modules) > 1:
            return
        (norm,) = state.pending_modules
        yield state._replace(
            expected_symbol=Symbol.BOTTLENECK_NORM, pending_modules=(norm, conv), assigned=()
        )
        if state.layer_shape:
            position = ConvPosition("transition", state.position.block)
            yield ParseState(
                Symbol.FEATURE_NORM,
                channel_count=conv.shape[0],
                position=ConvPosition("layer", position.block + 1),
                assigned=[(position, norm), (position, conv)],
            )

    def consume_module(
        self, state: ParseState, module: WeightedModule, *, use_nesting: bool
    ) -> Iterator[ParseState]:
        """Yield the states that can follow `state`, which accepts `module`.

        With `use_nesting`, a convolution may only follow the modules nearest to it by path.
        """
        in_stem = [(ConvPosition("stem"), module)]
        if state.expected_symbol is Symbol.STEM_CONV:
            for symbol in (Symbol.FEATURE_NORM, Symbol.STEM_NORM):
                yield ParseState(symbol, channel_count=module.shape[0], assigned=in_stem)
        elif state.expected_symbol is Symbol.STEM_NORM:
            yield state._replace(expected_symbol=Symbol.FEATURE_NORM, assigned=in_stem)
        elif module.is_norm:
            pending = (*state.pending_modules, module)
            yield state._replace(expected_symbol=Symbol.CONV, pending_modules=pending, assigned=())
        elif not use_nesting or all(
            self._is_nearest_source(source, module) for source in state.pending_modules[-2:]
        ):
            yield from self._consume_conv(state, module)
