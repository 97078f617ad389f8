"""Label Studio's tasks, with the labelling configuration that their results refer to."""

import json
from pathlib import PurePosixPath
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from frcnn.data.bitmaps import brush_bytes
from frcnn.data.builder import NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.formats.labelstudio import MODEL_VERSION
from frcnn.data.geometry import box_from_corner
from frcnn.data.outlines import has_outline
from frcnn.data.writers.common import (
    SCORE_DIGITS,
    ImagePaths,
    known_size,
    named_objects,
    only_polygon,
    rectangle_of,
    stable_points,
    xml_text,
)
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Shape

_IMAGE_TAG = "image"
_TOOLS = {"RectangleLabels": "label", "PolygonLabels": "polygon", "BrushLabels": "brush"}
"""The name that the configuration gives each tool."""
_LOCAL_FILES = "/data/local-files/?d="


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    # Pre-labels are for a person to correct, so none of their tasks is done, not even one without boxes.
    scores = dataset.all_objects()["score"]
    is_done = len(scores) > 0 and not np.isfinite(scores).any()
    tasks = [
        _task(dataset, sample, place, is_done)
        for sample, place in zip(dataset.samples, image_paths, strict=True)
    ]
    return {"tasks.json": json.dumps(tasks, indent=1) + "\n", "label_config.xml": _config(dataset)}


def _config(dataset: Dataset) -> str:
    view = Element("View")
    SubElement(view, "Image", name=_IMAGE_TAG, value="$image", zoom="true")
    for tool in _TOOLS if has_outline(dataset.all_objects()).any() else ["RectangleLabels"]:
        labels = SubElement(view, tool, name=_TOOLS[tool], toName=_IMAGE_TAG)
        for number, name in enumerate(dataset.classes):
            label = SubElement(labels, "Label", value=name)
            if tool == "RectangleLabels":  # without this, its COCO and YOLO exports number by the alphabet
                label.set("category", str(number))
    return xml_text(view)


def _task(dataset: Dataset, sample: Sample, place: PurePosixPath, is_done: bool) -> dict[str, object]:
    data = {"image": _LOCAL_FILES + quote(str(place), errors="surrogateescape")}
    if sample.splits:
        data["split"] = " ".join(sorted(sample.splits))
    if not sample.labelled:
        return {"data": data, "predictions": []}
    objects = list(named_objects(dataset, sample))
    results = [
        _result(number, named, known_size(sample, "Label Studio")) for number, named in enumerate(objects)
    ]
    scores = [1 if named.score is None else named.score for named in objects] or [float(is_done)]
    prediction = {
        "model_version": MODEL_VERSION,
        "score": round(sum(scores) / len(scores), SCORE_DIGITS),
        "result": results,
    }
    task: dict[str, object] = {"data": data, "predictions": [prediction]}
    if is_done:  # the prediction cannot be edited, so it shows what the labels were before any correction
        task["annotations"] = [{"result": results}]
    return task


def _result(number: int, named: NamedBox, size: Size) -> dict[str, object]:
    tool, geometry = _geometry(named, size)
    result: dict[str, object] = {
        "id": f"box{number}",
        "type": tool.lower(),
        "from_name": _TOOLS[tool],
        "to_name": _IMAGE_TAG,
        "original_width": size.width,
        "original_height": size.height,
        "image_rotation": 0,
        "value": geometry | {tool.lower(): [named.name]},
    }
    if named.score is not None:
        result["score"] = named.score
    if marks := named.marks():
        result["meta"] = {"attributes": marks}  # which the editor keeps with its shape
    return result


def _geometry(named: NamedBox, size: Size) -> tuple[str, dict[str, object]]:
    if (points := only_polygon(named.outline)) is not None:
        return "PolygonLabels", {"points": (100 * stable_points(points) / size).tolist(), "closed": True}
    if isinstance(named.outline, Shape) and (patch := named.outline.patch(size)).pixels.any():
        return "BrushLabels", {"format": "rle", "rle": brush_bytes(patch, size)}
    box = named.box
    degrees: float = 0
    if named.corners:  # which turns about its first corner
        x, y, width, height, degrees = rectangle_of(named)
        first = complex(x, y) - complex(width, height) / 2 * 1j ** (degrees / 90)
        box = box_from_corner(first.real, first.imag, width, height)
    x1, y1, x2, y2 = (100 * value / side for value, side in zip(box, (*size, *size), strict=True))
    return "RectangleLabels", {
        "x": x1,
        "y": y1,
        "width": x2 - x1,
        "height": y2 - y1,
        "rotation": degrees % 360,
    }
