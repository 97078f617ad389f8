"""Writing files so that nothing is lost."""

import errno
import filecmp
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from frcnn.utils.console import note

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".frcnn-draft-"


def home() -> Path:
    """The folder for what is downloaded or unpacked, and for models that are put there by hand."""
    return Path(os.environ.get("FRCNN_HOME") or Path.home() / ".cache/frcnn")


def relative_path(path: Path, start: Path) -> Path:
    """The way from a folder to a path, or the whole path where there is none, as between Windows drives."""
    try:
        return Path(os.path.relpath(path, start))
    except ValueError:
        return path.absolute()


@contextmanager
def naming_full_disk(path: Path, outcome: str) -> Iterator[None]:
    """The errors of a full disk name no file by themselves."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{path} could not be written: {error.strerror}; {outcome}") from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the writing succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Each writer has a draft of its own. The suffix stays, since libraries choose the format by it.
    draft = path.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}{path.suffix}")
    try:
        with naming_full_disk(path, "any earlier version is intact"):
            yield draft
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    """Write so that even a power cut leaves either the old file or the new."""
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        # A file name that is not valid Unicode is shown escaped.
        draft.write_text(text, "utf-8", "backslashreplace", newline="\n")


def write_with_backup(path: Path, text: str) -> None:
    with replacing(path) as draft:
        write_text(draft, text)
        back_up(path, draft)


def back_up(path: Path, successor: Path) -> None:
    """Move an earlier file aside if it differs, since someone may have corrected it."""
    if path.is_file() and not filecmp.cmp(path, successor, shallow=False):
        backups = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
        backup = path.rename(next(name for name in backups if not os.path.lexists(name)))
        note(f"The earlier {path} was different, and is kept as {backup.name}.")
