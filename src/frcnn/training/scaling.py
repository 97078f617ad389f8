"""A stronger backbone for a run that has the time or the hardware for one."""

from typing import NamedTuple

from msgspec.structs import replace

from frcnn.core.console import log, note
from frcnn.core.errors import ModelError
from frcnn.core.presets import DEFAULT_PRESET, PRESETS
from frcnn.core.spec import BackboneSpec
from frcnn.weights.hub import fetch

_ALL_BLOCKS = (3, 6, 9, 12)
_VIEWS_PER_IMAGE = 3
_MIN_VIEWS = 3000
"""At the usual size. Without it, a few photos alone would bring a model that is slower to deploy."""


class _Step(NamedTuple):
    name: str
    preset: str
    cost: float
    """Its arithmetic for one view, as a multiple of the default backbone's."""


_STEPS = (
    _Step("all twelve blocks of DINOv2-B", "dinov2-base", 4.5),
    _Step("all twelve blocks of DINOv2-S", DEFAULT_PRESET, 4 / 3),
)


def strongest_backbone(affordable_views: float, image_count: int, relative_area: float) -> BackboneSpec:
    """The best backbone for a run in which the default one could compute so many views.

    `relative_area` is a view's area over that of one at the usual size.
    """
    wanted_views = max(_VIEWS_PER_IMAGE * image_count, _MIN_VIEWS / relative_area)
    for step in _STEPS:
        if affordable_views < step.cost * wanted_views:
            continue
        backbone = replace(PRESETS[step.preset].model.backbone, layers=_ALL_BLOCKS)
        try:
            fetch(backbone.weights)
        except ModelError as error:
            log.warning("there is time for %s, but %s", step.name, error)
            continue
        note(
            f"There is time for {step.name}, with which detection takes about {step.cost:.1f} times as "
            f"long. To keep to the quicker default, give --preset {DEFAULT_PRESET}."
        )
        return backbone
    return PRESETS[DEFAULT_PRESET].model.backbone
