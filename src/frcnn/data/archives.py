"""A dataset that is still the `.zip` file that was downloaded."""

import hashlib
import lzma
import shutil
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile, ZipInfo

from frcnn.data.dataset import canonical_split
from frcnn.data.files import SPLITS
from frcnn.utils.console import note
from frcnn.utils.errors import DatasetError
from frcnn.utils.files import home

_MAX_FILES = 1_000_000
_MAX_BYTES = 100 * 10**9
# Photos hardly shrink, and labels to a twentieth. An archive that grows far more is built to fill a disk.
_MAX_GROWTH = 100
_HARMLESS_BYTES = 100 * 10**6
_UTF8_NAME = 0x800  # a bit of a member's flags
_ENCRYPTED = 0x1
_DAMAGE = (BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, ValueError, OSError)


def unpacked(path: Path) -> Path:
    """The folder that holds an archive's dataset. The same content is unpacked only once."""
    try:
        with ZipFile(path) as archive:
            members = _members(path, archive)
            listing = ascii([(str(name), member.CRC, member.file_size) for name, member in members.items()])
            folder = home().absolute() / "archives" / hashlib.sha256(listing.encode()).hexdigest()[:20]
            if not folder.is_dir():
                _unpack(path, archive, members, folder)
                note(f"{path} was unpacked into {folder}.")
    except _DAMAGE as error:
        raise DatasetError(f"{path} cannot be unpacked: {error}") from error
    # A folder that wraps everything has the project's name, which must not pass for a split's.
    tops = {name.parts[0] if len(name.parts) > 1 else "" for name in members}
    wrapper = tops.pop() if len(tops) == 1 else ""
    return folder if canonical_split(wrapper) in SPLITS else folder / wrapper


def _members(path: Path, archive: ZipFile) -> dict[PurePosixPath, ZipInfo]:
    """The files to unpack, by where they go, once they are known to be within the limits."""
    if len(archive.infolist()) > _MAX_FILES:
        raise DatasetError(f"{path} holds more than the limit of {_MAX_FILES:,} files; unpack it yourself")
    members = {}
    for member in archive.infolist():
        text = _name(member)
        name = PurePosixPath(text)
        if name.is_absolute() or ".." in name.parts or text[1:2] == ":":
            raise DatasetError(
                f"{path} holds {text!r}, which would land outside its folder; nothing was unpacked"
            )
        if member.flag_bits & _ENCRYPTED:
            raise DatasetError(f"{path} needs a password; unpack it yourself")
        if text.endswith("/") or any(part.startswith((".", "__MACOSX")) for part in name.parts):
            continue
        if name in members:
            raise DatasetError(f"{path} holds {text!r} twice; unpack it yourself")
        members[name] = member
    size = sum(member.file_size for member in members.values())
    limit = min(_MAX_BYTES, max(_HARMLESS_BYTES, _MAX_GROWTH * path.stat().st_size))
    if size > limit:
        raise DatasetError(
            f"{path} would unpack to {size // 10**6:,} MB, and the limit for an archive of its size is "
            f"{limit // 10**6:,} MB; if you trust it, unpack it yourself"
        )
    return members


def _name(member: ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _unpack(path: Path, archive: ZipFile, members: dict[PurePosixPath, ZipInfo], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if sum(member.file_size for member in members.values()) > shutil.disk_usage(folder.parent).free:
        raise DatasetError(f"{folder.parent} has no room to unpack {path}; set FRCNN_HOME to another folder")
    # The folder appears whole or not at all, however many processes unpack at once.
    with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, member in members.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            # No member yields more than its stated size, and a link becomes a plain file.
            with archive.open(member) as source, (draft / name).open("xb") as target:
                shutil.copyfileobj(source, target)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
