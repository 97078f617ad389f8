"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[Path | None, Option(help="A model file, or the folder of a run.", show_default=False)]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, Option(help="auto, float32 (exact), bfloat16 or float16.")]
