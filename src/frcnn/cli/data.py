"""`frcnn data`."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from frcnn.api.datasets import check_dataset, describe_dataset, draw_dataset, edit_dataset, write_dataset
from frcnn.api.review import PAGE_NAME, TABLE_NAME, mend_dataset, review_dataset
from frcnn.cli.label import next_
from frcnn.cli.options import (
    AsJson,
    ClassMap,
    DataClasses,
    DataClassMap,
    DataFormat,
    Device,
    Precision,
    Preset,
    Settings,
    parse_numbers,
    parse_settings,
)
from frcnn.config.presets import DEFAULT_PRESET
from frcnn.data.dataset import Dataset
from frcnn.data.export import guard_export
from frcnn.data.formats import read_dataset
from frcnn.data.problems import by_fault
from frcnn.data.statistics import Statistics
from frcnn.data.writers import WRITERS, writer_named
from frcnn.labelling.suspects import Kind
from frcnn.report.saving import PLOT_SUFFIXES
from frcnn.utils.console import note, print_table, warn_all
from frcnn.utils.outputs import guard_outputs

app = Typer(no_args_is_help=True, help="Check, describe, draw, review and convert datasets.")

Data = Annotated[
    list[Path], Argument(help="A dataset's folder, .zip or annotation file. Several join by class name.")
]
Split = Annotated[str | None, Option(help="Take only this split.", show_default="all")]


@app.command()
def check(
    data: Data,
    split: Split = None,
    preset: Preset = DEFAULT_PRESET,
    strict: Annotated[bool, Option("--strict", help="Exit with status 1 if there is a problem.")] = False,
    as_json: AsJson = False,
    data_format: DataFormat = None,
) -> None:
    """List every problem with the labels and the images, and how to mend it."""
    dataset = _read(data, split, data_format, warn=False)
    problems = check_dataset(dataset, preset=preset)
    unlabelled = sum(not sample.labelled for sample in dataset.samples)
    if as_json:
        listed = [
            {"fault": p.fault.name.lower(), "message": p.message, "remedy": p.fault.remedy} for p in problems
        ]
        counts = {"images": len(dataset), "unlabelled_images": unlabelled}
        print(json.dumps({"format": dataset.format, **counts, "problems": listed}))
    else:
        print(f"{len(dataset)} images in the {dataset.format} format. Problems: {len(problems) or 'none'}.")
        if backgrounds := sum(sample.labelled and not sample.has_label_file for sample in dataset.samples):
            print(f"{backgrounds} of the images have no label file, which in YOLO makes them backgrounds.")
        for fault, messages in by_fault(problems).items():
            print(f"\n{fault.title} ({len(messages)}). {fault.remedy}", *messages, sep="\n  ")
    if strict and problems:
        raise Exit(1)


@app.command()
def stats(
    data: Data,
    split: Split = None,
    preset: Preset = DEFAULT_PRESET,
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf file, or a folder, for plots.")] = None,
    as_json: AsJson = False,
    data_format: DataFormat = None,
) -> None:
    """Count the images, objects, classes and sizes, and see how well anchors cover the boxes."""
    dataset = _read(data, split, data_format)
    plot = out if out is None or out.suffix.lower() in PLOT_SUFFIXES else out / "statistics.png"
    guard_outputs([plot] if plot else [], dataset.files())
    statistics = describe_dataset(dataset, preset=preset)
    if as_json:
        optional = ("outlined", "rotated", "keypoints", "unlabelled_images")
        figures = {key: value for key, value in asdict(statistics).items() if value or key not in optional}
        print(json.dumps(figures))
    else:
        _print_statistics(statistics)
    if plot:
        from frcnn.report.plots import plot_statistics  # Matplotlib takes a while to import

        plot_statistics(statistics, plot)
        note(f"The plots are in {plot}.")


@app.command()
def show(
    data: Data,
    split: Split = None,
    out: Annotated[Path, Option(help="The folder for the pictures.")] = Path("runs/labels"),
    count: Annotated[int, Option(help="How many images to draw, chosen at random.")] = 24,
    data_format: DataFormat = None,
) -> None:
    """Draw the labels on their images, as training will see them."""
    print(*draw_dataset(_read(data, split, data_format), out, count=count), sep="\n")


@app.command()
def review(
    data: Data,
    out: Annotated[Path, Option(help="The folder for suspects.csv and the page on which to decide.")],
    model: Annotated[
        Path | None,
        Option(help="Compare the labels with this model's detections.", show_default="cross-validate"),
    ] = None,
    minutes: Annotated[
        float | None, Option(help="How long the whole command takes.", show_default="10; any with --model")
    ] = None,
    split: Split = None,
    class_map: ClassMap = None,
    settings: Settings = None,
    data_format: DataFormat = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Find the labels that are likeliest to be wrong, and propose a mend for each."""
    suspects = review_dataset(
        _read(data, split, data_format),
        out,
        model=model,
        minutes=minutes,
        class_map=class_map,
        settings=parse_settings(settings),
        device=device,
        precision=precision,
    )
    counts = Counter(suspect.kind for suspect in suspects)
    note(
        f"Suspects: {', '.join(f'{kind} {counts[kind]}' for kind in Kind)}. Open the page to decide on them."
    )
    print(out / TABLE_NAME, out / PAGE_NAME, sep="\n")


