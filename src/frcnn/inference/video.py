"""Detecting and tracking in a video or a stream, and drawing a copy of it."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from PIL import Image

from frcnn.data.detections import Detections
from frcnn.inference.sighting import Sighting
from frcnn.tracking.between import Keyframe
from frcnn.tracking.tracker import Tracker
from frcnn.utils.errors import ImageError
from frcnn.video.drawn_copy import DrawnCopy
from frcnn.video.files import Frame, open_video
from frcnn.video.live import open_stream
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Source, Stream
from frcnn.video.writer import video_writer

_MAX_HELD_FRAMES = 32

Detect = Callable[[Sequence[Image.Image]], Iterable[Detections]]


def watch(
    source: Source, detect: Detect, batch_size: int, every: int, out: Path | None, tracker: Tracker | None
) -> Generator[Sighting, None, None]:
    """What is in each n-th frame.

    Without a tracker no ids are shown, but objects are still followed, to count them and to move their boxes.
    """
    path, stream = (None, source) if isinstance(source, Stream) else (source, None)
    guard_with_partials([out] if out else [], [path] if path else [])
    follower = tracker or Tracker(threshold=0)
    copy = None
    opening = open_stream(source) if isinstance(source, Stream) else open_video(source)
    with opening as video, ExitStack() as writing:
        is_live = bool(stream and stream.is_live)
        if is_live:
            results = _detected(video.frames(every), detect, batch_size=1, every=1)
        else:
            results = _detected(video.frames(1 if out else every), detect, batch_size, every)
        try:
            for frame, found in results:
                if out and not copy:
                    writer = writing.enter_context(video_writer(out, video.rate, frame.picture.size, is_live))
                    copy = DrawnCopy(writer.add)
                    writing.callback(copy.finish)
                if found is None:
                    assert copy, "frames are skipped here only to be drawn"
                    copy.add_skipped(frame)
                    continue
                found = replace(found, frame=frame.number, time=round(frame.time, 6))
                found = replace(found, image=path, stream=stream.name if stream else None)
                tracked = follower.update(found)
                shown = tracked if tracker else found
                if copy:
                    copy.add_keyframe(frame, Keyframe.after_update(follower, frame.number, shown))
                yield Sighting(source, shown, tracked, frame.number, frame.picture)
        except (GeneratorExit, KeyboardInterrupt, ImageError):
            if is_live:  # these are the only ends that it has, so its copy is whole
                writing.close()
            raise


def _detected(
    frames: Iterable[Frame], detect: Detect, batch_size: int, every: int
) -> Iterator[tuple[Frame, Detections | None]]:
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
