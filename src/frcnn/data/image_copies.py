"""Copies of a dataset's images that another tool can open."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from frcnn.config.spec import PixelRange
from frcnn.data.image_files import opened
from frcnn.data.images import inspect_image, pixel_range_of, read_image
from frcnn.utils.errors import ImageError
from frcnn.utils.folders import Content

_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "TIFF": ".tif", "HEIF": ".heic"}
_PHOTOS = ("HEIF", "AVIF")  # which are lossy already, and would be many times as large as PNG
_OFTEN_UNTURNED = ("PNG", "WEBP")  # not every program applies their EXIF orientation


class ImageCopy(NamedTuple):
    suffix: str
    content: Content


def image_copies(paths: Sequence[Path], suffixes: Collection[str] | None) -> list[ImageCopy]:
    """Each file for a tool that opens these `suffixes`. Its pixels are saved anew only if need be."""
    if suffixes is None:
        return [ImageCopy(path.suffix, path) for path in paths]
    copies = {}
    to_save = {}
    for path in paths:
        copies[path] = ImageCopy(path.suffix, path)
        with suppress(ImageError):  # which has been reported
            with opened(path, path) as image:
                kind = image.format or ""
            true_suffix = _SUFFIXES.get(kind, f".{kind.lower()}")
            if true_suffix not in suffixes or (kind in _OFTEN_UNTURNED and inspect_image(path)[1] != 1):
                to_save[path] = "JPEG" if kind in _PHOTOS else "PNG"
            elif path.suffix.lower() not in suffixes:
                copies[path] = ImageCopy(true_suffix, path)
    pixel_range = pixel_range_of(list(to_save))
    for path, kind in to_save.items():
        copies[path] = ImageCopy(_SUFFIXES.get(kind, ".png"), partial(_saved, path, kind, pixel_range))
    return [copies[path] for path in paths]


def _saved(path: Path, kind: str, pixel_range: PixelRange | None) -> bytes:
    """The upright 8-bit picture that the labels belong to."""
    content = BytesIO()
    read_image(path, pixel_range=pixel_range).save(content, kind, quality=95, exif=b"")
    return content.getvalue()
