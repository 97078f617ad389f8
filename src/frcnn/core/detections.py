"""What a detector found in one image."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from frcnn.core.boxes import Flags, Floats, Ints


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, best first."""

    boxes: Floats
    """[N, 4] x1, y1, x2, y2 in pixels of the upright original image."""
    scores: Floats
    """[N], from 0 to 1."""
    labels: Ints
    """[N] indices into `classes`."""
    classes: tuple[str, ...]
    """Every class that the detector knows."""
    width: int
    height: int
    image: Path | None = None
    """The image's file, if it came from one."""
    frame: int | None = None
    """In a video, the frame's number from 0, and its time in seconds."""
    time: float | None = None

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.classes[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Flags | Ints | slice) -> Self:
        """The detections that a mask, an index array or a slice picks."""
        return replace(self, boxes=self.boxes[which], scores=self.scores[which], labels=self.labels[which])

    def to_dict(self) -> dict[str, Any]:
        """The record that `frcnn detect --json` prints."""
        rows = zip(self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
        return {
            "image": None if self.image is None else str(self.image),
            **({} if self.frame is None else {"frame": self.frame, "time": self.time}),
            "width": self.width,
            "height": self.height,
            "detections": [{"class": name, "score": score, "box": box} for name, score, box in rows],
        }
