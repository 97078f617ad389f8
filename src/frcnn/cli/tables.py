"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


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
