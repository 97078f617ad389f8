"""What a `Detector` asks of the thing that runs its network."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from frcnn.config.spec import InputSpec
from frcnn.data.images import Pixels
from frcnn.inference.feeder import Feeder
from frcnn.structures.boxes import Flags, Floats
from frcnn.structures.instances import ArrayInstances
from frcnn.structures.provenance import Provenance

NEAR_MISS_SCORE = 0.2
_ROUNDING_MARGIN = 0.999  # since a head compares its raw scores
UNLIMITED = 2**63 - 1
"""The largest cap on detections, which no image reaches."""


@dataclass(frozen=True)
class Selection:
    """Which detections are wanted."""

    threshold: float
    max_detections: int = UNLIMITED
    by_class: tuple[float, ...] | None = None
    """Each class's own threshold, where they differ. That of an unwanted class is infinite."""
    max_masks: int = UNLIMITED
    """How many of an image's best detections get a mask, from a model that gives them."""
    max_keypoints: int = UNLIMITED
    """The same for keypoints. Those of the other detections are all 0."""
    detail_threshold: float = 0
    """The lowest score that gets a mask or keypoints."""

    @classmethod
    def of(cls, thresholds: Sequence[float], max_detections: int, max_masks: int = UNLIMITED) -> Self:
        by_class = tuple(thresholds) if len(set(thresholds)) > 1 else None
        return cls(min(thresholds), max_detections, by_class, max_masks)

    def thresholds(self, class_count: int) -> list[float]:
        return list(self.by_class or [self.threshold] * class_count)

    def keeps(self, found: ArrayInstances) -> Flags:
        """Which detections reach their thresholds, in the precision in which a backend compares them."""
        thresholds = np.array(self.by_class or self.threshold, found.scores.dtype)
        return found.scores >= (thresholds[found.labels] if self.by_class else thresholds)

    def with_near_misses(self) -> Self:
        """Lower thresholds only add detections, since NMS never drops a box for one that scores less."""
        lowered = self.converted(_lowered)
        return replace(lowered, detail_threshold=_ROUNDING_MARGIN * self.threshold)

    def converted(self, convert: Callable[[float], float]) -> Self:
        by_class = self.by_class and tuple(map(convert, self.by_class))
        detail_threshold = self.detail_threshold and convert(self.detail_threshold)
        return replace(
            self, threshold=convert(self.threshold), by_class=by_class, detail_threshold=detail_threshold
        )

    def may_be_crowded_out(self, results: Sequence[ArrayInstances]) -> bool:
        """Whether near misses of a strict class can have taken the last places from a lenient one."""
        return self.by_class is not None and any(
            len(found) == self.max_detections and not self.keeps(found).all() for found in results
        )


def _lowered(threshold: float) -> float:
    return min(threshold, NEAR_MISS_SCORE) if math.isfinite(threshold) else threshold


class Backend(Protocol):
    """Takes [N, H, W, 3] RGB from 0 to 255, and gives each image's boxes in those pixels, best first.

    Its `feeder` makes them of images, and may hand them over in a type of the back end's own.
    `proposals` is empty, unless the network takes each image's proposals from outside.
    """

    classes: tuple[str, ...]
    input: InputSpec
    batch_size: int
    gives_masks: bool
    provenance: Provenance
    threshold: float
    best_thresholds: Mapping[str, float | None]

    @property
    def feeder(self) -> Feeder:
        return Feeder(self.input)

    def detect(
        self, pixels: Pixels, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]: ...

    def propose(self, pixels: Pixels, proposals: Sequence[Floats]) -> list[ArrayInstances]: ...
