"""The copy of a video that shows what was found in it, also in the frames that the detector skips."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from frcnn.data.detections import Detections
from frcnn.inference.pipeline import FrameResult, Sink, SourceResults
from frcnn.report.drawing import draw
from frcnn.structures.boxes import Floats, Ints, Size, area, clip
from frcnn.structures.shapes import SoftMask
from frcnn.utils.errors import ImageError, SettingError
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Frame, Source, is_live
from frcnn.video.tracking.tracker import track_field

if TYPE_CHECKING:
    from frcnn.video.writer import VideoWriter

_MAX_WAITING_FRAMES = 32


class Keyframe(NamedTuple):
    """A frame that the detector looked at."""

    number: int
    found: Detections
    serials: Ints
    """Of each detection's track, or 0."""
    velocities: Floats


class DrawnVideo(Sink):
    """A skipped frame waits for the next keyframe, so that its boxes can lie between those of the two."""

    def __init__(self, source: Source, path: Path) -> None:
        guard_with_partials([path], [source] if isinstance(source, Path) else [])
        self._path = path
        self._file = ExitStack()
        self._writer: VideoWriter | None = None
        self._has_failed = False
        self._waiting: list[Frame] = []
        self._last: Keyframe | None = None

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        self._opened = opened
        with self._file:
            try:
                yield
            except (GeneratorExit, KeyboardInterrupt, ImageError, SettingError, OSError):
                # A live source has no other end than to be left or lost, so its copy is whole.
                if is_live(opened.source) and not self._has_failed:
                    self._file.close()
                raise

    def write(self, result: FrameResult) -> None:
        tracker = self._opened.tracker
        frame = result.frame
        assert tracker and frame
        serials = track_field(tracker, "serial")
        keyframe = Keyframe(frame.number, result.found, serials, track_field(tracker, "velocity"))
        self._draw_waiting(keyframe)
        self._draw(frame, result.found)
        self._last = keyframe

    def write_skipped(self, frame: Frame) -> None:
        self._waiting.append(frame)
        self._draw_waiting(None, keep=_MAX_WAITING_FRAMES)

    def _draw_waiting(self, following: Keyframe | None, keep: int = 0) -> None:
        while len(self._waiting) > keep:
            frame = self._waiting.pop(0)
            assert self._last, "the first frame is a keyframe"
            self._draw(frame, interpolate(self._last, following, frame.number))

    def _draw(self, frame: Frame, found: Detections) -> None:
        try:
            self._writer = self._writer or self._open_writer(frame.picture.size)
            self._writer.add(draw(frame.picture, found), frame.time)
        except (OSError, SettingError):
            self._has_failed = True
            raise

    def _open_writer(self, size: tuple[int, int]) -> "VideoWriter":
        from frcnn.video.writer import video_writer  # which needs PyAV, as photos do not

        source, _, rate, _ = self._opened
        assert rate
        writer = self._file.enter_context(video_writer(self._path, rate, size, is_live(source)))
        self._file.callback(self._draw_waiting, None)
        return writer


def interpolate(before: Keyframe, after: Keyframe | None, number: int) -> Detections:
    """A box and its mask move straight to where its track is next seen, or else go on at its speed."""
    found = before.found
    elapsed = number - before.number
    boxes = found.boxes + elapsed * np.tile(before.velocities, 2)
    if after:
        serials = before.serials[:, None]
        rows, next_rows = np.nonzero((serials == after.serials) & (serials > 0))
        fraction = elapsed / (after.number - before.number)
        boxes[rows] = (1 - fraction) * found.boxes[rows] + fraction * after.found.boxes[next_rows]
    shapes = found.shapes and [
        replace(shape, window=tuple(box)) if isinstance(shape, SoftMask) else None
        for shape, box in zip(found.shapes, boxes.tolist(), strict=True)
    ]
    boxes = clip(boxes, Size(found.width, found.height))
    return replace(found, boxes=boxes, shapes=shapes)[area(boxes) > 0]
