"""Bringing a stopped run of folder format 1 up to date."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from frcnn.config.changes import in_current_names
from frcnn.config.recipe import Recipe
from frcnn.config.spec import ModelSpec
from frcnn.model.backbones import IMAGENET_MEAN, IMAGENET_STD
from frcnn.model.backbones.chain import CHAINS
from frcnn.model.network import Network
from frcnn.training.checkpoint import Checkpoint
from frcnn.weights.migrations import migrated_tensor, migrated_tensors


def migrated_settings(settings: dict[str, Any]) -> dict[str, Any]:
    model = in_current_names(settings["model"], ModelSpec)
    # Every timm backbone was given ImageNet's statistics, unless the run started from a model.
    if not settings.get("weights") and model["backbone"]["architecture"] not in CHAINS:
        model["backbone"] |= {"pixel_mean": IMAGENET_MEAN, "pixel_std": IMAGENET_STD}
    recipe = in_current_names(settings["recipe"], Recipe) | {"missing_labels": "background"}
    return settings | {"model": model, "recipe": recipe}


def migrated_checkpoint(checkpoint: Checkpoint, network: Network, recipe: Recipe) -> Checkpoint:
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
