"""Ending a detection run in good order."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.core.console import note
from frcnn.inference.streams import Source, Stream

_HANG_UP = getattr(signal, "SIGHUP", None)  # which Windows lacks


@contextmanager
def stopping_on_signals(source: Source) -> Iterator[None]:
    """Ctrl-C is how a live stream ends, so the frame and the files are finished, unless it comes twice.

    Any other source is left unfinished, and its files keep their partial names. SIGTERM acts as Ctrl-C does.
    """
    terminals = list(filter(os.isatty, (1, 2)))
    status = 128 + signal.SIGINT

    def stop(number: int, _: object) -> None:
        nonlocal status
        if number == _HANG_UP:
            for descriptor in terminals:  # or the next line that is printed would be an error
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        # A terminal that is closed may send its signal twice.
        if isinstance(source, Stream) and source.is_live and (not source.is_stopped or number == _HANG_UP):
            source.is_stopped = True
        else:
            status = 128 + number
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(_HANG_UP)
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    except KeyboardInterrupt:
        note("Stopped before the end, so the results are not complete.")
        raise SystemExit(status) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
