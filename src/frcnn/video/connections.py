"""One connection to a camera or a stream, and whether what it gives is live or a recording."""

import errno
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import av
from av.container import InputContainer

from frcnn.utils.console import note
from frcnn.video import stream_errors
from frcnn.video.files import MAX_RATE, NO_TIMESTAMPS, Packet
from frcnn.video.stream_errors import FAILURES, StreamError, explained, is_untrusted
from frcnn.video.streams import TIMEOUT, Stream
from frcnn.video.tls import Trust
from frcnn.video.web import Body, Client, Segments

_OPTIONS = {"analyzeduration": "1000000"}
# Some formats list other addresses, which FFmpeg would open without checking their certificates.
_BODY_OPTIONS = {"protocol_whitelist": "rtp,udp"}
_HLS_OPTIONS = {
    "http_persistent": "0",  # this and the next work only with FFmpeg's own connections
    "http_multiple": "0",
    "m3u8_hold_counters": "6",  # the reloads that bring nothing new, after which the stream has stalled
}
_PLAYLIST_START = b"#EXTM3U"
# A live server begins with a burst of what it has stored, of up to this many seconds.
_MAX_BURST = 30.0
_MAX_BURST_BYTES = 1 << 28
# A stream is live if in this many seconds it gets no further ahead of the clock, give or take the jitter.
_STEADY_SECONDS = 3.0
_JITTER = 1.0
_MAX_DURATION = 7 * 24 * 3600  # a longer one stands for "unknown"


class Connection:
    """Its errors are `StreamError`s, which do not hold the address."""

    def __init__(self, stream: Stream) -> None:
        self.body: Body | None = None
        """The response, if the whole video comes in one."""
        self.segments: Segments | None = None
        self.error: StreamError | None = None
        self._held: deque[Packet] = deque()
        self._closing = ExitStack()
        try:
            self.container = self._closing.enter_context(self._open(stream))
            if not self.container.streams.video:
                raise StreamError("it has no pictures", stream_errors.REFUSAL_SECONDS)
        except FAILURES as error:
            self.close()
            raise self._cause_of(error) from None
        self.video = self.container.streams.video[0]
        self._arriving = self._demuxed()

    def close(self) -> None:
        self._closing.close()

    def packets(self) -> Iterator[Packet]:
        while self._held:
            yield self._held.popleft()
        yield from self._arriving
        if self.error:
            raise self.error

    def look_ahead(self) -> Iterator[Packet]:
        """The first packets, which `packets` will give all the same. A failure only sets `error`."""
        yield from list(self._held)
        for packet in self._arriving:
            self._held.append(packet)
            yield packet

    def _demuxed(self) -> Iterator[Packet]:
        try:
            for packet in self.container.demux(self.video):
                # What FFmpeg had read before a break is given, unless it might skip a missing segment.
                if self.segments and self.segments.is_broken:
                    raise StreamError("a segment is missing")
                if self.body and self.body.error and (packet.is_corrupt or not packet.size):
                    raise StreamError("the connection broke")
                yield packet
        except (av.FFmpegError, StreamError) as error:
            self.error = self._cause_of(error)

    def _cause_of(self, error: Exception) -> StreamError:
        """An error in fetching reaches FFmpeg only as the end of a file, so it comes first."""
        fetched = self.segments or self.body
        cause = fetched.error if fetched and fetched.error else error
        if not isinstance(cause, FAILURES):
            raise cause  # such as Ctrl-C
        if fetched and isinstance(cause, av.InvalidDataError):  # such as a login page
            return StreamError("what it sends is no video", stream_errors.REFUSAL_SECONDS)
        return explained(cause)

    def _open(self, stream: Stream) -> InputContainer:
        if isinstance(stream.address, int):
            return _open_camera(stream.address)
        trust = Trust(stream.address, stream.certificate)
        open_with = self._open_http if stream.address.startswith("http") else _open_with_ffmpeg
        try:
            return open_with(stream, trust)
        except OSError as error:
            if not (is_untrusted(error) and trust.pin()):
                raise
        return open_with(stream, trust)

    def _open_http(self, stream: Stream, trust: Trust) -> InputContainer:
        client = Client(trust.context())
        body = self._closing.enter_context(closing(Body(client, str(stream.address))))
        if body.peek(len(_PLAYLIST_START)) == _PLAYLIST_START:
            body.close()
            self.segments = Segments(client)
            return _open_input(stream.address, _HLS_OPTIONS, format="hls", io_open=self.segments.fetch)
        self.body = body
        if body.must_be_downloaded():
            note(f"Downloading {stream} first, since its server cannot send a part of a file.")
            return _open_input(self._closing.enter_context(body.download()), _BODY_OPTIONS)
        return _open_input(body, _BODY_OPTIONS)


