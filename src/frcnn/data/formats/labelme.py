"""LabelMe: a JSON file for each image."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import msgspec

from frcnn.data.bitmaps import png_bitmap
from frcnn.data.builder import ImageLabels, NamedBox, NamedPoints, class_name, read_each, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_json_per_image
from frcnn.data.geometry import Geometry, NoAreaError, ellipse, envelope, with_last_pixel
from frcnn.data.parts import join_groups
from frcnn.structures.shapes import Polygons

_WITHOUT_AREA = ("line", "linestrip", "point", "points")
_ROTATED = ("rotation", "oriented_rectangle")  # in X-AnyLabeling, and in LabelMe itself
_IGNORED = "__ignore__"


class _Shape(msgspec.Struct):
    label: str | int
    points: list[list[float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, bool] | None = None
    difficult: bool | None = None
    score: float | None = None
    mask: str | None = None
    description: object = None
    attributes: object = None

    @property
    def kind(self) -> str:
        return (self.shape_type or "polygon").strip().lower()

    def marks(self) -> dict[str, object]:
        others = self.attributes if isinstance(self.attributes, dict) else {}
        marks = others | {"description": self.description} | (self.flags or {})
        return marks | {"difficult": True} if self.difficult else marks


class _File(msgspec.Struct, rename="camel"):
    shapes: list[object]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def claim(folder: Folder) -> Claim | None:
    return claim_json_per_image(folder, ["shapes"], ["imagePath", "imageData", "imageWidth", "shape_type"])


def read(folder: Folder, files: list[Path]) -> Dataset:
    return read_each(folder, files, _read_labels)


def _read_labels(path: Path) -> ImageLabels:
    file = read_json(path, _File, "a LabelMe file")
    labels = ImageLabels(path, file.image_path or "", recorded_size(file.image_width, file.image_height))
    groups: list[int | str | None] = []

    objects_groups = set(map(_group_of_object, file.shapes)) - {None, ""}
    points_of: dict[int | str | None, dict[str, list[float]]] = defaultdict(dict)

    def parse(entry: object) -> NamedBox | None:
        shape = convert(entry, _Shape)
        name = class_name(shape.label)
        if shape.kind == "point" and shape.group_id in objects_groups:
            x, y, _, _ = envelope(shape.points)
            points = points_of[shape.group_id]
            if name in points:
                numbered = next(one for number in count(2) if (one := f"{name}_{number}") not in points)
                labels.warnings.append(
                    f"{path}: an object has several points called {name}; they were numbered in their order"
                )
                name = numbered
            points[name] = [x, y, 1 if shape.difficult else 2]
            return None
        box, outline = _geometry(shape)
        named = NamedBox(name, box, score=shape.score, outline=outline).with_marks(shape.marks())
        named = named.with_corners(shape.points if shape.kind in _ROTATED else None)
        groups.append(None if shape.group_id == "" or name == _IGNORED else shape.group_id)
        return named

    labels.read("shape", enumerate(file.shapes, 1), parse)
    labels.warnings = list(dict.fromkeys(labels.warnings))
    labels.objects = join_groups(
        (
            group,
            named._replace(keypoints=NamedPoints.of(points_of.pop(group))) if group in points_of else named,
        )
        for group, named in zip(groups, labels.objects, strict=True)
    )
    return labels.ignore_class(_IGNORED)


def _group_of_object(entry: object) -> int | str | None:
    """The points in the group of a shape that has an area are its keypoints."""
    with suppress(ValueError):  # which is reported when the shape is read
        if (shape := convert(entry, _Shape)).kind not in _WITHOUT_AREA:
            return shape.group_id
    return None


def _geometry(shape: _Shape) -> Geometry:
    kind = shape.kind
    if kind in _WITHOUT_AREA:
        raise NoAreaError(f"a {kind.removesuffix('s')} encloses no area")
    box = envelope(shape.points)
    if kind == "mask":
        return with_last_pixel(box), partial(png_bitmap, shape.mask or "", *box[:2])
    if kind != "circle":
        is_polygon = kind not in ("rectangle", *_ROTATED) and len(shape.points) > 2
        return box, Polygons.of(shape.points) if is_polygon else None
    if len(shape.points) != 2:
        raise ValueError("a circle needs its centre and a point on its rim")
    x, y = shape.points[0]
    radius = math.dist(*shape.points)
    return ellipse(x, y, radius, radius)
