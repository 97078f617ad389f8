"""Which images a detection run reads, and where its pictures go."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from frcnn.core.errors import ImageError, SettingError
from frcnn.data.files import walk
from frcnn.data.images import is_image


def find_images(sources: Iterable[Path], without: Path | None = None) -> list[Path]:
    """The named files and the images under the named folders, but for those in a subfolder `without`."""
    images = []
    for source in sources:
        if not source.exists():
            raise ImageError(f"{source} does not exist")
        found = [path for path in walk(source) if is_image(path)] if source.is_dir() else [source]
        if without and source.resolve() in without.resolve().parents:
            found = [path for path in found if without.resolve() not in path.resolve().parents]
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
        if picture.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            picture = picture.with_name(f"{picture.name}.jpg")
        if picture.resolve() in originals:
            raise SettingError(f"a drawn picture would overwrite {picture}; choose another folder for them")
        pictures[image] = picture
    return pictures
