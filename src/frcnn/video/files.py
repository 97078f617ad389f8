"""Video files, read a frame at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias, cast

import av
import numpy as np
from av.container import InputContainer
from av.rational import AVRational
from PIL import Image, ImageOps

from frcnn.utils.console import log, track
from frcnn.utils.errors import ImageError
from frcnn.video.streams import Frame

USUAL_RATE = Fraction(25)
MAX_RATE = 240  # a stream that states no rate is given that of its clock
NO_TIMESTAMPS = 0x80  # FFmpeg's flag for a format whose times it makes up
# A container's duration is rounded, and may be that of a longer sound track.
_MIN_FRACTION_READ = 0.9
_SPARE_SECONDS = 0.2
# Frames are missing where a step in time is this many times the usual one, unless such steps are common.
_MIN_GAP = 2.5
_MAX_GAP_FRACTION = 0.1


Packet: TypeAlias = "av.Packet[av.VideoStream]"


class Video:
    def __init__(self, name: str, container: InputContainer, packets: Iterable[Packet]) -> None:
        self._name = name
        self._container = container
        self._packets = packets
        self._stream = container.streams.video[0]
        self.rate = as_fraction(self._stream.guessed_rate or self._stream.average_rate) or USUAL_RATE
        self._damaged_packets = 0
        self._damaged_frames = 0

    def frames(self, step: int) -> Iterator[Frame]:
        stream = self._stream
        duration = self._stated_duration()
        start = float((stream.start_time or 0) * (stream.time_base or 0))
        times = []
        total = stream.frames or round(duration * self.rate) or None
        label = self._name if "://" in self._name else Path(self._name).name
        for number, frame in enumerate(track(self._decoded(), label, total)):
            times.append(float(number / self.rate) if frame.time is None else frame.time - start)
            self._damaged_frames += frame.is_corrupt
            if number % step == 0:
                yield Frame(number, times[-1], as_shown(frame, as_fraction(stream.sample_aspect_ratio)))
        if not times:
            raise ImageError(f"{self._name} cannot be read as a video: none of its frames can be decoded")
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
        for packet in self._packets:
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._damaged_packets += 1

    def _stated_duration(self) -> float:
        if self._container.format.name == "avi":  # whose duration FFmpeg shortens to fit a file that is cut
            return float(self._stream.frames / self.rate)
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base


def as_fraction(ratio: AVRational) -> Fraction | None:
    return Fraction(ratio.num, ratio.den) if ratio else None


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
    return np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0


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
        with av.open(str(path.absolute())) as container:
            if not container.streams.video:
                raise ImageError(f"{path} has no pictures")
            video = Video(str(path), container, _packets_of(path, container))
            if (
                container.format.flags & NO_TIMESTAMPS
                and not container.streams.video[0].codec_context.framerate
            ):
                log.warning(
                    "%s states no frame rate, so its times assume %g frames a second", path, video.rate
                )
            yield video
    except av.FFmpegError as error:
        raise ImageError(f"{path} cannot be read as a video: {error.strerror}") from error


def _packets_of(path: Path, container: InputContainer) -> Iterator[Packet]:
    try:
        yield from container.demux(container.streams.video[0])
    except av.FFmpegError as error:
        log.warning("%s cannot be read to its end: %s", path, error.strerror)
        yield cast(Packet, av.Packet())  # an empty one makes the decoder give up the frames that it holds
