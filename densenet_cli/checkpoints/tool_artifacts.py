"""Undo what PyTorch's compiler, profilers and pruning add to a checkpoint's keys."""

import re
from collections.abc import Mapping

from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError

#: The attribute under which torch.compile's wrapper holds the original module.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
#: The buffers that thop and similar profilers leave in every module.
PROFILER_BUFFER_NAMES = ("total_ops", "total_params")
_REPARAMETRIZED_KEY = re.compile(r"(.*)\.(weight_orig|weight_v|parametrizations\.weight\.\w+)")


def remove_tool_artifacts(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return `tensors` as the model would have saved them without those tools.

    torch.nn.utils.prune replaces a parameter NAME by NAME_orig and NAME_mask, and computes their
    product before each forward pass.
    """
    plain_tensors = {}
    merged_keys = set()
    for key, array in tensors.items():
        plain_key = key.removesuffix("_orig")
        mask = tensors.get(f"{plain_key}_mask")
        if plain_key != key and mask is not None and mask.shape == array.shape:
            plain_tensors[plain_key] = array * mask
            merged_keys.add(f"{plain_key}_mask")
        elif key.rpartition(".")[2] not in PROFILER_BUFFER_NAMES:
            # A pickled module also caches the product, which may predate the last optimizer step.
            plain_tensors.setdefault(key, array)
    return {
        key.replace(f"{COMPILED_MODULE_ATTRIBUTE}.", ""): array
        for key, array in plain_tensors.items()
        if key not in merged_keys
    }


def check_no_reparametrization(tensors: Mapping[str, Array]) -> None:
    """Refuse a convolution whose kernel is computed from other tensors, as by weight_norm."""
    for key, array in tensors.items():
        if array.ndim == 4 and (match := _REPARAMETRIZED_KEY.fullmatch(key)):
            raise DenseNetError(
                f"{key} shows that the kernel of {match[1]} is reparametrized, as by weight_norm "
                "or spectral_norm, which densenet does not compute.",
                "Remove the reparametrization with torch.nn.utils, and save the model again.",
            )
