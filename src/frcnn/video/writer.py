"""Writing an MP4 that plays at every moment, so that a kill or a full disk costs only its last seconds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from frcnn.utils.outputs import SIGNATURE
from frcnn.video.partial_files import partial_file, whole_or_undone

_TICK = Fraction(1, 90_000)  # the usual unit of time, in which the usual frame rates are exact
_BT709 = 1  # FFmpeg's number for that standard's matrix, primaries and transfer function alike
_MP4_OPTIONS = {
    # It is written in fragments, and becomes an ordinary MP4 as it is closed.
    # Without `delay_moov`, its first frame would not be at time 0.
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",  # microseconds
    "flush_packets": "1",
}
_H264_OPTIONS = {"crf": "20", "preset": "veryfast"}
_LIVE_OPTIONS = {"tune": "zerolatency"}  # the encoder then holds back no frames, which a kill would lose


class VideoWriter:
    def __init__(self, path: Path, rate: Fraction, size: tuple[int, int], is_live: bool) -> None:
        self._path = path
        self._last_tick = -1
        self._container = av.open(str(path.absolute()), "w", "mp4", container_options=_MP4_OPTIONS)
        self._container.metadata["comment"] = SIGNATURE
        options = _H264_OPTIONS | _LIVE_OPTIONS if is_live else _H264_OPTIONS
        self._stream = self._container.add_stream("h264", rate, options=dict(options))
        codec = self._stream.codec_context
        # Players need 4:2:0 colour, which needs even sides.
        codec.pix_fmt = "yuv420p"
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.time_base = _TICK
        codec.color_range = ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        self._container.start_encoding()

    def add(self, picture: Image.Image, time: float) -> None:
        """Add an upright picture at a time in seconds."""
        frame = av.VideoFrame.from_image(picture).reformat(
            self._stream.codec_context.width,
            self._stream.codec_context.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts = self._last_tick = max(round(time / _TICK), self._last_tick + 1)
        frame.time_base = _TICK
        self._encode(frame)

    def close(self) -> None:
        try:
            self._encode(None)
        finally:
            with whole_or_undone(self._path):
                self._container.close()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        with whole_or_undone(self._path):
            # In one call, Ctrl-C cannot come between the two and lose a packet that later ones build on.
            list(map(self._container.mux, map(self._stream.encode, [frame])))


@contextmanager
def video_writer(path: Path, rate: Fraction, size: tuple[int, int], is_live: bool) -> Iterator[VideoWriter]:
    """An earlier recording of a live source cannot be made again, so it is kept."""
    with partial_file(path, is_live=is_live, keeps_earlier=is_live) as partial:
        writer = VideoWriter(partial, rate, size, is_live)
        try:
            yield writer
        except BaseException:
            with suppress(OSError, av.FFmpegError):  # the first error is the one to report
                writer.close()
            raise
        writer.close()
