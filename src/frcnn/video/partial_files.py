"""Videos and tables that are written bit by bit, and are worth keeping if the writing stops early."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from frcnn.utils.console import log
from frcnn.utils.errors import SettingError
from frcnn.utils.files import back_up
from frcnn.utils.outputs import guard_outputs, is_ours

_MAX_STUB_BYTES = 256  # an MP4's first boxes, which come before anything by which we would know the file


def guard_with_partials(
    outputs: Iterable[Path], inputs: Iterable[Path], may_replace: Callable[[Path], bool] = is_ours
) -> None:
    """Like `guard_outputs`, and also for the names that the outputs have until they are whole."""
    names = [name for path in outputs for name in (path, _partial_path(path))]
    guard_outputs(names, inputs, lambda path: may_replace(path) or _is_stub(path))


@contextmanager
def partial_file(path: Path, *, is_live: bool, keeps_earlier: bool) -> Iterator[Path]:
    """Yield `NAME.partial.EXT` to write to. It takes the place of `path` on success, and otherwise stays.

    What a live source left cannot be made again, so its partial files are numbered and never replaced.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_live:
        numbered = (path.with_stem(f"{path.stem}.partial-{number}") for number in count(1))
        partial = next(name for name in numbered if not os.path.lexists(name))
    else:
        partial = _partial_path(path)
        partial.unlink(missing_ok=True)
    partial.touch(exist_ok=False)
    created = partial.stat()

    def is_still_there() -> bool:
        return partial.exists() and os.path.samestat(created, partial.stat())

    try:
        yield partial
    except BaseException:
        if is_still_there() and not partial.stat().st_size:
            partial.unlink()
        elif is_still_there():
            log.warning("%s was not finished; what was written of it is in %s", path, partial)
        raise
    if not is_still_there():
        raise SettingError(f"{partial} was removed, or another command writes {path} too")
    if keeps_earlier:
        back_up(path, partial)
    partial.replace(path)


@contextmanager
def whole_or_undone(partial: Path) -> Iterator[None]:
    """If this write fails, as on a full disk, cut the file back, so that it ends in no half of a record."""
    size = partial.stat().st_size
    try:
        yield
    except OSError as error:
        os.truncate(partial, size)
        raise OSError(f"{partial} could not be written: {error.strerror}") from error


def _partial_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}.partial")


def _is_stub(path: Path) -> bool:
    """Whether it holds nothing, as when its writer was killed before it had written a header."""
    if not path.is_file() or path.stat().st_size > _MAX_STUB_BYTES:
        return False
    content = path.read_bytes()
    return not content or content[4:8] == b"ftyp"
