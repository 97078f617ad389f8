"""Apple's Create ML: a JSON list of images, in one file or, from labelImg, in a file for each image."""

from pathlib import Path
from typing import Any

import msgspec

from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, class_name
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_json_per_image
from frcnn.data.geometry import box_from_centre
from frcnn.utils.errors import DatasetError

_IMAGE_KEYS = ("image", "imagefilename", "imagepath", "image_name", "filename", "path")
_OBJECT_KEYS = ("annotations", "annotation")


class _Coordinates(msgspec.Struct):
    x: float  # of the centre
    y: float
    width: float
    height: float


class _Object(msgspec.Struct):
    label: str | int
    coordinates: _Coordinates


def claim(folder: Folder) -> Claim | None:
    return claim_json_per_image(folder, ["[", "label", "coordinates", "width"], ["image", "annotations"])


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    per_image = dict.fromkeys(path for path in files if folder.image_of(path))
    builder.add_files(per_image, _read_single)
    for path in files:
        if path not in per_image:
            for labels in _read_entries(path):
                builder.add(labels, folder.splits_of_file(path))
    # An image without a file is a background, unless one file of several was named.
    found = claim(folder)
    return builder.dataset(with_backgrounds=bool(per_image and found and len(found.files) <= len(files)))


def _read_single(path: Path) -> ImageLabels:
    entries = _read_entries(path)
    if len(entries) > 1:
        raise DatasetError(f"{path} has the name of one image but describes {len(entries)}; rename it")
    return entries[0] if entries else ImageLabels(path)


def _read_entries(path: Path) -> list[ImageLabels]:
    entries = []
    for number, entry in enumerate(read_json(path, list[dict[str, Any]], "a Create ML file"), 1):
        fields = {key.lower(): value for key, value in entry.items()}
        name = next((fields[key] for key in _IMAGE_KEYS if key in fields), None)
        objects = next((fields[key] or [] for key in _OBJECT_KEYS if key in fields), None)
        if not isinstance(name, str) or not isinstance(objects, list):
            raise DatasetError(
                f"{path}: entry {number} lacks the `image` or the list `annotations` of Create ML"
            )
        entries.append(ImageLabels(path, name).read(f"{name}, object", enumerate(objects, 1), _object))
    return entries


def _object(entry: object) -> NamedBox:
    parsed = convert(entry, _Object)
    return NamedBox(class_name(parsed.label), box_from_centre(*msgspec.structs.astuple(parsed.coordinates)))
