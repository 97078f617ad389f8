"""CVAT for images 1.1."""

from xml.etree.ElementTree import Element, SubElement

from frcnn.data.attributes import Value, as_text
from frcnn.data.bitmaps import cvat_runs
from frcnn.data.builder import NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.geometry import box_from_centre
from frcnn.data.outlines import has_outline
from frcnn.data.writers.common import (
    DIGITS,
    ImagePaths,
    add_texts,
    known_size,
    main_split,
    named_objects,
    number_text,
    only_polygon,
    rectangle_of,
    stable_points,
    xml_text,
)
from frcnn.structures.shapes import Shape
from frcnn.utils.outputs import SIGNATURE

# Kinds of input, with their defaults and ranges.
_SCORE = ("number", "1", "0\n1\n0.000001")
_CHECKBOX = ("checkbox", "false", "false")
_TEXT = ("text", "", "")


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    root = Element("annotations")
    add_texts(root, version="1.1")
    _add_labels(SubElement(SubElement(SubElement(root, "meta"), "task"), "labels"), dataset)
    for number, (sample, place) in enumerate(zip(dataset.samples, image_paths, strict=True)):
        # CVAT knows an image by its path under `images`.
        image = SubElement(root, "image", id=str(number), name=str(place).removeprefix("images/"))
        if sample.splits:
            image.set("subset", main_split(sample))
        if sample.size:
            image.attrib |= {side: str(length) for side, length in sample.size._asdict().items()}
        if not sample.labelled:
            image.set("labelled", "0")
        image.extend(_element(named, sample) for named in named_objects(dataset, sample))
    return {
        "annotations.xml": f'<?xml version="1.0" encoding="utf-8"?>\n{xml_text(root)}<!-- {SIGNATURE} -->\n'
    }


def _add_labels(labels: Element, dataset: Dataset) -> None:
    """CVAT keeps only the attributes that its labels declare."""
    used: dict[str, tuple[str, str, str]] = {}
    for sample in dataset.samples:
        for named in named_objects(dataset, sample):
            for name, value in _attributes(named).items():
                if used.get(name) != _TEXT:
                    tool_input = _CHECKBOX if isinstance(value, bool) else _TEXT
                    used[name] = _SCORE if name == "score" else tool_input
    shape_type = "any" if has_outline(dataset.all_objects()).any() else "rectangle"
    for class_name in dataset.classes:
        label = SubElement(labels, "label")
        add_texts(label, name=class_name, type=shape_type)
        attributes = SubElement(label, "attributes")
        for name, (kind, default, values) in used.items():
            element = SubElement(attributes, "attribute")
            add_texts(
                element, name=name, mutable=False, input_type=kind, default_value=default, values=values
            )


def _attributes(named: NamedBox) -> dict[str, Value]:
    """But for the flag `occluded`, which CVAT has for every shape."""
    marks = named.marks() if named.score is None else {"score": named.score} | named.marks()
    return {name: value for name, value in marks.items() if name != "occluded" or value is not True}


def _element(named: NamedBox, sample: Sample) -> Element:
    tag, geometry = _geometry(named, sample)
    element = Element(tag, label=named.name, source="manual" if named.score is None else "auto")
    element.set("occluded", "1" if named.marks().get("occluded") is True else "0")
    element.attrib |= geometry | {"z_order": "0"}
    for name, value in _attributes(named).items():
        SubElement(element, "attribute", name=name).text = as_text(value)
    return element


def _geometry(named: NamedBox, sample: Sample) -> tuple[str, dict[str, str]]:
    if (points := only_polygon(named.outline)) is not None:
        pairs = (",".join(map(number_text, point)) for point in stable_points(points).tolist())
        return "polygon", {"points": ";".join(pairs)}
    if isinstance(named.outline, Shape):
        patch = named.outline.patch(known_size(sample, "CVAT")).trimmed()
        if patch.pixels.any():
            height, width = patch.pixels.shape
            place = {"left": patch.left, "top": patch.top, "width": width, "height": height}
            return "mask", {"rle": cvat_runs(patch)} | {name: str(value) for name, value in place.items()}
    numbers = named.box
    if named.corners:
        *upright, degrees = rectangle_of(named)
        numbers = *box_from_centre(*upright), round(degrees, DIGITS) % 360
    return "box", dict(zip(("xtl", "ytl", "xbr", "ybr", "rotation"), map(number_text, numbers), strict=False))
