"""What a protocol can set, and each benchmark's rules as a value.

The floats are the official tools' own: 3/10 is less than 3 * 0.1.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.keypoints import keypoint_similarity
from frcnn.evaluation.masks import mask_iou
from frcnn.evaluation.matching import Overlap, box_iou
from frcnn.evaluation.pedestrians import CaltechSubset, CityPersonsSubset
from frcnn.evaluation.rotated import corner_iou
from frcnn.structures.boxes import SIZES
from frcnn.utils.errors import SettingError

AreaRange = tuple[float, float]


class IouType(NamedTuple):
    overlap: Overlap
    singular: str
    plural: str
    extras: tuple[str, ...] = ()
    """The fields that results need beside their boxes."""


IOU_TYPES = {
    "bbox": IouType(box_iou, "box", "boxes"),
    "segm": IouType(mask_iou, "mask", "masks", ("mask",)),
    "rotated": IouType(corner_iou, "box", "rotated boxes", ("corners",)),
    "keypoints": IouType(keypoint_similarity, "pose", "keypoints", ("points",)),
}


@dataclass(frozen=True)
class Metric:
    """One reported figure."""

    kind: Literal["precision", "recall", "miss rate"] = "precision"
    iou: float | None = None
    """None takes the mean over the protocol's thresholds."""
    areas: AreaRange = (-inf, inf)
    """Objects outside this closed range are ignored."""
    limit: float = inf
    """How many detections count."""
    prepare: Callable[[EvaluationInput], EvaluationInput] | None = None
    """What is done to the boxes first. Metrics with equal preparations share one matching."""

    @property
    def perfect(self) -> float:
        return 0 if self.kind == "miss rate" else 1


@dataclass(frozen=True)
class Protocol:
    name: str
    metrics: Mapping[str, Metric]
    """The first is the headline."""
    iou_thresholds: tuple[float, ...] = (0.5,)
    points: tuple[float, ...] | None = None
    """The recalls, or false positives per image, at which the curve is read. None takes its whole area."""
    iou_type: str = "bbox"
    """What the thresholds apply to: a key of `IOU_TYPES`."""
    needs_excess: bool = False
    """Whether an overlap that just equals the threshold falls short."""
    second_choice: bool = True
    """Whether a detection whose best object is taken may match the next best."""
    last_of_equals: bool = True
    """Which of two objects that overlap a detection equally it takes."""
    pixel_tolerance: float = 0
    """An object's threshold falls to its IoU with a box that is this many pixels wider and taller."""
    difficult_absorbs: bool = True
    """Whether a difficult object excuses any number of detections, as a crowd does, or only one."""
    crowds: Literal["ignored", "missed", "found once"] = "ignored"
    """Whether a crowd counts as an object, and if so whether the best detection inside it finds it."""
    ties: Literal["image id", "image order", "line order"] = "image id"
    """What ranks equal scores."""
    limit_takes: Literal["best of class", "first of image"] = "best of class"
    weighs_by_images: bool = False
    """Whether a class's say in the mean is the number of images that hold it."""
    drops_unknown_images: bool = False
    reports_superclasses: bool = False

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    @property
    def headline_metric(self) -> Metric:
        return self.metrics[self.headline]

    @property
    def limit(self) -> float:
        return max(metric.limit for metric in self.metrics.values())

    @property
    def overlap(self) -> Overlap:
        return IOU_TYPES[self.iou_type].overlap

    @property
    def extras(self) -> tuple[str, ...]:
        return IOU_TYPES[self.iou_type].extras

    @property
    def scores_masks(self) -> bool:
        return self.iou_type == "segm"

    def for_iou_type(self, iou_type: str | None) -> Self:
        """These rules for another of `IOU_TYPES`. None stands for the protocol's own."""
        name = self.iou_type if iou_type is None else str(iou_type).lower()
        if name not in IOU_TYPES:
            choices = ", ".join(f"{key} for {kind.plural}" for key, kind in IOU_TYPES.items())
            raise SettingError(
                f"the IoU type must be {' or '.join(choices.rsplit(', ', 1))}, not {iou_type!r}"
            )
        if name == "keypoints":
            if self.name != "coco":
                raise SettingError(f"the {self.name} protocol has no rules for keypoints; score them by coco")
            return replace(self, iou_type=name, metrics=_OF_KEYPOINTS)
        if name != "bbox" and (self.pixel_tolerance or self.headline_metric.kind == "miss rate"):
            raise SettingError(
                f"the {self.name} protocol's rules are about boxes; score {IOU_TYPES[name].plural} by coco"
            )
        return replace(self, iou_type=name)

    def thresholds_of(self, metric: Metric) -> tuple[float, ...]:
        return self.iou_thresholds if metric.iou is None else (metric.iou,)

    def at_iou(self, iou: float) -> Self:
        """These rules at one threshold, without the figures that are named for another."""
        if not 0 < iou <= 1:
            raise SettingError(f"the IoU must be above 0 and at most 1, not {iou}")
        metrics = {name: metric for name, metric in self.metrics.items() if metric.iou in (None, iou)}
        return replace(self, iou_thresholds=(iou,), metrics=metrics)

    def with_limit(self, limit: int) -> Self:
        """These rules with another cap on detections. A figure that is named for the cap is renamed."""
        if not 1 <= limit < 2**63:
            raise SettingError(f"the limit on detections must be 1 or more and below 2**63, not {limit}")
        metrics = {}
        for name, metric in self.metrics.items():
            if metric.limit == self.limit:
                metrics[f"AR{limit}" if name == f"AR{self.limit}" else name] = replace(metric, limit=limit)
            elif metric.limit < limit:
                metrics[name] = metric
        return replace(self, metrics=metrics)


