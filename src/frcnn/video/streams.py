"""Cameras and network streams as a user names them, and the frames that any source gives."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from frcnn.utils.errors import SettingError
from frcnn.utils.files import PathLike

TIMEOUT = 10.0
"""The seconds of silence after which a connection is taken to be broken."""

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_SECURE_SCHEMES = ("rtsps", "rtmps", "https")
# `Path` turns the two slashes into one, and a single letter is a Windows drive.
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+):[/\\]+(.*)", re.IGNORECASE | re.DOTALL)
_SCHEME = re.compile(rf"\A(?:{'|'.join(_SCHEMES)})(?::|//)", re.IGNORECASE)
# A mistyped address has a scheme that lacks its slashes or its colon, or a login, or a host and a port.
_MISTYPED = re.compile(rf"{_SCHEME.pattern}|.*..:.*@|[\w.-]{{2,}}:\d+/", re.IGNORECASE | re.DOTALL)
_CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,4})")
_HOST = re.compile(r"(?:[\w.-]*|\[[0-9a-f:.]+\])(?::\d+)?(?=[/\\?#]|\Z)", re.IGNORECASE)


@dataclass(eq=False)
class Stream:
    """It prints without its secrets, and only `address` has them."""

    name: str
    address: str | int = field(repr=False)
    """Or a camera's number."""
    certificate: Path | None = None
    """A file with the server's own certificate or its authority's, to trust in place of the system's."""
    is_live: bool = False
    """Known once it is open, since an address may also be that of a recording."""
    is_stopped: bool = False
    """Setting this ends a live stream as if it had run out."""

    def __str__(self) -> str:
        return self.name

    @property
    def stem(self) -> str:
        """What the files that are made of it are called."""
        return f"camera-{self.address}" if isinstance(self.address, int) else "stream"


Source = Path | Stream


class Frame(NamedTuple):
    number: int
    time: float
    """Seconds from the start. The pages of a TIFF are all at 0."""
    picture: Image.Image
    """As a player shows it: upright, and with square pixels."""


def is_live(source: Source) -> bool:
    return isinstance(source, Stream) and source.is_live


def as_source(given: PathLike | int, certificate: PathLike | None = None) -> Source:
    """A file of that name wins over a camera."""
    source = _parsed(given)
    if certificate is not None:
        if not (isinstance(source, Stream) and str(source.address).startswith(_SECURE_SCHEMES)):
            raise SettingError(f"a certificate is only for {', '.join(_SECURE_SCHEMES)}, unlike {source}")
        source.certificate = Path(certificate)
    return source


def _parsed(given: PathLike | int) -> Source:
    if isinstance(given, bool) or not isinstance(given, int | str | os.PathLike):
        raise SettingError(
            f"a video is a path, a stream's address or a camera's number, not {type(given).__name__}; "
            "for frames in memory, use detect and a Tracker"
        )
    text = str(given) if isinstance(given, int) else os.fspath(given)
    # Unlike `Path`'s methods, these do not raise for a name that is too long, which would show its secrets.
    if not isinstance(given, int) and (os.path.isfile(text) or os.path.isdir(text)):  # noqa: PTH112, PTH113
        return Path(text)
    if camera := _CAMERA.fullmatch(text):
        return Stream(f"camera {int(camera[1])}", int(camera[1]))
    if not (address := _ADDRESS.fullmatch(text.strip())):
        if _MISTYPED.match(text):
            raise SettingError(
                f"{_without_secrets(_SCHEME.sub('', text))} is no file, and no address such as rtsp://host/path"
            )
        return Path(text)
    scheme = address[1].lower()
    rest = address[2]
    name = f"{scheme}://{_without_secrets(rest)}"
    if scheme not in _SCHEMES:
        raise SettingError(f"{name} is no file, and a stream's address begins with {', '.join(_SCHEMES)}")
    return Stream(name, f"{scheme}://{rest}")


def _without_secrets(address: str) -> str:
    """Only the host and the port. Nothing tells a stream key or a token from the rest of a path."""
    login, at, place = address.rpartition("@")
    host = _HOST.match(place)
    if not host or re.search(r"[/\\?#]", login):  # then the @ may lie in the path, and so may what follows it
        return "***"
    return ("***@" if at else "") + host[0] + ("/***" if place[host.end() :].strip("/") else "")
