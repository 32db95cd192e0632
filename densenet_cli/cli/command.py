"""Turn a function that returns a report into a command with --json, --csv and --quiet."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from densenet_cli.cli.reports import render
from densenet_cli.cli.reports.progress import ProgressBar
from densenet_cli.cli.reports.record import Report
from densenet_cli.errors import DenseNetError, MismatchExit, MultipleErrors
from densenet_cli.io.input_guard import protect_inputs


@dataclass
class Reporter:
    """The flags that select a report's format, with the stream and the progress bar to use."""

    json: Annotated[bool, typer.Option("--json", help="Write the report as JSON.")] = False
    csv: Annotated[bool, typer.Option("--csv", help="Write the report's rows as CSV.")] = False
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Suppress tables and progress bars.")
    ] = False

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise DenseNetError("--json and --csv exclude each other.")
        self.stream = sys.stdout
        self.progress = ProgressBar(self.quiet)

    def avoid_stdout_conflict(self, path: str | None) -> None:
        """Move the report to stderr if `path`, an output, is stdout."""
        from densenet_cli.io.streams import is_stdout

        if is_stdout(path):
            self.stream = sys.stderr

    def write_report(self, report: Report) -> None:
        if self.json:
            render.write_json(report, self.stream)
        elif self.csv:
            render.write_csv(report, self.stream)
        elif not self.quiet:
            render.write_tables(report, self.stream)


class _PlainHelpCommand(TyperCommand):
    """A command whose help omits the braces and Python types that Typer adds to arguments."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for parameter_type in ("argument", "option"):
            records = (
                parameter.get_help_record(ctx)
                for parameter in self.get_params(ctx)
                if parameter.param_type_name == parameter_type
            )
            if rows := [(re.sub(" <.*>$", "", name), text) for name, text in filter(None, records)]:
                with formatter.section(f"{parameter_type.title()}s"):
                    formatter.write_dl(rows)


def _reject_empty_strings(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if "" in (value if isinstance(value, list | tuple) else [value]):
            raise DenseNetError(
                f"the {name} is empty text.", "Check the command for an unset shell variable."
            )


def register_command(app: typer.Typer, name: str, function: Callable[..., Report]) -> None:
    """Add `function` to `app`. Its docstring is the help, and ends with "Example: ".

    A parameter whose type is a dataclass is expanded to that class's fields, so that commands can
    share groups of flags. One such parameter must be a `Reporter`.
    """
    # The reporter's flags come last in the help.
    declared = sorted(
        inspect.signature(function).parameters.values(),
        key=lambda parameter: parameter.annotation is Reporter,
    )
    reporter_name = declared[-1].name
    flag_groups: dict[str, tuple[Any, list[str]]] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in declared:
        if is_dataclass(parameter.annotation):
            group_type: Any = parameter.annotation
            fields = inspect.signature(group_type).parameters
            flag_groups[parameter.name] = group_type, list(fields)
            parameters += fields.values()
        else:
            parameters.append(parameter)

    def invoke_function(**arguments: Any) -> None:
        _reject_empty_strings(arguments)
        groups = {
            group_name: group_type(**{field: arguments.pop(field) for field in field_names})
            for group_name, (group_type, field_names) in flag_groups.items()
        }
        reporter: Reporter = groups[reporter_name]
        with closing(reporter.progress), protect_inputs():
            report = function(**arguments, **groups)
        reporter.write_report(report)
        if report.failures:
            raise MultipleErrors(report.failures)
        if report.has_mismatch:
            raise MismatchExit

    invoke_function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    invoke_function.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    summary, _, example = (inspect.getdoc(function) or "").partition("\n\nExample: ")
    epilog = f"\b\nExample:\n  {example}"
    app.command(name, cls=_PlainHelpCommand, help=summary, epilog=epilog)(invoke_function)
