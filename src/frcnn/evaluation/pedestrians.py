"""The subsets of the pedestrian benchmarks. Each counts some boxes, and ignores the others."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from frcnn.evaluation.inputs import EvaluationInput, places_in_images
from frcnn.structures.boxes import Flags

Range = tuple[float, float]

_ASPECT = 0.41
_TYPICAL_DEVIATION = 0.1
_BORDER = 5
_MAX_PER_IMAGE = 1000


@dataclass(frozen=True)
class CaltechSubset:
    heights: Range = (50, math.inf)
    visible: Range = (math.inf, math.inf)
    typical_aspect: bool | None = None
    expansion: float = 1.25
    """Detections are kept within the range of heights widened by this factor."""

    def __call__(self, inputs: EvaluationInput) -> EvaluationInput:
        truth = inputs.truth
        low, high = self.heights
        sizes = np.nan_to_num(inputs.dataset.sizes(), nan=math.inf)
        counted = (low <= truth["height"]) & (truth["height"] < high)
        counted &= (truth["box"][:, :2] >= _BORDER).all(axis=1)
        counted &= (truth["box"][:, 2:] <= sizes[truth["image"]] - _BORDER).all(axis=1)
        if self.typical_aspect is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                deviation = abs(truth["sides"][:, 0] / truth["sides"][:, 1] - _ASPECT)
            counted &= (
                deviation < _TYPICAL_DEVIATION if self.typical_aspect else deviation > _TYPICAL_DEVIATION
            )
        truth = _counting(truth, counted, self.visible)
        truth[~truth["crowd"]] = _with_standard_aspect(truth[~truth["crowd"]])
        heights = inputs.found["sides"][:, 1]
        found = inputs.found[(low * (1 / self.expansion) <= heights) & (heights < high * self.expansion)]
        return replace(inputs, truth=truth, found=_with_standard_aspect(found))


@dataclass(frozen=True)
class CityPersonsSubset:
    heights: Range = (50, math.inf)
    visible: Range = (0.65, math.inf)

    def __call__(self, inputs: EvaluationInput) -> EvaluationInput:
        low, high = self.heights
        found = inputs.found[inputs.found["label"] >= 0]
        is_counted = (low <= inputs.truth["height"]) & (inputs.truth["height"] <= high)
        truth = _counting(inputs.truth, is_counted, self.visible)
        best = places_in_images(found, np.argsort(-found["score"], kind="stable")) < _MAX_PER_IMAGE
        heights = found["sides"][:, 1]
        found = found[best & (low / 1.25 <= heights) & (heights < high * 1.25)]
        return replace(inputs, truth=truth, found=found)


def _counting(truth: NDArray[np.void], counted: Flags, visible: Range) -> NDArray[np.void]:
    truth = truth.copy()
    truth["crowd"] |= truth["difficult"] | ~counted
    truth["crowd"] |= ~((visible[0] <= truth["visible"]) & (truth["visible"] <= visible[1]))
    return truth


def _with_standard_aspect(boxes: NDArray[np.void]) -> NDArray[np.void]:
    """Change the boxes' widths about their centres, in place."""
    growth = boxes["sides"][:, 1] * _ASPECT - boxes["sides"][:, 0]
    boxes["box"][:, 0] -= growth / 2
    boxes["sides"][:, 0] += growth
    boxes["box"][:, 2] = boxes["box"][:, 0] + boxes["sides"][:, 0]
    return boxes
