"""The folders of PASCAL VOC's devkit."""

import math
from collections import defaultdict
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement

from frcnn.data.attributes import as_text
from frcnn.data.builder import NamedBox
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import as_file_name
from frcnn.data.formats.voc import CORNERS, ONE_BASED
from frcnn.data.objects import has_corners
from frcnn.data.writers.common import (
    ImagePaths,
    add_texts,
    named_objects,
    number_text,
    rectangle_of,
    xml_text,
)


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    is_rotated = bool(has_corners(dataset.all_objects()).any())
    annotations = {}
    lists = defaultdict(list)
    for sample, place in zip(dataset.samples, image_paths, strict=True):
        if not sample.labelled:  # an XML file without objects would make it a background
            continue
        annotations[f"Annotations/{place.stem}.xml"] = xml_text(
            _annotation(dataset, sample, place, is_rotated)
        )
        for split in sample.splits:
            lists[f"ImageSets/Main/{as_file_name(split)}.txt"].append(f"{place.stem}\n")
    return annotations | {name: "".join(lines) for name, lines in lists.items()}


def _annotation(dataset: Dataset, sample: Sample, place: PurePosixPath, is_rotated: bool) -> Element:
    root = Element("annotation")
    add_texts(root, folder=place.parent, filename=place.name)
    if sample.size:
        add_texts(SubElement(root, "size"), **sample.size._asdict(), depth=3)
    root.extend(map(_object, named_objects(dataset, sample)))
    for element in root.iterfind("object") if is_rotated else ():  # roLabelImg needs this of every object
        add_texts(element, type="bndbox" if element.find("robndbox") is None else "robndbox")
    return root


def _object(named: NamedBox) -> Element:
    element = Element("object")
    marks = named.marks()
    add_texts(element, name=named.name, pose=as_text(marks.pop("pose", "Unspecified")))
    flags = {tag for tag in ("truncated", "occluded", "difficult") if marks.get(tag) is True}
    add_texts(element, truncated=int("truncated" in flags))
    if "occluded" in flags:
        add_texts(element, occluded=1)
    add_texts(element, difficult=int("difficult" in flags or named.crowd))
    corners = zip(CORNERS, named.box, ONE_BASED, strict=True)
    add_texts(SubElement(element, "bndbox"), **{tag: number_text(value + one) for tag, value, one in corners})
    if named.corners:  # roLabelImg reads this, and other tools the upright box above
        x, y, width, height, degrees = rectangle_of(named)
        sizes = {"cx": x, "cy": y, "w": width, "h": height}
        turned = SubElement(element, "robndbox")
        add_texts(turned, **{tag: number_text(value) for tag, value in sizes.items()})
        add_texts(turned, angle=f"{math.radians(degrees) % math.pi:.8f}")
    if named.score is not None:
        add_texts(element, score=named.score)
    if others := {name: value for name, value in marks.items() if name not in flags}:
        attributes = SubElement(element, "attributes")  # as CVAT writes them
        for name, value in others.items():
            add_texts(SubElement(attributes, "attribute"), name=name, value=as_text(value))
    return element
