"""LabelMe: a JSON file for each image."""

import math
from pathlib import Path

import msgspec

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import Folder, opening, read_json
from frcnn.data.gathering import Box, Gathering, Named, ellipse_envelope, envelope, recorded_size

_WITHOUT_AREA = ("line", "linestrip", "point", "points")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[list[float]]
    shape_type: str | None = None
    flags: dict[str, bool] | None = None
    difficult: bool | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[object]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def find(folder: Folder) -> list[Path]:
    files = folder.with_suffix(".json")
    sure = {path for path in files if b'"shapes":' in b"".join(opening(path).split())}
    # A damaged file must be named, and its image must not pass for background.
    return [p for p in files if p in sure or folder.image_of(p)] if sure else []


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering, unread = Gathering(folder), []
    for path in files:
        splits = folder.splits_of(path)
        image = folder.image_of(path)
        try:
            file = read_json(path, _File, "a LabelMe file")
        except DatasetError as error:
            gathering.warnings.append(f"{error}; its image was left out")
            unread.append(image or path)
            continue
        objects = []
        for place, entry in enumerate(file.shapes, 1):
            try:
                shape = msgspec.convert(entry, _Shape, strict=False)
                if not (name := str(shape.label).strip()):
                    raise ValueError("it has no label")
                difficult = bool(shape.difficult or (shape.flags or {}).get("difficult"))
                objects.append(Named(name, _box(shape), difficult=difficult))
            except (ValueError, msgspec.ValidationError) as error:
                gathering.warnings.append(f"{path}, shape {place}: {error}; it was left out")
        image = image or gathering.locate(file.image_path or f"{path.stem}.jpg", path, splits)
        gathering.add(image, path, objects, recorded_size(file.image_width, file.image_height), splits)
    return gathering.dataset(backgrounds_besides=unread)


def _box(shape: _Shape) -> Box:
    if shape.shape_type in _WITHOUT_AREA:
        raise ValueError(f"a {shape.shape_type} encloses no area")
    box = envelope(shape.points)
    if shape.shape_type != "circle":
        return box
    if len(shape.points) != 2:
        raise ValueError("a circle needs its centre and a point on its rim")
    (x, y), radius = shape.points[0], math.dist(*shape.points)
    return ellipse_envelope(x, y, radius, radius)
