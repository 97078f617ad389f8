"""YOLO: a text file for each image, with a class's index and a box in fractions of the image in each row."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.box_layouts import keypoint_shape
from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, NamedPoints
from frcnn.data.dataset import Dataset
from frcnn.data.deferred import LazyShape
from frcnn.data.folder import Folder
from frcnn.data.formats import yolo_config
from frcnn.data.formats.claims import LIKELY, POSSIBLE, RESEMBLES, Claim, claim_files, row_patterns
from frcnn.data.formats.unread import holds_predictions, unread_warnings
from frcnn.data.formats.yolo_config import Config, folder_for
from frcnn.data.formats.yolo_scope import ConfigLookup, NameLists, is_name_list
from frcnn.data.geometry import Box, Point, box_from_centre, quadrilateral
from frcnn.data.images import inspect_image
from frcnn.data.tables import finite_numbers, is_number, numbered_fields, to_number
from frcnn.structures.boxes import Size
from frcnn.structures.shapes import Polygons
from frcnn.utils.errors import DatasetError, ImageError
from frcnn.utils.iteration import grouped

_ROW = "class x y width height"
_ROW_SHAPE = re.compile("[fn]f{4}[fn]*")
_MAX_COORDINATE = 2
_SAMPLED_FILES = 200
_ROTATED_ROW = 9  # numbers
_ROW_WITH_ONE_MORE = 6
# An angle's unit and sense differ from one tool to the next.
_NO_ANGLE = "a rotated box needs four corners, and not an angle"
_UNREAD = Polygons(())  # marks that a row is a polygon


@dataclass(frozen=True, slots=True)
class _File:
    """What a first look at a label file shows. A large dataset's polygons would not fit in memory."""

    path: Path
    image: Path
    indices: frozenset[int]
    row_lengths: frozenset[int]
    untracked_lengths: frozenset[int]
    """Of the rows whose last number cannot be a track's id."""


class _Layout(NamedTuple):
    """What a dataset's long rows hold, where one row cannot show it."""

    keypoint_values: int
    has_scores: bool
    """Whether a score comes before the track's id. The two would pass for a point."""
    is_rotated: bool


def claim(folder: Folder) -> Claim | None:
    texts = [path for path in folder.with_suffix(".txt") if not is_name_list(path)]
    with_rows = dict.fromkeys(
        path for path in texts if any(map(_ROW_SHAPE.fullmatch, folder.sniff(row_patterns, path)))
    )
    configs = yolo_config.config_files(folder)
    files = [path for path in texts if path in with_rows or folder.image_of(path)]
    if paired := list(filter(folder.image_of, with_rows)):
        first = next((path for path in paired if not holds_predictions(folder, path)), None)
        return Claim(LIKELY if first else POSSIBLE, f"{first or paired[0]} has rows of `{_ROW}`", files)
    if with_rows:
        reason = f"{next(iter(with_rows))} has rows of `{_ROW}`, but no image has its name"
        return Claim(RESEMBLES + 0.1, reason, files)
    # Empty label files show the format only beside a list of names.
    is_empty = any(not folder.sniff(row_patterns, path) for path in files)
    if is_empty and (configs or any(map(is_name_list, folder.files))):
        return claim_files(files, "and its like hold no rows, but there is a list of classes", POSSIBLE)
    if configs:
        hint = "names classes, but no label files are here; if it says where they are, name that file"
        return Claim(RESEMBLES - 0.1, f"{configs[0]} {hint}", files)
    return None


def read(folder: Folder, files: list[Path]) -> Dataset:
    configs = []
    warnings = []
    for path in yolo_config.config_files(folder):
        try:
            configs.append(yolo_config.load(path))
        except DatasetError as error:
            if not configs and path.stem == "data" and path.suffix != ".data":
                raise
            warnings.append(f"{error}; it was not used")
    if any(config.is_darknet for config in configs):  # it comes with the broken configs of other datasets
        warnings.clear()
    return _read(DatasetBuilder(folder, warnings=warnings), files, configs, lists_unread=True)


def read_config(path: Path) -> Dataset:
    """The dataset that a YAML or `.data` file describes."""
    config = yolo_config.load(path)
    folder = folder_for(config)
    found = claim(folder)
    if found is None or not found.files:
        places = " or ".join(written for _, written in config.entries) or "its folder"
        raise DatasetError(
            f"{path} leads to no images with YOLO labels in {places}; check its `path` and splits"
        )
    builder = DatasetBuilder(folder, warnings=list(folder.warnings))
    return _read(builder, found.files, [config], lists_unread=False)


