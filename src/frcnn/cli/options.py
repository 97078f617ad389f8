"""The options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from frcnn.core.errors import SettingError
from frcnn.core.presets import PRESETS
from frcnn.data.formats import FORMATS

Model = Annotated[
    Path | None,
    Option(
        help="A model file, a run's folder, or the name of one of torchvision's COCO models.",
        show_default="builtin",
    ),
]
Preset = Annotated[str, Option(help=f"{', '.join(PRESETS)}.")]
InputSide = Annotated[
    int | None,
    Option(help="The long side of the network's input. Less is faster.", show_default="as in training"),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a field of the model or recipe: input.long_side=640."),
]
ModelSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a field of the model: rpn.proposals=100."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, Option(help="auto, float32 (exact), bfloat16 or float16.")]
Tile = Annotated[
    int | None,
    Option(
        help="Cut large images into tiles of this many pixels, or 0 for none.", show_default="as in training"
    ),
]
DataFormat = Annotated[
    str | None, Option("--format", help=f"{', '.join(FORMATS)}.", show_default="recognised from the files")
]
ClassMap = Annotated[
    Path | None,
    Option(help="A CSV, JSON or YAML file that renames the detector's classes.", show_default=False),
]


def parse_settings(texts: list[str] | None) -> dict[str, object]:
    settings = {}
    for text in texts or []:
        key, equals, value = map(str.strip, text.partition("="))
        if not equals:
            raise SettingError(f"--set takes KEY=VALUE, not {text!r}")
        try:
            settings[key] = json.loads(value)
        except ValueError:
            settings[key] = value  # bare text, such as a name
    return settings
