"""The one geometric transform, behind resizing, zoomed views, tiles, mirroring and quarter turns."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from frcnn.structures.boxes import Floats, Size

Window = tuple[float, float, float, float]


@dataclass(frozen=True, repr=False)
class Transform:
    """Crops a window out of an image and resizes it. It may then mirror it from left to right, and turn it.

    A vertical flip is a mirroring and two turns, so left and right swap exactly when it is `mirrored`.
    """

    window: Window
    """x1, y1, x2, y2 in pixels of the source image."""
    size: Size
    """The size of the output, after any turns."""
    mirrored: bool = False
    turns: int = 0
    """Clockwise quarter turns, from 0 to 3."""

    @classmethod
    def resize(cls, source: Size, size: Size) -> Self:
        return cls((0, 0, *source), size)

    @classmethod
    def mirror(cls, size: Size) -> Self:
        return cls((0, 0, *size), size, mirrored=True)

    def __repr__(self) -> str:
        """It names the files of feature caches, so a change here makes them all stale."""
        turns = f", turns={self.turns}" if self.turns else ""
        return f"Transform(window={self.window!r}, size={self.size!r}, mirrored={self.mirrored!r}{turns})"

    @property
    def unturned_size(self) -> Size:
        """What the window is resized to."""
        return self.size.turned(self.turns)

    def points(self, points: Floats) -> Floats:
        """Carry [..., 2] points from the source to the output."""
        start, end = np.reshape(self.window, (2, 2))
        size = self.unturned_size
        moved = (points - start) * (size / (end - start))
        if self.mirrored:
            moved[..., 0] = size.width - moved[..., 0]
        for turn in range(self.turns):
            moved = np.stack([size.turned(turn).height - moved[..., 1], moved[..., 0]], axis=-1)
        return moved.astype(points.dtype, copy=False)

    def boxes(self, boxes: Floats) -> Floats:
        """Carry [N, 4] boxes from the source to the output."""
        moved = self.points(boxes.reshape(-1, 2, 2))
        return (np.sort(moved, axis=1) if self.mirrored or self.turns else moved).reshape(-1, 4)

    def oriented(self, grid: NDArray[Any]) -> NDArray[Any]:
        """An [H, W, ...] array, mirrored and turned but not resampled."""
        return np.rot90(grid[:, ::-1] if self.mirrored else grid, -self.turns)

    def inverse(self, source: Size) -> Self:
        """The transform that leads from the output back to a source image of this size."""
        ((x1, y1, x2, y2),) = self.boxes(np.array([[0, 0, *source]], float)).tolist()
        turns = self.turns if self.mirrored else -self.turns % 4  # a reflection undoes itself
        return type(self)((x1, y1, x2, y2), source, self.mirrored, turns)
