"""Each benchmark's rules, as a value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from frcnn.core.errors import SettingError


@dataclass(frozen=True)
class Metric:
    """One reported figure."""

    kind: Literal["precision", "recall"] = "precision"
    iou: float | None = None
    """One of the protocol's thresholds, or None for the mean over them."""
    areas: tuple[float, float] = (-math.inf, math.inf)
    """Objects outside this closed range are ignored."""
    limit: float = math.inf
    """How many detections count in each image and class."""


@dataclass(frozen=True)
class Protocol:
    name: str
    metrics: Mapping[str, Metric]
    """The first is the headline."""
    iou_thresholds: tuple[float, ...]
    recall_points: tuple[float, ...] | None
    """Where precision is sampled; None takes the whole area under the curve."""
    second_choice: bool
    """Whether a detection whose best object is taken may match the next best."""
    difficult_absorbs: bool
    """Whether a difficult object excuses any number of detections, as a crowd does, or only one."""
    ties_by_image: bool
    """Whether equal scores rank by image id first, or only by their order in the results."""


_ALL, _SMALL, _MEDIUM, _LARGE = (0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)
_AP, _AR = Metric("precision", areas=_ALL, limit=100), Metric("recall", areas=_ALL, limit=100)

COCO = Protocol(
    name="coco",
    metrics={
        "AP": _AP,
        "AP50": replace(_AP, iou=0.5),
        "AP75": replace(_AP, iou=0.75),
        "APs": replace(_AP, areas=_SMALL),
        "APm": replace(_AP, areas=_MEDIUM),
        "APl": replace(_AP, areas=_LARGE),
        "AR1": replace(_AR, limit=1),
        "AR10": replace(_AR, limit=10),
        "AR100": _AR,
        "ARs": replace(_AR, areas=_SMALL),
        "ARm": replace(_AR, areas=_MEDIUM),
        "ARl": replace(_AR, areas=_LARGE),
    },
    # The official tools' own floats: a recall of exactly 3/10 misses the point 3 * 0.1.
    iou_thresholds=tuple(np.linspace(0.5, 0.95, 10)),
    recall_points=tuple(np.linspace(0, 1, 101)),
    second_choice=True,
    difficult_absorbs=False,
    ties_by_image=True,
)
VOC2007 = Protocol(
    name="voc2007",
    metrics={"mAP": Metric()},
    iou_thresholds=(0.5,),
    recall_points=tuple(step * 0.1 for step in range(11)),
    second_choice=False,
    difficult_absorbs=True,
    ties_by_image=False,
)
VOC2010 = replace(VOC2007, name="voc2010", recall_points=None)

PROTOCOLS = {protocol.name: protocol for protocol in (COCO, VOC2007, VOC2010)}


def protocol_named(name: str) -> Protocol:
    if name.lower() not in PROTOCOLS:
        raise SettingError(f"there is no protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name.lower()]
