"""A model or a preset as a PyTorch module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.datasets import as_class_names
from frcnn.api.models import open_network
from frcnn.api.origins import stored_model
from frcnn.config.presets import recipe_for, with_branches
from frcnn.config.spec import ModelSpec
from frcnn.data.dataset import Dataset
from frcnn.inference.detector import Detector
from frcnn.training.budget import Budget
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import SettingError
from frcnn.utils.files import PathLike

if TYPE_CHECKING:
    from frcnn.model.network import Network
    from frcnn.training.module import DetectionModule
    from frcnn.training.plan.options import TrainOptions


@explains_arguments
def torch_module(
    model: Detector | PathLike | None = None,
    *,
    preset: str | None = None,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    masks: bool | None = None,
    rotated: bool | None = None,
    settings: Mapping[str, object] | None = None,
) -> "DetectionModule":
    """A `torch.nn.Module` on the CPU, which gives losses and detections, and saves a model file.

    Without `classes` it is `model` as it was trained, or the built-in one. With them it is the network that
    `train` would start from, where `model` stands for `weights`. The weights that `train` would leave frozen
    need no gradient; `requires_grad_()` frees them all.
    """
    from frcnn.training.module import DetectionModule
    from frcnn.training.plan.options import TrainOptions

    path, given = stored_model(model, settings=settings, masks=masks)
    changes = {**(given["settings"] or {}), **with_branches(given["masks"], rotated)}
    if classes is not None:
        options = TrainOptions(
            preset, changes, weights=None if path is None else str(path), backbone=backbone
        )
        return DetectionModule(_new_network(options, as_class_names(classes)))
    if preset or backbone:
        raise SettingError('a new network needs the names of its classes, as in classes=["cat", "dog"]')
    network = open_network(path, settings=changes)
    _check_design(network.spec)
    network.set_trainable_stages(recipe_for(network.spec).trained_stages)
    return DetectionModule(network)


def _new_network(options: "TrainOptions", classes: tuple[str, ...]) -> "Network":
    import torch

    from frcnn.model.effects import check_for_training
    from frcnn.model.runtime import Runtime
    from frcnn.training.plan.planner import trained_stages
    from frcnn.training.plan.train_plan import TrainPlan
    from frcnn.training.procedure import Procedure

    if len(set(classes)) < len(classes):
        raise SettingError(f"each class needs a name of its own, unlike in {', '.join(classes)}")
    options = replace(options, seed=int(torch.randint(2**62, ())))  # so that `torch.manual_seed` decides
    plan = TrainPlan.as_asked(
        Dataset(Path(), classes, ()), options, Budget(), Runtime.choose("cpu", "float32")
    )
    plan = plan.after(trained_stages)
    check_for_training(plan.preset, options.changes, has_teacher=False)
    _check_design(plan.model)
    with torch.random.fork_rng(devices=[]):
        network = Procedure().first_network(plan)
    network.set_trainable_stages(plan.recipe.trained_stages)
    return network


def _check_design(spec: ModelSpec) -> None:
    if spec.head.needs_proposals:
        raise SettingError("this design takes its proposals from outside the network, so it is no module")
