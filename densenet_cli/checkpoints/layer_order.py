"""Refuse weights that have a DenseNet's shapes, but come from layers in another order.

A state dict does not record where its ReLUs were, or whether a BN ran before or after a square
convolution. But a BN's running mean is the mean of its input, so it shows what produced that input.

Each check needs positive evidence for another order. Statistics that merely differ between the BNs
of a block are no such evidence: fine-tuning with some layers frozen causes that too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from densenet_cli.checkpoints.assembly import AssembledNetwork
from densenet_cli.checkpoints.channel_order import (
    detect_reader_order,
    iterate_consecutive_readers,
    stack_statistics,
)
from densenet_cli.checkpoints.layer_validation import UNSUPPORTED_LAYER_HINT
from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import ConvPosition

#: The fewest channels that count as evidence. Fewer could agree with another order by chance.
MIN_CHANNEL_COUNT = 6
#: Another order is preferred if its residual is below this fraction of the standard order's.
MAX_RESIDUAL_RATIO = 0.2
# This many means are all positive by chance in 1 of 65,536 networks, so that is evidence of a ReLU
# even if the weights imply only a few negative ones.
_MIN_POSITIVE_MEAN_COUNT = 16
# A running mean lags behind a bias that is still changing, so one BN may have this larger ratio.
_MAX_LAGGING_RATIO = 0.5
# A BN's output has a negative mean in about half of its channels, and a ReLU's output in none.
_MIN_NEGATIVE_FRACTION = 0.125
# Two vectors point the same way if the sine of their angle is at most this.
_MAX_ALIGNED_SINE = 0.6
# With this scale s, s·σ·softplus(μ / (s·σ)) is within 0.02 σ of the mean of ReLU(N(μ, σ²)).
_SOFTPLUS_SCALE = 0.56

_ReaderPair = tuple[ConvPosition, ConvPosition]


class _ConvOutput(NamedTuple):
    position: ConvPosition
    reader: ConvPosition  # The first BN that reads the convolution's output.
    mean: Array  # As that BN recorded it.


def _get_running_mean(network: Network, position: ConvPosition) -> Array:
    mean: Array = stack_statistics(network.convs[position])[0]
    return mean


def _get_affine_parameters(network: Network, position: ConvPosition) -> Array:
    """Return the weight and the bias of the BN at `position`, as a (2, C) array."""
    norm = network.convs[position].norm
    assert norm is not None
    return np.array([norm.weight, norm.bias], np.float64)


def _is_rectified(mean: Array) -> bool:
    """Return whether `mean` can be that of a ReLU's output. A new BN's zeros do not count."""
    return bool((mean >= 0).all() and mean.any())


def _sum_kernel_taps(network: Network, position: ConvPosition) -> Array:
    """Return the (in, out) matrix that maps a convolution's input mean to its output mean."""
    matrix: Array = network.convs[position].kernel.sum(axis=(0, 1), dtype=np.float64)
    return matrix


def _predict_output_mean(network: Network, position: ConvPosition) -> Array:
    """Estimate the mean of a convolution's output in the standard order, for Gaussian inputs."""
    matrix = _sum_kernel_taps(network, position)
    weight, bias = _get_affine_parameters(network, position)
    scale = np.maximum(_SOFTPLUS_SCALE * np.abs(weight), np.finfo(np.float32).tiny)
    return np.asarray(scale * np.logaddexp(0, bias / scale) @ matrix)


def _predict_linear_mean(network: Network, position: ConvPosition) -> Array:
    """Estimate the mean of a convolution's output if no ReLU follows its BN."""
    bias = _get_affine_parameters(network, position)[1]
    return np.asarray(bias @ _sum_kernel_taps(network, position))


def _count_implied_negative_means(network: Network, position: ConvPosition) -> int:
    """Return how many of a convolution's outputs have a negative mean in the standard order."""
    if position.part != "stem":
        return int((_predict_output_mean(network, position) < 0).sum())
    # The images' mean may have either sign, so assume the one that gives the smaller count.
    filter_sums = _sum_kernel_taps(network, position).sum(axis=0)
    return int(min((filter_sums < 0).sum(), (filter_sums > 0).sum()))


def _iterate_conv_outputs(network: Network) -> Iterator[_ConvOutput]:
    shape = network.shape
    stem = ConvPosition("stem")
    reader = stem if shape.stem_config.has_norm else ConvPosition("layer")
    yield _ConvOutput(stem, reader, _get_running_mean(network, reader))
    for block_index, block in enumerate(shape.blocks):
        readers = shape.list_feature_readers(block_index)
        for first, reader in pairwise(readers):
            last = first._replace(conv=2) if block.bottleneck_channels else first
            if last != first:
                yield _ConvOutput(first, last, _get_running_mean(network, last))
            yield _ConvOutput(last, reader, _get_running_mean(network, reader)[-block.k :])
        if readers[-1].part == "transition":
            reader = ConvPosition("layer", block_index + 1)
            yield _ConvOutput(readers[-1], reader, _get_running_mean(network, reader))


