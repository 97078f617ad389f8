"""CVAT's own XML: one file for a whole task, with shapes by image or, for a video, by track."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.core.boxes import Size
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import Folder, opening, splits_named_in
from frcnn.data.gathering import Box, Gathering, Named, corners, ellipse_envelope, envelope, recorded_size
from frcnn.data.markup import is_true, number, read_xml

_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def recognises(path: Path) -> bool:
    return (
        path.suffix.lower() == ".xml"
        and re.search(rb"(?i)<annotations[\s>]", opening(path, 1000)) is not None
    )


def find(folder: Folder) -> list[Path]:
    return list(filter(recognises, folder.files))


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder)
    for path in files:
        root = read_xml(path)
        if root.tag != "annotations":
            raise DatasetError(f"{path} is not a whole dataset's annotation file; give the dataset's folder")
        labels = (
            own for own in root.iterfind("meta/*/labels/label") if own.findtext("type") not in _WITHOUT_AREA
        )
        gathering.classes += filter(None, (label.findtext("name", "").strip() for label in labels))
        for image in root.findall("image"):
            _add(gathering, path, image, ((shape.get("label"), shape) for shape in image))
        frames = defaultdict(list)
        for track in root.findall("track"):
            for shape in track:
                if not is_true(shape.get("outside")):
                    frames[shape.get("frame", "")].append((track.get("label"), shape))
        for frame, shapes in frames.items():
            _add(gathering, path, Element("image", name=f"frame_{frame.zfill(6)}.png"), shapes)
    return gathering.dataset()


def _add(
    gathering: Gathering, path: Path, image: Element, shapes: Iterable[tuple[str | None, Element]]
) -> None:
    name, objects = image.get("name", ""), []
    for label, shape in shapes:
        if shape.tag in ("tag", "attribute"):  # which speak of the whole image
            continue
        flags = {own.get("name", "").lower() for own in shape.findall("attribute") if is_true(own.text)}
        try:
            if not (label := (label or "").strip()):
                raise ValueError("it has no label")
            objects.append(
                Named(
                    label, _box(shape), bool(flags & {"crowd", "iscrowd", "is_crowd"}), "difficult" in flags
                )
            )
        except ValueError as error:
            gathering.warnings.append(f"{path}: a {shape.tag} in {name} was left out, since {error}")
    subset = image.get("subset", "")
    splits = splits_named_in(subset) or splits_named_in(path.stem) or gathering.folder.splits_of(path)
    found = gathering.folder.find_image(f"{subset}/{name}", path.parent, splits) if subset else None
    gathering.add(found or gathering.locate(name, path, splits), path, objects, _size(image), splits)


def _size(image: Element) -> Size | None:
    with suppress(ValueError):
        return recorded_size(*(number(image.get(side), side) for side in ("width", "height")))
    return None


def _box(shape: Element) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name), name) for name in names]

    degrees = number(shape.get("rotation") or "0", "rotation")
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        return envelope(corners(x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    if shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        return ellipse_envelope(x, y, rx, ry, degrees)
    if shape.tag == "mask":
        x, y, width, height = values("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "polygon":
        points = shape.get("points", "").strip("; ").split(";")
        return envelope([[number(text, "a point") for text in point.split(",")] for point in points])
    raise ValueError("it encloses no area")
