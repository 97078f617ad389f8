"""The one guard that every command passes its outputs through, before it starts its work."""

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from frcnn.utils.errors import SettingError

SIGNATURE = "Written by frcnn"
"""Stands in the metadata of our pictures, plots, pages and videos, by which a later command knows them."""

# Labels in JSON and CSV have no room for it, and older ONNX files lack it, so they are known by their form.
# One search for all of them would take many times as long.
_OUR_METADATA = re.compile(SIGNATURE.encode()), re.compile(rb'frcnn\x12.{1,4}\{"format_version"', re.DOTALL)
_OUR_STARTS = re.compile(
    rb'\{"info":\{\},"licenses":\[\],"categories"'
    + rb"|filename,width,height,class,xmin,ymin,xmax,ymax,crowd,difficult,split"
    + rb"(,score)?(,class_id)?(,attributes)?\n"
    + rb"|filename,width,height,class,xmin,ymin,xmax,ymax,score,frame,time,id"
    + rb"(,area,zone,image,x1,y1,x2,y2(,[^\n]*)?)?\n"
    + rb"|frame,time,id,class,place,event\n"
)
_METADATA_BYTES = 1 << 16  # at either end of a file
_MAX_NAME = 255


def is_ours(path: Path) -> bool:
    """Whether frcnn wrote this file."""
    if not os.path.isfile(path):  # noqa: PTH113, since `Path.is_file` can raise
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_METADATA_BYTES)
            file.seek(max(file.seek(0, os.SEEK_END) - _METADATA_BYTES, 0))
            ends = start + file.read()
            return bool(_OUR_STARTS.match(start)) or any(mark.search(ends) for mark in _OUR_METADATA)
    except OSError:
        return False


def guard_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path] = (), may_replace: Callable[[Path], bool] = is_ours
) -> None:
    """Refuse to replace an input or a file that is not ours, and a folder that cannot be written to."""
    outputs = list(outputs)
    if twice := [path for path, count in Counter(outputs).items() if count > 1]:
        raise SettingError(f"two outputs would both be written to {twice[0]}; rename one of their inputs")
    if too_long := [path for path in outputs if max(map(_name_length, path.parts), default=0) > _MAX_NAME]:
        raise SettingError(f"{too_long[0]} has a name that is too long for a file; choose a shorter one")
    for folder in dict.fromkeys(path.parent for path in outputs):
        check_writable(folder)
    if not (existing := [path for path in outputs if os.path.lexists(path)]):
        return
    # Files are compared as the system knows them, which sees through links and letter case.
    input_ids = {_file_id(path) for path in inputs} - {None}
    for path in existing:
        if _file_id(path) in input_ids:
            raise SettingError(f"{path} is an input, and will not be overwritten; choose another place")
        if path.is_dir():
            raise SettingError(f"{path} is a folder, where a file would be written; choose another name")
        if not may_replace(path):
            raise SettingError(
                f"{path} exists already and will not be overwritten; move it, or choose another place"
            )


def model_file_named(out: str | os.PathLike[str], suffix: str) -> Path:
    path = Path(out)
    if path.suffix.lower() != suffix:
        raise SettingError(f"the model's name must be that of a file that ends in {suffix}, unlike {path}")
    return path


def check_writable(folder: Path) -> None:
    """The folder need not exist yet, and is not made."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise SettingError(f"{nearest} is a file, where a folder is needed; choose another place")
    # Until `new` is made, `new/../photos` seems empty, and no check can see the files that it would replace.
    if os.pardir in folder.absolute().relative_to(nearest).parts:
        raise SettingError(
            f"{folder} leads through a folder that does not exist; name it as {os.path.realpath(folder)}"
        )
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SettingError(
            f"nothing can be written in {folder} ({error.strerror}); choose another place"
        ) from error


def _name_length(name: str) -> int:
    """Linux counts a name's bytes, and Windows and macOS its characters."""
    return len(os.fsencode(name) if sys.platform == "linux" else name)


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
