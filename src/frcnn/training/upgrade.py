"""Bringing a run folder of an earlier format up to date, as it is opened. No other file knows of those."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from frcnn.config.changes import from_tree
from frcnn.config.recipe import Recipe
from frcnn.config.upgrade import upgraded_changes, upgraded_tree
from frcnn.data.dataset import Dataset, Sample
from frcnn.model.backbones import IMAGENET_MEAN, IMAGENET_STD
from frcnn.model.backbones.chain import CHAINS
from frcnn.model.network import Network
from frcnn.training.checkpoint import Checkpoint
from frcnn.training.plan.splits import as_named, cleaned_splits, has_objects, is_none
from frcnn.training.run_folder import RunFolder, SplitNames, fingerprints, image_name, root_of
from frcnn.utils.console import log, note, shortened
from frcnn.utils.outputs import is_ours
from frcnn.weights.migrations import migrated_tensor, migrated_tensors


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    model = upgraded_tree(settings["model"])
    recipe = upgraded_tree(settings["recipe"])
    if settings["format_version"] == 1:
        recipe["missing_labels"] = "background"
        # Every timm backbone was given ImageNet's statistics, unless the run started from a model.
        if not settings.get("weights") and model["backbone"]["architecture"] not in CHAINS:
            model["backbone"] |= {"pixel_mean": IMAGENET_MEAN, "pixel_std": IMAGENET_STD}
    return settings | {
        "model": model,
        "recipe": recipe,
        "changes": upgraded_changes(settings["changes"] or {}),
    }


def upgrade_stopped_run(folder: RunFolder, settings: dict[str, Any], dataset: Dataset) -> None:
    """Write the folder in today's format. `settings` are upgraded, and the dataset has the run's images."""
    if settings.get("teacher"):
        log.warning("the run goes on without imitating its teacher's features, which frcnn no longer does")
    then = folder.read_fingerprints()
    as_read = dataset if "data_digest" in settings else _as_first_joined(dataset, then)
    # Earlier releases misread some kinds of labels, so other labels are no reason to refuse.
    if relabelled := [name for name, now in fingerprints(as_read).items() if then.get(name, now) != now]:
        log.warning(
            "the labels of %s read differently than when the run began; it goes on with today's",
            shortened(relabelled),
        )
    split = folder.read_split() if folder.split_path.exists() else _split_by_earlier_rules(as_read, settings)
    note("The run is of an earlier version, so any features that it had cached are computed again.")
    for scratch in folder.scratch.parent.glob("scratch-*"):
        shutil.rmtree(scratch, ignore_errors=True)
    folder.write(settings, split, then | fingerprints(dataset))


def _as_first_joined(dataset: Dataset, then: dict[str, str]) -> Dataset:
    """Format 1 knew fewer splits, and not which of the joined datasets an image came from."""
    root = root_of(dataset)
    without_splits = fingerprints(
        dataset.with_samples(replace(s, splits=frozenset()) for s in dataset.samples)
    )
    had_none = {name for name, _ in without_splits.items() & then.items()}
    return dataset.with_samples(
        replace(s, origin=None, splits=frozenset() if image_name(s, root) in had_none else s.splits)
        for s in dataset.samples
    )


def _split_by_earlier_rules(dataset: Dataset, settings: dict[str, Any]) -> SplitNames:
    """Earlier formats did not record how a run divided its images."""
    recipe = from_tree(settings["recipe"], Recipe)
    skipped = _skipped(dataset, recipe)
    train, val = as_named(dataset, settings["train_split"], settings["val_split"])
    train, val = (part.with_samples(s for s in part.samples if s not in skipped) for part in (train, val))
    train, val, *_ = cleaned_splits(train, val, settings.get("max_images"))
    if not is_none(settings["val_split"]) and not len(val):
        train, val = _held_out_at_random(train, recipe.held_out_fraction)
    return SplitNames.of(train, val.shuffled(0) if has_objects(val) else val.with_samples(()))


def _skipped(dataset: Dataset, recipe: Recipe) -> set[Sample]:
    """With `auto`, the images without a label file were left out where they were the majority."""
    # A dataset that we converted marks such images. Only its VOC files cannot be told from other people's.
    may_mark = cache(lambda source: "voc" in dataset.format or is_ours(source))
    without_file = {s for s in dataset.samples if not s.has_label_file}
    without_file |= {s for s in dataset.awaiting_labels() if may_mark(s.source)}
    if recipe.missing_labels != "auto":
        return without_file if recipe.missing_labels == "skip" else set()
    counts = Counter((s.origin, s in without_file) for s in dataset.samples if s.splits != {"test"})
    return {s for s in without_file if counts[s.origin, True] > counts[s.origin, False]}


def _held_out_at_random(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    present = {sample: np.unique(sample.objects["label"]) for sample in dataset.samples}
    left = np.bincount(np.concatenate(list(present.values())))
    held: set[Sample] = set()
    for sample in dataset.shuffled(0).samples:
        if len(held) < fraction * len(dataset) and (left[present[sample]] > 1).all():
            held.add(sample)
            left[present[sample]] -= 1
    return (
        dataset.with_samples(sample for sample in dataset.samples if sample not in held),
        dataset.with_samples(sample for sample in dataset.samples if sample in held),
    )


def upgraded_checkpoint(checkpoint: Checkpoint, network: Network, recipe: Recipe) -> Checkpoint:
    """The network must be in the checkpoint's phase, since the optimisers held only what learns in it."""
    if checkpoint.format_version > 1:
        return checkpoint
    weights = checkpoint.weights
    spec = network.spec

    def parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
        return dict(migrated_tensor(name, tensor, weights.keys(), spec))

    learning = {
        name: weight
        for name, weight in weights.items()
        if any(network.get_parameter(new_name).requires_grad for new_name in parts(name, weight))
    }
    *optimisers, scaler = checkpoint.updater
    moments: dict[str, dict[str, Tensor]] = {}
    for names, optimiser in zip(_names_by_optimiser(learning, recipe), optimisers, strict=True):
        for index, state in optimiser["state"].items():
            name = names[index]
            for new_name in parts(name, weights[name]):
                moments[new_name] = {
                    key: parts(name, value)[new_name] if value.ndim else value.clone()
                    for key, value in state.items()
                }
    return replace(
        checkpoint, weights=migrated_tensors(weights, spec), updater={"moments": moments, "scaler": scaler}
    )


def _names_by_optimiser(learning: dict[str, Tensor], recipe: Recipe) -> list[list[str]]:
    """Format 1 knew a weight by its place in its optimiser, and this is the order that they were in."""
    if recipe.optimiser == "sgd":
        return [sorted(learning, key=lambda name: name.endswith("bias"))]
    backbone = [name for name in learning if name.startswith("backbone.")]
    new = [name for name in learning if name not in backbone]
    hidden = [name for name in new if learning[name].ndim > 1 and ".output." not in name]
    return [[name for name in new if name not in hidden] + backbone, hidden]
