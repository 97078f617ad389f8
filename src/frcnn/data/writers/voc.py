"""The folders of PASCAL VOC's devkit."""

from collections import defaultdict
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import as_file_name
from frcnn.data.formats.voc import CORNERS, ONE_BASED
from frcnn.data.writers.common import Places, add_texts, named_objects, number_text, xml_text


def files(dataset: Dataset, places: Places) -> dict[str, str]:
    annotations, lists = {}, defaultdict(list)
    for sample, place in zip(dataset.samples, places, strict=True):
        annotations[f"Annotations/{place.stem}.xml"] = xml_text(_annotation(dataset, sample, place))
        for split in sample.splits:
            lists[f"ImageSets/Main/{as_file_name(split)}.txt"].append(f"{place.stem}\n")
    return annotations | {name: "".join(lines) for name, lines in lists.items()}


def _annotation(dataset: Dataset, sample: Sample, place: PurePosixPath) -> Element:
    root = Element("annotation")
    add_texts(root, folder=place.parent, filename=place.name)
    if sample.size:
        add_texts(SubElement(root, "size"), **sample.size._asdict(), depth=3)
    if not sample.labelled:
        add_texts(root, labelled=0)
    for name, box, crowd, difficult, score, _ in named_objects(dataset, sample):
        element = SubElement(root, "object")
        add_texts(element, name=name, pose="Unspecified", truncated=0, difficult=int(difficult or crowd))
        corners = zip(CORNERS, box, ONE_BASED, strict=True)
        add_texts(
            SubElement(element, "bndbox"), **{tag: number_text(value + one) for tag, value, one in corners}
        )
        if score is not None:
            add_texts(element, score=score)
    return root