def _group_outputs_by_type(network: Network) -> list[list[_ConvOutput]]:
    """Group the stem, the layers' first convolutions, their second ones and the transitions."""
    groups = defaultdict(list)
    for output in _iterate_conv_outputs(network):
        groups[output.position.part, output.position.conv].append(output)
    return list(groups.values())


def _compute_residual(target: Array, basis: Array) -> float:
    """Return the distance from `target` to the span of the rows of `basis`."""
    if not (np.isfinite(target).all() and np.isfinite(basis).all()):
        return np.nan
    coefficients = np.linalg.lstsq(basis.T, target, rcond=None)[0]
    return float(np.linalg.norm(target - coefficients @ basis))


def _fits_better(mean: Array, alternative_mean: Array, standard_mean: Array) -> bool:
    """Return whether a recorded `mean` clearly favors `alternative_mean` over `standard_mean`.

    Early in training, a running mean has its limit's direction but is still close to 0. So being
    nearer to `alternative_mean` counts only if `mean` does not point along `standard_mean`.
    """
    standard_residual = _compute_residual(mean, standard_mean[None])
    if _compute_residual(mean, alternative_mean[None]) < MAX_RESIDUAL_RATIO * standard_residual:
        return True
    max_distance = MAX_RESIDUAL_RATIO * np.linalg.norm(mean - standard_mean)
    is_nearer = np.linalg.norm(mean - alternative_mean) < max_distance
    return bool(is_nearer and standard_residual > _MAX_ALIGNED_SINE * np.linalg.norm(mean))


def _are_all_near_bias(distance_ratios: list[float]) -> bool:
    """Return whether every BN's mean is nearer to the previous BN's bias than to its mean."""
    is_median_close = np.median(distance_ratios) < MAX_RESIDUAL_RATIO
    return bool(is_median_close and np.max(distance_ratios) < _MAX_LAGGING_RATIO)


