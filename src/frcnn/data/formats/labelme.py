"""LabelMe: a JSON file for each image."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import msgspec

from frcnn.data.bitmaps import png_bitmap
from frcnn.data.builder import ImageLabels, NamedBox, class_name, read_each, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_json_per_image
from frcnn.data.geometry import Box, Geometry, NoAreaError, corners, ellipse, envelope, with_last_pixel
from frcnn.structures.shapes import Polygons, Shape, united

_WITHOUT_AREA = ("line", "linestrip", "point", "points")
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
    # Shapes with one label and one group are the parts of one object, such as a car behind a pole.
    parts_of: dict[object, list[NamedBox]] = defaultdict(list)

    def parse(entry: object) -> NamedBox:
        shape = convert(entry, _Shape)
        name = class_name(shape.label)
        box, outline = _geometry(shape)
        named = NamedBox(name, box, score=shape.score, outline=outline).with_marks(shape.marks())
        is_alone = shape.group_id in (None, "") or name == _IGNORED
        parts_of[len(parts_of) if is_alone else (name, shape.group_id)].append(named)
        return named

    labels.read("shape", enumerate(file.shapes, 1), parse)
    labels.objects = [_joined(parts) if len(parts) > 1 else parts[0] for parts in parts_of.values()]
    return labels.ignore_class(_IGNORED)


def _joined(parts: list[NamedBox]) -> NamedBox:
    whole = envelope([corner for part in parts for corner in corners(*part.box)])
    outline = partial(_united, parts, whole) if any(part.outline for part in parts) else None
    return parts[0]._replace(box=whole, outline=outline)


def _united(parts: list[NamedBox], whole: Box) -> Shape:
    """A rectangle is a part too, unless it is the box around all the others."""
    rectangles = [Polygons.of(corners(*part.box)) for part in parts if not part.outline and part.box != whole]
    drawn = (part.outline() if callable(part.outline) else part.outline for part in parts)
    return united([*filter(None, drawn), *rectangles])


def _geometry(shape: _Shape) -> Geometry:
    kind = (shape.shape_type or "polygon").strip().lower()
    if kind in _WITHOUT_AREA:
        raise NoAreaError(f"a {kind.removesuffix('s')} encloses no area")
    box = envelope(shape.points)
    if kind == "mask":
        return with_last_pixel(box), partial(png_bitmap, shape.mask or "", *box[:2])
    if kind != "circle":
        is_polygon = kind != "rectangle" and len(shape.points) > 2
        return box, Polygons.of(shape.points) if is_polygon else None
    if len(shape.points) != 2:
        raise ValueError("a circle needs its centre and a point on its rim")
    x, y = shape.points[0]
    radius = math.dist(*shape.points)
    return ellipse(x, y, radius, radius)