@app.command()
def convert(
    data: Data,
    to: Annotated[str, Option(help=f"{', '.join(WRITERS)}.")],
    out: Annotated[
        Path, Option(help="A .json, .csv or .xml file for the labels alone, or a folder for images too.")
    ],
    apply: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Mend the copy as a review's decisions.csv says.")
    ] = None,
    masks: Annotated[bool, Option(help="Keep the outlines, or write boxes alone.")] = True,
    classes: DataClasses = None,
    class_map: DataClassMap = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="Keep so many random images.", show_default="all")
    ] = None,
    resplit: Annotated[
        str | None, Option(metavar="80,10,10", help="Split anew, into these shares of train, val and test.")
    ] = None,
    seed: Annotated[int, Option(help="Decides the sample and the new splits.")] = 0,
    rotated: Annotated[
        bool | None,
        Option("--rotated/--no-rotated", help="Turn outlines into rotated boxes, or make all boxes upright."),
    ] = None,
    keypoints: Annotated[bool, Option(help="Keep the keypoints, or leave them out.")] = True,
    split: Split = None,
    data_format: DataFormat = None,
) -> None:
    """Write a dataset in another format, perhaps with its labels mended, or other classes or splits."""
    shares = parse_numbers(
        resplit and resplit.replace("%", "").replace("/", ","), "a list of shares, such as 80,10,10"
    )
    dataset = _read(data, None, data_format)  # all of it, since the decisions may concern any split
    guard_export(dataset, out, writer_named(to))
    if apply:
        dataset = mend_dataset(dataset, *apply)
    dataset = dataset if split is None else dataset.split(split)
    dataset = edit_dataset(
        dataset, class_map=class_map, classes=classes, sample=sample, resplit=shares, seed=seed
    )
    write_dataset(dataset, out, to, masks=masks, rotated=rotated, keypoints=keypoints)
    print(out)


def _read(data: list[Path], split: str | None, data_format: str | None, *, warn: bool = True) -> Dataset:
    dataset = read_dataset(*data, format=data_format)
    warn_all(dataset.warnings if warn else ())
    return dataset if split is None else dataset.split(split)


def _print_statistics(figures: Statistics) -> None:
    splits = ", ".join(f"{name} {count}" for name, count in figures.splits.items())
    images = f"{figures.images} images ({splits})" if splits else f"{figures.images} images"
    print(f"{images}, of which {figures.empty_images} hold no objects")
    if figures.unlabelled_images:
        print(f"{figures.unlabelled_images} of the images have not been labelled")
    print(f"{figures.objects} objects, and {figures.ignored} crowded, difficult or ignored boxes")
    if figures.outlined:
        print(f"{figures.outlined} of the objects have an outline")
    if figures.rotated:
        print(f"{figures.rotated} of the objects have a box that is turned")
    if figures.keypoints:
        counts = ", ".join(f"{count} for {name!r}" for name, count in figures.keypoints.items())
        print(f"There are {len(figures.keypoints)} keypoints. The objects that have each are {counts}")
    print(f"{figures.objects_per_image:.1f} objects and {figures.classes_per_image:.1f} classes an image")
    rows = (
        [name, str(c.images), str(c.objects), f"{c.objects / max(figures.objects, 1):.1%}"]
        for name, c in figures.classes.items()
    )
    print_table(["class", "images", "objects", "share"], rows)
    if figures.sizes:
        rows = ([size, f"{fraction:.1%}"] for size, fraction in figures.sizes.items())
        print_table(["size", "share"], rows)
        rows = (
            [name, f"{c.mean_iou:.2f}", f"{c.over_50:.1%}", f"{c.over_70:.1%}"]
            for name, c in figures.anchors.items()
        )
        print_table(["anchors", "mean best IoU", "boxes at 0.5", "boxes at 0.7"], rows)


app.command("next")(next_)
