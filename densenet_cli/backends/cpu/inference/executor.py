"""Run a network on a batch: each thread takes a group of images through all layers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from densenet_cli.backends.cpu.inference.folded import FoldedNetwork
from densenet_cli.backends.cpu.inference.plan import InferencePlan
from densenet_cli.backends.cpu.kernels.conv2d import convolve_nhwc
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import map_with_serial_blas
from densenet_cli.backends.cpu.runtime.plan import PlanCache
from densenet_cli.common.arrays import Array, DType, cast_array, compute_chunk_size, split_range
from densenet_cli.common.shapes import Size
from densenet_cli.common.threads import cache_with_lock, resolve_thread_count
from densenet_cli.common.windows import pad_same
from densenet_cli.model.block_weights import Block
from densenet_cli.model.lowering import LoweredNetwork, lower_network
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.block import apply_bn_relu, are_convs_finite
from densenet_cli.reference.inputs import Normalization, normalize_images
from densenet_cli.reference.network import compute_network_outputs

# A reproducible executor partitions batches of this size as one thread would. The value
# determines the bits of the features that stored runs with a frozen network were trained on.
REPRODUCIBLE_BATCH_SIZE = 8


def _split_into_groups(lowered: LoweredNetwork, images: range, thread_count: int) -> list[range]:
    """Split `images` into groups that fill one chunk of the last block."""
    last_block, _ = lowered.segments[-1]
    max_group_size = tuning.GROUP_PIXELS // math.prod(last_block.input_size)
    group_size = compute_chunk_size(len(images), max_group_size, thread_count)
    return [images[start : start + group_size] for start in range(0, len(images), group_size)]


@np.errstate(all="ignore")
def _compute_unfolded_block(x: Array, block: Block) -> Array:
    """Compute the reference's terms, including the products with padding, in BLAS's order."""
    for layer in block.layers:
        features = x
        for kernel, norm in layer:
            padded = pad_same(apply_bn_relu(features, norm, block.eps), kernel.shape)
            features = convolve_nhwc(padded, kernel, padding=0, thread_count=1)
        x = np.concatenate([x, features], axis=3)
    return x


class CpuNetworkExecutor:
    """A `NetworkExecutor`. float64 images give float64 outputs, and all others float32."""

    def __init__(
        self,
        network: Network,
        normalization: Normalization | None,
        thread_count: int | None,
        reproducible: bool = False,
    ) -> None:
        self._network = network
        self._normalization = normalization
        self._reproducible = reproducible
        self._thread_count = resolve_thread_count(thread_count)
        self._single_image_thread_count = resolve_thread_count(
            thread_count, tuning.MAX_DEFAULT_SINGLE_IMAGE_THREADS
        )
        self._get_folded_network = cache_with_lock(partial(FoldedNetwork, network))
        self._has_finite_weights = cache_with_lock(
            partial(are_convs_finite, network.convs.values(), network.eps)
        )
        self._plans = PlanCache[InferencePlan](self._thread_count)

    def choose_batch_size(self, image_size: Size) -> int:
        if self._reproducible:
            return REPRODUCIBLE_BATCH_SIZE * self._thread_count
        first_block_area = math.prod(image_size) // self._network.shape.compute_block_stride(0) ** 2
        images_per_thread = min(
            tuning.BATCH_PIXELS // max(first_block_area, 1), tuning.MAX_BATCH_IMAGES
        )
        return max(1, images_per_thread) * self._thread_count

    def compute_outputs(self, images: Array, names: Sequence[str]) -> dict[str, Array]:
        lowered = lower_network(self._network.shape, (images.shape[1], images.shape[2]))
        dtype = np.dtype(np.float64 if images.dtype.itemsize == 8 else np.float32)
        shapes = lowered.output_shapes
        outputs = {name: np.empty((len(images), *shapes[name]), dtype) for name in names}
        nonempty_names = frozenset(name for name, output in outputs.items() if output.size)
        if not nonempty_names:
            return outputs
        groups = self._split_batch(lowered, len(images))
        worker_count = min(self._thread_count, len(groups))
        divides_operations = worker_count == 1 and not self._reproducible
        plan_thread_count = self._single_image_thread_count if divides_operations else 1

        def compute_group(group: range) -> None:
            x = normalize_images(images[group.start : group.stop], self._normalization)
            group_outputs = {
                name: outputs[name][group.start : group.stop] for name in nonempty_names
            }
            if self._has_finite_weights():
                self._run_plan(x, dtype, plan_thread_count, group_outputs)
            else:
                self._run_unfolded(x, group_outputs)

        map_with_serial_blas(compute_group, groups, worker_count)
        return outputs

    def _split_batch(self, lowered: LoweredNetwork, image_count: int) -> list[range]:
        if not self._reproducible:
            return _split_into_groups(lowered, range(image_count), self._thread_count)
        batches = split_range(image_count, REPRODUCIBLE_BATCH_SIZE)
        return [group for batch in batches for group in _split_into_groups(lowered, batch, 1)]

    def _run_plan(self, x: Array, dtype: DType, thread_count: int, out: dict[str, Array]) -> None:
        arguments = (Grid(*x.shape[:3]), frozenset(out), thread_count)
        build_plan = partial(InferencePlan, self._get_folded_network(dtype), *arguments)
        with self._plans.borrow_plan((dtype, arguments), build_plan) as plan:
            for name, values in plan.run(x).items():
                out[name][...] = values

    def _run_unfolded(self, x: Array, out: dict[str, Array]) -> None:
        """Folding BN and skipping the padding would lose the NaNs of non-finite weights."""
        for index in range(len(x)):  # One image at a time bounds the memory.
            results = compute_network_outputs(
                self._network, x[index, None], _compute_unfolded_block
            )
            for name, output in out.items():
                output[index] = cast_array(results[name][0], output.dtype)
