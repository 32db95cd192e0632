"""The `densenet run` command."""

from contextlib import ExitStack
from typing import Annotated, Any

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.comparison_flags import ComparisonFlags
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.reports.record import Report
from densenet_cli.errors import DenseNetError
from densenet_cli.verification.comparison.options import ComparisonOptions

_Input = Annotated[
    str,
    options.create_argument("INPUT", "An .npy or .npz file, a golden directory, or - for stdin."),
]
_Kernels = Annotated[
    str | None,
    options.create_argument("KERNELS", "The kernel file. Default: the kernels in INPUT."),
]
_Output = Annotated[
    str | None, options.create_output_option("The .npy file to write, or - for stdout.")
]
_LayerCount = Annotated[
    int | None, options.create_integer_option("--layers", "Run only the first N layers.", 0)
]
_DType = Annotated[
    Any,
    options.create_choice_option(
        "--dtype",
        options.DTYPE_CHOICES,
        "The type of the weights and features. Default: a golden directory's type, or else the "
        "wider of the files' types and at least float32.",
    ),
]
_Exact = Annotated[
    bool,
    options.create_flag_option(
        "--exact",
        "Produce the same bytes on every machine, as small float32 runs do. Requires the CPU.",
    ),
]
_Statistics = Annotated[
    bool, options.create_flag_option("--stats", "Report the statistics of each layer's output.")
]
_Expect = Annotated[
    str | None,
    options.create_file_option(
        "--expect", "Compare the output with this file or golden directory; exit 1 if it differs."
    ),
]


def command(
    reporter: Reporter,
    comparison_flags: ComparisonFlags,
    device_flags: DeviceFlags,
    source: _Input,
    kernels: _Kernels = None,
    output: _Output = None,
    layers: _LayerCount = None,
    dtype: _DType = None,
    exact: _Exact = False,
    stats: _Statistics = False,
    expect: _Expect = None,
    layout: options.OptionalLayoutFlag = None,
    key: options.Key = None,
    threads: options.Threads = None,
) -> Report:
    """Run a dense block on an input.

    Example: densenet run samples/input.npz samples/kernels.npz -o out.npy
    """
    from densenet_cli.backends.selection import create_backend
    from densenet_cli.cli.reports.blocks import add_comparison, build_run_report
    from densenet_cli.inference.run import open_block_run
    from densenet_cli.io.streams import check_single_stdin, open_output_file
    from densenet_cli.verification.golden.directory import (
        EXPECTED_FILE,
        INPUT_FILE,
        KERNELS_FILE,
        open_golden_directory,
    )

    reporter.avoid_stdout_conflict(output)
    if expect is None and comparison_flags.options != ComparisonOptions():
        raise DenseNetError(
            "--precision, --isolate, --rtol and --atol configure a comparison, but --expect is "
            "missing."
        )
    if input_directory := open_golden_directory(source):
        if layout not in (None, input_directory.layout):
            raise DenseNetError(
                f"is {input_directory.layout.upper()}, but --layout is {layout}.",
                "Omit --layout.",
                source,
            )
        kernels = kernels or input_directory.get_file_path(KERNELS_FILE)
        source = input_directory.get_file_path(INPUT_FILE)
        layout = input_directory.layout
        dtype = dtype or input_directory.dtype_name
    if expected_directory := open_golden_directory(expect):
        expect = expected_directory.get_file_path(EXPECTED_FILE)
    check_single_stdin(source, kernels, expect)

    with ExitStack() as stack:
        run = stack.enter_context(
            open_block_run(
                source,
                kernels,
                key=key,
                layout=layout or "nhwc",
                layer_count=layers,
                dtype_name=dtype,
                collect_statistics=stats,
            )
        )
        mode = run.select_mode(device_flags.device, require_exact=exact)
        backend = create_backend(
            device_flags.device,
            thread_count=threads,
            compute_precision=device_flags.compute_precision,
        )
        comparison_result = None
        consumers = []
        if expect is not None:
            from densenet_cli.verification.expect import open_output_comparison

            comparison_result, consumer = stack.enter_context(
                open_output_comparison(run, expect, comparison_flags.options, threads)
            )
            consumers.append(consumer)
        file = None if output is None else stack.enter_context(open_output_file(output))
        run.stream_output(backend, mode, file, consumers, reporter.progress)

    report = build_run_report(run, backend, mode, "stdout" if output == "-" else output)
    if comparison_result is not None:
        add_comparison(report, comparison_result)
    return report
