"""Which images a detection run reads, and where its pictures go."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from frcnn.core.errors import ImageError, SettingError
from frcnn.data.files import walk
from frcnn.data.images import is_image

_VIDEO_SUFFIXES = (
    ".3gp",
    ".avi",
    ".flv",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".ts",
    ".webm",
    ".wmv",
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def find_images(sources: Iterable[Path], without: Path | None = None) -> list[Path]:
    """The named files and the images under the named folders, but for those in a subfolder `without`.

    A folder's videos are taken only if it has no images, since a phone's photos often have some among them.
    """
    images = []
    for source in sources:
        if not source.exists():
            raise ImageError(f"{source} does not exist")
        found = list(walk(source)) if source.is_dir() else [source]
        if without and source.resolve() in without.resolve().parents:
            found = [path for path in found if without.resolve() not in path.resolve().parents]
        if source.is_dir():
            found = list(filter(is_image, found)) or list(filter(is_video, found))
        if not found:
            raise ImageError(f"{source} holds no images")
        images += found
    return list(dict.fromkeys(images))


def picture_paths(images: Sequence[Path], out: Path) -> dict[Path, Path]:
    """A file under `out` for each image. Their folders are kept, so that equal names do not collide."""
    full = {image: image.parent.resolve() / image.name for image in images}
    common = os.path.commonpath([path.parent for path in full.values()])
    originals = {image.resolve() for image in images}
    pictures = {}
    for image, path in full.items():
        picture = out / path.relative_to(common)
        if picture.suffix.lower() not in (".jpg", ".jpeg", ".png", ".mp4"):
            picture = picture.with_name(f"{picture.name}.{'mp4' if is_video(image) else 'jpg'}")
        if picture.resolve() in originals:
            raise SettingError(f"a drawn picture would overwrite {picture}; choose another folder for them")
        pictures[image] = picture
    return pictures
