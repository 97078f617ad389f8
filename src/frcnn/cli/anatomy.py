"""`frcnn info`, `frcnn bench` and `frcnn steps`."""

import json
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.cli.options import (
    PRESET_NAMES,
    AsJson,
    Backbone,
    Device,
    Model,
    ModelSettings,
    Precision,
    parse_settings,
)
from frcnn.paper.inspecting import VOC_CLASSES, describe_model, picture_steps, time_model
from frcnn.report.saving import PICTURE_SUFFIXES, save_picture
from frcnn.structures.boxes import Size
from frcnn.utils.console import count_of_classes, print_table
from frcnn.utils.errors import SettingError
from frcnn.utils.outputs import guard_outputs

_Preset = Annotated[str | None, Option(help=f"In place of a model: {PRESET_NAMES}", show_default=False)]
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
    ] = VOC_CLASSES,
    settings: ModelSettings = None,
    as_json: AsJson = False,
) -> None:
    """Show a network's feature maps, anchors and parameters. Nothing is downloaded."""
    facts = describe_model(preset, backbone, model, _parse_size(size), classes, parse_settings(settings))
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
    print_table(
        ["feature map", "stride"], ([f"{height}x{width}", str(stride)] for (height, width), stride in maps)
    )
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
    changes = parse_settings(settings)
    facts = time_model(preset, backbone, model, _parse_size(size), changes, repeats, device, precision)
    if as_json:
        print(json.dumps(facts))
        return
    print("An input of {}x{}, on {}.".format(*facts["input"], facts["runtime"]))
    times = facts["milliseconds"]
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
    picture = picture_steps(image, model, truth, parse_settings(settings), device, precision)
    save_picture(picture, out)
    print(out)


def _parse_size(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7,]\s*(\d{1,9})\s*", text)):
        raise SettingError(f"--size takes a height and a width, such as 600x1000, not {text!r}")
    return Size(int(sides[2]), int(sides[1]))
