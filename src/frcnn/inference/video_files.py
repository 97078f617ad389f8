"""Video files, read and written a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageOps

from frcnn.core.console import log, track
from frcnn.core.errors import ImageError
from frcnn.core.files import replacing
from frcnn.core.outputs import SIGNATURE

USUAL_RATE = Fraction(25)
_TICK = Fraction(1, 90_000)  # the usual unit of time, in which the usual frame rates are exact
_BT709 = 1  # FFmpeg's number for that standard's matrix, primaries and transfer function alike
# A container's duration is rounded, and may be that of a longer sound track.
_MIN_FRACTION_READ, _SPARE_SECONDS = 0.9, 0.2
# Frames are missing where a step in time is this many times the usual one, unless such steps are common.
_MIN_GAP, _MAX_GAP_FRACTION = 2.5, 0.1


class Frame(NamedTuple):
    number: int
    time: float
    """Seconds from the start."""
    picture: Image.Image
    """As a player shows it: upright, and with square pixels."""


class Video:
    is_live = False

    def __init__(self, name: str, container: InputContainer) -> None:
        if not container.streams.video:
            raise ImageError(f"{name} has no pictures")
        self._name, self._container, self._stream = name, container, container.streams.video[0]
        self.rate = self._stream.guessed_rate or self._stream.average_rate or USUAL_RATE
        self._damaged_packets = self._damaged_frames = 0

    def frames(self, step: int) -> Iterator[Frame]:
        stream, duration = self._stream, self._stated_duration()
        start, times = float((stream.start_time or 0) * (stream.time_base or 0)), []
        total = stream.frames or round(duration * self.rate) or None
        for number, frame in enumerate(track(self._decoded(), PurePath(self._name).name, total)):
            times.append(float(number / self.rate) if frame.pts is None else frame.time - start)
            self._damaged_frames += frame.is_corrupt
            if number % step == 0:
                yield Frame(number, times[-1], as_shown(frame, stream.sample_aspect_ratio))
        if not times:
            advice = "; if its server cannot send parts of a file, download it" * ("://" in self._name)
            raise ImageError(
                f"{self._name} cannot be read as a video: none of its frames can be decoded{advice}"
            )
        self._warn_of_damage(times, duration)

    def _warn_of_damage(self, times: list[float], duration: float) -> None:
        if self._damaged_frames:
            log.warning(
                "%s: %d frame(s) are damaged, and were used as they are", self._name, self._damaged_frames
            )
        if self._damaged_packets:
            log.warning(
                "%s: the frames of %d damaged packet(s) were skipped", self._name, self._damaged_packets
            )
        elif gaps := _gaps(times):  # most containers pass over a damaged stretch without an error
            log.warning(
                "%s lacks frames in %d place(s), first from %.2f to %.2f seconds; it may be damaged",
                self._name,
                len(gaps),
                *gaps[0],
            )
        min_end = _MIN_FRACTION_READ * duration - _SPARE_SECONDS
        if self._container.format.name == "avi":  # which counts its frames exactly, and closes up any gap
            min_end = duration - 1.5 / self.rate
        if (end := times[-1] + 1 / self.rate) < min_end:
            log.warning(
                "%s ends after %.1f of its %.1f seconds; it may be cut short", self._name, end, duration
            )

    def _decoded(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._damaged_packets += 1

    def _packets(self) -> Iterator[Any]:
        try:
            yield from self._container.demux(self._stream)
        except av.FFmpegError as error:
            log.warning("%s cannot be read to its end: %s", self._name, error.strerror)
            yield None  # which makes the decoder give up the frames that it holds

    def _stated_duration(self) -> float:
        if self._container.format.name == "avi":  # whose duration FFmpeg shortens to fit a file that is cut
            return float(self._stream.frames / self.rate)
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base


def as_shown(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Image.Image:
    width = round(frame.width * (pixel_aspect or 1))
    picture = frame.to_image(width=max(width, 1))
    if _is_mirrored(frame):
        # The rotation is where the matrix takes the x axis, so what is left for it to flip is the y axis.
        picture = ImageOps.flip(picture)
    return picture.rotate(frame.rotation, expand=True)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False
    return np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0


def _gaps(times: list[float]) -> list[tuple[float, float]]:
    """The starts and ends of the stretches without frames, in a video whose rate is otherwise steady."""
    ordered = sorted(set(times))
    if not len(steps := np.diff(ordered)):
        return []
    gaps = [(ordered[n], ordered[n + 1]) for n in np.flatnonzero(steps > _MIN_GAP * np.median(steps))]
    return gaps if len(gaps) <= _MAX_GAP_FRACTION * len(steps) else []


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    try:
        # Tags are often in another encoding than UTF-8, and nothing here reads them.
        with av.open(str(path.absolute()), metadata_errors="ignore") as container:
            yield Video(str(path), container)
    except av.FFmpegError as error:
        raise ImageError(f"{path} cannot be read as a video: {error.strerror}") from error


@contextmanager
def video_writer(
    path: Path, rate: Fraction, size: tuple[int, int]
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that adds an upright picture at a time in seconds."""
    # Through Python's own file, a full disk is an OSError and is not blamed on the video that is being read.
    with replacing(path) as draft, draft.open("wb") as file, av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = SIGNATURE
        stream = container.add_stream("h264", rate, options={"crf": "20", "preset": "veryfast"})
        # Players need 4:2:0 colour, which needs even sides.
        stream.pix_fmt, stream.width, stream.height = "yuv420p", *(side + side % 2 for side in size)
        codec, last_tick = stream.codec_context, -1
        codec.time_base, codec.color_range = _TICK, ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709

        def add(picture: Image.Image, time: float) -> None:
            nonlocal last_tick
            frame = av.VideoFrame.from_image(picture).reformat(
                stream.width,
                stream.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.pts = last_tick = max(round(time / _TICK), last_tick + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode(None))
