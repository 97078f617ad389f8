"""`frcnn tables`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.api.experiments import TABLES, rerun_tables
from frcnn.cli.options import Device, Precision, Preset, Settings, parse_settings
from frcnn.utils.console import note


def tables(
    data: Annotated[Path, Argument(help="VOC 2007, or any dataset with a test split.")],
    out: Annotated[Path, Option(help="The folder for tables.md and the runs. Repeat the command to go on.")],
    preset: Preset = "resnet18",
    only: Annotated[str, Option(metavar="NAME,...", help="The tables to make.")] = ",".join(TABLES),
    images: Annotated[
        int | None, Option(min=1, help="How many images to train on.", show_default="all")
    ] = None,
    test_images: Annotated[int | None, Option(min=1, help="How many to score.", show_default="all")] = None,
    epochs: Annotated[int, Option(min=1, help="Of each step of a scheme. The paper's is 16.")] = 16,
    edge_model: Annotated[
        Path | None, Option(help="The edge model, for the rows of EdgeBoxes.", show_default=False)
    ] = None,
    rival: Annotated[
        Path | None, Option(help="A stronger model, for the row that takes its RPN.", show_default=False)
    ] = None,
    settings: Settings = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Rerun the paper's experiments, and write their scores beside the published ones."""
    for section in rerun_tables(
        data,
        out,
        preset=preset,
        tables=[name.strip() for name in only.split(",")],
        images=images,
        test_images=test_images,
        epochs=epochs,
        settings=parse_settings(settings),
        edge_model=edge_model,
        rival=rival,
        device=device,
        precision=precision,
    ):
        print(section, flush=True)
    note(f"The tables are in {out / 'tables.md'}.")