def _read(
    builder: DatasetBuilder, paths: list[Path], configs: list[Config], *, lists_unread: bool
) -> Dataset:
    scope = ConfigLookup(builder.folder, configs)
    warnings = builder.warnings
    files = _files(builder, _without_predictions(builder, scope, paths, lists_unread=lists_unread))
    if scope.is_declared:
        cause = "it belongs to none of the splits that the dataset's YAML or .data file declares"
        outside = {file.path: cause for file in files if scope.config_of(file.image) is None}
        warnings += unread_warnings(outside if lists_unread else {})
        files = [file for file in files if file.path not in outside]

    config_of = _configs(files, scope, NameLists(builder.folder), warnings)
    used = list(dict.fromkeys(filter(None, config_of.values())))
    for config in used:
        builder.classes += config.names.values()
        builder.skeletons += filter(None, [config.skeleton])
        warnings += config.warnings
        if config.entries and not scope.listed[config]:
            warnings.append(
                f"none of the splits in {config.path} can be found, so every label file here was read"
            )
    if unnamed := [path for path, config in config_of.items() if config is None]:
        warnings.append(f"{unnamed[0]} has no data.yaml or classes.txt; classes are named by number")

    declared = {
        path: c.keypoint_values for path, c in config_of.items() if c and c.keypoint_values is not None
    }
    undeclared = [file for file in files if file.path not in declared]
    guessed = _keypoint_values(undeclared, warnings)
    has_scores = _have_scores_and_ids(
        [file for file in files if not declared.get(file.path, guessed)], warnings
    )
    is_rotated = _are_rotated(files, used, has_scores)
    if not is_rotated and (first := next((f for f in files if _ROW_WITH_ONE_MORE in f.row_lengths), None)):
        warnings.append(f"the sixth number in {first.path} and its like was left out; {_NO_ANGLE}")
    for file in files:
        try:
            layout = _Layout(declared.get(file.path, guessed), has_scores, is_rotated)
            labels = _labels(file, config_of[file.path], layout)
        except ImageError as error:
            builder.leave_out(file.image, error)
            continue
        builder.add(labels, frozenset(), file.image)
    dataset = builder.dataset(with_backgrounds=True)
    samples = (replace(sample, splits=scope.splits_of(sample.path)) for sample in dataset.samples)
    numberings = [config.names for config in used] or [{int(name): name for name in dataset.classes}]
    is_one_numbering = all(names == numberings[0] for names in numberings)
    return replace(dataset.with_samples(samples), class_indices=numberings[0] if is_one_numbering else {})


def _without_predictions(
    builder: DatasetBuilder, scope: ConfigLookup, paths: list[Path], *, lists_unread: bool
) -> list[Path]:
    """A project often keeps a model's output beside its labels, in the same form."""
    folder = builder.folder
    predictions = {}
    for path in paths:
        if not holds_predictions(folder, path):
            continue
        image = folder.image_of(path)
        if not (image and scope.is_listed(image) and folder.lies_with(path, image)):
            predictions[path] = "such files are a detector's results; to read them, name their folder"
    labels = [path for path in paths if path not in predictions]
    if predictions and not any(folder.sniff(row_patterns, path) for path in labels):
        first = next(iter(predictions))
        builder.warnings.append(
            f"{first} and its like seem to be a detector's results; they were taken for labels"
        )
        return paths
    builder.warnings += unread_warnings(predictions if lists_unread else {})
    return labels


def _files(builder: DatasetBuilder, paths: list[Path]) -> list[_File]:
    paired = dict.fromkeys(filter(builder.folder.image_of, paths), "")
    unpaired = (path for path in paths if path not in paired)
    builder.warnings += [f"{path} has no image of the same name; it was left out" for path in unpaired]
    files = []
    for path, image in builder.pair(paired):
        try:
            rows = [fields for _, fields in numbered_fields(path, 5)]
        except DatasetError as error:
            builder.leave_out(image, error)
            continue
        indices = frozenset(
            int(fields[0]) for fields in rows if fields[0].isdecimal() and len(fields[0]) < 10
        )
        untracked = frozenset(len(fields) for fields in rows if to_number(fields[-1]) % 1 != 0)
        files.append(_File(path, image, indices, frozenset(map(len, rows)), untracked))
    return files


