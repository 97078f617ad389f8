"""Reading a camera or a stream as it happens."""

import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

import av

from frcnn.utils.console import log, note
from frcnn.utils.errors import FrcnnError, ImageError
from frcnn.video.connections import Connection, is_recording, states_its_end
from frcnn.video.files import MAX_RATE, USUAL_RATE, Packet, Video, as_fraction, as_shown
from frcnn.video.stream_errors import StreamError
from frcnn.video.streams import Frame, Stream

_FIRST_PAUSE = 0.25
_MAX_PAUSE = 2.0
_POLL = 0.05  # how soon a stop is noticed, in seconds
_OPENING_PACKETS = 100
_REMEMBERED_PACKETS = 10_000


class _DecodedFrame(NamedTuple):
    number: int
    time: float
    frame: av.VideoFrame
    pixel_aspect: Fraction | None


class LiveVideo:
    """A thread decodes every frame as it comes and keeps only the newest, so that no backlog can form."""

    def __init__(self, stream: Stream, connection: Connection) -> None:
        rate = as_fraction(connection.video.guessed_rate)
        self.rate = rate if rate and 1 <= rate <= MAX_RATE else USUAL_RATE
        self._stream = stream
        self._newest: _DecodedFrame | None = None
        self._start = 0.0
        self._received = 0
        self._used = 0
        self._is_broken = False
        self._has_ended = False  # as a recording would
        self._opening: list[int] = []
        self._recent: deque[int] = deque(maxlen=_REMEMBERED_PACKETS)
        self._error: Exception | None = None
        self._arrived = threading.Event()
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read, args=[connection], daemon=True)
        self._reader.start()

    def frames(self, step: int) -> Iterator[Frame]:
        """The newest frame whenever one is asked for, at least `step` after the last."""
        wanted = 0
        while not self._stream.is_stopped:
            self._arrived.clear()
            if self._error:
                raise self._error
            if (newest := self._newest) and newest.number >= wanted:
                wanted = newest.number + step
                self._used += 1
                yield Frame(newest.number, newest.time, as_shown(newest.frame, newest.pixel_aspect))
            else:
                self._arrived.wait(_POLL)

    def close(self) -> None:
        self._closed.set()
        self._reader.join(1)  # on a silent connection it ends by itself, at the timeout
        if self._used < self._received:
            note(f"Looked at {self._used} of {self._received} frames of {self._stream}, to stay current.")

    def _read(self, first: Connection) -> None:
        try:
            self._read_until_closed(first)
        except Exception as error:  # which would otherwise leave `frames` waiting for ever
            self._error = error

    def _read_until_closed(self, first: Connection) -> None:
        fault = self._read_connection(first)
        fault_since = time.monotonic()
        pause = _FIRST_PAUSE
        while not self._closed.is_set():
            if not self._is_broken:
                log.warning("lost %s (%s); reconnecting", self._stream, fault)
                self._is_broken = True
                pause = _FIRST_PAUSE
            if time.monotonic() - fault_since > fault.patience:
                raise ImageError(f"gave up on {self._stream}, which keeps refusing: {fault}")
            if self._closed.wait(pause):
                return
            pause = min(2 * pause, _MAX_PAUSE)
            earlier_fault = fault
            fault = self._read_connection(None)
            if not self._is_broken or fault.patience != earlier_fault.patience:
                fault_since = time.monotonic()

    def _read_connection(self, opened: Connection | None) -> StreamError:
        """Returns why it ended."""
        try:
            with closing(opened or Connection(self._stream)) as connection:
                if self._has_ended and self._starts_over(connection):
                    raise FrcnnError(
                        f"{self._stream} is a recording that came no faster than it plays, so it was taken "
                        "for a live stream and frames were dropped; download it, and name the file"
                    )
                self._has_ended = False
                # A playlist that has been closed meanwhile would play again from its start.
                if not (self._is_broken and states_its_end(connection)):
                    self._receive(connection)
                    self._has_ended = bool(connection.body and not connection.body.is_multipart)
        except StreamError as error:
            return error
        return StreamError("it ended")

    def _starts_over(self, connection: Connection) -> bool:
        pairs = zip(self._opening, connection.look_ahead(), strict=False)
        matches = takewhile(lambda pair: pair[0] == _fingerprint(pair[1]), pairs)
        return len(list(matches)) == len(self._opening)

    def _receive(self, connection: Connection) -> None:
        video = connection.video
        if connection.body:
            connection.body.is_live = True
        # Segments come seconds at a time, and all but the last frame of each would be dropped.
        pause = float(1 / self.rate) if connection.segments else 0
        due = time.monotonic()
        for packet in connection.packets():
            frames = []
            with suppress(av.FFmpegError):  # a stream that is joined midway begins with broken frames
                frames = video.decode(packet)
            if self._is_repeat(packet):
                continue
            for frame in frames:
                self._keep(frame, as_fraction(video.sample_aspect_ratio))
            due += pause
            if self._closed.wait(max(due - time.monotonic(), 0)):
                return

    def _is_repeat(self, packet: Packet) -> bool:
        """After a break, a server may send again what it has sent, whose objects must not count twice."""
        if not packet.size:  # which makes the decoder give up the frames that it holds
            return self._is_broken
        fingerprint = _fingerprint(packet)
        if self._is_broken and fingerprint in self._recent:
            return True
        self._recent.append(fingerprint)
        if len(self._opening) < _OPENING_PACKETS:
            self._opening.append(fingerprint)
        return False

    def _keep(self, frame: av.VideoFrame, pixel_aspect: Fraction | None) -> None:
        now = time.monotonic()
        last = self._newest
        if last is None:
            self._start = now
        number = last.number + 1 if last else 0
        seconds = now - self._start
        if self._is_broken:
            gap = seconds - last.time if last else 0
            log.warning("reconnected to %s after %.1f seconds", self._stream, gap)
            number += int(gap * self.rate)  # by which a tracker knows how far objects have moved
        self._newest = _DecodedFrame(number, seconds, frame, pixel_aspect)
        self._is_broken = False
        self._received += 1
        self._arrived.set()


@contextmanager
def open_stream(stream: Stream) -> Iterator[Video | LiveVideo]:
    """An address may also be that of a recording, which is read whole like a file."""
    try:
        connection = Connection(stream)
    except StreamError as error:
        raise ImageError(f"{stream} cannot be opened: {error}") from None
    stream.is_live = isinstance(stream.address, int) or not is_recording(connection)
    if stream.is_live:
        with closing(LiveVideo(stream, connection)) as video:
            yield video
    else:
        with closing(connection):
            yield Video(stream.name, connection.container, _all_packets(stream, connection))


def _all_packets(stream: Stream, connection: Connection) -> Iterator[Packet]:
    """Every packet of a recording, or else an error that ends the command and leaves its files partial."""
    try:
        yield from connection.packets()
    except StreamError as error:
        raise FrcnnError(f"{stream} cannot be read to its end: {error}") from None


def _fingerprint(packet: Packet) -> int:
    return hash((packet.pts, zlib.crc32(packet))) if packet.size else 0
