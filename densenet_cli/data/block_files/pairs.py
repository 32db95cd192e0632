"""Open an input together with its kernels, and explain why a pair is incompatible."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import FeatureBatch, select_feature_array
from densenet_cli.data.block_files.kernels import find_kernel_keys, read_block
from densenet_cli.data.block_files.metadata import check_input_zero_point
from densenet_cli.data.block_files.named_arrays import ArrayMap
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import Shape, describe_arrays, open_arrays
from densenet_cli.io.streams import PathLike, get_display_name, is_same_file
from densenet_cli.model.block_weights import Block

# For each layout: the other layout, and the hint to give if the files are valid in that one.
_ALTERNATIVE_LAYOUTS: dict[Layout, tuple[Layout, str]] = {
    "nhwc": ("nchw", "The shapes fit NCHW features and OIHW kernels: add --layout nchw."),
    "nchw": ("nhwc", "The shapes fit NHWC features and HWIO kernels: omit --layout."),
}


class _ArrayFile(NamedTuple):
    name: str
    arrays: ArrayMap


@contextmanager
def _add_hint_if_alternative_succeeds(
    hint: str, alternative: Callable[[], object]
) -> Iterator[None]:
    """Replace the hint of an error in the `with` block if calling `alternative` raises none."""
    try:
        yield
    except DenseNetError as error:
        with suppress(DenseNetError):
            alternative()
            error.hint = hint
        raise


def read_with_layout_hint[Result](read: Callable[[Layout], Result], layout: Layout) -> Result:
    """Return `read(layout)`. If only the other layout works, the error's hint says so."""
    other_layout, hint = _ALTERNATIVE_LAYOUTS[layout]
    with _add_hint_if_alternative_succeeds(hint, lambda: read(other_layout)):
        return read(layout)


def _exclude_kernels(file: _ArrayFile, layout: Layout, *, is_kernel_file: bool) -> ArrayMap:
    """Return the arrays of the input `file` without the kernels that it may also contain."""
    if is_kernel_file and len(file.arrays) == 1:
        raise DenseNetError(
            f"contains only {describe_arrays(file.arrays)}, not an input and kernels.",
            "Pass the kernel file too.",
            file.name,
        )
    kernel_keys = set(find_kernel_keys(file.arrays, layout))
    # In a separate input file, one or two 4-D arrays are more likely inputs than kernels.
    if not is_kernel_file and len({file.arrays[key].shape for key in kernel_keys}) <= 2:
        return file.arrays
    arrays = {key: array for key, array in file.arrays.items() if key not in kernel_keys}
    if not any(len(array.shape) > 2 for array in arrays.values()):
        raise DenseNetError(
            "contains kernels but no input.", "The order is INPUT KERNELS.", file.name
        )
    return arrays


def _read_pair(
    input_file: _ArrayFile, kernel_file: _ArrayFile, key: str | None, layout: Layout
) -> tuple[FeatureBatch, Block]:
    candidates = input_file.arrays
    if key is None:
        candidates = _exclude_kernels(input_file, layout, is_kernel_file=input_file is kernel_file)
    with add_error_context(input_file.name):
        batch = FeatureBatch(select_feature_array(candidates, key), layout)
        check_input_zero_point(input_file.arrays)
    with add_error_context(kernel_file.name):
        kernel_arrays = {
            name: array for name, array in kernel_file.arrays.items() if array is not batch.array
        }
        block = read_block(kernel_arrays, layout, batch.shape)
    if batch.shape[3] != block.shape.c0:
        raise DenseNetError(
            f"{batch.array.key} {batch.array.shape} has {batch.shape[3]} channels, but the "
            f"first kernel in {kernel_file.name} takes {block.shape.c0}.",
            "Check that the files belong together, and that the first layer is not missing.",
            input_file.name,
        )
    return batch, block


@contextmanager
def open_input_and_block(
    input_path: PathLike, kernel_path: PathLike | None, key: str | None, layout: Layout
) -> Iterator[tuple[FeatureBatch, Block]]:
    """Yield the input named `key` and the block. Without `kernel_path`, one file has both."""
    with ExitStack() as stack:

        def open_file(path: PathLike) -> _ArrayFile:
            return _ArrayFile(get_display_name(path), stack.enter_context(open_arrays(path)))

        input_file = open_file(input_path)
        if kernel_path is None or is_same_file(input_path, kernel_path):
            kernel_file = input_file
        else:
            kernel_file = open_file(kernel_path)
        with _add_hint_if_alternative_succeeds(
            "The arguments appear to be swapped: the order is INPUT KERNELS.",
            lambda: _read_pair(kernel_file, input_file, key, layout),
        ):
            pair = read_with_layout_hint(
                lambda layout: _read_pair(input_file, kernel_file, key, layout), layout
            )
        yield pair


def load_block(path: PathLike, layout: Layout, feature_shape: Shape | None = None) -> Block:
    """Load the kernel file `path`. `feature_shape` is as for `read_block`."""
    with open_arrays(path) as arrays, add_error_context(get_display_name(path)):
        return read_with_layout_hint(
            lambda layout: read_block(arrays, layout, feature_shape), layout
        )
