"""Check results, then time densenet beside its peers. docs/performance.md describes the method."""

import argparse
import contextlib
import os
import re
import secrets
import tempfile
from importlib.metadata import version

from threadpoolctl import threadpool_info

from benchmarks import blocks, commands, networks
from benchmarks.cases import REPOSITORY_DIRECTORY
from benchmarks.settings import Settings
from densenet_cli.common.threads import resolve_thread_count

#: Each section is a generator of `ResultRow`s that takes the `Settings`.
SECTIONS = {
    "blocks": blocks.measure_fixed_cases,
    "random": blocks.measure_random_cases,
    "variants": blocks.measure_variants,
    "crowded": blocks.measure_core_contention,
    "one-off": blocks.measure_unprepared_calls,
    "conv2d": blocks.measure_conv2d,
    "inference": networks.measure_inference,
    "avx2": networks.measure_avx2_inference,
    "training": networks.measure_training,
    "run": commands.measure_block_commands,
    "start": commands.measure_startup,
    "verdict": commands.measure_isolated_comparison,
    "commands": commands.measure_network_commands,
}
REPORTED_PACKAGES = ("numpy", "openvino", "onnxruntime", "torch")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        choices=SECTIONS,
        metavar="SECTION",
        help=f"the sections to run, by default all of: {', '.join(SECTIONS)}",
    )
    parser.add_argument(
        "--rows",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="measure only the rows whose label contains a match, such as 'Block [AB]'",
    )
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="the seed of the random shapes"
    )
    return parser.parse_args()


def print_header(settings):
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    blas_kernel = f"{blas['internal_api']} {blas.get('architecture', '')}"
    print(f"{settings.thread_count} threads, {blas_kernel}, seed {settings.seed}")
    print(", ".join(f"{name} {version(name)}" for name in REPORTED_PACKAGES))
    print("\n| Work | densenet | Fastest peer, or baseline | Ratio |\n|---|--:|---|--:|")


def main():
    arguments = parse_arguments()
    settings = Settings(resolve_thread_count(None), arguments.seed, arguments.rows)
    print_header(settings)
    os.environ["PYTHONPATH"] = str(REPOSITORY_DIRECTORY)  # Child processes import `benchmarks`.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in arguments.sections or SECTIONS:
            for row in SECTIONS[name](settings):
                print(row, flush=True)


if __name__ == "__main__":
    main()
