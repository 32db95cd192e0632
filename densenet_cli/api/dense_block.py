"""The library's dense block: argument checks and chunking on top of a backend."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from densenet_cli.api.arguments import parse_count, parse_count_pair
from densenet_cli.backends.convolution import map_with_serial_blas
from densenet_cli.backends.protocols import BlockExecutor, BlockJob
from densenet_cli.backends.selection import create_backend
from densenet_cli.common.arrays import Array, DType, as_real_array, cast_array, get_result_dtype
from densenet_cli.common.shapes import Size, check_sample_size
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block, build_plain_block

# A block without layers copies its input in chunks of this many values.
COPY_CHUNK_VALUES = 1 << 18


def _check_kernels_iterable(kernels: object) -> None:
    if not np.iterable(kernels) or isinstance(kernels, str | bytes):
        raise DenseNetError(
            f"kernels is {kernels!r}, but must be a sequence of (kh, kw, C, k) arrays."
        )


def _validate_out(out: object, shape: tuple[int, ...], dtype: DType, x: Array) -> Array:
    """Return `out` as a plain array, if it can receive a result of `shape` and `dtype`."""
    if not isinstance(out, np.ndarray):
        raise DenseNetError(f"out is a {type(out).__name__}, but must be a NumPy array.")
    if (out.shape, out.dtype) != (shape, dtype):
        raise DenseNetError(f"out is {out.shape} {out.dtype}, but the result is {shape} {dtype}.")
    if not out.flags.writeable:
        raise DenseNetError(f"out, of shape {shape}, is read-only.")
    if out.size and any(
        size > 1 and not step for size, step in zip(shape, out.strides, strict=True)
    ):
        raise DenseNetError(f"out has the strides {out.strides}, so its elements overlap.")
    if np.shares_memory(out, x):
        raise DenseNetError("out overlaps the input x.", "Pass a copy of the input.")
    return np.asarray(out)


def _copy_input(x: Array, out: Array) -> None:
    np.copyto(out[..., : x.shape[3]], cast_array(x, out.dtype))


def plan_block_job(
    executor: BlockExecutor, shape: BlockShape, input_shape: tuple[int, ...], dtype: DType
) -> BlockJob:
    """Validate the NHWC `input_shape`, and plan a job whose result has the type `dtype`.

    Unlike `executor.plan_job`, this also accepts an empty batch and a block without layers.
    """
    image_count, height, width, channel_count = input_shape
    if channel_count != shape.c0:
        raise DenseNetError(
            f"the input {input_shape} has {channel_count} channels, but the block takes "
            f"{shape.c0}.",
            "Inputs are (N, H, W, C) and kernels (kh, kw, C, k).",
        )
    check_sample_size((height, width), shape.out_channels, dtype.itemsize)
    if shape.layer_count and image_count * height * width:
        return executor.plan_job(input_shape, dtype)
    chunk_size = max(1, COPY_CHUNK_VALUES // max(1, math.prod(input_shape[1:])))
    return BlockJob(chunk_size, 1, _copy_input)


def _run_batch(
    executor: BlockExecutor, shape: BlockShape, x: Array, dtype: DType, out: Array | None = None
) -> Array:
    """Return the block's output of type `dtype` for `x`, in `out` unless that is None."""
    job = plan_block_job(executor, shape, x.shape, dtype)
    out_shape = (*x.shape[:3], shape.out_channels)
    result = np.empty(out_shape, dtype) if out is None else _validate_out(out, out_shape, dtype, x)

    def compute_chunk(start: int) -> None:
        chunk = slice(start, start + job.chunk_size)
        job.compute_chunk(x[chunk], result[chunk])

    map_with_serial_blas(compute_chunk, range(0, len(x), job.chunk_size), job.worker_count)
    return result if out is None else out


class DenseBlock:
    """A dense block that keeps a prepared copy of its weights. It is safe to call concurrently.

    `kernels` are (kh, kw, C0 + l·k, k), in layer order. `exact` gives the same bytes on every
    machine. `device` is "cpu", "cuda" or "cuda:N", and `compute_precision` applies to a GPU.
    """

    def __init__(
        self,
        kernels: Iterable[ArrayLike] | Block,
        *,
        threads: int | None = None,
        exact: bool = False,
        device: str = "cpu",
        compute_precision: str | None = None,
    ) -> None:
        if isinstance(kernels, Block):
            block = kernels
        else:
            _check_kernels_iterable(kernels)
            block = build_plain_block(kernels)
        self._block = block.map_arrays(np.array)
        self._get_output_dtype = cache(self._block.get_output_dtype)
        self._options: dict[str, Any] = {
            "threads": threads,
            "exact": exact,
            "device": device,
            "compute_precision": compute_precision,
        }
        backend = create_backend(device, thread_count=threads, compute_precision=compute_precision)
        self._executor = backend.compile_block(self._block, "exact" if exact else "fast")

    def __reduce__(self) -> tuple[object, ...]:
        return partial(DenseBlock, **self._options), (self._block,)

    @property
    def shape(self) -> BlockShape:
        return self._block.shape

    def __call__(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Map (N, H, W, C0) to (N, H, W, C0 + L·k), in `out` or else in a new array."""
        x = as_real_array(x, "the input", "N, H, W, C")
        return _run_batch(self._executor, self.shape, x, self._get_output_dtype(x.dtype), out)


def dense_net_block(
    input_data: ArrayLike,
    num_layers: int,
    growth_rate: int,
    kernels: Iterable[ArrayLike],
    kernel_size: Size | int = (3, 3),
) -> Array:
    """Run the first `num_layers` of `kernels` on the NHWC `input_data`.

    `growth_rate` and `kernel_size` must agree with the kernels.
    """
    x = as_real_array(input_data, "input_data", "N, H, W, C")
    _check_kernels_iterable(kernels)
    kernels = list(kernels.values() if isinstance(kernels, Mapping) else kernels)
    layer_count = parse_count(num_layers, "num_layers")
    if layer_count > len(kernels):
        raise DenseNetError(f"num_layers is {layer_count}, but there are {len(kernels)} kernels.")
    if not layer_count:
        return np.array(x, get_result_dtype(x.dtype), order="C")
    block = build_plain_block(kernels[:layer_count])
    for name, argument, kernel_value in [
        ("growth_rate", parse_count(growth_rate, "growth_rate"), block.shape.k),
        ("kernel_size", parse_count_pair(kernel_size, "kernel_size"), block.shape.kernel_size),
    ]:
        if argument != kernel_value:
            raise DenseNetError(f"{name} is {argument}, but that of the kernels is {kernel_value}.")
    executor = create_backend().compile_block(block, "accurate")
    return _run_batch(executor, block.shape, x, block.get_output_dtype(x.dtype))
