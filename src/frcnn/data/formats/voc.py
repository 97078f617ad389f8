"""PASCAL VOC: an XML file for each image, in the devkit's folders or beside the images.

roLabelImg and LabelMe write the same XML with other shapes in it.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.data.attributes import from_text, is_true
from frcnn.data.builder import ImageLabels, NamedBox, read_each
from frcnn.data.dataset import Dataset, Sample, canonical_split
from frcnn.data.deferred import LazyShape
from frcnn.data.files import SPLITS, read_lines, read_xml, unescaped, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import LIKELY, Claim, root_tag
from frcnn.data.formats.mask_values import as_one_object, read_values
from frcnn.data.geometry import Box, NoAreaError, box_from_centre, envelope, turned_corners
from frcnn.data.images import is_image
from frcnn.data.tables import optional_number, required_number
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Bitmap, Polygons
from frcnn.utils.errors import DatasetError
from frcnn.utils.iteration import grouped

ONE_BASED = (1, 1, 0, 0)
"""What VOC adds to the corners: it counts pixels from 1 and includes both ends."""
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGGED = re.compile(r".+\s(-1|0|1)")
_TAGS = ("pose", "truncated", "occluded", "difficult")
"""The attributes that have elements of their own."""


def claim(folder: Folder) -> Claim | None:
    files = folder.with_suffix(".xml")
    if files and any((folder.root / name).is_dir() for name in ("ImageSets", "imagesets")):
        # The folder is a devkit itself, so another one nested in it is not part of it.
        files = [path for path in files if path.parent.parent == folder.root] or files
    tags = {path: folder.sniff(root_tag, path) for path in files}
    first = next((path for path, tag in tags.items() if tag == "annotation"), None)
    if first is None:
        return None
    # A damaged file must be named, and its image must not pass for background.
    files = [path for path, tag in tags.items() if "annotation".startswith(tag) or folder.image_of(path)]
    return Claim(LIKELY, f"{first} is an <annotation>", files)


def read(folder: Folder, files: list[Path]) -> Dataset:
    dataset = read_each(folder, files, read_labels)
    warnings = list(dataset.warnings)
    # Lists and result files call an image by its XML file's name.
    samples = _with_listed_splits(folder, [replace(s, id=s.source.stem) for s in dataset.samples], warnings)
    return replace(dataset.with_samples(samples), warnings=tuple(warnings))


def read_labels(path: Path) -> ImageLabels:
    root = read_xml(path)
    if root.tag != "annotation":
        raise DatasetError(f"{path} holds a <{root.tag}>, not an <annotation>")
    labels = ImageLabels(path, root.findtext("filename", "").strip(), _size(root))
    labels.labelled = is_true(root.findtext("labelled", "1"))  # as earlier releases wrote
    # A person's <part> has a name and a box of its own, but is no object.
    elements = [*root.findall("object"), *root.findall("objects/object")]
    return labels.read("object", enumerate(elements, 1), partial(_object, folder=path.parent))


def _size(root: Element) -> Size | None:
    for tags in (("size/width", "size/height"), ("imagesize/ncols", "imagesize/nrows")):
        width, height = (optional_number(root.findtext(tag)) for tag in tags)
        if width is not None and height is not None:
            return Size(int(width), int(height))
    return None


def _object(element: Element, folder: Path) -> NamedBox | None:
    if is_true(element.findtext("deleted")):
        return None
    if not (name := element.findtext("name", "").strip()):
        raise ValueError("<name> is missing")
    marks = {
        attribute.findtext("name", "").strip(): from_text(attribute.findtext("value"))
        for attribute in element.iterfind("attributes/attribute")
    }
    # CVAT writes a box as it was before it was turned, and the degrees among its attributes.
    degrees = optional_number(str(marks.pop("rotation", ""))) or 0
    for tag in _TAGS:
        if (text := element.findtext(tag)) and (tag not in marks or is_true(text)):
            marks[tag] = from_text(text)
    score = optional_number(element.findtext("score"))
    if (turned := element.find("robndbox")) is not None:
        degrees = math.degrees(*_values(turned, "angle"))
    box = _box(element)
    named = NamedBox(name, box, score=score, outline=_outline(element, folder)).with_marks(marks)
    # VOC knows no crowds, so they are also written as difficult.
    return named._replace(difficult=named.difficult and not named.crowd).with_corners(
        turned_corners(box, degrees)
    )


def _outline(element: Element, folder: Path) -> LazyShape:
    if name := element.findtext("segm/mask", "").strip():
        return partial(_mask, folder / "Masks" / written_path(name).name)
    # LabelMe writes a rectangle as a polygon too.
    is_rectangle = element.findtext("type", "").strip() == "bounding_box"
    if is_rectangle or (polygon := element.find("polygon")) is None or not len(polygon):
        return None
    return partial(_polygon, polygon)


def _mask(path: Path) -> Bitmap:
    return as_one_object(read_values(path))


def _polygon(polygon: Element) -> Polygons:
    return Polygons.of(_points(polygon))


def _points(polygon: Element) -> list[list[float]]:
    """LabelMe gives each point an element, and other tools number the coordinates."""
    if points := polygon.findall("pt"):
        return [_values(point, "x", "y") for point in points]
    return [_values(polygon, f"x{n}", f"y{n}") for n in range(1, len(polygon) // 2 + 1)]


def _values(parent: Element, *tags: str) -> list[float]:
    return [required_number(parent.findtext(tag), f"<{tag}>") for tag in tags]


def _box(element: Element) -> Box:
    """As it is before it is turned."""
    if (turned := element.find("robndbox")) is not None:
        return box_from_centre(*_values(turned, "cx", "cy", "w", "h"))
    if (upright := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = _values(upright, *CORNERS)
        return x1 - 1, y1 - 1, x2, y2
    if (polygon := element.find("polygon")) is not None and len(polygon):
        if len(polygon.findall("pt")) == 1:
            raise NoAreaError("a point encloses no area")
        return envelope(_points(polygon))
    if (around_mask := element.find("segm/box")) is not None:
        x1, y1, x2, y2 = _values(around_mask, *CORNERS)
        return x1, y1, x2, y2
    raise ValueError("<bndbox> is missing")


def _with_listed_splits(folder: Folder, samples: list[Sample], warnings: list[str]) -> list[Sample]:
    """Apply the lists in `ImageSets/Main`, each to the images of its own devkit year."""
    texts = folder.with_suffix(".txt")
    lists = grouped((p.parts[:-3], p) for p in texts if "/".join(p.parts[-3:-1]).lower() == "imagesets/main")
    with_id: dict[tuple[str, ...], dict[object, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples if lists else ():
        for depth in range(len(sample.source.parts)):
            if (devkit := sample.source.parts[:depth]) in lists:
                with_id[devkit][sample.id].append(sample)
    listed = defaultdict(set)
    for devkit, members in with_id.items():
        for (split, line), path in _entries(lists[devkit], members).items():
            name = written_path(line)
            stem = name.stem if is_image(name) else name.name
            found = members.get(unescaped(line)) or members.get(stem, [])
            if not found:
                warnings.append(f"{path} lists {line}, which has no readable annotation; it was left out")
            for sample in found:
                listed[sample].add(split)
    return [replace(s, splits=frozenset(listed[s])) if s in listed else s for s in samples]


def _entries(paths: list[Path], ids: dict[object, list[Sample]]) -> dict[tuple[str, str], Path]:
    """Each split and image that a devkit's lists name, with a list that does."""
    of_splits: dict[tuple[str, str], Path] = {}
    of_classes: dict[tuple[str, str], Path] = {}
    for path in paths:
        lines = read_lines(path)
        has_flags = all(line not in ids and _FLAGGED.fullmatch(line) for line in lines)
        if not has_flags:
            of_splits |= {(canonical_split(path.stem), line): path for line in lines}
        elif not of_splits and (split := canonical_split(path.stem.rpartition("_")[2])) in SPLITS:
            of_classes |= {(split, line.rsplit(maxsplit=1)[0]): path for line in lines}
    # VoTT writes only a list for each class and split, such as `cat_val.txt`, with a flag after each name.
    return of_splits or of_classes
