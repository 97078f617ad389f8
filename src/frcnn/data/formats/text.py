"""A text file for each image, with a class's name and a box's corners in each row."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from frcnn.data.box_layouts import are_fractions, as_corners, class_column, layout_of
from frcnn.data.builder import ImageLabels, NamedBox, read_each
from frcnn.data.dataset import MAX_FRACTION, Dataset
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import (
    RESEMBLES,
    Claim,
    claim_files,
    claim_rows,
    first_text,
    most_confident,
    row_patterns,
)
from frcnn.data.images import inspect_image
from frcnn.data.objects import make_objects
from frcnn.data.tables import finite_numbers, is_number, numbered_fields, split_fields
from frcnn.utils.errors import ImageError

_ROW = "name left top right bottom"
_SAMPLED_FILES = 200


def claim(folder: Folder) -> Claim | None:
    numbered = [
        path
        for path in folder.with_suffix(".txt")
        if any(re.fullmatch("[fn](?=.*n)[fn]{4}", shape) for shape in folder.sniff(row_patterns, path))
    ]
    doubt = (
        "has a number and four values in pixels in each row. They may be a class and corners, "
        "which --format text reads, or YOLO's centre and size, which must be fractions of the image"
    )
    return most_confident(
        claim_rows(folder, r"w+[fn]{4}w?|[fn]{4}w+", _ROW, r"w+[fn]{3,6}w?"),
        claim_files(numbered, doubt, RESEMBLES + 0.2),
    )


def read(folder: Folder, files: list[Path]) -> Dataset:
    lines = (line for path in files[:_SAMPLED_FILES] for line in first_text(path).splitlines())
    is_number_last = class_column(split_fields(line, 5) for line in lines) == 4
    parse = partial(_object, is_number_last=is_number_last)
    dataset = read_each(folder, files, lambda p: ImageLabels(p).read("line", numbered_fields(p, 5), parse))
    values = dataset.all_objects()["box"]
    layout = layout_of(values)
    in_fractions = are_fractions(values)
    if layout == "corners" and not in_fractions:
        return dataset
    unit = "fractions of the image" if in_fractions else "pixels"
    warnings = [
        f"{files[0]} and its like are not `{_ROW}` in pixels; each box was read as its {layout}, in {unit}"
    ]
    samples = []
    for sample in dataset.samples:
        try:
            scale = np.tile(inspect_image(sample.path)[0], 2) if in_fractions else 1
        except ImageError as error:
            warnings.append(f"{error}; it was left out")
            continue
        boxes = as_corners(sample.objects["box"], layout) * scale
        objects = make_objects(boxes, sample.objects["label"], difficult=sample.objects["difficult"])
        samples.append(replace(sample, objects=objects))
    return replace(dataset.with_samples(samples), warnings=(*warnings, *dataset.warnings))


def _object(fields: list[str], *, is_number_last: bool) -> NamedBox:
    difficult = len(fields) > 5 and fields[-1].lower() == "difficult"
    if difficult:
        fields = fields[:-1]
    is_name_last = not is_number(fields[-1]) or (is_number_last and is_number(fields[0]))
    words, numbers = (fields[4:], fields[:4]) if is_name_last else (fields[:-4], fields[-4:])
    # A name may end in a whole number, as `speed limit 30` does. A fraction there is a detection's score.
    if not words or (len(words) > 1 and is_number(words[-1]) and not words[-1].isdecimal()):
        raise ValueError(f"{' '.join(fields)[:60]!r} is not `{_ROW}`")
    box = finite_numbers(numbers)
    if is_number(words[0]) and max(box) <= MAX_FRACTION:
        raise ValueError(f"{' '.join(fields)[:60]!r} is a row of YOLO, not `{_ROW}`")
    return NamedBox(" ".join(words), box, difficult=difficult)
