"""`frcnn propose`, `frcnn recall` and `frcnn tables`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from frcnn.api.datasets import as_dataset
from frcnn.cli.options import (
    AsJson,
    Device,
    Model,
    ModelSettings,
    Precision,
    Preset,
    Settings,
    parse_settings,
)
from frcnn.data.detections import Detections
from frcnn.inference.sources import find_images
from frcnn.paper import proposing
from frcnn.paper.proposers import CLASSICAL, proposal_line
from frcnn.paper.recall import IOUS
from frcnn.paper.specs import LEARNED_PROPOSALS
from frcnn.paper.tables.rerun import TABLES, rerun_tables
from frcnn.utils.console import log, note, print_table, track
from frcnn.utils.errors import ImageError, SettingError

_SHOWN_IOUS = (0.5, 0.7, 0.9)


def propose(
    sources: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    method: Annotated[
        str | None,
        Option(help=f"{', '.join(LEARNED_PROPOSALS + CLASSICAL)}.", show_default="the model's own"),
    ] = None,
    count: Annotated[int, Option(min=1, max=1_000_000, help="The most proposals of an image.")] = 2000,
    model: Model = None,
    edge_model: Annotated[
        Path | None, Option(help="The edge model that EdgeBoxes needs.", show_default=False)
    ] = None,
    settings: ModelSettings = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Print a line of JSON with each image's proposals, best first."""
    images = find_images(sources)
    failed = False
    if method is None or method in LEARNED_PROPOSALS:
        detector = proposing.load_proposer(model, method, count, parse_settings(settings), device, precision)
        results: Iterator[Detections] = map(detector.propose, images)
    elif model or settings:
        raise SettingError(
            f"--model and --set are for {' and '.join(LEARNED_PROPOSALS)}, and not for {method}"
        )
    else:
        results = proposing.propose(images, method, count=count, edge_model=edge_model or "")
    for _ in track(images, "Proposing"):
        try:
            print(proposal_line(next(results)), flush=True)
        except ImageError as error:
            log.error("%s", error)
            failed = True
    if failed:
        raise Exit(1)


def recall(
    truth: Annotated[Path, Argument(help="A dataset's folder, or its annotation file.")],
    files: Annotated[list[Path], Argument(help="The output of frcnn propose, a file for each method.")],
    split: Annotated[
        str | None, Option(help="The split to score.", show_default="test, else val, else all")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Plot recall against IoU.", show_default=False)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how many of the objects the best 300, 1,000 and 2,000 proposals cover."""
    distinct = len({path.stem for path in files}) == len(files)
    named = {path.stem if distinct else str(path): path for path in files}
    recalls = proposing.proposal_recall(truth, named, split=split, plot=plot)
    if as_json:
        print(json.dumps({"ious": IOUS, "recall": recalls}))
    else:
        rows = (
            [name, f"{count:,}", *(f"{curve[IOUS.index(iou)]:.3f}" for iou in _SHOWN_IOUS)]
            for name, curves in recalls.items()
            for count, curve in curves.items()
        )
        print_table(["proposals", "count", *(f"at IoU {iou}" for iou in _SHOWN_IOUS)], rows)
    if plot:
        note(f"The plot is in {plot}.")


def tables(
    data: Annotated[Path, Argument(help="VOC 2007, or any dataset with a test split.")],
    out: Annotated[Path, Option(help="The folder for tables.md and the runs. Repeat the command to go on.")],
    preset: Preset = "resnet18",
    only: Annotated[str, Option(metavar="NAME,...", help="The tables to make.")] = ",".join(TABLES),
    images: Annotated[
        int | None, Option(min=1, help="How many images to train on.", show_default="all")
    ] = None,
    test_images: Annotated[int | None, Option(min=1, help="How many to score.", show_default="all")] = None,
    epochs: Annotated[int, Option(min=1, help="Of each step of a training. The paper's is 16.")] = 16,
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
        as_dataset(data),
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
