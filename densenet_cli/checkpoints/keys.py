"""The tensor keys of densenet's model format, which are torchvision's."""

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import BatchNorm
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import ConvPosition


def get_module_names(position: ConvPosition) -> tuple[str, str]:
    """Return the module paths of the kernel and of the BN at `position`."""
    if position.part == "head":
        return "classifier", "features.norm5"
    if position.part == "stem":
        return "features.conv0", "features.norm0"
    if position.part == "transition":
        parent = f"features.transition{position.block + 1}"
        return f"{parent}.conv", f"{parent}.norm"
    parent = f"features.denseblock{position.block + 1}.denselayer{position.layer + 1}"
    return f"{parent}.conv{position.conv}", f"{parent}.norm{position.conv}"


def build_state_dict(network: Network) -> dict[str, Array]:
    """Return views of `network`'s arrays under torchvision's keys, with OIHW kernels."""
    tensors = {"classifier.bias": network.bias}
    for position, conv in network.convs.items():
        kernel_name, norm_name = get_module_names(position)
        oihw = conv.kernel.transpose(3, 2, 0, 1)
        tensors[f"{kernel_name}.weight"] = oihw[:, :, 0, 0] if position.part == "head" else oihw
        for tensor_name, array in zip(BatchNorm._fields, conv.norm or (), strict=False):
            tensors[f"{norm_name}.{tensor_name}"] = array
    # A network without a classifier has empty arrays in its place.
    return {key: array for key, array in tensors.items() if array.size}
