"""The sections that time whole processes: each command beside a minimal script for its job."""

import compileall
import shutil
import sys
from pathlib import Path

import numpy as np

import densenet_cli
from benchmarks import baseline_scripts, peers
from benchmarks.cases import (
    CASES,
    PRETRAINED_MODELS,
    REPOSITORY_DIRECTORY,
    SHARED_DATA_DIRECTORY,
    TINY_CASE,
    list_photos,
)
from benchmarks.timing import (
    DENSENET,
    ResultRow,
    build_memory_row,
    build_time_row,
    check_output,
    find_fastest_peer,
    format_duration,
    measure_processes,
    run_python,
)
from benchmarks.torch_models import PlainBlock, build_torch_network

DENSENET_SCRIPT = Path(sys.executable).with_name("densenet")
RUN_COMMAND = "run input.npz kernels.npz -o output.npy"
#: The cases of the commands that read a block's files, by their name in the row label.
FILE_CASES = {
    str(TINY_CASE): TINY_CASE,
    "case A": CASES["A"],
    "A with N = 640": CASES["A"]._replace(batch_size=640),
}
#: The library that dominates a command's time, and the command, by row label.
EXPORT_COMMANDS = {
    "`plot reuse`": ("matplotlib.pyplot", "plot reuse model.safetensors -o out.png"),
    "`plot cam`": ("matplotlib.pyplot", "plot cam model.safetensors photo.jpg -o out.png"),
    "`plot features`": (
        "matplotlib.pyplot",
        "plot features output.npy --kernels block/kernels.npz -o out.png",
    ),
    "`plot errors`": (
        "matplotlib.pyplot",
        "plot errors output.npy block/expected.npy --kernels block/kernels.npz -o out.png",
    ),
    "`plot training`": ("matplotlib.pyplot", "plot training run -o out.png"),
    "`convert .onnx`": ("onnx", "convert model.safetensors -o out.onnx"),
    "`convert .safetensors`": ("safetensors.numpy", "convert model.safetensors -o out.safetensors"),
}


def build_command(line, *arguments):
    """Return the arguments of `run_python` for `densenet LINE ARGUMENTS`."""
    return [DENSENET_SCRIPT, *line.split(), *arguments]


def compile_bytecode():
    """Do what installing the package does, so that no timed process compiles it."""
    compileall.compile_dir(Path(densenet_cli.__file__).parent, quiet=1)


def remove_outputs():
    for name in ("output.npy", "peer_output.npy"):
        Path(name).unlink(missing_ok=True)


def save_case(case):
    x, kernels = case.generate_arrays()
    np.savez("input.npz", x=x)
    np.savez("kernels.npz", *kernels)
    return x, kernels


def measure_against_runtimes(line, load_snippet, thread_count, tolerance):
    """Check and time `densenet LINE`, which writes output.npy, against each runtime's script."""
    commands = {DENSENET: build_command(line)}
    run_python(commands[DENSENET])
    for name in baseline_scripts.RUNTIME_SNIPPETS:
        script = baseline_scripts.build_runtime_script(name, load_snippet, thread_count)
        commands[name] = ["-c", script]
        run_python(commands[name])
        check_output(name, np.load("peer_output.npy"), np.load("output.npy"), tolerance)
    return measure_processes(commands, setup=remove_outputs)


def measure_run(case, thread_count):
    x, kernels = save_case(case)
    peers.export_onnx(PlainBlock(kernels), x, "peer.onnx")
    return measure_against_runtimes(
        RUN_COMMAND, baseline_scripts.LOAD_ARRAY_SNIPPET, thread_count, tolerance=1e-5
    )


def save_matching_outputs(case):
    """Write output.npy, and a peer_output.npy whose new channels differ by a few roundings."""
    save_case(case)
    run_python(build_command(RUN_COMMAND))
    output = np.load("output.npy")
    output[..., case.c0 :] *= np.float32(1 + 1e-6)
    np.save("peer_output.npy", output)


def measure_output_readers(settings, case_name, case):
    """Yield the rows of `compare` without kernels and of `inspect`."""
    readers = {
        f"`compare` without kernels, {case_name}": {
            DENSENET: build_command(
                f"compare output.npy peer_output.npy --c0 {case.c0} --k {case.k}"
            ),
            "`allclose`": ["-c", baseline_scripts.ALLCLOSE_SCRIPT],
        },
        f"`inspect`, {case_name}": {
            DENSENET: build_command("inspect output.npy"),
            "NumPy": ["-c", baseline_scripts.STATISTICS_SCRIPT],
        },
    }
    labels = list(filter(settings.selects_row, readers))
    if labels:
        save_matching_outputs(case)
    for label in labels:
        yield build_time_row(label, measure_processes(readers[label], round_count=5).seconds)


def measure_run_scaling(label):
    """Yield the time and the memory of `run` on 2,560 samples, relative to those on 256."""
    seconds = {}
    peak_mib = {}
    for batch_size in (256, 2560):
        save_case(CASES["A"]._replace(batch_size=batch_size))
        costs = measure_processes({DENSENET: build_command(RUN_COMMAND)}, 3, remove_outputs)
        seconds[batch_size] = costs.seconds[DENSENET]
        peak_mib[batch_size] = costs.peak_mib[DENSENET]
    yield ResultRow(
        label,
        10 * seconds[256] / seconds[2560],
        format_duration(seconds[2560]),
        f"10 × {format_duration(seconds[256])} for N = 256",
    )
    yield ResultRow(
        "Its peak memory",
        peak_mib[256] / peak_mib[2560],
        f"{peak_mib[2560]:.0f} MiB",
        f"{peak_mib[256]:.0f} MiB for N = 256",
    )