def _open_with_ffmpeg(stream: Stream, trust: Trust) -> InputContainer:
    try:
        options = {"rtsp_flags": "prefer_tcp"} | trust.ffmpeg_options()
        return _open_input(stream.address, options, timeout=TIMEOUT)
    except av.FFmpegError as error:
        # This is all that FFmpeg says of a bad certificate. Python says what is wrong with it.
        if error.errno == errno.EIO:
            try:
                trust.handshake(trust.context()).close()
            except FAILURES as refusal:
                if is_untrusted(refusal):
                    raise refusal from None
        raise


def _open_input(source: Any, options: dict[str, str], **more: Any) -> InputContainer:
    return av.open(source, "r", options=_OPTIONS | options, **more)


def _open_camera(number: int) -> InputContainer:
    driver = "v4l2"
    device = f"/dev/video{number}"
    options = dict[str, str]()
    if sys.platform == "darwin":  # whose cameras refuse FFmpeg's default of 29.97
        driver = "avfoundation"
        device = f"{number}:none"
        options = {"framerate": "30"}
    elif sys.platform == "win32":
        cameras = [found for found in av.enumerate_input_devices("dshow") if "video" in found.media_types]
        if number >= len(cameras):
            raise StreamError(f"there are {len(cameras)}, numbered from 0")
        driver = "dshow"
        device = f"video={cameras[number].name}"
    return av.open(device, format=driver, options=options, timeout=TIMEOUT)


def states_its_end(connection: Connection) -> bool:
    if connection.body:  # whose duration may be that of a live stream's first fragment
        return connection.body.is_finite
    if connection.segments:  # FFmpeg knows only the duration of the first variant, which may be missing
        return connection.segments.is_closed
    container = connection.container
    return container.format.name == "rtsp" and (container.duration or 0) > 0


def is_recording(connection: Connection) -> bool:
    """An HTTP response of unknown length is a recording if it ends, or comes faster than it plays."""
    if states_its_end(connection):
        return True
    if not connection.body or connection.body.is_multipart:
        return False
    stated = (connection.container.duration or 0) / av.time_base
    if _MAX_BURST < stated < _MAX_DURATION:
        return True
    stated_end = stated + _JITTER if 0 < stated <= _MAX_BURST else 0
    start = time.monotonic()
    steady_since = start
    best_lead = 0.0
    played = 0.0
    size = 0
    for packet, played in _with_times(connection):
        now = time.monotonic()
        size += packet.size
        lead = played - (now - start)
        if lead > _MAX_BURST or size > _MAX_BURST_BYTES:
            return True
        if lead > best_lead + _JITTER:
            best_lead = lead
            steady_since = now
        if now - steady_since > _STEADY_SECONDS and played > stated_end:
            return False
    return not connection.error or connection.body.is_finite or played < stated_end


def _with_times(connection: Connection) -> Iterator[tuple[Packet, float]]:
    """Each packet that arrives, with the seconds that it takes to play up to it."""
    has_times = not connection.container.format.flags & NO_TIMESTAMPS
    played = 0.0
    last = None
    for packet in connection.look_ahead():
        if has_times and packet.dts is not None and last is not None:
            played += min(max(float((packet.dts - last) * packet.time_base), 0), _JITTER)  # clocks may jump
        else:
            played += 1 / MAX_RATE
        last = packet.dts
        yield packet, played
