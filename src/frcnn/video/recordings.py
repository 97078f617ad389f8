"""A recording at an address: telling it from a live stream, and reading all of it."""

import time
from collections.abc import Iterator

import av

from frcnn.utils.errors import FrcnnError
from frcnn.video.connections import Connection
from frcnn.video.files import MAX_RATE, Packet
from frcnn.video.stream_errors import StreamError
from frcnn.video.streams import Stream

# A live server begins with a burst of what it has stored, of up to this many seconds.
_MAX_BURST = 30.0
_MAX_BURST_BYTES = 1 << 28
# A stream is live if in this many seconds it gets no further ahead of the clock, give or take the jitter.
_STEADY_SECONDS = 3.0
_JITTER = 1.0
_MAX_DURATION = 7 * 24 * 3600  # a longer one stands for "unknown"
_NO_TIMESTAMPS = 0x80  # FFmpeg's flag for a format whose times it makes up


def states_its_end(connection: Connection) -> bool:
    if connection.body:  # whose duration may be that of a live stream's first fragment
        return connection.body.is_finite
    container = connection.container
    return container.format.name in ("hls", "rtsp") and (container.duration or 0) > 0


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
    start = steady_since = time.monotonic()
    best_lead = played = 0.0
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
    has_times = not connection.container.format.flags & _NO_TIMESTAMPS
    played = 0.0
    last = None
    for packet in connection.look_ahead():
        if has_times and packet.dts is not None and last is not None:
            played += min(max(float((packet.dts - last) * packet.time_base), 0), _JITTER)  # clocks may jump
        else:
            played += 1 / MAX_RATE
        last = packet.dts
        yield packet, played


def all_packets(stream: Stream, connection: Connection) -> Iterator[Packet]:
    """Every packet of a recording, or else an error that ends the command and leaves its files partial."""
    try:
        yield from connection.packets()
    except StreamError as error:
        raise FrcnnError(f"{stream} cannot be read to its end: {error}") from None