def measure_block_commands(settings):
    compile_bytecode()
    for case_name, case in FILE_CASES.items():
        if settings.selects_row(label := f"`run`, {case_name}"):
            costs = measure_run(case, settings.thread_count)
            yield build_time_row(label, costs.seconds)
            if case == CASES["A"]:
                yield build_memory_row(costs.peak_mib, find_fastest_peer(costs.seconds))
        yield from measure_output_readers(settings, case_name, case)
    if settings.selects_row(label := "`run`, A with N = 2,560"):
        yield from measure_run_scaling(label)


def measure_startup(settings):
    """Time a typical CI job beside a script that only imports the same libraries."""
    if not settings.selects_row(label := "`run` on the samples"):
        return
    compile_bytecode()
    input_paths = [REPOSITORY_DIRECTORY / "samples" / name for name in ("input.npz", "kernels.npz")]
    commands = {
        DENSENET: build_command("run -o output.npy", *input_paths),
        "NumPy, Typer and rich alone": ["-c", baseline_scripts.IMPORTS_ONLY_SCRIPT, "input.npz"],
    }
    yield build_time_row(label, measure_processes(commands, 41, remove_outputs).seconds)


def save_outputs_under_test(seed):
    """Write expected.npy for case A, a matching output, and two outputs with errors."""
    x, kernels = save_case(CASES["A"])
    run_python(build_command("run input.npz kernels.npz --exact -o expected.npy"))
    output = densenet_cli.DenseBlock(kernels)(x)
    np.save("match.npy", output)
    output[..., 200:] += np.random.default_rng(seed).random(output[..., 200:].shape, np.float32)
    np.save("noise.npy", output)
    kernels[14][2, 2, 71, 11] = 0
    np.save("wrong_weight.npy", densenet_cli.DenseBlock(kernels)(x))


def measure_isolated_comparison(settings):
    output_paths = {
        "`compare --kernels`, case A, a match": "match.npy",
        "`compare --kernels`, case A, a wrong weight": "wrong_weight.npy",
        "`compare --kernels`, case A, noise": "noise.npy",
    }
    labels = list(filter(settings.selects_row, output_paths))
    if labels:
        compile_bytecode()
        save_outputs_under_test(settings.seed)
    for label in labels:
        commands = {
            DENSENET: build_command(
                f"compare {output_paths[label]} expected.npy --kernels kernels.npz"
            ),
            "`run` in float64": build_command(f"{RUN_COMMAND} --dtype float64"),
        }
        yield build_time_row(label, measure_processes(commands, 5, remove_outputs).seconds)


def measure_predict(thread_count):
    """Write model.safetensors and photo.jpg, and return the seconds of `predict` and its peers."""
    run_python(build_command("convert -o model.safetensors", PRETRAINED_MODELS[0]))
    shutil.copy(list_photos()[0], "photo.jpg")
    model = densenet_cli.load_model("model.safetensors")
    module = build_torch_network(model.network)
    peers.export_onnx(module, model.preprocess(["photo.jpg"]), "peer.onnx")
    costs = measure_against_runtimes(
        "predict model.safetensors photo.jpg -o output.npy",
        baseline_scripts.LOAD_PHOTO_SNIPPET,
        thread_count,
        tolerance=1e-4,
    )
    return costs.seconds


def measure_export_commands(labels, predict_seconds):
    """The baseline of a plot or a conversion is importing its library plus running `predict`."""
    run_python(build_command("extract model.safetensors --block 3 --image photo.jpg -o block"))
    run_python(build_command("run block/input.npz block/kernels.npz -o output.npy"))
    dataset_path = SHARED_DATA_DIRECTORY / "cifar10/subset.npz"
    run_python(build_command("train --depth 7 --k 2 --epochs 2 -o run -q", dataset_path))
    for label in labels:
        library, line = EXPORT_COMMANDS[label]
        commands = {DENSENET: build_command(line), "import": ["-c", f"import {library}"]}
        seconds = measure_processes(commands, round_count=3).seconds
        seconds["import and `predict`"] = seconds.pop("import") + predict_seconds
        yield build_time_row(label, seconds)


def measure_network_commands(settings):
    compile_bytecode()
    for line in ("shapes --c0 24 --k 12 --layers 16", "summary densenet121"):
        if settings.selects_row(label := f"`{line.split()[0]}`"):
            commands = {
                DENSENET: build_command(line),
                "minimal Typer app": ["-c", baseline_scripts.MINIMAL_APP_SCRIPT],
            }
            yield build_time_row(label, measure_processes(commands, round_count=21).seconds)
    predict_label = "`predict`, one photo"
    export_labels = list(filter(settings.selects_row, EXPORT_COMMANDS))
    if settings.selects_row(predict_label) or export_labels:
        seconds = measure_predict(settings.thread_count)
        yield build_time_row(predict_label, seconds)
        if export_labels:
            yield from measure_export_commands(export_labels, seconds[DENSENET])