def _configs(
    files: list[_File], scope: ConfigLookup, lists: NameLists, warnings: list[str]
) -> dict[Path, Config | None]:
    """What names the classes of each label file."""
    groups = grouped(((scope.config_of(file.image), file.path.parent), file) for file in files)
    config_of: dict[Path, Config | None] = {}
    for (config, home), group in groups.items():
        used = {index for file in group for index in file.indices}
        followed = config
        other = lists.of_labelimg(home)
        if config is None:
            followed = lists.nearest(home, used)
        elif config.is_darknet and config.entries and not scope.listed[config]:
            # Darknet comes with the `.data` files of other datasets, which list none of these images.
            followed = other or (config if config.path.stem == "obj" else lists.nearest(home, used) or config)
            other = config
        if config and followed and other and not other.agrees_with(followed, used):
            warnings.append(
                f"{other.path} and {followed.path} name the classes differently; the latter was followed"
            )
        config_of |= dict.fromkeys((file.path for file in group), followed)
    return config_of


def _sampled_rows(files: list[_File], lengths: set[int]) -> tuple[Path, list[list[float]]]:
    """The first file with rows of these lengths, and the numbers after the class in some such rows."""
    sampled = [file.path for file in files if file.row_lengths & lengths][:_SAMPLED_FILES]
    texts = (
        fields[1:] for path in sampled for _, fields in numbered_fields(path, 5) if len(fields) in lengths
    )
    return sampled[0], [finite_numbers(fields) for fields in texts if all(map(is_number, fields))]


def _keypoint_values(files: list[_File], warnings: list[str]) -> int:
    """How many numbers follow each box, in a dataset that does not say whether its long rows are polygons."""
    lengths = {length for file in files for length in file.row_lengths if length > 6}  # a box may have none
    untracked = {length for file in files for length in file.untracked_lengths} & lengths
    shortest = min(lengths, default=0)
    if not lengths or max(lengths) > shortest + 2 or untracked - {shortest}:
        return 0
    first, rows = _sampled_rows(files, lengths)
    # If every row may end in a track's id, the keypoints may end before that, or before a score too.
    counts = [shortest - 5 - extra for extra in range(1 if untracked else 3) if shortest - 5 - extra >= 2]
    for count in counts:
        flags = {flag for row in rows for flag in row[6 : 4 + count : 3]}
        # A keypoint's third number says whether it is visible. No polygon has a point at 2, or half a point.
        has_flags = count % 3 == 0 and flags <= {0, 1, 2} and (2 in flags or count % 2)
        # A single keypoint is as long as a triangle with a track's id, which seldom makes a box in the image.
        if has_flags and (count > 3 or (count == counts[0] and keypoint_shape([row[:7] for row in rows]))):
            warnings.append(
                f"{first} and its like have no `kpt_shape`; each row was read as a box and keypoints"
            )
            return count
    for count in counts:
        if shape := keypoint_shape([row[: 4 + count] for row in rows]):
            raise DatasetError(
                f"the rows of {first} and its like may be boxes with keypoints, or polygons; "
                f"say which in data.yaml, with `kpt_shape: {list(shape)}` or `task: segment`"
            )
    return 0


def _have_scores_and_ids(files: list[_File], warnings: list[str]) -> bool:
    """Whether the rows that could be polygons end in a score and an id, as Ultralytics' tracks do."""
    lengths = {length for file in files for length in file.row_lengths if length > 6 and length % 2}
    if not lengths or any(file.untracked_lengths & lengths for file in files):
        return False
    first, rows = _sampled_rows(files, lengths)
    ids = {row[-1] for row in rows}
    # Polygons may all end on the image's last line, but would hardly all touch it with that point alone.
    is_one_track = ids == {1} and len(rows) > 1 and not any(1 in row[1:-1:2] for row in rows)
    if not (max(ids, default=0) > 1 or is_one_track) or not all(0 <= row[-2] <= 1 for row in rows):
        return False
    warnings.append(
        f"the last two numbers in the rows of {first} and its like were taken for a score and a track's id"
    )
    return True


