"""Ultralytics' folders `images` and `labels`, with a `data.yaml`."""

from functools import partial
from pathlib import PurePosixPath

import numpy as np
import yaml

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.formats.yolo_config import PLACEHOLDERS
from frcnn.data.geometry import corners
from frcnn.data.objects import Objects, corners_of, has_corners, has_keypoints
from frcnn.data.outlines import has_outline
from frcnn.data.writers.common import (
    ImagePaths,
    known_size,
    only_polygon,
    split_folder,
    stable_points,
)
from frcnn.structures.boxes import Floats
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.tracing import joined, traced
from frcnn.utils.console import log

_UNLABELLED = "unlabelled"


def image_folder(sample: Sample) -> str:
    """Beside the others, an image that nobody has labelled would be a background."""
    return split_folder(sample) if sample.labelled else _UNLABELLED


def task_of(objects: Objects) -> str:
    """Ultralytics needs all the rows of a dataset to be of one kind. Polygons must be the more common."""
    if has_keypoints(objects).any():
        return "pose"
    if 2 * int(has_outline(objects).sum()) >= max(len(objects), 1):
        return "segment"
    return "obb" if has_corners(objects).any() else "detect"


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    task = task_of(dataset.all_objects())
    skeleton = dataset.skeleton if task == "pose" else None
    rows = {"segment": _polygon_rows, "obb": _corner_rows}.get(task, partial(_box_rows, skeleton=skeleton))
    labels = {
        str(PurePosixPath("labels", *place.parent.parts[1:], f"{place.stem}.txt")): rows(sample)
        for sample, place in zip(dataset.samples, image_paths, strict=True)
        if sample.labelled
    }
    return labels | {"data.yaml": _config(dataset, image_paths, task)}


def _row(label: int, fractions: Floats) -> str:
    return f"{label} {' '.join(f'{value:.8f}' for value in fractions.ravel().tolist())}\n"


def _box_rows(sample: Sample, skeleton: Skeleton | None) -> str:
    size = known_size(sample, "YOLO")
    starts, ends = np.split(sample.objects["box"] / np.tile(size, 2), 2, axis=1)
    columns = [(starts + ends) / 2, ends - starts]
    if skeleton:
        points = sample.object_keypoints(skeleton) / (*size, 1)
        columns += list(np.where(points[..., 2:] > 0, points, 0).swapaxes(0, 1))
    return "".join(map(_row, sample.objects["label"], np.hstack(columns)))


def _corner_rows(sample: Sample) -> str:
    return "".join(
        map(_row, sample.objects["label"], corners_of(sample.objects) / known_size(sample, "YOLO"))
    )


def _polygon_rows(sample: Sample) -> str:
    """An object without an outline gets the corners of its box."""
    size = known_size(sample, "YOLO")
    rows = []
    for record, shape in zip(sample.objects, sample.outlines(), strict=True):
        points = only_polygon(shape)
        if points is None or (points < 0).any() or (points > size).any():
            parts = traced(shape, size) if shape else []
            points = joined(parts) if parts else np.array(corners(*record["box"]))
        rows.append(_row(record["label"], stable_points(points) / size))
    return "".join(rows)


def _config(dataset: Dataset, image_paths: ImagePaths, task: str) -> str:
    folders = {
        place.parent.name: str(place.parent) for place in image_paths if str(place.parent) != _UNLABELLED
    }
    splits: dict[str, str] = {name: folders[name] for name in ("train", "val", "test") if name in folders}
    # Ultralytics refuses a file without `train` and `val`. Test images stand in only if there are no others.
    others = sorted(path for name, path in folders.items() if name not in splits)
    stand_in = splits.get("train") or [*others, *splits.values(), "images"][0]
    placeholders = {name: stand_in for name in ("train", "val") if name not in splits}
    config: dict[str, object] = {"train": stand_in, "val": stand_in, **splits}
    if placeholders:
        config[PLACEHOLDERS] = placeholders
        log.warning(
            "the dataset has no %s split, which Ultralytics demands, so data.yaml gives %s for it; "
            "set images aside before you trust a score from Ultralytics",
            " or ".join(placeholders),
            stand_in,
        )
    if task != "detect":
        config["task"] = task
    if task == "pose" and dataset.skeleton:
        config |= _keypoint_fields(dataset.skeleton, len(dataset.classes))
    config["names"] = dict(enumerate(dataset.classes))
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)


def _keypoint_fields(skeleton: Skeleton, class_count: int) -> dict[str, object]:
    fields = {
        "kpt_shape": [len(skeleton.names), 3],
        "kpt_names": {label: list(skeleton.names) for label in range(class_count)},
        "flip_idx": list(skeleton.flip or ()),
        "skeleton": list(map(list, skeleton.links)),
        "kpt_oks_sigmas": list(skeleton.sigmas or ()),
    }
    return {key: value for key, value in fields.items() if value}
