"""The paper's commands. Each imports what needs torch only once it runs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from frcnn.api.conversion import SAMPLE_PHOTO
from frcnn.api.datasets import as_dataset
from frcnn.api.models import open_network
from frcnn.cli.options import (
    PRESET_NAMES,
    AsJson,
    Backbone,
    Device,
    Model,
    ModelSettings,
    Precision,
    Preset,
    ScoredSplit,
    Settings,
    Truth,
    parse_settings,
)
from frcnn.data.detections import Detections
from frcnn.data.images import read_image
from frcnn.evaluation.results import NameResolver
from frcnn.inference.sources import find_images
from frcnn.paper import proposing
from frcnn.paper.proposers import CLASSICAL, proposal_line
from frcnn.paper.proposing import IOUS
from frcnn.paper.specs import LEARNED_PROPOSALS
from frcnn.paper.tables.rows import TABLES
from frcnn.report.saving import PICTURE_SUFFIXES, save_picture
from frcnn.structures.boxes import Size
from frcnn.utils.console import count_of_classes, log, note, print_table, track
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.outputs import guard_outputs

_VOC_CLASSES = 20
_SHOWN_IOUS = (0.5, 0.7, 0.9)

_Preset = Annotated[str | None, Option(help=f"In place of a model: {PRESET_NAMES}")]
_Input = Annotated[
    str | None, Option(metavar="HxW", help="The network's input.", show_default="that of a 600x1000 photo")
]


def info(
    preset: _Preset = None,
    backbone: Backbone = None,
    model: Model = None,
    size: _Input = None,
    classes: Annotated[
        int, Option(min=1, max=100_000, help="How many classes a preset is to have.")
    ] = _VOC_CLASSES,
    settings: ModelSettings = None,
    as_json: AsJson = False,
) -> None:
    """Show a network's feature maps, anchors and parameters. Nothing is downloaded."""
    from frcnn.paper import anatomy

    spec, names = anatomy.design(preset, backbone, model, classes, parse_settings(settings))
    facts = anatomy.describe(spec, names, anatomy.input_size(spec, _parse_size(size)))
    if as_json:
        print(json.dumps(facts))
        return
    height, width = facts["input"]
    of_classes = count_of_classes(facts["classes"])
    print(f"An input of {height}x{width}, {facts['anchors']:,} anchors and {of_classes}.")
    if facts["receptive_field"]:
        print(f"The RPN's window sees {facts['receptive_field']} pixels.")
    if "output" in facts:
        print("The output is {}x{}x{}.".format(*facts["output"]))
    maps = zip(facts["feature_maps"], facts["strides"], strict=True)
    rows = ([f"{height}x{width}", str(stride)] for (height, width), stride in maps)
    print_table(["feature map", "stride"], rows)
    counts = facts["parameters"]
    rows = ([part, f"{count:,}"] for part, count in counts.items() if count)
    print_table(["part", "parameters"], rows, ["all", f"{sum(counts.values()):,}"])


def bench(
    preset: _Preset = None,
    backbone: Backbone = None,
    model: Model = None,
    size: _Input = None,
    repeats: Annotated[int, Option(min=1, help="How many passes the median is of.")] = 5,
    settings: ModelSettings = None,
    as_json: AsJson = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Time the convolutions, the proposals and the head on one image."""
    from frcnn.model.network import Network
    from frcnn.model.runtime import Runtime
    from frcnn.paper import anatomy

    changes = parse_settings(settings)
    spec, names = anatomy.design(preset, backbone, model, _VOC_CLASSES, changes)
    runtime = Runtime.choose(device, precision).for_model(spec)
    sides = anatomy.input_size(spec, _parse_size(size))
    # A preset has random weights, which change only how long NMS takes.
    network = Network(spec, names) if preset or backbone else open_network(model, None, changes)
    times = anatomy.time_photo(network, runtime, read_image(SAMPLE_PHOTO), repeats, sides)
    if as_json:
        facts = {"input": [sides.height, sides.width], "runtime": str(runtime), "milliseconds": times}
        print(json.dumps(facts))
        return
    print(f"An input of {sides.height}x{sides.width}, on {runtime}.")
    *rows, total = ([step, f"{took:,.0f}", f"{took / times['total']:.0%}"] for step, took in times.items())
    print_table(["step", "ms", "share"], rows, total)


def steps(
    image: Annotated[Path, Argument(help="A photo.")],
    out: Annotated[Path, Option(help="The picture to write, as .jpg or .png.")] = Path("steps.jpg"),
    model: Model = None,
    truth: Annotated[
        Path | None,
        Option(
            help="A dataset with the photo's boxes, to label the anchors.", show_default="the final boxes"
        ),
    ] = None,
    settings: ModelSettings = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Draw the inner steps: anchors by label, proposals before and after NMS, and the final boxes."""
    if out.suffix.lower() not in PICTURE_SUFFIXES:
        raise SettingError(f"the picture's name must end in .jpg or .png, unlike {out}")
    guard_outputs([out], [image])
    photo = read_image(image)
    labels = None
    if truth is not None:
        dataset = as_dataset(truth)
        labels = dataset.samples[NameResolver(dataset).image_at(str(image.absolute()), str(truth))].objects
    from frcnn.model.runtime import Runtime
    from frcnn.paper.steps import draw_steps

    network = open_network(model, None, parse_settings(settings))
    save_picture(draw_steps(network, Runtime.choose(device, precision), photo, labels), out)
    print(out)


def propose(
    sources: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    method: Annotated[
        str | None,
        Option(help=f"{', '.join(LEARNED_PROPOSALS + CLASSICAL)}.", show_default="the model's own"),
    ] = None,
    count: Annotated[int, Option(min=1, max=1_000_000, help="The most proposals of an image.")] = 2000,
    model: Model = None,
    edge_model: Annotated[Path | None, Option(help="The edge model that EdgeBoxes needs.")] = None,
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
    truth: Truth,
    files: Annotated[list[Path], Argument(help="The output of frcnn propose, a file for each method.")],
    split: ScoredSplit = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Plot recall against IoU.")] = None,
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
    edge_model: Annotated[Path | None, Option(help="The edge model, for the rows of EdgeBoxes.")] = None,
    rival: Annotated[Path | None, Option(help="A stronger model, for the row that takes its RPN.")] = None,
    settings: Settings = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Rerun the paper's experiments, and write their scores beside the published ones."""
    known = {name.casefold(): name for name in TABLES}
    names = [name.strip() for name in only.split(",")]
    if unknown := [name for name in names if name.casefold() not in known]:
        raise SettingError(f"there is no table {unknown[0]!r}; choose from {', '.join(TABLES)}")
    dataset = as_dataset(data)
    from frcnn.model.runtime import Runtime
    from frcnn.paper.tables.page import guard_folder, write_page
    from frcnn.paper.tables.study import Study, train_and_test
    from frcnn.weights.sources import model_path

    guard_folder(out, dataset)
    train, test = train_and_test(dataset, images, test_images)
    runtime = Runtime.choose(device, precision)
    stronger = model_path(rival) if rival else None
    study = Study(train, test, out, preset, parse_settings(settings), epochs, runtime, edge_model, stronger)
    for section in write_page(study, [known[name.casefold()] for name in names]):
        print(section, flush=True)
    note(f"The tables are in {out / 'tables.md'}.")


def _parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7,]\s*(\d{1,9})\s*", text)):
        raise SettingError(f"--size takes a height and a width, such as 600x1000, not {text!r}")
    return Size(int(sides[2]), int(sides[1]))
