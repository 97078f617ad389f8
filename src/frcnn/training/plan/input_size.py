"""The two rules that decide a run's input size. The second may trade some of it for a stronger backbone."""

import numpy as np
import torch
from msgspec.structs import replace

from frcnn.config.presets import DEFAULT_PRESET, PRESETS
from frcnn.config.spec import InputSpec, ModelSpec
from frcnn.data.fitting import MIN_SCALE, wanted_input
from frcnn.model.network import Network
from frcnn.training.budget import seconds_for
from frcnn.training.data.warming import VALIDATION_FRACTION
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.utils.console import log
from frcnn.utils.errors import ModelError
from frcnn.weights.hub import fetch

# The side grows as this power of the time, since attention makes time grow faster than the area.
_SIDE_EXPONENT = 0.4
_SIZE_TRIALS = 5  # the first pay for warming up, and any may meet a busy moment
_VIEW_TRIALS = 2
# A few photos are soon cached at any size, but they need many steps, and a large input slows those too.
_MIN_PACED_IMAGES = 200
_MIN_PACED_IF_PRETRAINED = 50
_PASSES_WHEN_LEARNING = 10  # a backbone that learns runs in every epoch, and backwards too
_USUAL_INPUT = PRESETS[DEFAULT_PRESET].model.input
_BASE = replace(PRESETS["dinov2-base"].model.backbone, layers=(3, 6, 9, 12))
_BASE_VIEWS_PER_IMAGE = 2
_MIN_IMAGES_FOR_BASE = 200  # it has no pretrained heads, which a few photos need most
_USUAL_VIEWS_FOR_BASE = 4500  # the time that it needs, so that a small dataset alone brings no slow model
_MIN_SCALE_FOR_BASE = 0.7  # of the input's side, which may shrink to find that time


def input_size(plan: TrainPlan) -> Choice | None:
    """The size that the objects call for, or in a timed run as much of it as there is time for."""
    if not plan.recipe.fits_data or plan.options.sets("input.long_side"):
        return None
    may_tile = not plan.options.sets("input.tile")
    wanted = wanted_input(
        plan.model.input, plan.train, may_tile=may_tile, by_class=plan.recipe.fits_rare_classes
    )
    if wanted.tile:
        return Choice(
            {"input.tile": wanted.tile}, "The objects are too small for whole images.", is_said=False
        )
    if plan.model.backbone.fixed_size:
        return None
    size = _affordable_input(plan, wanted) if plan.budget.timed else wanted
    reason = f"The objects call for a long side of {wanted.long_side} pixels"
    reason += "." if size == wanted else f", and there is time for {size.long_side}."
    return Choice({"input": size}, reason, is_said=False, explains=("input.long_side",))


def _affordable_input(plan: TrainPlan, wanted: InputSpec) -> InputSpec:
    """The largest size up to `wanted` at which the backbone gets through every image in time."""
    smallest = min(wanted.long_side, MIN_SCALE * plan.model.input.long_side)
    if wanted.long_side - smallest < wanted.size_divisor:
        return wanted
    network = _network(plan, plan.model)
    is_pretrained = plan.first_model and not plan.recipe.trained_stages
    images = max(len(plan.train), _MIN_PACED_IF_PRETRAINED if is_pretrained else _MIN_PACED_IMAGES)
    # Each trial is at the best guess so far, which is quicker and closer than one at the wanted size.
    best = wanted.with_side(smallest)
    for _ in range(_SIZE_TRIALS):
        spare = _affordable_views(plan, network, best) / images
        side = best.long_side * spare**_SIDE_EXPONENT
        best = wanted.with_side(np.clip(side, best.long_side, wanted.long_side))
    return best


def stronger_backbone(plan: TrainPlan) -> Choice | None:
    """DINOv2-B if there is time for it, and the user has left that choice to the run."""
    fitted = plan.model.input
    is_free = plan.options.is_default and plan.recipe.fits_data and not plan.options.changes_backbone
    if not (is_free and plan.budget.timed) or plan.recipe.trained_stages or fitted.tile:
        return None

    def views_of(spec: ModelSpec, size: InputSpec) -> float:
        network = _network(plan, spec)
        return max(_affordable_views(plan, network, size) for _ in range(_VIEW_TRIALS))

    if len(plan.train) < _MIN_IMAGES_FOR_BASE or views_of(plan.model, _USUAL_INPUT) < _USUAL_VIEWS_FOR_BASE:
        return None
    min_side = max(_MIN_SCALE_FOR_BASE * fitted.long_side, _USUAL_INPUT.long_side)
    may_shrink = min_side < fitted.long_side and not plan.options.sets("input.long_side")
    smallest = fitted.with_side(min_side) if may_shrink else fitted
    views = views_of(replace(plan.model, backbone=_BASE), smallest)
    if (spare := views / (_BASE_VIEWS_PER_IMAGE * len(plan.train))) < 1:
        return None
    try:
        fetch(_BASE.weights)
    except ModelError as error:
        log.warning("there is time for DINOv2-B, but %s", error)
        return None
    side = smallest.long_side * spare**_SIDE_EXPONENT
    size = fitted.with_side(side) if side < fitted.long_side else fitted
    smaller = f" at {size.long_side} pixels" if size != fitted else ""
    reason = (
        f"There is time for all twelve blocks of DINOv2-B{smaller}, with which detection at a given size "
        f"takes about 3.4 times as long. To keep to the quicker default, give --preset {DEFAULT_PRESET}."
    )
    # A head has learned all that a view teaches after a few epochs, and they are quick beside this backbone.
    return Choice({"backbone": _BASE, "input": size, "cache.time_fraction": 0.7}, reason)


def _network(plan: TrainPlan, spec: ModelSpec) -> Network:
    network = Network(spec, plan.train.classes).to(plan.runtime.device)
    return network.requires_grad_(plan.recipe.trained_stages > 0)  # only a frozen one runs in 8 bits


def _affordable_views(plan: TrainPlan, network: Network, size: InputSpec) -> float:
    """How many views of this size all processes compute in the time for the first pass, going by a trial."""
    shapes = sorted((s.size for s in plan.train.samples if s.size), key=lambda shape: min(shape) / max(shape))
    width, height = size.size_for(shapes[len(shapes) // 2])
    pixels = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=plan.runtime.device)
    with torch.no_grad(), plan.runtime.autocast():
        trial = seconds_for(lambda: network.backbone(pixels)[-1].cpu())  # the copy waits for a GPU
    seconds = plan.budget.seconds_left() * plan.recipe.cache.time_fraction * (1 - VALIDATION_FRACTION)
    passes = _PASSES_WHEN_LEARNING if plan.recipe.trained_stages else 1
    return seconds * plan.runtime.group.size / (passes * trial)
