"""LabelMe's JSON file beside each image."""

import json
import math
from pathlib import PurePosixPath

from frcnn.data.attributes import as_text
from frcnn.data.builder import NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.writers.common import ImagePaths, known_size, named_objects
from frcnn.structures.shapes import Shape
from frcnn.structures.tracing import polygons_of

_VERSION = "5.0.1"  # of the file's layout


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    return {
        str(place.with_suffix(".json")): json.dumps(_file(dataset, sample, place), indent=2) + "\n"
        for sample, place in zip(dataset.samples, image_paths, strict=True)
        if sample.labelled
    }


def _file(dataset: Dataset, sample: Sample, place: PurePosixPath) -> dict[str, object]:
    width, height = sample.size or (None, None)
    return {
        "version": _VERSION,
        "flags": {},
        "shapes": [
            shape
            for number, named in enumerate(named_objects(dataset, sample), 1)
            for shape in _shapes(number, named, sample)
        ],
        "imagePath": place.name,
        "imageData": None,
        "imageHeight": height,
        "imageWidth": width,
    }


def _shapes(number: int, named: NamedBox, sample: Sample) -> list[dict[str, object]]:
    """A rectangle, or a polygon for each part of an outline. Several parts form a group."""
    outline = named.outline
    parts = polygons_of(outline, known_size(sample, "LabelMe")) if isinstance(outline, Shape) else []
    rectangle = _rectangle(named)
    group = number if len(parts) > 1 else None
    polygons = [{"points": part.tolist(), "group_id": group, "shape_type": "polygon"} for part in parts]
    if named.corners and not polygons:  # as X-AnyLabeling writes it
        (x1, y1), (x2, y2), *_ = named.corners
        direction = math.atan2(y2 - y1, x2 - x1) % math.tau
        return [rectangle | {"points": named.corners, "shape_type": "rotation", "direction": direction}]
    return [rectangle | polygon for polygon in polygons] or [rectangle]


def _rectangle(named: NamedBox) -> dict[str, object]:
    marks = named.marks()
    description = marks.pop("description", None)
    shape: dict[str, object] = {
        "label": named.name,
        "points": [named.box[:2], named.box[2:]],
        "group_id": None,
        "shape_type": "rectangle",
        "flags": {name: value for name, value in marks.items() if isinstance(value, bool)},
    }
    if description is not None:
        shape["description"] = as_text(description)
    # LabelMe keeps the keys that it does not know.
    if others := {name: value for name, value in marks.items() if not isinstance(value, bool)}:
        shape["attributes"] = others
    if named.score is not None:
        shape["score"] = named.score
    return shape
