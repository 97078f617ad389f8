"""What a protocol can set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.masks import mask_iou
from frcnn.evaluation.matching import Overlap, box_iou
from frcnn.utils.errors import SettingError

AreaRange = tuple[float, float]


@dataclass(frozen=True)
class Metric:
    """One reported figure."""

    kind: Literal["precision", "recall", "miss rate"] = "precision"
    iou: float | None = None
    """None takes the mean over the protocol's thresholds."""
    areas: AreaRange = (-math.inf, math.inf)
    """Objects outside this closed range are ignored."""
    limit: float = math.inf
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
    overlap: Overlap = box_iou
    """The measure that the thresholds apply to."""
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
    def scores_masks(self) -> bool:
        return self.overlap is mask_iou

    def for_iou_type(self, iou_type: str) -> Self:
        """These rules for boxes or for masks, which COCO calls `bbox` and `segm`."""
        if str(iou_type).lower() not in ("bbox", "segm"):
            raise SettingError(f"the IoU type must be bbox for boxes or segm for masks, not {iou_type!r}")
        if iou_type.lower() == "bbox":
            return self
        if self.pixel_tolerance or self.headline_metric.kind == "miss rate":
            raise SettingError(f"the {self.name} protocol's rules are about boxes; score masks by coco")
        return replace(self, overlap=mask_iou)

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
