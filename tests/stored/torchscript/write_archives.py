"""Write archives.tar.xz, the TorchScript files that the tests read.

Current PyTorch releases cannot write TorchScript. Run this from the repository's root, in an
environment with torch==2.13.0 and numpy:

    python -m tests.stored.torchscript.write_archives
"""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import torch

from tests.peers import module_variants


def serialize_script_module(module):
    """Return what `module.save` writes, without the debug records, which hold absolute paths.

    The members are stored uncompressed, so that xz can exploit the similarity of the variants.
    """
    original = io.BytesIO()
    torch.jit.save(module, original)
    stripped = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(stripped, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    torch.jit.load(io.BytesIO(stripped.getvalue()))  # PyTorch itself must still accept it.
    return stripped.getvalue()


def serialize_array(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def create_members():
    """Return the archive's files by name: NAME.script.pt and NAME.trace.pt for each variant."""
    activated_layer = {"features.denseblock1.denselayer2": module_variants.ActivatedInputLayer(4)}
    networks = {
        "customized": module_variants.create_customized_network(),
        "activated_input": module_variants.create_network(activated_layer),
    }
    for name, (changes, _) in module_variants.UNSUPPORTED_VARIANTS.items():
        networks[name] = module_variants.create_network(changes)
    example_input = torch.from_numpy(module_variants.INPUT).permute(0, 3, 1, 2)
    members = {
        "customized.output.npy": serialize_array(
            module_variants.run_network(networks["customized"])
        )
    }
    for name, network in networks.items():
        members[f"{name}.script.pt"] = serialize_script_module(torch.jit.script(network))
        members[f"{name}.trace.pt"] = serialize_script_module(
            torch.jit.trace(network, example_input)
        )
    return members


def main():
    with tarfile.open(Path(__file__).with_name("archives.tar.xz"), "w:xz") as archive:
        for name, data in create_members().items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


if __name__ == "__main__":
    main()
