"""Generate the seeded input and block that `densenet generate` writes."""

import math
from functools import partial

from densenet_cli.backends.convolution import limit_blas_threads
from densenet_cli.common.arrays import get_dtype
from densenet_cli.common.shapes import Size, check_sample_size, check_weight_count
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.vectors.floats import generate_input_values, generate_uniform_block
from densenet_cli.verification.vectors.integers import INTEGER_INPUT_RANGE, generate_integer_block
from densenet_cli.verification.vectors.quantized import INT8_INPUT_RANGE, generate_quantized_block


@limit_blas_threads()
def generate_vectors(
    shape: BlockShape,
    image_size: Size,
    batch_size: int,
    dtype_name: str,
    *,
    seed: int,
    use_integers: bool,
    thread_count: int | None,
) -> tuple[LazyArray, Block]:
    """Return an NHWC input, which is regenerated on each read, and a block of `shape`."""
    dtype = get_dtype(dtype_name)
    if shape.layer_count == 0:
        raise DenseNetError("--layers is 0, but a kernel file needs at least one kernel.")
    check_sample_size(image_size, shape.out_channels, dtype.itemsize)
    check_weight_count(shape.weight_count)

    def create_inputs(integer_range: range | None) -> LazyArray:
        input_shape = (batch_size, *image_size, shape.c0)
        value_count = math.prod(input_shape)
        iter_values = partial(generate_input_values, seed, value_count, dtype, integer_range)
        return LazyArray("", "input", input_shape, dtype, iter_values)

    if dtype_name == "int8":
        if use_integers:
            raise DenseNetError(
                "--integers applies only to float types, but --dtype is int8.", "Omit --integers."
            )
        inputs = create_inputs(INT8_INPUT_RANGE)
        return inputs, generate_quantized_block(shape, seed, inputs, thread_count)
    if use_integers:
        inputs = create_inputs(INTEGER_INPUT_RANGE)
        return inputs, generate_integer_block(shape, seed, inputs, thread_count)
    inputs = create_inputs(None)
    return inputs, generate_uniform_block(shape, seed, inputs)