def _are_rotated(files: list[_File], configs: list[Config], has_scores: bool) -> bool:
    """Few datasets state their task, but in those of outlines some polygon has more than four corners."""
    if tasks := {config.task for config in configs} & {"obb", "segment"}:
        return tasks == {"obb"}
    return (
        max((length for file in files for length in file.row_lengths), default=0)
        == _ROTATED_ROW + 2 * has_scores
    )


def _labels(file: _File, config: Config | None, layout: _Layout) -> ImageLabels:
    size, _ = inspect_image(file.image)
    # Undeclared keypoints are known by their visibility flags, and so have three numbers.
    names = (
        config.skeleton.names
        if config and config.skeleton
        else tuple(map(str, range(layout.keypoint_values // 3)))
    )

    def parse(fields: list[str]) -> NamedBox:
        index, (x1, y1, x2, y2), points = _parse_row(fields, layout)
        box = x1 * size.width, y1 * size.height, x2 * size.width, y2 * size.height
        name = config.name_of(index, file.path) if config else str(index)
        keypoints = _keypoints(fields[5 : 5 + layout.keypoint_values], names, size, layout)
        return NamedBox(name, box, outline=_UNREAD if points else None, keypoints=keypoints).with_corners(
            _corners(points, size, layout)
        )

    labels = ImageLabels(file.path, size=size, read_outlines=partial(_outlines, file.path, size, layout))
    return labels.read("line", numbered_fields(file.path, 5), parse)


def _keypoints(fields: list[str], names: tuple[str, ...], size: Size, layout: _Layout) -> NamedPoints | None:
    if (
        not names
        or len(fields) < layout.keypoint_values
        or len(fields) not in (2 * len(names), 3 * len(names))
    ):
        return None
    values = np.reshape(finite_numbers(fields), (len(names), -1))
    if values.shape[1] == 3:
        visibility = values[:, 2].round().clip(0, 2)
    else:  # a point that was not labelled is at 0, 0, or is negative
        visibility = np.where(values.any(axis=1) & (values >= 0).all(axis=1), 2, 0)
    return NamedPoints(names, np.column_stack([values[:, :2] * size, visibility]))


def _outlines(path: Path, size: Size, layout: _Layout) -> list[LazyShape]:
    outlines: list[LazyShape] = []
    for _, fields in numbered_fields(path, 5):
        with suppress(ValueError):  # the row was reported and left out
            points = _parse_row(fields, layout)[2]
            _corners(points, size, layout)
            outlines.append(Polygons.of(np.reshape(points, (-1, 2)) * size))
    return outlines


def _corners(points: list[float], size: Size, layout: _Layout) -> list[Point] | None:
    if not (points and layout.is_rotated):
        return None
    return quadrilateral((np.reshape(points, (-1, 2)) * size).tolist())


def _parse_row(fields: list[str], layout: _Layout) -> tuple[int, Box, list[float]]:
    """A row's class, its corners as fractions of the image, and its polygon if it has one."""
    try:
        index, *values = finite_numbers(fields)
    except ValueError:
        index = -1
        values = []
    if layout.is_rotated and len(fields) == _ROW_WITH_ONE_MORE:
        raise ValueError(_NO_ANGLE)
    keypoint_values = layout.keypoint_values
    has_id = len(values) > 5 and values[-1].is_integer()
    if keypoint_values:
        is_box = len(values) in (4, 5) or 0 <= len(values) - 4 - keypoint_values <= 1 + has_id
    else:
        if has_id and len(values) % 2:
            del values[-1]
        elif has_id and (layout.has_scores or values[-1] > _MAX_COORDINATE):
            del values[-2:]
        is_box = len(values) in (4, 5)  # a score or an id may come last
    is_polygon = not keypoint_values and len(values) >= 6 and len(values) % 2 == 0  # or a turned box
    if index < 0 or not float(index).is_integer() or not (is_box or is_polygon):
        keypoints = f" and {keypoint_values} numbers for its keypoints" if keypoint_values else ""
        raise ValueError(f"{' '.join(fields)[:60]!r} is not `{_ROW}`{keypoints}")
    xs = values[::2]
    ys = values[1::2]
    box = box_from_centre(*values[:4]) if is_box else (min(xs), min(ys), max(xs), max(ys))
    if max(box) > _MAX_COORDINATE:
        raise ValueError("the values are not fractions of the image")
    return int(index), box, [] if is_box else values
