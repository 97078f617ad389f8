"""The one geometric transform, behind resizing, zoomed views, tiles and mirroring."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from frcnn.structures.boxes import Floats, Size

Window = tuple[float, float, float, float]


@dataclass(frozen=True)
class Transform:
    """Crops a window out of an image, resizes it, and may then mirror it from left to right."""

    window: Window
    """x1, y1, x2, y2 in pixels of the source image."""
    size: Size
    """The size of the output."""
    mirrored: bool = False

    @classmethod
    def resize(cls, source: Size, size: Size) -> Self:
        return cls((0, 0, *source), size)

    @classmethod
    def mirror(cls, size: Size) -> Self:
        return cls((0, 0, *size), size, mirrored=True)

    def points(self, points: Floats) -> Floats:
        """Carry [..., 2] points from the source to the output."""
        start, end = np.reshape(self.window, (2, 2))
        moved = (points - start) * (self.size / (end - start))
        if self.mirrored:
            moved[..., 0] = self.size.width - moved[..., 0]
        return moved.astype(points.dtype, copy=False)

    def boxes(self, boxes: Floats) -> Floats:
        """Carry [N, 4] boxes from the source to the output."""
        moved = self.points(boxes.reshape(-1, 2, 2)).reshape(-1, 4)
        return moved[:, [2, 1, 0, 3]] if self.mirrored else moved

    def inverse(self, source: Size) -> Self:
        """The transform that leads from the output back to a source image of this size."""
        ((x1, y1, x2, y2),) = self.boxes(np.array([[0, 0, *source]], float)).tolist()
        return type(self)((x1, y1, x2, y2), source, self.mirrored)
