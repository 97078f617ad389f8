"""The warnings that a page repeats, since it is read long after the terminal was closed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.utils.console import log


@contextmanager
def recorded_warnings(messages: list[str]) -> Iterator[None]:
    """Add each new warning to `messages`, even where the program has silenced frcnn's logger."""
    own_level = log.level
    shown_from = log.getEffectiveLevel()

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in messages:
            messages.append(record.getMessage())
        return record.levelno >= shown_from

    log.addFilter(keep)  # a handler would silence Python's handler of last resort
    log.setLevel(min(shown_from, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(own_level)
        log.removeFilter(keep)
