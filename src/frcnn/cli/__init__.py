"""The `frcnn` command: parse, call, print."""

import io
import logging
import sys
import warnings
from pkgutil import resolve_name
from typing import Annotated

import typer
from PIL.Image import DecompressionBombWarning

from frcnn.cli.help import Commands
from frcnn.cli.stopping import unwinding_on_signals
from frcnn.utils.console import console, log
from frcnn.utils.errors import FrcnnError, needing_extra

_COMMANDS = {
    "detect": "detect:detect",
    "label": "label:label",
    "train": "train:train",
    "evaluate": "evaluate:evaluate",
    "serve": "serve:serve",
    "import": "models:import_",
    "export": "models:export",
    **{study: f"paper:{study}" for study in ("info", "bench", "steps", "propose", "recall", "tables")},
    "data": "data:app",
}


def app_for(command: str | None = None) -> typer.Typer:
    """With only that command, if it is one, since importing and building the others takes a while."""
    app = typer.Typer(
        cls=Commands,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [command] if command in _COMMANDS else _COMMANDS:
        target = resolve_name(f"frcnn.cli.{_COMMANDS[name]}")
        if isinstance(target, typer.Typer):
            app.add_typer(target, name=name)
        else:
            app.command(name, rich_help_panel="The paper" if "paper:" in _COMMANDS[name] else None)(target)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # which takes a while to import

        print(f"frcnn {version('frcnn')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train, run and score Faster R-CNN object detectors."""


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.levelname.lower()}: {record.getMessage()}"
        if console.quiet:  # as it is for every process but rank 0, whose errors must show all the same
            print(line, file=sys.stderr)
        console.print(line, style="red" if record.levelno >= logging.ERROR else "yellow", soft_wrap=True)


def main(app: typer.Typer | None = None) -> None:
    log.handlers = [_ConsoleHandler()]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not stop the output, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.simplefilter("ignore", DecompressionBombWarning)  # such an image gets our own error
    try:
        with unwinding_on_signals(), needing_extra("this command"):
            (app or app_for(*sys.argv[1:2]))(prog_name="frcnn")
    except (FrcnnError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)
