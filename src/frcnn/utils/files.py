"""Writing a file, or a folder of many, so that it appears whole or not at all, and nothing is lost."""

import errno
import filecmp
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError
from frcnn.utils.outputs import guard_outputs

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".frcnn-draft-"
Content = str | Path | Callable[[], bytes]
"""A text, a file to copy, or a function that gives the bytes."""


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
        draft.write_bytes(_as_bytes(text))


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


def write_folder(folder: Path, contents: Mapping[str, Content]) -> None:
    """Files that are there already must be as they would be written, so a repeat finishes or does nothing."""
    new = {name: content for name, content in contents.items() if not _holds(folder / name, content)}
    guard_outputs((folder / name for name in new), may_replace=lambda _: False)
    parent, prefix = _draft_place(folder)
    draft = parent / f"{prefix}{secrets.token_hex(8)}"
    with naming_full_disk(folder, "no part of it was left"), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        for earlier in _drafts(folder):
            # Should its command still be running, it fails for want of its draft, and leaves no part of it.
            shutil.rmtree(earlier.rename(draft))
        for subfolder in sorted({draft, *((draft / name).parent for name in new)}):
            subfolder.mkdir(parents=True, exist_ok=True)
        for name, content in new.items():
            if isinstance(content, Path):
                shutil.copyfile(content, draft / name)
            else:
                (draft / name).write_bytes(_as_bytes(content))
        try:
            _move(draft, folder)
        finally:
            _move(draft, folder)  # a folder that exists needs several moves, and Ctrl-C may come between them


def was_cut_short(folder: Path) -> bool:
    """Whether a command that wrote to this folder was killed."""
    return bool(_drafts(folder))


def check_whole(path: Path) -> None:
    """Refuse to read a folder into which a command that was killed may have moved only some of its files."""
    if path.is_dir() and (drafts := _drafts(path)):
        raise DatasetError(
            f"{path} may be incomplete, since a command that writes it has not finished; "
            f"repeat that command, or if nothing is missing, delete {drafts[0]}"
        )


def _draft_place(folder: Path) -> tuple[Path, str]:
    """A folder that exists may be a mount point or someone's working folder, so it cannot be replaced."""
    real = Path(os.path.realpath(folder))
    return real if real.is_dir() else real.parent, f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(real.name)):08x}-"


def _drafts(folder: Path) -> list[Path]:
    parent, prefix = _draft_place(folder)
    return list(parent.glob(f"{prefix}*"))


def _as_bytes(content: str | Callable[[], bytes]) -> bytes:
    # A file name that is not valid Unicode is shown escaped.
    return content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content()


def _holds(path: Path, content: Content) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113, since `Path.is_file` can raise
        return False
    if isinstance(content, Path):
        return filecmp.cmp(path, content, shallow=False)
    return path.read_bytes() == _as_bytes(content)


def _move(source: Path, target: Path) -> None:
    if not source.exists():
        return
    if not target.exists():
        shutil.move(source, target)
        return
    # Labels that lack their images are noticed, but images that lack their labels pass for backgrounds.
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name.lower().endswith("images")):
        _move(entry, target / entry.name)
    source.rmdir()
