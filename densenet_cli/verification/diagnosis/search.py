"""Search for the cause of a wrong layer. If no hypothesis is accepted, no cause is named."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from densenet_cli.backends.convolution import limit_blas_threads, map_with_serial_blas
from densenet_cli.common.arrays import Array
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.comparison.bounds import ErrorModel
from densenet_cli.verification.comparison.precision import Precision
from densenet_cli.verification.diagnosis.acceptance import (
    AcceptanceTest,
    AcceptedHypothesis,
    select_cause,
)
from densenet_cli.verification.diagnosis.accumulator import diagnose_accumulator
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.diagnosis.elementwise import (
    generate_activation_hypotheses,
    generate_batch_norm_hypotheses,
)
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.kernel_fits import (
    generate_full_kernel_hypotheses,
    generate_input_hypotheses,
)
from densenet_cli.verification.diagnosis.layer_sample import LayerSample, build_layer_sample
from densenet_cli.verification.diagnosis.output_channels import (
    generate_output_hypotheses,
    generate_zero_layer_hypotheses,
)
from densenet_cli.verification.diagnosis.padding import generate_padding_hypotheses
from densenet_cli.verification.diagnosis.requantization import diagnose_requantization
from densenet_cli.verification.diagnosis.substitutes import generate_substitute_hypotheses
from densenet_cli.verification.diagnosis.taps import generate_tap_hypotheses
from densenet_cli.verification.diagnosis.wrong_weights import (
    generate_bottleneck_weight_hypotheses,
    generate_weight_hypotheses,
)

# Hypotheses are fitted to the first samples that hold this many pixels, and tested on all samples.
FITTING_PIXEL_COUNT = 2048

HypothesisGenerator = Callable[[LayerSample], Iterator[Hypothesis]]


def _list_generators(block: Block, layer_index: int) -> list[HypothesisGenerator]:
    """Return the generators in order of precedence, which decides between equally good causes."""
    return [
        generate_zero_layer_hypotheses,
        generate_activation_hypotheses,
        partial(generate_substitute_hypotheses, block=block, layer_index=layer_index),
        generate_padding_hypotheses,
        partial(generate_batch_norm_hypotheses, layer=block.layers[layer_index], eps=block.eps),
        generate_output_hypotheses,  # A bias takes precedence over weights on a constant input.
        generate_weight_hypotheses,
        generate_bottleneck_weight_hypotheses,
        generate_input_hypotheses,
        generate_tap_hypotheses,
    ]


def _search_hypotheses(
    sample: LayerSample, generators: list[HypothesisGenerator], thread_count: int
) -> Cause | None:
    """Run the `generators` in parallel. If all fail, try the two more expensive diagnoses."""
    _, height, width, _ = sample.actual.shape
    fitting_sample = sample.select_region(slice(math.ceil(FITTING_PIXEL_COUNT / (height * width))))
    acceptance_test = AcceptanceTest(sample)

    @np.errstate(all="ignore")  # The error state is specific to each thread.
    def run_generator(generate_hypotheses: HypothesisGenerator) -> list[AcceptedHypothesis]:
        return acceptance_test.filter_hypotheses(generate_hypotheses(fitting_sample))

    accepted: list[AcceptedHypothesis] = []
    worker_count = min(thread_count, len(generators))
    map_with_serial_blas(run_generator, generators, worker_count, accepted.extend)
    return (
        select_cause(accepted)
        or diagnose_accumulator(sample)
        or select_cause(acceptance_test.filter_hypotheses(generate_full_kernel_hypotheses(sample)))
    )


@np.errstate(all="ignore")
def diagnose_layer(
    error_model: ErrorModel,
    layer_index: int,
    samples: Array,
    precision: Precision,
    *,
    is_failing: Array,
    thread_count: int | None,
) -> Cause | None:
    """Return the bug that reproduces layer `layer_index` in all `samples`, or None.

    `samples` is a part of the block's actual NHWC output. It should include samples in which the
    layer passes, because they can refute a cause. `is_failing` marks the others. The search uses
    at most `thread_count` threads, and its result does not depend on that number.
    """
    block = error_model.block
    samples = samples[np.argsort(~is_failing, kind="stable")]
    with limit_blas_threads():
        if cause := diagnose_requantization(block, layer_index, samples):
            return cause
        sample = build_layer_sample(error_model, layer_index, samples, precision)
        if sample is None or not sample.error_ratios.any():
            return None
        generators = _list_generators(block, layer_index)
        return _search_hypotheses(sample, generators, resolve_thread_count(thread_count))
