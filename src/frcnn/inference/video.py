"""Videos, read and written a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from frcnn.core.console import track
from frcnn.core.detections import Detections
from frcnn.core.errors import ImageError, SettingError
from frcnn.core.files import replacing
from frcnn.report.drawing import draw

_USUAL_RATE = Fraction(25)
_TICK = Fraction(1, 90_000)  # the usual unit of time, in which the usual frame rates are exact


def watch(
    path: Path, detect: Callable[[Image.Image], Detections], every: int, out: Path | None
) -> Iterator[Detections]:
    """Each n-th frame's detections. In the drawn copy, a frame between them shows the last boxes."""
    if out and out.resolve() == path.resolve():
        raise SettingError(f"the drawn video would overwrite {path}; choose another place for it")
    with _reading(path), av.open(str(path.absolute())) as container, ExitStack() as stack:
        if not container.streams.video:
            raise ImageError(f"{path} has no pictures")
        stream, writer = container.streams.video[0], None
        rate = stream.guessed_rate or stream.average_rate or _USUAL_RATE
        start = float((stream.start_time or 0) * (stream.time_base or 0))
        total = stream.frames or round((container.duration or 0) / av.time_base * rate) or None
        for number, frame in enumerate(track(container.decode(stream), path.name, total)):
            if number % every and not out:
                continue
            picture = frame.to_image().rotate(frame.rotation, expand=True)
            time = float(number / rate) if frame.pts is None else frame.time - start
            if not number % every:
                found = replace(detect(picture), image=path, frame=number, time=round(time, 6))
                yield found
            if out:
                writer = writer or stack.enter_context(_writing(out, rate, picture.size))
                writer(draw(picture, found), time)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ImageError(f"{path} cannot be read as a video: {error.strerror}") from error


@contextmanager
def _writing(
    path: Path, rate: Fraction, size: tuple[int, int]
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that adds an upright picture at a time in seconds."""
    # Through Python's own file, a full disk is an OSError and is not blamed on the video that is being read.
    with replacing(path) as draft, draft.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", rate, options={"crf": "20", "preset": "veryfast"})
        # Players need 4:2:0 colour, which needs even sides.
        stream.pix_fmt, stream.width, stream.height = "yuv420p", *(side + side % 2 for side in size)
        stream.codec_context.time_base, last = _TICK, -1

        def add(picture: Image.Image, time: float) -> None:
            nonlocal last
            frame = av.VideoFrame.from_image(picture)
            frame.pts = last = max(round(time / _TICK), last + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode(None))
