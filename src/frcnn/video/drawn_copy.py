"""The copy of a video that shows what was found in it."""

from collections.abc import Callable

from PIL import Image

from frcnn.report.drawing import draw
from frcnn.tracking.between import Keyframe, between
from frcnn.video.files import Frame

_MAX_WAITING_FRAMES = 32


class DrawnCopy:
    """A skipped frame waits for the next keyframe, so that its boxes can lie between those of the two."""

    def __init__(self, write: Callable[[Image.Image, float], None]) -> None:
        self._write = write
        self._waiting: list[Frame] = []
        self._last: Keyframe | None = None

    def add_keyframe(self, frame: Frame, keyframe: Keyframe) -> None:
        self._draw_waiting(len(self._waiting), keyframe)
        self._write(draw(frame.picture, keyframe.found), frame.time)
        self._last = keyframe

    def add_skipped(self, frame: Frame) -> None:
        self._waiting.append(frame)
        if len(self._waiting) > _MAX_WAITING_FRAMES:
            self._draw_waiting(1, None)

    def finish(self) -> None:
        self._draw_waiting(len(self._waiting), None)

    def _draw_waiting(self, count: int, following: Keyframe | None) -> None:
        for _ in range(count):
            frame = self._waiting.pop(0)
            assert self._last, "the first frame is a keyframe"
            self._write(draw(frame.picture, between(self._last, following, frame.number)), frame.time)
