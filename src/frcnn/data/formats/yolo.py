"""YOLO: a text file for each image, with class names in a `data.yaml` or a list."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn.core.errors import DatasetError, ImageError
from frcnn.data.dataset import Dataset, Sample, canonical_split, join, make_objects
from frcnn.data.files import (
    Folder,
    numbered_lines,
    opening,
    read_lines,
    read_yaml,
    splits_named_in,
    written_path,
)
from frcnn.data.images import inspect_image, is_image
from frcnn.data.tables import split_fields

CONFIG_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")

_Row = tuple[int, list[float]]  # class, and corners as fractions of the image


def find(folder: Folder) -> list[Path]:
    """The label files, provided that at least one belongs to an image and has a YOLO row."""
    files = [path for path in folder.with_suffix(".txt") if not _is_name_list(path)]
    paired = (path for path in files if folder.image_of(path))
    # Empty label files show the format only beside a list of names.
    named = any(_is_name_list(path) or path.name.lower() == "data.yaml" for path in folder.files)
    return files if any(_has_a_row(path) or (named and not path.stat().st_size) for path in paired) else []


def read(folder: Folder, files: list[Path], config_path: Path | None = None) -> Dataset:
    config_path, config = _find_config(folder, config_path)
    warnings: list[str] = []
    labelled: list[tuple[Sample, list[_Row]]] = []
    described = []
    for path in files:
        image = folder.image_of(path)
        if image is None:
            if _has_a_row(path):
                warnings.append(f"{path} has no image of the same name; it was left out")
            continue
        described.append(image)
        try:
            size, _ = inspect_image(image)
        except ImageError as error:
            warnings.append(f"{error}; it was left out")
            continue
        sample = Sample(image.stem, image, path, size=size, splits=folder.splits_of(image))
        rows = _rows(path, warnings)
        if rows is not None:
            labelled.append((sample, rows))

    name_lists = [path for path in folder.files if _is_name_list(path)]
    by_names = defaultdict(list)
    for sample, rows in labelled:
        by_names[config_path or _nearest(name_lists, sample.source)].append((sample, rows))
    parts = [_named(path, config, entries, warnings) for path, entries in by_names.items()]
    parts.append(Dataset(folder.root, (), tuple(folder.backgrounds(described)), tuple(warnings)))
    return _with_listed_splits(join(folder.root, parts), folder, config)


def _is_name_list(path: Path) -> bool:
    return path.name.lower() in _NAME_LISTS or path.suffix.lower() == ".names"


def _nearest(name_lists: list[Path], label_file: Path) -> Path | None:
    """labelImg writes a list into each folder, and the lists need not agree."""
    return max(name_lists, key=lambda path: len(set(path.parents) & set(label_file.parents)), default=None)


def _has_a_row(path: Path) -> bool:
    data = opening(path)
    five_numbers, a_fraction = rb"(?m)^[^\w\n]*\d[\d.e+]*([ \t,;]+[-\d.,eE+]+){4}", rb"\.|,\d+[ \t;]"
    return bool(re.search(five_numbers, data) and re.search(a_fraction, data))


def _parse_row(line: str) -> _Row:
    label, *values = (float(field.replace(",", ".")) for field in split_fields(line, 5))
    if not (label.is_integer() and label >= 0 and all(map(math.isfinite, values))):
        raise ValueError
    if len(values) in (4, 5):  # a fifth is a score
        x, y, width, height = values[:4]
        return int(label), [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError
    xs, ys = values[::2], values[1::2]  # a polygon, or a turned box's corners
    return int(label), [min(xs), min(ys), max(xs), max(ys)]


def _rows(path: Path, warnings: list[str]) -> list[_Row] | None:
    """A label file's rows, or None if none can be read, so that its image does not pass for background."""
    try:
        lines = [(number, line) for number, line in numbered_lines(path) if not line.startswith("#")]
    except DatasetError as error:
        warnings.append(f"{error}; its image was left out")
        return None
    rows = []
    for number, line in lines:
        try:
            label, corners = _parse_row(line)
        except ValueError:
            warnings.append(
                f"{path}, line {number}: {line[:60]!r} is not `class x y width height`; it was left out"
            )
            continue
        if max(corners) > 2:
            warnings.append(
                f"{path}, line {number}: the values are not fractions of the image; it was left out"
            )
        else:
            rows.append((label, corners))
    return rows if rows or not lines else None


