"""The `frcnn` command: parse, call, print."""

import io
import logging
import sys
import warnings
from typing import Annotated

import typer
from PIL.Image import DecompressionBombWarning

from frcnn.cli import data
from frcnn.cli.detect import detect
from frcnn.cli.evaluate import evaluate
from frcnn.cli.help import Commands
from frcnn.cli.label import label, next_
from frcnn.cli.models import export, import_
from frcnn.cli.paper import bench, info, propose, recall, steps, tables
from frcnn.cli.serve import serve
from frcnn.cli.stopping import unwinding_on_signals
from frcnn.cli.train import train
from frcnn.utils.console import console, log
from frcnn.utils.errors import FrcnnError

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (detect, label, train, evaluate, serve, import_, export):
    app.command(command.__name__.rstrip("_"))(command)
for study in (info, bench, steps, propose, recall, tables):
    app.command(rich_help_panel="The paper")(study)
data.app.command("next")(next_)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # which takes a while to import

        print(f"frcnn {version('frcnn')}")
        raise typer.Exit


@app.callback()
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


def main() -> None:
    log.handlers = [_ConsoleHandler()]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not stop the output, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.simplefilter("ignore", DecompressionBombWarning)  # such an image gets our own error
    try:
        with unwinding_on_signals():
            app(prog_name="frcnn")
    except (FrcnnError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)
