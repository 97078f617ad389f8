"""The options that several commands share."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from frcnn.api.models import load
from frcnn.config.presets import PRESETS
from frcnn.data.formats.recognition import FORMATS
from frcnn.inference.detector import Detector
from frcnn.paper.presets import PAPER_PRESETS
from frcnn.utils.errors import SettingError

Model = Annotated[
    Path | None,
    Option(
        help="A model file, a run's folder, builtin-fast, or the name of one of torchvision's COCO models. "
        "With --words, a zero-shot detector's folder or hub name.",
        show_default="builtin",
    ),
]
Words = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Find what these words or phrases name, with no trained model."),
]
PRESET_NAMES = f"{', '.join(PRESETS)}.\n\nThe paper's: {', '.join(PAPER_PRESETS)}."
Preset = Annotated[str, Option(help=PRESET_NAMES)]
Backbone = Annotated[
    str | None,
    Option(metavar="NAME", help="Any timm network, such as convnext_tiny.", show_default="the preset's"),
]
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
    Option("--set", metavar="KEY=VALUE", help="Change a field of the model: head.nms_iou=0.6."),
]
Masks = Annotated[
    bool | None,
    Option(
        "--masks/--no-masks",
        help="Give each object's mask.",
        show_default="off for builtin; on for a model that you trained with masks",
    ),
]
AgnosticNms = Annotated[
    bool, Option("--agnostic-nms", help="Of boxes that overlap keep only the best, whatever their classes.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, Option(help="auto, float32 (exact), bfloat16, float16 or int8.")]
Tile = Annotated[
    int | None,
    Option(
        help="Cut large images into tiles of this many pixels, or 0 for none.", show_default="as in training"
    ),
]
Truth = Annotated[Path, Argument(help="A dataset's folder, or its annotation file.")]
ScoredSplit = Annotated[
    str | None, Option(help="The split to score.", show_default="test, else val, else all")
]
DataFormat = Annotated[
    str | None, Option("--format", help=f"{', '.join(FORMATS)}.", show_default="recognised from the files")
]
ClassMap = Annotated[
    Path | None, Option(help="A CSV, JSON or YAML file that renames the detector's classes.")
]
DataClassMap = Annotated[
    Path | None, Option(help="A CSV, JSON or YAML file that renames, merges or drops the data's classes.")
]
DataClasses = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Keep only these classes, in this order.", show_default="all"),
]


@dataclass(frozen=True)
class ModelOptions:
    """How to load a model, for every command that runs one."""

    model: Model = None
    words: Words = None
    tile: Tile = None
    size: InputSide = None
    settings: ModelSettings = None
    device: Device = "auto"
    precision: Precision = "auto"
    agnostic_nms: AgnosticNms = False
    masks: bool | None = None
    """This is no option of every command. Those that can use masks set it."""

    def load(self) -> Detector:
        changes = parse_settings(self.settings)
        return load(
            self.model,
            words=self.words and ",".join(self.words),
            tile=self.tile,
            size=self.size,
            settings=changes,
            device=self.device,
            precision=self.precision,
            masks=self.masks,
            agnostic_nms=self.agnostic_nms,
        )


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `ModelOptions` as an option, and hand them to the command as `options`.

    A command may declare one of the fields itself, which `options` then lacks.
    """
    own = inspect.signature(command).parameters
    fields = {
        name: field
        for name, field in inspect.signature(ModelOptions).parameters.items()
        if name not in (*own, "masks")
    }

    @wraps(command)
    def gathering(**given: Any) -> None:
        options = ModelOptions(**{name: given.pop(name) for name in fields})
        command(options=options, **given)

    shown: list[inspect.Parameter] = []
    for parameter in own.values():
        shown += fields.values() if parameter.name == "options" else [parameter]
    vars(gathering)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return gathering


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


def parse_numbers(text: str | None, wanted: str) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise SettingError(f"{text!r} is not {wanted}") from None
