"""`frcnn train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from frcnn.api import models
from frcnn.api.distributed import joined_process_group
from frcnn.cli.options import (
    PRESET_NAMES,
    Backbone,
    DataClasses,
    DataClassMap,
    DataFormat,
    Device,
    Precision,
    Settings,
    parse_settings,
)
from frcnn.config.presets import DEFAULT_PRESET


def train(
    data: Annotated[
        list[Path],
        Argument(help="A dataset's folder or annotation file, or with --words, plain photos. Several join."),
    ],
    out: Annotated[Path, Option(help="The folder for the model, its log and its pictures.")],
    words: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Learn what these words or phrases name, from photos without labels."),
    ] = None,
    classes: DataClasses = None,
    class_map: DataClassMap = None,
    preset: Annotated[
        str | None,
        Option(
            help=PRESET_NAMES,
            show_default=f"{DEFAULT_PRESET}, scaled to the time, or the design of --weights",
        ),
    ] = None,
    backbone: Backbone = None,
    weights: Annotated[
        Path | None,
        Option(help="A model to start from, or builtin. Classes of the same name carry over."),
    ] = None,
    keep_classes: Annotated[
        bool, Option("--keep-classes", help="Add the data's classes to those of --weights.")
    ] = False,
    masks: Annotated[
        bool | None,
        Option("--masks/--no-masks", help="Learn masks too.", show_default="if most objects have outlines"),
    ] = None,
    rotated: Annotated[
        bool | None,
        Option(
            "--rotated/--no-rotated",
            help="Learn rotated boxes, also from outlines.",
            show_default="if the boxes are turned",
        ),
    ] = None,
    keypoints: Annotated[
        bool | None,
        Option(
            "--keypoints/--no-keypoints", help="Learn keypoints too.", show_default="if the labels have them"
        ),
    ] = None,
    teacher: Annotated[
        Path | None, Option(help="A slower, better model that labels --unlabelled, or looks for --words.")
    ] = None,
    unlabelled: Annotated[Path | None, Option(help="Photos or videos for the teacher to label.")] = None,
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
    log: Annotated[
        str | None, Option(metavar="tensorboard", help="Also write event files, in OUT/tensorboard.")
    ] = None,
    settings: Settings = None,
    data_format: DataFormat = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Train a detector on labelled images, or on photos and words."""
    models.train(
        data,
        out,
        words=words and ",".join(words),
        classes=classes,
        class_map=class_map,
        preset=preset,
        backbone=backbone,
        weights=weights,
        keep_classes=keep_classes,
        masks=masks,
        rotated=rotated,
        keypoints=keypoints,
        teacher=teacher,
        unlabelled=unlabelled,
        train_split=train_split,
        val_split=val_split,
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        resume=resume,
        settings=parse_settings(settings),
        format=data_format,
        device=device,
        precision=precision,
        log=log,
    )
    if joined_process_group().is_rank_zero:
        print(out / "model.safetensors")
