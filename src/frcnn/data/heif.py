"""HEIC, in which iPhones take photos, and which Pillow reads only with a plugin."""

from typing import IO

from PIL import ImageFile

from frcnn.utils.errors import ImageError, needing_extra

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def is_heif(start: bytes) -> bool:
    """By a file's first bytes, since a phone's photo often keeps that content under the name of a JPEG."""
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS


def open_heif(file: IO[bytes], name: object) -> ImageFile.ImageFile:
    """The plugin turns the pixels upright itself, and resets the EXIF orientation."""
    with needing_extra(f"{name} is a HEIC image, and reading it", ImageError):
        from pillow_heif import HeifImageFile
    file.seek(0)
    return HeifImageFile(file)
