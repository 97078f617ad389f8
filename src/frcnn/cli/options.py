"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from frcnn.core.presets import PRESETS
from frcnn.data.formats import FORMATS

Model = Annotated[Path | None, Option(help="A model file, or the folder of a run.", show_default=False)]
Preset = Annotated[str, Option(help=f"{', '.join(PRESETS)}.")]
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
