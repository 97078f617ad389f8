"""What the writers share."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from frcnn.data.builder import NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import LazyShape
from frcnn.data.files import as_file_name
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.corners import Rectangle, as_rectangle
from frcnn.structures.shapes import Polygons
from frcnn.utils.errors import DatasetError

ImagePaths = Sequence[PurePosixPath]
"""Where each image lies, from the dataset's folder."""
DIGITS = 4
SCORE_DIGITS = 6
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def named_objects(dataset: Dataset, sample: Sample) -> Iterator[NamedBox]:
    objects = sample.objects
    crowds = objects["crowd"] & ~objects["brushed"]
    columns = objects["label"], objects["box"].round(DIGITS), crowds, objects["difficult"], objects["score"]
    turned = (None if np.isnan(points).any() else points.tolist() for points in objects["corners"])
    rows = zip(
        *map(np.ndarray.tolist, columns), sample.outlines(), sample.object_attributes(), turned, strict=True
    )
    for label, box, crowd, difficult, score, shape, attributes, corners in rows:
        rounded = None if math.isnan(score) else round(score, SCORE_DIGITS)
        yield NamedBox(dataset.classes[label], box, crowd, difficult, rounded, shape, attributes, corners)


def rectangle_of(named: NamedBox) -> Rectangle:
    """For a format that knows a rotated box by its angle, and so cannot hold any other quadrilateral."""
    return as_rectangle(np.array(named.corners))


def only_polygon(outline: LazyShape) -> Floats | None:
    """The points of an outline that is one polygon."""
    return outline.parts[0] if isinstance(outline, Polygons) and len(outline.parts) == 1 else None


def stable_points(points: Floats) -> Floats:
    """Points that cover the same pixels after they have been rounded, or turned into fractions and back.

    COCO's rasteriser rounds to fifths of a pixel, so a point that is halfway between two moves a hair off it.
    """
    fifths = np.floor(5 * points + 0.5) / 5
    return points.clip(fifths - 0.099, fifths + 0.099)


def known_size(sample: Sample, format: str) -> Size:
    if not (sample.size and min(sample.size) > 0):
        raise DatasetError(
            f"{format}'s labels depend on the image's size, and the size of {sample.path} is unknown"
        )
    return sample.size


def main_split(sample: Sample) -> str:
    """The split of an image in a format that allows it only one."""
    usual = [name for name in ("test", "val", "train") if name in sample.splits]
    return usual[0] if usual else min(sample.splits, default="")


def split_folder(sample: Sample) -> str:
    return f"images/{as_file_name(main_split(sample))}"


def number_text(value: float) -> str:
    return np.format_float_positional(value, DIGITS, trim="-")


def add_texts(parent: Element, **texts: object) -> None:
    """Add an element for each keyword."""
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)


def xml_text(root: Element) -> str:
    indent(root)
    text = tostring(root, "unicode") + "\n"
    if _NOT_IN_XML.search(text):
        line = next(filter(_NOT_IN_XML.search, text.split("\n"))).strip()
        raise DatasetError(
            f"XML cannot hold the control character in {line[:100]!r}; rename that class or file"
        )
    return text
