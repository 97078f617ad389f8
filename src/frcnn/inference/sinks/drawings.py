"""Copies of photos, TIFFs and videos with what was found drawn on them, and where each copy goes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from frcnn.data.detections import Detections, photo_of
from frcnn.data.images import TIFF_SUFFIXES, inspect_image, is_image, page_count
from frcnn.inference.pipeline import FrameResult, Sink, SourceResults
from frcnn.inference.sources import has_frames, is_tiff, is_video
from frcnn.report.drawing import draw
from frcnn.report.saving import PICTURE_SUFFIXES, save_picture
from frcnn.structures.boxes import Floats, Ints, Size, area, clip
from frcnn.structures.shapes import SoftMask
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.files import replacing
from frcnn.utils.outputs import SIGNATURE, guard_outputs
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Frame, Source, Stream, is_live
from frcnn.video.tracking.tracker import track_field

_MAX_PLAIN_BYTES = 4e9  # beyond which a file must be a BigTIFF, which fewer programs open
_MAX_WAITING_FRAMES = 32


class DrawnPhotos(Sink):
    def __init__(self, paths: Mapping[Source, Path]) -> None:
        self._paths = paths

    def write(self, result: FrameResult) -> None:
        photo = photo_of(result.found)
        if photo and photo in self._paths:
            save_picture(draw(photo, result.found), self._paths[photo])


class DrawnPages(Sink):
    def __init__(self, source: Path, path: Path) -> None:
        if not is_tiff(path):
            raise SettingError(f"{source} is drawn as {' or '.join(TIFF_SUFFIXES)}, unlike {path}")
        guard_outputs([path], [source])
        size, _ = inspect_image(source)
        self._is_big = page_count(source) * size.width * size.height * 3 > _MAX_PLAIN_BYTES
        self._path = path

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        import tifffile  # which a folder of JPEGs need not wait for

        with replacing(self._path) as draft, tifffile.TiffWriter(draft, bigtiff=self._is_big) as self._file:
            yield

    def write(self, result: FrameResult) -> None:
        assert result.frame
        page = np.asarray(draw(result.frame.picture, result.found))
        self._file.write(page, photometric="rgb", compression="zlib", software=SIGNATURE, metadata=None)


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
        self._has_failed = False
        self._waiting: list[Frame] = []
        self._last: Keyframe | None = None

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        self._opened = opened
        with ExitStack() as self._file:
            try:
                yield
            except (GeneratorExit, KeyboardInterrupt, ImageError, SettingError, OSError):
                # A live source has no other end than to be left or lost, so its copy is whole.
                if is_live(opened.source) and not self._has_failed:
                    self._file.close()
                raise

    def write(self, result: FrameResult) -> None:
        from frcnn.video.writer import video_writer  # which needs PyAV, as photos do not

        source, _, rate, tracker = self._opened
        frame = result.frame
        assert rate and tracker and frame
        if self._last is None:  # only a frame tells the size, as it is shown
            writing = video_writer(self._path, rate, frame.picture.size, is_live(source))
            self._writer = self._file.enter_context(writing)
            self._file.callback(self._draw_waiting, None)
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
            self._writer.add(draw(frame.picture, found), frame.time)
        except (OSError, SettingError):
            self._has_failed = True
            raise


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
    shifts = (boxes - found.boxes).reshape(-1, 2, 2).mean(axis=1, keepdims=True)
    corners = None if found.corners is None else found.corners + shifts
    keypoints = (
        None if found.keypoints is None else found.keypoints + np.pad(shifts, ((0, 0), (0, 0), (0, 1)))
    )
    boxes = clip(boxes, Size(found.width, found.height))
    return replace(found, boxes=boxes, shapes=shapes, corners=corners, keypoints=keypoints)[area(boxes) > 0]


def drawn_copy(source: Source, path: Path) -> Sink:
    """The sink that copies one source of several frames."""
    return DrawnPages(source, path) if is_tiff(source) else DrawnVideo(source, path)


def drawing_paths(sources: Sequence[Source], out: Path) -> dict[Source, Path]:
    """Where each source is drawn. `out` is a folder, or for one source the file itself."""
    first = sources[0]
    if (is_image(out) or is_video(out)) and not out.is_dir():
        if len(sources) > 1:
            raise SettingError(
                f"{out} can hold one picture, but there are {len(sources)} files; name a folder"
            )
        if out.suffix.lower() not in (suffixes := _suffixes_for(first)):
            raise SettingError(f"{first} is drawn as {' or '.join(suffixes)}, unlike {out}")
        return {first: out}
    if isinstance(first, Stream):
        return {first: out / f"{first.stem}.mp4"}
    # Their folders are kept as far as they differ, so that equal names do not collide. So is a Windows drive.
    files = [source for source in sources if not isinstance(source, Stream)]
    parts = {file: _plain_parts(file.parent.resolve() / file.name) for file in files}
    levels = zip(*(names[:-1] for names in parts.values()), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    paths: dict[Source, Path] = {}
    for file, names in parts.items():
        path = out.joinpath(*names[shared:])
        suffixes = _suffixes_for(file)
        paths[file] = path if path.suffix.lower() in suffixes else path.with_name(path.name + suffixes[0])
    return paths


def _suffixes_for(source: Source) -> tuple[str, ...]:
    if is_video(source):
        return (".mp4",)
    return TIFF_SUFFIXES if has_frames(source) else PICTURE_SUFFIXES


def _plain_parts(path: PurePath) -> list[str]:
    """An absolute path's parts, with its drive as an ordinary folder's name."""
    return [re.sub(r"\W", "", path.anchor), *path.parts[1:]]
