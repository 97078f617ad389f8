"""VisDrone DET: a text file for each image in an `annotations` folder."""

import re
from pathlib import Path

import numpy as np

from frcnn.data.attributes import FLAG_STORE, flag_indices
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import first_bytes, outermost
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import CERTAIN, Claim, claim_files
from frcnn.data.images import inspect_image
from frcnn.data.objects import make_objects
from frcnn.data.tables import read_rows, to_numbers
from frcnn.utils.errors import DatasetError, ImageError

CLASSES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
"""Categories 1 to 10. 0 is an ignored region, and 11 is any other object."""
ROW = "x y w h score category"
OPTIONAL = "truncation occlusion"
_OTHERS = len(CLASSES) + 1


def claim(folder: Folder) -> Claim | None:
    texts = folder.with_suffix(".txt")
    files = outermost(path for path in texts if path.absolute().parent.name.lower() == "annotations")
    eight_numbers = rb"(?m)^\W*(?:-?[\d.]+[,;\t ]+){4}[01][,;\t ]+\d+(?:[,;\t ]+-?\d+){2}[,;\s]*$"
    if not any(re.search(eight_numbers, first_bytes(path, 1000)) for path in files):
        return None
    return claim_files(files, "and its like have rows of eight numbers", CERTAIN)


def read(folder: Folder, files: list[Path]) -> Dataset:
    samples = []
    warnings = []
    for path in files:
        table = read_rows(path, ROW, optional=OPTIONAL)
        values = table.numbers(*ROW.split())
        categories = values[:, 5]
        if (unknown := ~np.isin(categories, range(_OTHERS + 1))).any():
            row = int(unknown.argmax())
            raise DatasetError(f"{table.where(row)}: the category is {categories[row]:g}, not 0 to {_OTHERS}")
        classed = (categories > 0) & (categories < _OTHERS)
        crowd = np.where(classed, values[:, 4] == 0, categories == 0)
        flags = flag_indices(*(to_numbers(table.columns[name]) > 0 for name in OPTIONAL.split()))
        boxes = make_objects(values[:, :4], categories - 1, xywh=True, crowd=crowd, attributes=flags)
        splits = folder.splits_of(path)
        image = folder.find_image(path.stem, path.parent, splits)
        image = image or path.absolute().parents[1] / "images" / f"{path.stem}.jpg"
        try:
            size, _ = inspect_image(image)
        except ImageError as error:
            size = None
            if (categories == 0).any():
                warnings.append(f"{error}, so its ignored regions are not cut off at its edges")
        samples.append(
            Sample(
                path.stem, image, path, boxes[classed], size, splits, boxes[~classed], attributes=FLAG_STORE
            )
        )
    return Dataset(folder.root, CLASSES, tuple(samples), tuple(warnings))