_AP = Metric("precision", areas=(0, 1e10), limit=100)
_AR = Metric("recall", areas=(0, 1e10), limit=100)
_KEYPOINT_FIGURES: dict[str, dict[str, Any]] = {
    "": {},
    "50": {"iou": 0.5},
    "75": {"iou": 0.75},
    "m": {"areas": SIZES["medium"]},
    "l": {"areas": SIZES["large"]},
}
COCO = Protocol(
    "coco",
    {
        "AP": _AP,
        "AP50": replace(_AP, iou=0.5),
        "AP75": replace(_AP, iou=0.75),
        **{f"AP{size[0]}": replace(_AP, areas=areas) for size, areas in SIZES.items()},
        **{f"AR{limit}": replace(_AR, limit=limit) for limit in (1, 10, 100)},
        **{f"AR{size[0]}": replace(_AR, areas=areas) for size, areas in SIZES.items()},
    },
    iou_thresholds=tuple(np.linspace(0.5, 0.95, 10).tolist()),
    points=tuple(np.linspace(0, 1, 101).tolist()),
    difficult_absorbs=False,
)
_OF_KEYPOINTS = {
    name + ending: replace(metric, limit=20, **changes)
    for name, metric in (("AP", _AP), ("AR", _AR))
    for ending, changes in _KEYPOINT_FIGURES.items()
}
INAT = replace(COCO, name="inat", reports_superclasses=True)

VOC2010 = Protocol("voc2010", {"mAP": Metric()}, second_choice=False, last_of_equals=False, ties="line order")
VOC2007 = replace(VOC2010, name="voc2007", points=tuple(step * 0.1 for step in range(11)))
DOTA = replace(VOC2007, name="dota", iou_type="rotated", needs_excess=True)
ILSVRC = Protocol("ilsvrc", {"mAP": Metric()}, last_of_equals=False, pixel_tolerance=10)


def _without_empty_detections(inputs: EvaluationInput) -> EvaluationInput:
    return inputs.with_detections(inputs.found["sides"].min(axis=1) > 0)


OPENIMAGES = replace(
    VOC2010,
    name="openimages",
    metrics={"mAP": Metric(limit=10_000, prepare=_without_empty_detections)},
    crowds="found once",
    drops_unknown_images=True,
)

VISDRONE = Protocol(
    "visdrone",
    {
        "AP": Metric(limit=500),
        "AP50": Metric(iou=0.5, limit=500),
        "AP75": Metric(iou=0.75, limit=500),
        **{f"AR{limit}": Metric("recall", limit=limit) for limit in (1, 10, 100, 500)},
    },
    iou_thresholds=tuple(0.5 + step * 0.05 for step in range(10)),
    crowds="missed",
    ties="image order",
    limit_takes="first of image",
    weighs_by_images=True,
)

_REASONABLE = CaltechSubset(visible=(0.65, inf))
_CALTECH_SUBSETS = {
    "Reasonable": _REASONABLE,
    "All": CaltechSubset((20, inf), (0.2, inf)),
    "Scale=large": CaltechSubset((100, inf)),
    "Scale=near": CaltechSubset((80, inf)),
    "Scale=medium": CaltechSubset((30, 80)),
    "Scale=far": CaltechSubset((20, 30)),
    "Occ=none": CaltechSubset(),
    "Occ=partial": CaltechSubset(visible=(0.65, 1)),
    "Occ=heavy": CaltechSubset(visible=(0.2, 0.65)),
    "Ar=all": CaltechSubset(),
    "Ar=typical": CaltechSubset(typical_aspect=True),
    "Ar=atypical": CaltechSubset(typical_aspect=False),
    **{f"Expand={percent}": replace(_REASONABLE, expansion=percent / 100) for percent in (100, 125, 150)},
}
CALTECH = Protocol(
    "caltech",
    {
        **{name: Metric("miss rate", prepare=subset) for name, subset in _CALTECH_SUBSETS.items()},
        **{f"Overlap={iou}": Metric("miss rate", iou / 100, prepare=_REASONABLE) for iou in (25, 50, 75)},
    },
    points=tuple(10 ** (-2 + step / 4) for step in range(9)),
)

_CITYPERSONS_SUBSETS = {
    "Reasonable": CityPersonsSubset(),
    "Reasonable_small": CityPersonsSubset((50, 75)),
    "Reasonable_occ=heavy": CityPersonsSubset(visible=(0.2, 0.65)),
    "All": CityPersonsSubset((20, inf), (0.2, inf)),
}
CITYPERSONS = Protocol(
    "citypersons",
    {name: Metric("miss rate", prepare=subset) for name, subset in _CITYPERSONS_SUBSETS.items()},
    points=(0.01, 0.0178, 0.0316, 0.0562, 0.1, 0.1778, 0.3162, 0.5623, 1),
)

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (COCO, VOC2007, VOC2010, INAT, OPENIMAGES, ILSVRC, CALTECH, CITYPERSONS, VISDRONE, DOTA)
}


def protocol_named(name: str) -> Protocol:
    if name.lower() not in PROTOCOLS:
        raise SettingError(f"there is no protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name.lower()]
