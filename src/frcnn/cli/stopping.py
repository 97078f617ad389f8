"""Ending a command in good order."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from frcnn.utils.console import note
from frcnn.video.streams import Source, Stream

_HANG_UP = getattr(signal, "SIGHUP", None)  # which Windows lacks


def unwinding_on_signals() -> AbstractContextManager[None]:
    """SIGTERM and a closed terminal unwind a command as Ctrl-C does, which removes its drafts."""
    return _handling(_exit, signal.SIGTERM)


@contextmanager
def stopping_on_signals(source: Source) -> Iterator[None]:
    """A signal is how a live stream ends, so the frame and the files are finished, unless Ctrl-C comes twice.

    Any other source is left unfinished, and its files keep their partial names.
    """

    def stop(number: int) -> None:
        assert isinstance(source, Stream)
        if not source.is_live or (source.is_stopped and number == signal.SIGINT):
            _exit(number)
        source.is_stopped = True

    try:
        with _handling(stop, signal.SIGINT, signal.SIGTERM) if isinstance(source, Stream) else nullcontext():
            yield
    except (KeyboardInterrupt, SystemExit):
        note("Stopped before the end, so the results are not complete.")
        raise


def _exit(number: int) -> None:
    # A closed terminal and `timeout` may send their signal twice, and the second must not stop the unwinding.
    if number == signal.SIGINT or not isinstance(sys.exception(), SystemExit):
        sys.exit(128 + number)


@contextmanager
def _handling(action: Callable[[int], None], *numbers: int) -> Iterator[None]:
    """Act on these signals, and on a closed terminal."""
    terminals = list(filter(os.isatty, (1, 2)))

    def handle(number: int, _: object) -> None:
        if number == _HANG_UP:
            for descriptor in terminals:  # or the next line that is printed would be an error
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        action(number)

    if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # as it is under nohup
        numbers += (_HANG_UP,)
    former = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
