"""The list of commands, as a Typer application."""

from importlib import import_module
from typing import Annotated

import typer

from densenet_cli import __version__
from densenet_cli.cli.command import register_command

#: In the order of `--help`. Each is implemented by the module of its name in `commands`.
COMMANDS = (
    "run",
    "shapes",
    "generate",
    "compare",
    "inspect",
    "summary",
    "predict",
    "eval",
    "extract",
    "train",
    "convert",
    "plot",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"densenet {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, inspect and train DenseNets.

    The first five commands work on one dense block, and the others on whole networks.
    """


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    """Return the application with the commands `names`."""
    # Without rich markup, the help has no colors even in CI, where Typer would force them.
    app = typer.Typer(
        add_completion=names == COMMANDS,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_handle_global_options)
    for name in names:
        module = import_module(f"densenet_cli.cli.commands.{name}")
        if name == "plot":
            app.add_typer(module.app, name=name)
        else:
            register_command(app, name, module.command)
    return app
