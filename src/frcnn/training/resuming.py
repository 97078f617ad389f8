"""Telling whether the run that a folder holds may go on, and reading its plan back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from frcnn.config.changes import from_tree
from frcnn.config.presets import Preset
from frcnn.config.recipe import Recipe
from frcnn.config.settings import leaves
from frcnn.config.spec import ModelSpec
from frcnn.data.dataset import Dataset
from frcnn.data.images import thumbnail
from frcnn.model.runtime import Runtime
from frcnn.training.budget import Budget
from frcnn.training.checkpoint import Checkpoint, read_checkpoint
from frcnn.training.plan.options import FREE_SETTINGS, TrainOptions
from frcnn.training.plan.splits import cleaned_splits
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.procedure import procedure_of
from frcnn.training.run_folder import (
    FORMAT_VERSION,
    RunFolder,
    SplitNames,
    digest_of,
    fingerprints,
    image_name,
    root_of,
)
from frcnn.training.upgrade import upgrade_stopped_run, upgraded_settings
from frcnn.utils.console import log
from frcnn.utils.errors import ImageError, SettingError, TrainingError


@dataclass(frozen=True)
class StoppedRun:
    preset: Preset
    """As it was planned, whatever its name stands for today."""
    classes: tuple[str, ...]
    split: SplitNames
    checkpoint: Checkpoint | None
    seconds: float
    """How long it had run, if it was stopped before its first checkpoint."""


def earlier_run(
    folder: RunFolder, dataset: Dataset, options: TrainOptions, resume: bool
) -> StoppedRun | None:
    """The stopped run that is to go on, if any. A run that is here and is another one is an error."""
    try:
        if not resume:
            what = (
                "a trained model already"
                if folder.finished
                else "an unfinished run, which --resume continues"
            )
            raise TrainingError(f"{folder.path} holds {what}; for a new run, choose another folder")
        return _opened(folder, dataset, options)
    except TrainingError:
        if folder.model_path.exists() or folder.checkpoint_path.exists():
            raise
        return None  # a run that ended before its first step has left nothing to protect


def resumed_plan(
    run: StoppedRun, dataset: Dataset, options: TrainOptions, budget: Budget, runtime: Runtime
) -> TrainPlan:
    asked = options.asked_preset().recipe
    recipe = msgspec.structs.replace(
        run.preset.recipe, **{name: getattr(asked, name) for name in FREE_SETTINGS}
    )
    preset = Preset(run.preset.model, recipe)
    root = root_of(dataset)
    by_name = {image_name(sample, root): sample for sample in dataset.samples}
    train = dataset.with_samples(by_name[name] for name in run.split.train if name in by_name)
    val = dataset.with_samples(by_name[name] for name in run.split.val if name in by_name)
    train, val, *_ = cleaned_splits(train, val, None, preset.model.head)
    leaked = [root / name for name in run.split.leaked]
    # It must find all the images that it started with, however long their inputs take.
    untimed = TrainPlan(options, Budget(), runtime, preset, train, val, leaked)
    plan = procedure_of(preset).with_inputs(untimed)
    spent = 0 if run.checkpoint else run.seconds  # a checkpoint has a clock of its own
    return replace(plan, budget=budget.with_elapsed(budget.elapsed() + spent), seconds_before_a_stop=spent)


def _opened(folder: RunFolder, dataset: Dataset, options: TrainOptions) -> StoppedRun | None:
    settings = folder.read_settings()
    if settings.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise TrainingError(f"{folder.path} was written by a newer frcnn; upgrade it")
    is_current = settings["format_version"] == FORMAT_VERSION
    try:
        settings = settings if is_current else upgraded_settings(settings)
        preset = Preset(from_tree(settings["model"], ModelSpec), from_tree(settings["recipe"], Recipe))
        classes = tuple(settings["classes"])
    except (KeyError, SettingError, msgspec.ValidationError) as error:
        raise TrainingError(
            f"{folder.settings_path} is damaged ({error}); train into another folder"
        ) from error

    # The run keeps its own list of classes and their order, as long as it has every class with objects.
    used = {dataset.classes[label] for label in set(dataset.all_objects()["label"].tolist())}
    asked = {"classes": classes if used <= set(classes) else dataset.classes, "processes": folder.group.size}
    _check_options(folder, settings, options.stored() | asked)
    if folder.finished:
        if settings.get("data_digest") not in (None, digest_of(fingerprints(dataset))):
            log.warning(
                "the data differs from that which %s was trained on; to learn from it, choose another folder",
                folder.path,
            )
        return None
    _check_data(folder, dataset, compares_labels=is_current)
    checkpoint = read_checkpoint(folder.checkpoint_path)
    if not is_current:
        upgrade_stopped_run(folder, settings, dataset.with_classes(classes))
    return StoppedRun(
        preset, classes, folder.read_split(), checkpoint, settings.get("seconds_before_a_stop", 0)
    )


def _check_options(folder: RunFolder, settings: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    def by_name(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values.get(name) for name in asked if name != "changes"} | leaves(values["changes"])

    then = by_name(settings)
    now = by_name(json.loads(json.dumps(asked)))
    for name in then | now:
        if then.get(name) != now.get(name) and name not in FREE_SETTINGS:
            raise TrainingError(
                f"{folder.path} was started with {name} = {then.get(name)}, not {now.get(name)}; "
                "repeat its command"
            )


def _check_data(folder: RunFolder, dataset: Dataset, *, compares_labels: bool) -> None:
    """Refuse other images or labels. An image that has been lost or damaged is only left out."""
    then = folder.read_fingerprints()
    now = fingerprints(dataset)
    for name in then | now:
        if then.get(name) == now.get(name) or (name in then and name in now and not compares_labels):
            continue
        try:
            thumbnail(root_of(dataset) / name)
        except ImageError as error:
            if name not in now:  # otherwise the cleaning names it
                log.warning("%s; the run goes on without it", error)
            continue
        change = "is new" if name not in then else "is gone" if name not in now else "or its labels changed"
        raise TrainingError(
            f"the data differs from that which {folder.path} was started with: {name} {change}"
        )
