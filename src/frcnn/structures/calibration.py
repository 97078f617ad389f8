"""What a model's raw scores mean, and which of its boxes are reported by default."""

import math
from typing import TYPE_CHECKING, Annotated, Self, TypeVar

from msgspec import Meta, Struct

from frcnn.structures.boxes import Floats

if TYPE_CHECKING:
    from torch import Tensor

Scores = TypeVar("Scores", Floats, "Tensor")

SCORING_THRESHOLD = 0.001
"""Average precision ranks all detections, so scoring keeps even the unlikely ones."""


class Calibration(Struct, frozen=True):
    """Platt scaling, which turns a raw score into the chance that its box is right.

    It keeps the order of the boxes, and which of them reach `SCORING_THRESHOLD`, so it changes no AP.
    """

    slope: Annotated[float, Meta(ge=0.1, le=10)] = 1
    bias: Annotated[float, Meta(ge=-20, le=20)] = 0
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """The calibrated score at which the model counts objects best."""

    def __call__(self, scores: Scores) -> Scores:
        if (self.slope, self.bias) == (1, 0):
            return scores
        span = 1 - SCORING_THRESHOLD
        inside = scores.clip(SCORING_THRESHOLD, 1.0)
        right = math.exp(self.bias) * (inside - SCORING_THRESHOLD) ** self.slope
        wrong = (1 - inside) ** self.slope
        # What lies outside stays as far outside, such as the infinite threshold of an unwanted class.
        return scores - inside + SCORING_THRESHOLD + span * (right / (right + wrong))

    def inverse(self) -> Self:
        return type(self)(1 / self.slope, -self.bias / self.slope)
