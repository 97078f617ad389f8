"""A training run from start to finish."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import torch
from msgspec.structs import replace

from frcnn.core.console import note
from frcnn.core.presets import Preset, preset_named, with_changes
from frcnn.core.spec import ModelSpec
from frcnn.data.audit import audit
from frcnn.data.dataset import Dataset
from frcnn.data.fitting import fit_to_objects, wanted_input
from frcnn.data.problems import summarise
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches, CachedBatches
from frcnn.training.cache import FeatureCache
from frcnn.training.loop import Loop
from frcnn.training.pacing import affordable_input
from frcnn.training.run_folder import RunFolder
from frcnn.training.schedule import Budget
from frcnn.training.splits import as_used, choose_splits
from frcnn.training.validation import affordable_validation
from frcnn.training.warming import VALIDATION_SHARE, warm_cache
from frcnn.weights.pretrained import load_pretrained


def run_training(
    dataset: Dataset,
    out: Path,
    *,
    preset_name: str,
    changes: Mapping[str, object],
    train_split: str | None,
    val_split: str | None,
    budget: Budget,
    seed: int,
    runtime: Runtime,
) -> Path:
    """Train a detector into the folder `out`, and return the path of its model file."""
    preset = with_changes(preset_named(preset_name), changes)
    recipe, folder = preset.recipe, RunFolder(out)
    train, whole_val, mended = choose_splits(dataset, train_split, val_split, recipe.held_out_share)
    note(
        f"{len(train)} training images with {len(train.all_objects())} objects of {len(train.classes)} "
        f"classes, and {len(whole_val)} validation images."
    )
    spec = _fitted_spec(preset, changes, train, budget, runtime)
    summarise(problems := audit(as_used(train, whole_val), spec.input))
    count = len(dataset.warnings) + mended + len(problems)
    note(
        f"Data check: {count} to look at; `frcnn data check` says how to mend them."
        if count
        else "Data check: no problems."
    )
    torch.manual_seed(seed)
    network = FasterRcnn(spec, train.classes)
    if spec.backbone.weights:
        load_pretrained(network.backbone, spec.backbone.weights)
    network.backbone.train_last(recipe.trained_stages)
    network.to(runtime.device)
    note(f"Training {preset_name} at {spec.input.long_side} pixels on {runtime}.")

    folder.create()
    with closing(FeatureCache(recipe.cache, out)) as cache:
        val, samples = whole_val, train.samples + whole_val.samples
        if recipe.trained_stages:
            batches = Batches(network, runtime, samples, recipe.augmentation, seed)
        else:
            batches = CachedBatches(network, runtime, samples, recipe.augmentation, seed, cache)
            train, val = warm_cache(batches, train, val, recipe.cache, budget, seed)
        val, val_seconds = affordable_validation(network, runtime, batches, val, budget)
        if len(val) < len(whole_val):
            note(f"To save time, validation uses {len(val)} of its {len(whole_val)} images.")
        folder.write_settings(
            {
                "data": str(dataset.path),
                "train_split": train_split,
                "val_split": val_split,
                "classes": train.classes,
                "preset": preset_name,
                "epochs": budget.epochs,
                "minutes": budget.minutes,
                "seed": seed,
                "runtime": str(runtime),
                "model": spec,
                "recipe": recipe,
                "training_images": len(train),
                "validation_images": [str(sample.path) for sample in val.samples],
            }
        )
        Loop(network, runtime, recipe, batches, folder, budget, seed).run(train, val, val_seconds)
    return folder.model_path


def _fitted_spec(
    preset: Preset, changes: Mapping[str, object], train: Dataset, budget: Budget, runtime: Runtime
) -> ModelSpec:
    """The preset's specification fitted to the data, but for the fields that the user has set."""
    spec = preset.model
    if not changes.keys() & {"input", "input.long_side"}:
        size = wanted_input(spec.input, train)
        if budget.timed:
            seconds = max(budget.seconds_left(), 0) * preset.recipe.cache.time_share * (1 - VALIDATION_SHARE)
            # A backbone that learns runs in every epoch, and backwards too.
            seconds /= 10 if preset.recipe.trained_stages else 1
            stand_in = FasterRcnn(spec, train.classes).to(runtime.device)
            size = affordable_input(size, stand_in, runtime, train, seconds)
        spec = replace(spec, input=size)
    return with_changes(replace(preset, model=fit_to_objects(spec, train)), changes).model
