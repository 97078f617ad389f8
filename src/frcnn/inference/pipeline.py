"""The way from a source, through the detector and a tracker, to the sinks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from frcnn.config.spec import PixelRange
from frcnn.data.detections import Detections
from frcnn.data.images import read_pages
from frcnn.utils.errors import needing_extra
from frcnn.video.streams import Frame, Source, Stream, is_live
from frcnn.video.tracking.tracker import TrackedDetections, Tracker

_MAX_HELD_FRAMES = 32

Detect = Callable[[Sequence[Image.Image]], Iterable[Detections]]


class FrameResult(NamedTuple):
    """What was found in one photo, page or frame."""

    source: Source
    """The photo, the TIFF, the video, or the folder whose photos are tracked."""
    found: Detections
    """As it is reported, which is with ids only if they were asked for."""
    tracked: TrackedDetections | None = None
    number: int | None = None
    """Its place in the source, from 0."""
    frame: Frame | None = None
    """A video's frame or a TIFF's page, which cannot be read again as a photo can."""


class SourceResults(NamedTuple):
    """A source that has been opened."""

    source: Source
    results: Iterable[FrameResult | Frame]
    """Lazy. A bare `Frame` is one that the detector skipped."""
    rate: Fraction | None = None
    """Of a video, the frames in a second and the tracker that follows them."""
    tracker: Tracker | None = None


class Sink:
    """One output. A subclass overrides what it needs, and its constructor refuses what cannot be written.

    An error or a signal that ends a run or a source early passes through its context.
    """

    def during_run(self) -> AbstractContextManager[object]:
        return nullcontext()

    def during_source(self, opened: SourceResults) -> AbstractContextManager[object]:
        return nullcontext()

    def write(self, result: FrameResult) -> None:
        raise NotImplementedError

    def write_skipped(self, frame: Frame) -> None:
        pass


def run_pipeline(
    opening: AbstractContextManager[SourceResults], sinks: Sequence[Sink]
) -> Generator[Detections]:
    """Open a source, and hand each of its results to every sink before yielding it."""
    with opening as opened, ExitStack() as stack:
        for sink in reversed(sinks):  # so that they end in their order
            stack.enter_context(sink.during_source(opened))
        for result in opened.results:
            if isinstance(result, Frame):
                for sink in sinks:
                    sink.write_skipped(result)
                continue
            for sink in sinks:
                sink.write(result)
            yield result.found


def detect_in_pages(
    path: Path, detect: Detect, every: int, tracker: Tracker | None, pixel_range: PixelRange | None
) -> AbstractContextManager[SourceResults]:
    """Each n-th page of a TIFF. A page has a number, as a frame has, but no time."""

    def results() -> Iterator[FrameResult]:
        for number, picture in islice(enumerate(read_pages(path, pixel_range)), 0, None, every):
            (found,) = detect([picture])
            found = replace(found, image=path, frame=number)
            tracked = tracker.update(found, image=picture) if tracker else None
            shown = found if tracked is None else tracked
            yield FrameResult(path, shown, tracked, number, Frame(number, 0, picture))

    return nullcontext(SourceResults(path, results()))


@contextmanager
def detect_in_video(
    source: Source, detect: Detect, every: int, tracker: Tracker | None, batch_size: int, gives_skipped: bool
) -> Iterator[SourceResults]:
    """Each n-th frame of a video, a stream or a camera.

    Without a tracker no ids are shown, but objects are still followed, to count them and to move their boxes.
    """
    with needing_extra("video"):
        from frcnn.video.files import open_video
        from frcnn.video.live import open_stream

    follower = tracker or Tracker(threshold=0)

    def result_of(frame: Frame, found: Detections) -> FrameResult:
        found = replace(found, frame=frame.number, time=round(frame.time, 6))
        if isinstance(source, Stream):
            found = replace(found, stream=source.name)
        else:
            found = replace(found, image=source)
        tracked = follower.update(found, image=frame.picture)
        return FrameResult(source, tracked if tracker else found, tracked, frame.number, frame)

    with open_stream(source) if isinstance(source, Stream) else open_video(source) as video:
        if is_live(source):  # whose newest frame waits for no batch, and may have any number
            detected = _detected(video.frames(every), detect, batch_size=1, every=1)
        else:
            detected = _detected(video.frames(1 if gives_skipped else every), detect, batch_size, every)
        with closing(detected):  # which takes its progress bar down
            results = (frame if found is None else result_of(frame, found) for frame, found in detected)
            yield SourceResults(source, results, video.rate, follower)


def _detected(
    frames: Iterable[Frame], detect: Detect, batch_size: int, every: int
) -> Generator[tuple[Frame, Detections | None]]:
    """Each frame with its detections, or with None if it is skipped."""
    for batch in _batches(frames, batch_size, every):
        results = iter(detect([frame.picture for frame in batch if frame.number % every == 0]))
        for frame in batch:
            yield frame, None if frame.number % every else next(results)


def _batches(frames: Iterable[Frame], batch_size: int, every: int) -> Iterator[list[Frame]]:
    """Runs of frames, each with up to `batch_size` that are detected in and those that lie between."""
    held = []
    wanted = 0
    for frame in frames:
        held.append(frame)
        wanted += frame.number % every == 0
        if wanted in (0, batch_size) or len(held) == _MAX_HELD_FRAMES:
            yield held
            held = []
            wanted = 0
    if held:
        yield held
