"""Ultralytics' folders `images` and `labels`, with a `data.yaml`."""

from pathlib import PurePosixPath

import numpy as np
import yaml

from frcnn.core.console import log
from frcnn.core.tracing import joined, traced
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.envelopes import corners
from frcnn.data.formats.yolo_config import PLACEHOLDERS
from frcnn.data.outlines import has_outline
from frcnn.data.writers.common import Places, known_size, only_polygon, shapes_of, split_folder, steadied

_UNLABELLED = "unlabelled"


def image_folder(sample: Sample) -> str:
    """Beside the others, an image that nobody has labelled would be a background."""
    return split_folder(sample) if sample.labelled else _UNLABELLED


def files(dataset: Dataset, places: Places) -> dict[str, str]:
    labels = {
        str(PurePosixPath("labels", *place.parent.parts[1:], f"{place.stem}.txt")): _rows(sample)
        for sample, place in zip(dataset.samples, places, strict=True)
        if sample.labelled
    }
    return labels | {"data.yaml": _config(dataset, places)}


def _rows(sample: Sample) -> str:
    if has_outline(sample.objects).any():
        return _polygon_rows(sample)
    starts, ends = np.split(sample.objects["box"] / np.tile(known_size(sample, "YOLO"), 2), 2, axis=1)
    rows = zip(sample.objects["label"], np.hstack([(starts + ends) / 2, ends - starts]), strict=True)
    return "".join(
        f"{label} {x:.8f} {y:.8f} {width:.8f} {height:.8f}\n" for label, (x, y, width, height) in rows
    )


def _polygon_rows(sample: Sample) -> str:
    """Ultralytics reads a file as all boxes or all polygons, so a box among polygons becomes its corners."""
    size, rows = known_size(sample, "YOLO"), []
    for record, shape in zip(sample.objects, shapes_of(sample), strict=True):
        points = only_polygon(shape)
        if points is None or (points < 0).any() or (points > size).any():
            parts = traced(shape, size) if shape else []
            points = joined(parts) if parts else np.array(corners(*record["box"]))
        fractions = (steadied(points) / size).ravel().tolist()
        rows.append(f"{record['label']} {' '.join(f'{value:.8f}' for value in fractions)}\n")
    return "".join(rows)


def _config(dataset: Dataset, places: Places) -> str:
    folders = {place.parent.name: str(place.parent) for place in places if str(place.parent) != _UNLABELLED}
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
    if has_outline(dataset.all_objects()).any():
        config["task"] = "segment"
    config["names"] = dict(enumerate(dataset.classes))
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
