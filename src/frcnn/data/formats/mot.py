"""MOTChallenge: a folder for each video, with the frames in `img1` and a row for each box in `gt/gt.txt`."""

import configparser
from pathlib import Path

import numpy as np

from frcnn.data.attributes import FLAG_STORE, flag_indices
from frcnn.data.builder import natural_order, recorded_size
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import read_lines, read_text
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import RESEMBLES, Claim, claim_files, most_confident, row_patterns
from frcnn.data.joining import join
from frcnn.data.objects import Objects, by_image, make_objects
from frcnn.data.tables import Table, optional_number, read_rows
from frcnn.structures.boxes import Flags, Floats
from frcnn.utils.errors import DatasetError

_ROW = "frame id left top width height"
# The rows of 2015 end in a place in the world, and later ones in a class and the visible fraction.
_OPTIONAL = "considered class visible z"
_PEDESTRIAN = 1
_LIKE_PEOPLE = (2, 7, 8, 12, 13)  # riders, people who stand still, distractors, reflections and crowds
_MAX_FRAMES = 1_000_000


def claim(folder: Folder) -> Claim | None:
    files = [
        path
        for path in folder.with_suffix(".txt")
        if "gt" in (path.stem.lower(), path.parent.name.lower())
        and any(len(shape) >= 6 and set(shape) <= {"f", "n"} for shape in folder.sniff(row_patterns, path))
    ]
    misnamed = [path for path in files if path.stem.lower() != "gt" and not folder.image_of(path)]
    return most_confident(
        claim_files([path for path in files if path.stem.lower() == "gt"], f"has rows of `{_ROW}`"),
        claim_files(misnamed, f"may have rows of `{_ROW}`, but is not called gt.txt", RESEMBLES + 0.05),
    )


def read(folder: Folder, files: list[Path]) -> Dataset:
    return join(folder.root, [_read_video(folder, path) for path in files])


def _read_video(folder: Folder, path: Path) -> Dataset:
    home = path.parent.parent if path.parent.name.lower() == "gt" else path.parent
    table = read_rows(path, _ROW, optional=_OPTIONAL)
    info = _sequence_info(home / "seqinfo.ini")
    frames = table.numbers("frame")[:, 0]
    is_faulty = (frames % 1 != 0) | (frames < 0) | (frames > _MAX_FRAMES)
    table.refuse(is_faulty, f"the frame is no whole number up to {_MAX_FRAMES:,}")
    length = int(np.clip(optional_number(info.get("seqlength")) or 0, 0, _MAX_FRAMES))
    image_folder = home / info.get("imdir", "img1")
    warnings: list[str] = []
    elsewhere = (image for image in folder.images_under(home) if image.stem[-1:].isdecimal())
    images = _by_frame(folder.images_under(image_folder) or list(elsewhere), frames, warnings)
    numbers = sorted({*frames.astype(int).tolist(), *(range(1, length + 1) or images)})

    classes, boxes, is_object, is_region = _boxes(path, table, warnings)
    boxes["image"] = np.searchsorted(numbers, frames)
    objects, regions = (
        by_image(boxes[kept], boxes["image"][kept], len(numbers)) for kept in (is_object, is_region)
    )
    size = recorded_size(*(optional_number(info.get(key)) for key in ("imwidth", "imheight")))
    name = home.absolute().name
    splits = folder.splits_of(path)
    suffix = info.get("imext", ".jpg")
    samples = []
    for index, number in enumerate(numbers):
        image = images.get(number) or image_folder / f"{number:06}{suffix}"
        key = f"{name}_{number:06}"
        samples.append(
            Sample(key, image, path, objects[index], size, splits, regions[index], attributes=FLAG_STORE)
        )
    return Dataset(path, classes, tuple(samples), tuple(warnings))


def _sequence_info(path: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_text(path) if path.is_file() else "")
    except configparser.Error as error:
        raise DatasetError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    return {key: value for section in parser.values() for key, value in section.items()}


def _by_frame(images: list[Path], frames: Floats, warnings: list[str]) -> dict[int, Path]:
    if all(image.stem.isdecimal() for image in images):
        numbered = {int(image.stem): image for image in images}
        if 0 not in numbered or 0 in frames:
            return numbered
    ordered = sorted(images, key=lambda image: natural_order(image.stem))
    warnings.append(
        f"{ordered[0]} and its like are not numbered from 1; they were taken as frames in that order"
    )
    return dict(enumerate(ordered, 1))


def _boxes(path: Path, table: Table, warnings: list[str]) -> tuple[tuple[str, ...], Objects, Flags, Flags]:
    """The classes, a box for each row, and which rows are objects and which are ignored regions."""
    values = table.numbers("left", "top", "width", "height")
    has_class = table.columns["z"] == ""
    considered = table.numbers("considered", default=1)[:, 0] != 0
    numbers, visible = table.numbers("class", "visible", default=-1).T
    numbers = np.where(has_class & (numbers >= 0), numbers, _PEDESTRIAN).astype(int)
    is_object = np.ones(len(table), bool)
    is_region = np.zeros(len(table), bool)
    # Some files have a 0 in every row, for want of a measure.
    visible = np.where(has_class & (visible >= 0) & (visible > 0).any(), visible, np.inf)
    occluded = visible < 1
    if (names_path := path.with_name("labels.txt")).is_file():  # CVAT's export, whose pixels count from 0
        names = dict(enumerate(read_lines(names_path), 1))
        visible[visible == 0] = np.inf  # which is how CVAT writes that a box is partly hidden
        table.refuse(~np.isin(numbers, list(names)), f"it uses a class that {names_path} does not name")
    else:
        values[:, :2] -= 1
        if (numbers[considered] == _PEDESTRIAN).all():
            names = {_PEDESTRIAN: "pedestrian"}
            is_object = numbers == _PEDESTRIAN
            is_region = np.isin(numbers, _LIKE_PEOPLE)
            if count := np.count_nonzero(~is_object & ~is_region):
                warnings.append(
                    f"{path} has {count} vehicles and occluders, which MOT does not score; they were left out"
                )
        else:
            names = {number: str(number) for number in np.unique(numbers).tolist()}
            warnings.append(f"{path} has no labels.txt beside it; classes are named by number")
    classes = tuple(dict.fromkeys(names.values()))
    label_of = {number: classes.index(name) for number, name in names.items()}
    boxes = make_objects(
        values,
        [label_of.get(number, 0) for number in numbers.tolist()],
        xywh=True,
        crowd=is_region,
        difficult=is_object & (~considered | (visible == 0)),
        visible=visible,
        attributes=flag_indices(np.zeros_like(occluded), occluded),
    )
    return classes, boxes, is_object, is_region
