"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager
from unittest import mock


@contextmanager
def room_for(size):
    """A write past this size fails as it does on a full disk, after it has filled what room there is."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # which would be cut short too
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
