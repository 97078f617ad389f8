"""Supervisely: a JSON file for each image in `ann`, beside the images in `img`."""

import math
from functools import partial
from pathlib import Path

import msgspec

from frcnn.data.bitmaps import filled_rings, png_pixels
from frcnn.data.builder import ImageLabels, NamedBox, class_name, read_each, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_json_per_image
from frcnn.data.geometry import Geometry, NoAreaError, envelope, turned_corners, with_last_pixel
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap

_WITHOUT_AREA = ("point", "line", "graph")


class _Outline(msgspec.Struct):
    exterior: list[list[float]]
    interior: list[list[list[float]]] = []


class _Bitmap(msgspec.Struct):
    data: str
    origin: tuple[float, float]


class _Object(msgspec.Struct, rename="camel"):
    class_title: str | int
    geometry_type: str | None = None
    points: _Outline | list[list[float]] | None = None
    angle: float = 0
    parts: list[_Outline] = []
    bitmap: _Bitmap | None = None


class _File(msgspec.Struct):
    objects: list[object]
    size: dict[str, float] = {}


def claim(folder: Folder) -> Claim | None:
    return claim_json_per_image(
        folder, ["objects", "classTitle"], ["size", "geometryType", "exterior", "figures"]
    )


def read(folder: Folder, files: list[Path]) -> Dataset:
    return read_each(folder, files, _read_labels)


def _read_labels(path: Path) -> ImageLabels:
    file = read_json(path, _File, "a Supervisely annotation")
    labels = ImageLabels(path, size=recorded_size(file.size.get("width"), file.size.get("height")))
    return labels.read("object", enumerate(file.objects, 1), _object)


def _object(entry: object) -> NamedBox:
    parsed = convert(entry, _Object)
    name = class_name(parsed.class_title)
    box, outline = _geometry(parsed)
    degrees = math.degrees(parsed.angle) if isinstance(parsed.points, list) else 0
    return NamedBox(name, box, outline=outline).with_corners(turned_corners(box, degrees))


def _geometry(parsed: _Object) -> Geometry:
    """Every point is the index of a pixel that belongs to the shape."""
    if parsed.geometry_type in ("cuboid", "cuboid_2d"):
        raise NoAreaError("a cuboid is not read")
    if parsed.geometry_type in _WITHOUT_AREA:
        raise NoAreaError(f"a {parsed.geometry_type} encloses no area")
    if parsed.bitmap:
        if not (pixels := png_pixels(parsed.bitmap.data)).any():
            raise NoAreaError("its bitmap is empty")
        left, top, _, _ = envelope([parsed.bitmap.origin])
        bitmap = Bitmap.of(Patch(int(left), int(top), pixels))
        return bitmap.window, bitmap
    if isinstance(parsed.points, list):
        return with_last_pixel(envelope(parsed.points)), None
    parts = [(part.exterior, part.interior) for part in ([parsed.points] if parsed.points else parsed.parts)]
    points = [point for exterior, _ in parts for point in exterior]
    return with_last_pixel(envelope(points)), partial(filled_rings, parts) if len(points) > 2 else None
