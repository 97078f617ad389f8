"""Writing many files so that they appear all together or not at all."""

import filecmp
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from frcnn.utils.errors import DatasetError
from frcnn.utils.files import DRAFT_PREFIX, naming_full_disk
from frcnn.utils.outputs import guard_outputs

Content = str | Path | Callable[[], bytes]
"""A text, a file to copy, or a function that gives the bytes."""


def write_folder(folder: Path, contents: Mapping[str, Content]) -> None:
    """Files that are there already must be as they would be written, so a repeat finishes or does nothing."""
    new = {name: content for name, content in contents.items() if not _holds(folder / name, content)}
    guard_outputs((folder / name for name in new), may_replace=lambda _: False)
    home, prefix = _draft_place(folder)
    draft = home / f"{prefix}{secrets.token_hex(8)}"
    with naming_full_disk(folder, "no part of it was left"), ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        for earlier in _drafts(folder):
            # Should its command still be running, it fails for want of its draft, and leaves no part of it.
            shutil.rmtree(earlier.rename(draft))
        for subfolder in {draft, *((draft / name).parent for name in new)}:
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
    home, prefix = _draft_place(folder)
    return list(home.glob(f"{prefix}*"))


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
