"""CityPersons: like COCO's file, with each box's height, its visible share and a flag to ignore it."""

import math
from dataclasses import replace
from pathlib import Path

import msgspec

from frcnn.data.dataset import Dataset
from frcnn.data.files import outermost, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats import coco
from frcnn.data.formats.claims import CERTAIN, Claim, claim_files, json_keys
from frcnn.data.joining import join

_OWN_KEYS = {"im_name", "vis_ratio"}
_PEDESTRIAN = coco.Category(1, "pedestrian")


class _Image(coco.Image, gc=False):
    im_name: str = ""


class _Annotation(coco.Annotation, gc=False):
    ignore: bool = False
    height: float | None = None
    vis_ratio: float = math.inf


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []


def claim(folder: Folder) -> Claim | None:
    files = [path for path in folder.with_suffix(".json") if folder.sniff(json_keys, path) & _OWN_KEYS]
    return claim_files(outermost(files), "has `im_name` or `vis_ratio`", CERTAIN)


def read(folder: Folder, files: list[Path]) -> Dataset:
    return join(folder.root, [_read_one(folder, path) for path in files])


def _read_one(folder: Folder, path: Path) -> Dataset:
    file = read_json(path, _File, "a CityPersons annotation file")
    images = [
        msgspec.structs.replace(image, file_name=image.file_name or image.im_name) for image in file.images
    ]
    # The benchmark has one class. Riders and the rest are neither pedestrians nor background.
    others = [coco.Category(key, "other") for key in {str(a.category_id) for a in file.annotations} - {"1"}]
    dataset = coco.assemble(
        folder,
        path,
        images,
        [_PEDESTRIAN, *others],
        file.annotations,
        crowd=[a.ignore and str(a.category_id) == "1" for a in file.annotations],
        height=[(a.bbox or [0])[-1] if a.height is None else a.height for a in file.annotations],
        visible=[a.vis_ratio for a in file.annotations],
    )
    samples = (
        replace(s, objects=s.objects[s.objects["label"] == 0], regions=s.objects[s.objects["label"] > 0])
        for s in dataset.samples
    )
    return replace(
        dataset.with_samples(samples), classes=("pedestrian",), category_ids={path: {1: "pedestrian"}}
    )
