"""KITTI's objects: a text file for each image, with a box in the image and one in space in each row."""

from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from frcnn.data.attributes import attributes_of
from frcnn.data.builder import ImageLabels, NamedBox, read_each
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_lines
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_rows
from frcnn.data.tables import finite_numbers, is_number, numbered_fields, to_number

_ROW = "class truncated occluded alpha left top right bottom, and 7 more numbers"
_IGNORED = "DontCare"


def claim(folder: Folder) -> Claim | None:
    return claim_rows(folder, r"w+[fn]{14,15}", _ROW, r"([fn]{2})?w+[fn]{7,}")


def read(folder: Folder, files: list[Path]) -> Dataset:
    dataset = read_each(folder, files, _read_labels)
    splits_of = defaultdict(set)
    # The labelled images all lie in `training`, and lists divide them. Those of `test.txt` are other images.
    for path in folder.with_suffix(".txt"):
        if path.parent.name.lower() == "imagesets" and path.stem in ("train", "val", "trainval"):
            for stem in read_lines(path):
                splits_of[stem].add(path.stem)
    return dataset.with_samples(
        replace(sample, splits=frozenset(splits_of.get(sample.path.stem, sample.splits)))
        for sample in dataset.samples
    )


def _read_labels(path: Path) -> ImageLabels:
    return ImageLabels(path).read("line", numbered_fields(path, 8), _object).ignore_class(_IGNORED)


def _object(fields: list[str]) -> NamedBox:
    words = list(takewhile(lambda text: not is_number(text), fields))
    numbers = fields[len(words) :]
    if not words or len(numbers) not in (7, 14, 15):  # some tools stop after the box, and some add a score
        raise ValueError(f"{' '.join(fields)[:60]!r} is not `{_ROW}`")
    truncated, occluded = map(to_number, numbers[:2])
    flags = {"truncated": truncated > 0, "occluded": occluded in (1, 2)}  # 3 is unknown
    return NamedBox(" ".join(words), finite_numbers(numbers[3:7]), attributes=attributes_of(flags))
