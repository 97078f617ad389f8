"""A stronger backbone for a run that has the time or the hardware for one."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from frcnn.config.changes import Changes, is_set, with_changes
from frcnn.config.presets import DEFAULT_PRESET, PRESETS, Preset
from frcnn.config.spec import ModelSpec
from frcnn.training.pacing import SIDE_EXPONENT
from frcnn.utils.console import log, note
from frcnn.utils.errors import ModelError
from frcnn.weights.hub import fetch

_USUAL = PRESETS[DEFAULT_PRESET].model
_ALL_BLOCKS = (3, 6, 9, 12)


class _Step(NamedTuple):
    name: str
    preset: str
    cost: float
    """Its arithmetic for one view, as a multiple of the default backbone's."""
    usual_views: int
    """The time that it needs, in views of the default design. So a few photos alone bring no slow model."""
    views_per_image: int
    """The views of its own that there must be time for."""
    min_scale: float
    """The fraction of the input's side that it may go down to, to find that time."""
    recipe: Changes


_STEPS = (
    _Step(
        "all twelve blocks of DINOv2-B",
        "dinov2-base",
        cost=4.5,
        usual_views=6000,
        views_per_image=2,
        min_scale=0.7,
        # A head has learned all that a view teaches after a few epochs, and they are quick beside this.
        recipe={"cache.time_fraction": 0.7},
    ),
    _Step(
        "all twelve blocks of DINOv2-S",
        DEFAULT_PRESET,
        cost=4 / 3,
        usual_views=4000,
        views_per_image=3,
        min_scale=1,
        recipe={},
    ),
)


def with_strongest_backbone(
    preset: Preset, changes: Changes, image_count: int, affordable_views: Callable[[ModelSpec], float]
) -> Preset:
    """The preset with the best backbone that there is time for, which may be worth a smaller input.

    `affordable_views` says how many views a design computes in the run's time for caching.
    """
    spec = preset.model
    wanted = preset.model.input
    usual_views = affordable_views(replace(spec, input=_USUAL.input))
    for step in _STEPS:
        if usual_views < step.usual_views:
            continue
        backbone = replace(PRESETS[step.preset].model.backbone, layers=_ALL_BLOCKS)
        min_side = max(step.min_scale * wanted.long_side, _USUAL.input.long_side)
        may_shrink = min_side < wanted.long_side and not is_set("input.long_side", changes)
        smallest = wanted.with_side(min_side) if may_shrink else wanted
        views = affordable_views(replace(spec, backbone=backbone, input=smallest))
        if (spare := views / (step.views_per_image * image_count)) < 1:
            continue
        try:
            fetch(backbone.weights)
        except ModelError as error:
            log.warning("there is time for %s, but %s", step.name, error)
            continue
        note(
            f"There is time for {step.name}, with which detection at a given size takes about "
            f"{step.cost:.1f} times as long. To keep to the quicker default, give --preset {DEFAULT_PRESET}."
        )
        side = smallest.long_side * spare**SIDE_EXPONENT
        size = wanted.with_side(side) if side < wanted.long_side else wanted
        unset = {name: value for name, value in step.recipe.items() if not is_set(name, changes)}
        return with_changes(replace(preset, model=replace(spec, backbone=backbone, input=size)), unset)
    return preset