class _OrderChecker:
    def __init__(self, assembled: AssembledNetwork) -> None:
        self._network = assembled.network
        self._kernel_paths = assembled.kernel_paths
        self._norm_paths = assembled.norm_paths
        self._pairs = list(iterate_consecutive_readers(self._network))
        #: The pairs of consecutive BNs of which the second does not repeat the first's statistics.
        self._broken_pairs = [
            pair for pair in self._pairs if detect_reader_order(self._network, *pair) is None
        ]

    @property
    def has_recorded_statistics(self) -> bool:
        """Whether the statistics come from data, as opposed to initial or arbitrary values."""
        return len(self._broken_pairs) < len(self._pairs)

    def _list_unconfirmed_transitions(self) -> list[_ReaderPair]:
        """Return the broken pairs that end at a transition whose BN would fit on either side."""
        convs = self._network.shape.conv_shapes
        return [
            (earlier, later)
            for earlier, later in self._broken_pairs
            if later.part == "transition" and convs[later].in_channels == convs[later].out_channels
        ]

    def _create_late_norm_error(self, position: ConvPosition, reason: str) -> DenseNetError:
        return DenseNetError(
            f"{reason} that {self._norm_paths[position]} runs after "
            f"{self._kernel_paths[position]}, but a transition is BN, ReLU and convolution.",
            UNSUPPORTED_LAYER_HINT,
        )

    def check_transition_input(self) -> None:
        """Refuse a transition whose BN's mean is the convolution of the features' mean."""
        for earlier, later in self._list_unconfirmed_transitions():
            feature_mean = _get_running_mean(self._network, earlier)
            mean = _get_running_mean(self._network, later)
            matrix = _sum_kernel_taps(self._network, later)
            known_count = len(feature_mean)
            # No BN has recorded the last layer's channels, so their means are free parameters.
            free_rows = matrix[known_count:]
            residual = _compute_residual(mean - feature_mean @ matrix[:known_count], free_rows)
            max_residual = MAX_RESIDUAL_RATIO * _compute_residual(mean, free_rows)
            if known_count >= MIN_CHANNEL_COUNT and residual < max_residual:
                raise self._create_late_norm_error(later, "its running statistics show")

    def check_key_order(self, keys: Iterable[str]) -> None:
        """Refuse transitions that, unlike the dense layers, list their convolution first."""
        transitions = [later for _, later in self._list_unconfirmed_transitions()]
        broken_count = sum(later.part == "transition" for _, later in self._broken_pairs)
        if broken_count < len(self._network.shape.blocks) - 1:
            return  # The statistics confirm the order in at least one transition.
        key_indices = {key: index for index, key in enumerate(keys)}

        def is_norm_first(position: ConvPosition) -> bool:
            norm_index = key_indices[f"{self._norm_paths[position]}.weight"]
            return norm_index < key_indices[f"{self._kernel_paths[position]}.weight"]

        if is_norm_first(ConvPosition("layer")):
            for position in transitions:
                if not is_norm_first(position):
                    raise self._create_late_norm_error(position, "the order of its keys indicates")

    def check_concatenated_input(self) -> None:
        """Refuse dense layers that concatenate their input after its BN, or its BN and ReLU."""
        sign_change_count = 0
        # The later mean's distance to the earlier bias, divided by that to the earlier mean.
        distance_ratios = []
        suspect_pairs = []
        for earlier, later in self._broken_pairs:
            earlier_mean = _get_running_mean(self._network, earlier)
            later_mean = _get_running_mean(self._network, later)
            bias = _get_affine_parameters(self._network, earlier)[1]
            # Without repeated statistics, the shared channels may be at either end.
            candidates = (later_mean[: len(earlier_mean)], later_mean[-len(earlier_mean) :])
            distance_ratios.append(
                min(
                    np.abs(mean - bias).sum() / np.abs(mean - earlier_mean).sum()
                    for mean in candidates
                )
            )
            if (earlier_mean < 0).any() and any(map(_is_rectified, candidates)):
                sign_change_count += int((earlier_mean < 0).sum())
                suspect_pairs.append((earlier, later))
        if sign_change_count >= MIN_CHANNEL_COUNT:
            earlier, later = suspect_pairs[0]
        elif len(distance_ratios) == len(self._pairs) > 1 and _are_all_near_bias(distance_ratios):
            earlier, later = self._pairs[0]
        else:
            return
        raise DenseNetError(
            f"the running statistics of {self._norm_paths[later]} show that it reads the output of "
            f"{self._norm_paths[earlier]}, but a dense layer concatenates its unchanged input.",
            UNSUPPORTED_LAYER_HINT,
        )

    def check_rectified_outputs(self) -> None:
        """Refuse a ReLU between one type of convolution and the BN that reads its output."""
        for outputs in _group_outputs_by_type(self._network):
            if not all(_is_rectified(mean) for _, _, mean in outputs):
                continue
            negative_count = sum(
                _count_implied_negative_means(self._network, position) for position, _, _ in outputs
            )
            positive_count = sum(int((mean > 0).sum()) for _, _, mean in outputs)
            is_beyond_chance = positive_count >= _MIN_POSITIVE_MEAN_COUNT
            if negative_count >= (1 if is_beyond_chance else MIN_CHANNEL_COUNT):
                position, reader, _ = outputs[0]
                raise DenseNetError(
                    f"the running means of {self._norm_paths[reader]} show a ReLU or a max pool "
                    f"after {self._kernel_paths[position]}, where a DenseNet has neither.",
                    UNSUPPORTED_LAYER_HINT,
                )

    def check_relu_before_convolutions(self) -> None:
        """Refuse a type of convolution whose output mean is the convolution of its BN's bias."""
        network = self._network
        for outputs in _group_outputs_by_type(network):
            positions = [output.position for output in outputs]
            mean = np.concatenate([output.mean for output in outputs])
            if positions[0].part == "stem" or len(mean) <= MIN_CHANNEL_COUNT:
                continue
            linear_means = [_predict_linear_mean(network, position) for position in positions]
            standard_means = [_predict_output_mean(network, position) for position in positions]
            if _fits_better(mean, np.concatenate(linear_means), np.concatenate(standard_means)):
                raise DenseNetError(
                    f"its running statistics show no ReLU between {self._norm_paths[positions[0]]} "
                    f"and {self._kernel_paths[positions[0]]}, where a DenseNet has one.",
                    UNSUPPORTED_LAYER_HINT,
                )

    def check_stem_relu(self) -> None:
        """Refuse a stem with a BN whose output has negative means, which a ReLU cannot produce."""
        if not self._network.shape.stem_config.has_norm:
            return
        reader = ConvPosition("layer")
        mean = _get_running_mean(self._network, reader)
        if (mean < 0).mean() >= _MIN_NEGATIVE_FRACTION:
            raise DenseNetError(
                f"the negative running means of {self._norm_paths[reader]} show no ReLU after "
                f"{self._norm_paths[ConvPosition('stem')]}, where a DenseNet has one.",
                UNSUPPORTED_LAYER_HINT,
            )


@np.errstate(all="ignore")
def check_layer_order(assembled: AssembledNetwork, ordered_keys: Iterable[str] | None) -> None:
    """Refuse `assembled` if its statistics, or the order of `ordered_keys`, show another order."""
    checker = _OrderChecker(assembled)
    checker.check_transition_input()
    checker.check_concatenated_input()
    if ordered_keys is not None:
        checker.check_key_order(ordered_keys)
    if checker.has_recorded_statistics:
        checker.check_rectified_outputs()
        checker.check_relu_before_convolutions()
        checker.check_stem_relu()
