"""What a `Detector` asks of the thing that runs its network."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from frcnn.core.boxes import Floats, Ints
from frcnn.core.spec import InputSpec
from frcnn.data.images import Pixels

DEFAULT_THRESHOLD = 0.5
DEFAULT_MAX_DETECTIONS = 300
SCORING_THRESHOLD = 0.001
"""Average precision ranks all detections, so scoring keeps even the unlikely ones."""


@dataclass(frozen=True)
class Selection:
    """Which detections are wanted."""

    threshold: float
    limit: int = DEFAULT_MAX_DETECTIONS
    labels: frozenset[int] | None = None
    proposals: bool = False
    """Whether the proposals are wanted in place of the detections."""
    regions: tuple[Floats, ...] = ()
    """For each input, the [R, 4] boxes that its head takes in place of the network's own proposals."""

    def floors(self, classes: int) -> list[float]:
        """Each class's least score, which for one that is not wanted cannot be reached."""
        return [
            self.threshold if self.labels is None or label in self.labels else 2 for label in range(classes)
        ]


class Found(NamedTuple):
    """One image's detections, best first, in pixels of the network's input."""

    boxes: Floats
    scores: Floats
    labels: Ints


class Backend(Protocol):
    classes: tuple[str, ...]
    input: InputSpec
    batch_size: int

    def __call__(self, pixels: Pixels, selection: Selection) -> list[Found]:
        """Detect in [N, H, W, 3] RGB from 0 to 255."""
