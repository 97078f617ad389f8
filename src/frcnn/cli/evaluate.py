"""`frcnn evaluate`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Column, Table
from typer import Argument, Option

from frcnn import api
from frcnn.cli.options import Device, Model, Precision
from frcnn.core.errors import SettingError
from frcnn.evaluation.protocols import PROTOCOLS
from frcnn.evaluation.scoring import UNDEFINED, Scores

# More columns than these would not fit a terminal. The rest are given for the mean alone.
_MOST_COLUMNS = 6


def evaluate(
    truth: Annotated[Path, Argument(help="A dataset's folder, or its annotation file.")],
    model: Model = None,
    detections: Annotated[
        Path | None,
        Option(help="Results to score: COCO's JSON, VOC's folder, or the output of detect --json."),
    ] = None,
    split: Annotated[
        str | None, Option(help="The split to score.", show_default="test, else val, else all")
    ] = None,
    protocol: Annotated[str, Option(help=f"{', '.join(PROTOCOLS)}.")] = "coco",
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score a model, or any detector's results, by a benchmark's rules."""
    if model and detections:
        raise SettingError("give --model or --detections, not both")
    dataset = api.read_dataset(truth)
    scored = detections or api.load(model, device=device, precision=precision)
    scores = api.evaluate(dataset, scored, split=split, protocol=protocol)
    if as_json:
        print(json.dumps(scores.to_dict()))
    else:
        _print_table(scores)


def _print_table(scores: Scores) -> None:
    metrics = list(scores.summary)
    shown, rest = metrics[:_MOST_COLUMNS], metrics[_MOST_COLUMNS:]

    def cells(figures: Mapping[str, float], names: list[str]) -> list[str]:
        return ["-" if figures[name] == UNDEFINED else f"{figures[name]:.3f}" for name in names]

    numbers = (Column(name, justify="right") for name in ("objects", *shown))
    table = Table(Column("class", overflow="fold"), *numbers, box=box.HORIZONTALS, show_edge=False)
    for name, figures in scores.per_class.items():
        table.add_row(name, str(scores.objects[name]), *cells(figures, shown))
    table.add_section()
    table.add_row("all", str(sum(scores.objects.values())), *cells(scores.summary, shown), style="bold")
    output = Console(markup=False, emoji=False, highlight=False)
    output.print(f"{scores.images} images, by the {scores.protocol} protocol\n")
    output.print(table)
    if rest:
        output.print("\n" + "  ".join(map(" ".join, zip(rest, cells(scores.summary, rest), strict=True))))
