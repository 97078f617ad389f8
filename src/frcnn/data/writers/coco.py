"""COCO's JSON, with a few keys more for what it has no word for."""

import json
import math
import re
from collections.abc import Iterator

import numpy as np

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.writers.common import DIGITS, SCORE_DIGITS, ImagePaths, known_size
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.shapes import Polygons

_Id = int | str
_Entry = dict[str, object]


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    image_ids = _image_ids(dataset, image_paths)
    category_ids = _category_ids(dataset)
    keypoint_fields = _skeleton(dataset.skeleton) if dataset.skeleton else {}
    content = {
        "info": {},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": dataset.superclasses.get(name, name)}
            | keypoint_fields
            for category_id, name in zip(category_ids, dataset.classes, strict=True)
        ],
        "images": list(map(_image, image_ids, dataset.samples, map(str, image_paths))),
        "annotations": list(_annotations(dataset, image_ids, category_ids)),
    }
    return {"annotations.json": json.dumps(content, separators=(",", ":")) + "\n"}


def _skeleton(skeleton: Skeleton) -> _Entry:
    links = [[start + 1, end + 1] for start, end in skeleton.links]
    fields = {
        "keypoints": skeleton.names,
        "skeleton": links,
        "flip_idx": skeleton.flip,
        "sigmas": skeleton.sigmas,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _image_ids(dataset: Dataset, image_paths: ImagePaths) -> list[_Id]:
    """Ids that other detectors' results will fit: a COCO file's own, or else stems that are numbers."""
    ids: list[_Id] = []
    if dataset.category_ids:
        ids = [sample.id for sample in dataset.samples]
    elif all(re.fullmatch("[0-9]{1,15}", place.stem) for place in image_paths):
        ids = [int(place.stem) for place in image_paths]
    return ids if len(set(map(str, ids))) == len(dataset) else list(range(1, len(dataset) + 1))


def _category_ids(dataset: Dataset) -> list[_Id]:
    numberings = list(dataset.category_ids.values())
    id_of = {name: number for number, name in numberings[0].items()} if len(numberings) == 1 else {}
    if id_of.keys() == set(dataset.classes):
        return [id_of[name] for name in dataset.classes]
    return list(range(1, len(dataset.classes) + 1))


def _image(image_id: _Id, sample: Sample, file_name: str) -> _Entry:
    entry: _Entry = {"id": image_id, "file_name": file_name}
    if sample.size:
        entry |= sample.size._asdict()
    if sample.splits:
        entry["split"] = " ".join(sorted(sample.splits))
    if not sample.labelled:
        entry["labelled"] = False
    if sample.verified is not None:
        entry["verified"] = sorted(sample.verified)
    return entry


def _annotations(dataset: Dataset, image_ids: list[_Id], category_ids: list[_Id]) -> Iterator[_Entry]:
    objects = dataset.all_objects()
    bboxes = np.hstack([objects["box"][:, :2], objects["sides"]]).round(DIGITS).tolist()
    fields = ("image", "label", "area", "crowd", "difficult", "brushed", "score", "corners")
    shapes = (shape for sample in dataset.samples for shape in sample.outlines())
    attributes = (dict(pairs) for sample in dataset.samples for pairs in sample.object_attributes())
    rows = zip(bboxes, shapes, attributes, *(objects[field].tolist() for field in fields), strict=True)
    keypoints = dataset.all_keypoints()
    for number, row in enumerate(rows, 1):
        bbox, shape, others, image, label, area, crowd, difficult, brushed, score, corners = row
        entry: _Entry = {
            "id": number,
            "image_id": image_ids[image],
            "category_id": category_ids[label],
            "bbox": bbox,
            "area": round(area, DIGITS),
            "iscrowd": int(crowd or difficult),
        }
        if isinstance(shape, Polygons):
            entry["segmentation"] = [part.ravel().tolist() for part in shape.parts]
        elif shape:
            entry["segmentation"] = shape.encoded(known_size(dataset.samples[image], "COCO"))
        if not math.isnan(corners[0][0]):
            entry["corners"] = np.round(corners, DIGITS).tolist()
        if len(points := keypoints[number - 1].round(DIGITS).tolist()):
            entry["keypoints"] = [
                value for x, y, flag in points for value in ((x, y, int(flag)) if flag else (0, 0, 0))
            ]
            entry["num_keypoints"] = sum(flag > 0 for _, _, flag in points)
        if difficult:
            entry["difficult"] = 1
        # By `occluded` without `is_crowd`, the reader knows CVAT's masks from true crowds.
        if crowd and brushed:
            others.setdefault("occluded", False)
        elif entry["iscrowd"] and "occluded" in others:
            others["is_crowd"] = True
        if others:
            entry["attributes"] = others
        if not math.isnan(score):
            entry["score"] = round(score, SCORE_DIGITS)
        yield entry
