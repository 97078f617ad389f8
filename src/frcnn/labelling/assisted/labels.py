"""A label as the page edits it, and its way into and out of a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from frcnn.data.attributes import Value
from frcnn.data.builder import NamedBox, as_objects
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.outlines import load_outlines
from frcnn.data.problems import summarise
from frcnn.data.writers.common import named_objects
from frcnn.structures.boxes import Floats, Size, clip, sides
from frcnn.structures.shapes import Polygons, Shape
from frcnn.structures.tracing import polygons_of
from frcnn.utils.errors import SettingError

IGNORED = "__ignore__"
"""LabelMe's name for a region that is neither an object nor background."""
UNNAMED = ""
_MAX_NAME = 100

Point = tuple[float, float]


class Label(Struct, frozen=True, omit_defaults=True):
    """Coordinates are pixels of the upright photo."""

    name: str
    box: tuple[float, float, float, float]
    outline: list[Annotated[list[Point], Meta(min_length=3)]] = []
    corners: Annotated[list[Point], Meta(min_length=4, max_length=4)] | None = None
    """Of a rotated box. Like the outline, they come from a dataset, and move with the box."""
    marks: dict[str, Value] = {}
    """What another tool said of the object, which is carried along."""
    score: float | None = None
    """Only a suggestion has one, until a person changes or confirms it."""


def checked_name(text: str) -> str:
    name = text.strip()
    if not name or len(name) > _MAX_NAME or len(name.splitlines()) > 1 or name == IGNORED:
        raise SettingError(f"a class needs a name of 1 to {_MAX_NAME} characters on one line, not {text!r}")
    return name


def boxes_of(labels: Sequence[Label]) -> Floats:
    return np.array([label.box for label in labels], float).reshape(-1, 4)


def inside(labels: Sequence[Label], size: Size) -> list[Label]:
    """The labels clipped to their photo, without those of which nothing is left."""
    boxes = clip(boxes_of(labels), size).round(2)
    return [
        structs.replace(label, box=tuple(box.tolist()))
        for label, box in zip(labels, boxes, strict=True)
        if sides(box).min() > 0
    ]


def labels_of(dataset: Dataset, sample: Sample, size: Size) -> list[Label]:
    loaded, problems = load_outlines(dataset.with_samples([replace(sample, size=size)]))
    summarise(problems)

    def label(named: NamedBox) -> Label:
        parts = polygons_of(named.outline, size) if isinstance(named.outline, Shape) else []
        outline = [list(map(tuple, part.tolist())) for part in parts]
        corners = [(x, y) for x, y in named.corners] if named.corners else None
        x1, y1, x2, y2 = named.box
        return Label(named.name, (x1, y1, x2, y2), outline, corners, named.marks(), named.score)

    regions = [Label(IGNORED, tuple(box)) for box in sample.regions["box"].tolist()]
    return inside([*map(label, named_objects(loaded, loaded.samples[0])), *regions], size)


def sample_of(labels: Sequence[Label], classes: Sequence[str], key: str, path: Path, size: Size) -> Sample:
    """A label whose name is not among the classes becomes an ignored region."""
    label_of = {name: label for label, name in enumerate(classes)}
    objects = [_named_box(label) for label in labels if label.name in label_of]
    regions = [NamedBox(IGNORED, one.box, crowd=True) for one in labels if one.name not in label_of]
    return Sample(
        key,
        path,
        path,
        as_objects(objects, label_of),
        size,
        regions=as_objects(regions, {IGNORED: 0}),
        shapes=[named.outline if isinstance(named.outline, Shape) else None for named in objects],
        attributes=[named.attributes for named in objects],
    )


def _named_box(label: Label) -> NamedBox:
    outline = Polygons.of(*label.outline) if label.outline else None
    return NamedBox(label.name, label.box, outline=outline, corners=label.corners).with_marks(label.marks)
