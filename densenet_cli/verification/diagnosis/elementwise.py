"""Hypotheses about a layer's elementwise operations: the activation function and BN."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import BatchNorm, Layer
from densenet_cli.verification.diagnosis.cause import RECTIFIED_OUTPUT, Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis, apply_relu
from densenet_cli.verification.diagnosis.layer_sample import LayerSample
from densenet_cli.verification.diagnosis.wording import restrict_to_conv

CLAMP_LIMITS = (1, 2, 4, 6, 127)
LEAKY_SLOPES = (0.01, 0.1, 0.2, 0.3)
EPS_VALUES = (0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)

_ArrayFunction = Callable[[Array], Array]


def _apply_to_steps(
    sample: LayerSample, cause: Cause, step_changes: Sequence[dict[str, Any]]
) -> Iterator[Hypothesis]:
    """Yield a hypothesis that changes all steps and, in a bottleneck layer, one for each step."""
    pairs = zip(sample.steps, step_changes, strict=True)
    yield Hypothesis(cause, [step._replace(**changes) for step, changes in pairs])
    if len(sample.steps) > 1:
        for conv_index, changes in enumerate(step_changes):
            steps = sample.replace_step(conv_index, **changes)
            yield Hypothesis(restrict_to_conv(cause, conv_index), steps)


def _apply_leaky_relu(x: Array, *, slope: float) -> Array:
    return np.asarray(np.maximum(x, slope * x))


def _generate_activations() -> Iterator[tuple[Cause, _ArrayFunction]]:
    yield Cause("missing_relu", "the ReLU before the convolution is missing"), np.asarray
    for limit in CLAMP_LIMITS:
        cause = Cause("clamped_relu", f"the ReLU is clamped at {limit}")
        yield cause, partial(np.clip, a_min=0, a_max=limit)
    for slope in LEAKY_SLOPES:
        cause = Cause("leaky_relu", f"the ReLU leaks, with a slope of {slope}")
        yield cause, partial(_apply_leaky_relu, slope=slope)


def generate_activation_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    yield Hypothesis(RECTIFIED_OUTPUT, sample.steps, postprocess=apply_relu)
    for cause, activate in _generate_activations():
        yield from _apply_to_steps(sample, cause, [{"activate": activate}] * len(sample.steps))


def _compute_standard_deviation(variance: Array, *, eps: float) -> Array:
    return np.asarray(np.sqrt(variance + eps))


def _generate_divisors(eps: float) -> Iterator[tuple[Cause, _ArrayFunction]]:
    """Yield wrong replacements for √(variance + `eps`), as functions of the variance."""
    for applied_eps in EPS_VALUES:
        if applied_eps != eps:
            cause = Cause("wrong_eps", f"BN's eps acts as {applied_eps:g}, not {eps:g}")
            yield cause, partial(_compute_standard_deviation, eps=applied_eps)
    cause = Cause("wrong_eps", "BN's eps is added after the square root")
    yield cause, lambda variance: np.sqrt(variance) + eps
    cause = Cause("wrong_bn", "BN divides by the variance, not by its root")
    yield cause, lambda variance: variance + eps


def _fold_batch_norm(norm: BatchNorm, compute_divisor: _ArrayFunction) -> dict[str, Any]:
    scale = norm.weight / compute_divisor(norm.running_var)
    return {"scale": scale, "shift": norm.bias - norm.running_mean * scale}


def generate_batch_norm_hypotheses(
    sample: LayerSample, layer: Layer, eps: float
) -> Iterator[Hypothesis]:
    norms = [conv.norm for conv in layer if conv.norm]
    if not norms:
        return
    for cause, compute_divisor in _generate_divisors(eps):
        step_changes = [_fold_batch_norm(norm, compute_divisor) for norm in norms]
        yield from _apply_to_steps(sample, cause, step_changes)
    identity = {"scale": 1, "shift": 0}
    yield from _apply_to_steps(sample, Cause("wrong_bn", "BN is left out"), [identity] * len(norms))
