"""Tables of results go to standard output. Notes, warnings and progress bars go to standard error."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

T = TypeVar("T")

log = logging.getLogger("frcnn")
# Without markup, brackets and colons in a user's file and class names stay as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)

_MAX_WARNINGS = 20


def note(message: str) -> None:
    console.print(message, soft_wrap=True)


def warn_all(warnings: Sequence[str]) -> None:
    """Log warnings, without letting one fault that every file shares fill the screen."""
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning(warning)
    if len(warnings) > _MAX_WARNINGS:
        log.warning("and %d more warnings", len(warnings) - _MAX_WARNINGS)


def progress_bar() -> Progress:
    """A bar with the time left, which shows only on a terminal and vanishes when done."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=description)


def shortened(items: Sequence[str], limit: int = 8) -> str:
    """A list that is short enough for one line."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def count_of_classes(count: int) -> str:
    return "1 class" if count == 1 else f"{count:,} classes"


@contextmanager
def recorded_warnings(messages: list[str]) -> Iterator[None]:
    """Add each new warning to `messages`, even where the program has silenced frcnn's logger.

    A page repeats them, since it is read long after the terminal was closed.
    """
    own_level = log.level
    shown_from = log.getEffectiveLevel()

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in messages:
            messages.append(record.getMessage())
        return record.levelno >= shown_from

    log.addFilter(keep)  # a handler would silence Python's handler of last resort
    log.setLevel(min(shown_from, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(own_level)
        log.removeFilter(keep)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()) -> None:
    """A column of names and then columns of numbers, under an empty line."""
    numbers = (Column(name, justify="right", overflow="fold") for name in header[1:])
    table = Table(Column(header[0], overflow="fold"), *numbers, box=box.HORIZONTALS, show_edge=False)
    for row in rows:
        table.add_row(*row)
    if total:
        table.add_section()
        table.add_row(*total, style="bold")
    Console(markup=False, emoji=False, highlight=False).print("", table)
