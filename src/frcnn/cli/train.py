"""`frcnn train`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.api import models
from frcnn.cli.options import DataFormat, Device, Precision, Preset
from frcnn.core.errors import SettingError
from frcnn.core.presets import DEFAULT_PRESET
from frcnn.core.team import team


def train(
    data: Annotated[
        list[Path], Argument(help="A dataset's folder or annotation file. Several join by class name.")
    ],
    out: Annotated[Path, Option(help="The folder for the model, its log and its pictures.")],
    preset: Preset = DEFAULT_PRESET,
    train_split: Annotated[str | None, Option(help="The split to learn from.", show_default="train")] = None,
    val_split: Annotated[
        str | None,
        Option(help="The split that picks the best weights, or none.", show_default="val, else held out"),
    ] = None,
    epochs: Annotated[int | None, Option(help="Train for this many epochs, not for a time.")] = None,
    minutes: Annotated[
        float | None, Option(help="How long the whole command takes.", show_default="10")
    ] = None,
    seed: Annotated[int, Option(help="Sets the first weights, the order and the augmentation.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from what an interrupted run saved.")] = False,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Change a field of the model or recipe: input.long_side=640."
        ),
    ] = None,
    data_format: DataFormat = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Train a detector on labelled images."""
    models.train(
        data,
        out,
        preset=preset,
        train_split=train_split,
        val_split=val_split,
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        resume=resume,
        settings=dict(map(_parse_setting, settings or [])),
        format=data_format,
        device=device,
        precision=precision,
    )
    if team().leads:
        print(out / "model.safetensors")


def _parse_setting(text: str) -> tuple[str, object]:
    key, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise SettingError(f"--set takes KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value  # bare text, such as a name
