"""The formats that a dataset can be written in."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import yaml

from frcnn.core.errors import DatasetError, SettingError
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import as_file_name
from frcnn.data.formats.voc import CORNERS, ONE_BASED
from frcnn.data.tables import csv_text

Places = Sequence[PurePosixPath]
"""Where each image lies, from the dataset's folder."""
_DIGITS = 4


@dataclass(frozen=True)
class Writer:
    name: str
    suffix: str
    files: Callable[[Dataset, Places], dict[str, str]]
    """The contents of the label files, by name."""
    image_folder: Callable[[Sample], str] = lambda _: "images"
    one_file: bool = False
    loses: tuple[str, ...] = ()
    """What the format cannot hold, as keys of `export.LOSSES`."""


def _coco(dataset: Dataset, places: Places) -> dict[str, str]:
    # Results that were written for a COCO file must still fit it, so its ids stay where they can.
    ids: list[int | str] = [sample.id for sample in dataset.samples]
    if not dataset.category_ids or len(set(map(str, ids))) < len(ids):
        ids = list(range(1, len(ids) + 1))
    numberings = list(dataset.category_ids.values())
    number_of = {name: number for number, name in numberings[0].items()} if len(numberings) == 1 else {}
    if number_of.keys() != set(dataset.classes):
        number_of = {name: number for number, name in enumerate(dataset.classes, 1)}
    images = [
        {"id": own, "file_name": str(place), **(sample.size._asdict() if sample.size else {})}
        | ({"split": " ".join(sorted(sample.splits))} if sample.splits else {})
        for own, sample, place in zip(ids, dataset.samples, places, strict=True)
    ]
    objects = dataset.all_objects()
    bboxes = np.hstack([objects["box"][:, :2], objects["sides"]]).round(_DIGITS).tolist()
    fields = (objects[field].tolist() for field in ("image", "label", "area", "crowd", "difficult"))
    annotations = [
        {"id": number, "image_id": ids[image], "category_id": number_of[dataset.classes[label]], "bbox": bbox}
        | {"area": round(area, _DIGITS), "iscrowd": int(crowd or difficult)}
        | ({"difficult": 1} if difficult else {})
        for number, (bbox, image, label, area, crowd, difficult) in enumerate(
            zip(bboxes, *fields, strict=True), 1
        )
    ]
    categories = [
        {"id": number_of[name], "name": name, "supercategory": dataset.superclasses.get(name, name)}
        for name in dataset.classes
    ]
    content = {
        "info": {},
        "licenses": [],
        "categories": categories,
        "images": images,
        "annotations": annotations,
    }
    return {"annotations.json": json.dumps(content, separators=(",", ":")) + "\n"}


def _csv(dataset: Dataset, places: Places) -> dict[str, str]:
    rows = []
    for sample, place in zip(dataset.samples, places, strict=True):
        boxes = [
            (
                dataset.classes[own["label"]],
                *own["box"].round(_DIGITS).tolist(),
                int(own["crowd"]),
                int(own["difficult"]),
            )
            for own in sample.objects
        ]
        size, splits = sample.size or ("", ""), " ".join(sorted(sample.splits))
        rows += [(str(place), *size, *box, splits) for box in boxes or [("",) * 7]]
    header = ("filename", "width", "height", "class", *CORNERS, "crowd", "difficult", "split")
    return {"annotations.csv": csv_text(header, rows)}


def _voc(dataset: Dataset, places: Places) -> dict[str, str]:
    for name in filter(re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]").search, dataset.classes):
        raise DatasetError(f"XML cannot hold the control character in the class {name!r}; rename it")

    def fill(parent: Element, **texts: object) -> None:
        for tag, text in texts.items():
            SubElement(parent, tag).text = str(text)

    files, lists = {}, defaultdict(list)
    for sample, place in zip(dataset.samples, places, strict=True):
        root = Element("annotation")
        fill(root, folder=place.parent, filename=place.name)
        if sample.size:
            fill(SubElement(root, "size"), **sample.size._asdict(), depth=3)
        for own in sample.objects:
            element, difficult = SubElement(root, "object"), int(own["difficult"] or own["crowd"])
            fill(
                element,
                name=dataset.classes[own["label"]],
                pose="Unspecified",
                truncated=0,
                difficult=difficult,
            )
            values = (
                np.format_float_positional(value, _DIGITS, trim="-") for value in own["box"] + ONE_BASED
            )
            fill(SubElement(element, "bndbox"), **dict(zip(CORNERS, values, strict=True)))
        indent(root)
        files[f"Annotations/{place.stem}.xml"] = tostring(root, "unicode") + "\n"
        for split in sample.splits:
            lists[f"ImageSets/Main/{as_file_name(split)}.txt"].append(f"{place.stem}\n")
    return files | {name: "".join(lines) for name, lines in lists.items()}


def _yolo_folder(sample: Sample) -> str:
    split = next(
        (name for name in ("test", "val", "train") if name in sample.splits), min(sample.splits, default="")
    )
    return f"images/{as_file_name(split)}"


def _yolo(dataset: Dataset, places: Places) -> dict[str, str]:
    files = {}
    for sample, place in zip(dataset.samples, places, strict=True):
        if not (sample.size and min(sample.size) > 0):
            raise DatasetError(
                f"YOLO's boxes are fractions of the image, and the size of {sample.path} is unknown"
            )
        starts, ends = np.split(sample.objects["box"] / np.tile(sample.size, 2), 2, axis=1)
        rows = zip(sample.objects["label"], np.hstack([(starts + ends) / 2, ends - starts]), strict=True)
        lines = (
            f"{label} {x:.8f} {y:.8f} {width:.8f} {height:.8f}\n" for label, (x, y, width, height) in rows
        )
        files[str(PurePosixPath("labels", *place.parent.parts[1:], f"{place.stem}.txt"))] = "".join(lines)
    folders = {place.parent.name: str(place.parent) for place in places}
    config = {split: folders[split] for split in ("train", "val", "test") if split in folders}
    names = {"names": dict(enumerate(dataset.classes))}
    return files | {"data.yaml": yaml.safe_dump(config | names, allow_unicode=True, sort_keys=False)}


WRITERS = {
    writer.name: writer
    for writer in (
        Writer("coco", ".json", _coco, one_file=True),
        Writer(
            "voc",
            ".xml",
            _voc,
            lambda _: "JPEGImages",
            loses=("crowd as difficult", "areas", "unused classes"),
        ),
        Writer("yolo", ".txt", _yolo, _yolo_folder, loses=("marks", "areas", "several splits")),
        Writer("csv", ".csv", _csv, one_file=True, loses=("areas", "unused classes")),
    )
}


def writer_named(name: str) -> Writer:
    if name.lower() not in WRITERS:
        raise SettingError(f"a dataset cannot be written as {name!r}; choose from {', '.join(WRITERS)}")
    return WRITERS[name.lower()]