def _find_config(folder: Folder, given: Path | None) -> tuple[Path | None, dict[str, Any]]:
    """The outermost YAML file that names the classes."""
    found = sorted(folder.with_suffix(*CONFIG_SUFFIXES), key=lambda p: (len(p.parts), p.stem != "data"))
    for path in [given] if given else found:
        loaded = read_yaml(path)
        config = {key.lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
        if "names" in config:
            return path, config
        if given or path.stem == "data":
            raise DatasetError(f"{path} has no `names`; list the class names under that key")
    return None, {}


def _class_names(path: Path, config: dict[str, Any]) -> dict[int, str]:
    if not config:
        return dict(enumerate(read_lines(path)))
    names = config["names"]
    if isinstance(names, list):
        names = {str(label): name for label, name in enumerate(names)}
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in names.items()):
        raise DatasetError(f"{path}: `names` must be a list of class names, or map numbers to names")
    return dict(sorted((int(label), name.strip() or label) for label, name in names.items()))


def _named(
    names_path: Path | None,
    config: dict[str, Any],
    entries: list[tuple[Sample, list[_Row]]],
    warnings: list[str],
) -> Dataset:
    """The dataset of the label files that share one list of class names."""
    if names_path:
        names = _class_names(names_path, config)
    else:
        names = {label: str(label) for label in sorted({label for _, rows in entries for label, _ in rows})}
        warnings.append(
            f"{entries[0][0].source} has no data.yaml or classes.txt; classes are named by number"
        )
    position = {label: place for place, label in enumerate(names)}
    samples = []
    for sample, rows in entries:
        if unnamed := {label for label, _ in rows} - names.keys():
            raise DatasetError(
                f"{sample.source} uses class {min(unnamed)}, but {names_path} names only {len(names)} "
                "classes, counted from 0; add the missing names to it"
            )
        assert sample.size is not None
        scale = [*sample.size, *sample.size]
        boxes = [[value * side for value, side in zip(corners, scale, strict=True)] for _, corners in rows]
        samples.append(replace(sample, objects=make_objects(boxes, [position[label] for label, _ in rows])))
    return Dataset(names_path or Path(), tuple(names.values()), tuple(samples))


def _with_listed_splits(dataset: Dataset, folder: Folder, config: dict[str, Any]) -> Dataset:
    """Apply the splits that the YAML file or lists such as `train.txt` define, over folder names."""
    entries = [(canonical_split(key), value) for key, value in config.items() if splits_named_in(key)]
    entries = entries or [
        (canonical_split(path.stem), path.name)
        for path in folder.with_suffix(".txt")
        if path.parent == folder.root and canonical_split(path.stem) in splits_named_in(path.stem)
    ]
    listed = defaultdict(set)
    for split, value in entries:
        for written in value if isinstance(value, list) else [value]:
            for image in _images_at(written, folder) if isinstance(written, str) else ():
                listed[image].add(split)
    return dataset.holding(
        replace(sample, splits=frozenset(listed[sample.path])) if sample.path in listed else sample
        for sample in dataset.samples
    )


def _images_at(written: str, folder: Folder) -> list[Path]:
    """The images of a folder or a list. Its path is often another machine's, so only its end is trusted."""
    parts = [part for part in written_path(written).parts if part not in ("/", "..")]
    endings = (folder.root.joinpath(*parts[start:]) for start in range(len(parts)))
    named = splits_named_in(parts[-2]) if len(parts) > 1 else frozenset()
    path = next((path for path in endings if path.exists()), None)
    if path is None or (named and path.parent == folder.root and path.name == "images"):
        return []
    if path.is_dir():
        return [image for image in folder.images if image.is_relative_to(path)]
    lines = [line for line in read_lines(path) if is_image(Path(line))]
    return [image for line in lines if (image := folder.find_image(line, folder.root))]
