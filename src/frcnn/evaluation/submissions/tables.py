"""A table with a row for each detection and a header, as `frcnn detect`, supervision and pandas write it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from frcnn.data.box_layouts import are_fractions
from frcnn.data.builder import UNNAMED
from frcnn.data.dataset import FRACTIONS
from frcnn.data.files import read_json, written_path
from frcnn.data.formats import csv
from frcnn.data.images import is_image
from frcnn.data.tables import Table, find_header, is_number, plain_name, read_csv, to_numbers, unguarded
from frcnn.evaluation.keypoints import with_keypoints
from frcnn.evaluation.results import (
    UNKNOWN,
    NameResolver,
    Results,
    image_scales,
    make_results,
    scores_or_one,
    warn_of_skipped,
)
from frcnn.evaluation.rotated import with_corners
from frcnn.evaluation.submissions.frames import frames_of, locate
from frcnn.evaluation.submissions.numbering import label_of_unnamed, names_by_index, names_by_number
from frcnn.structures.boxes import Floats, Ints
from frcnn.structures.keypoints import Skeleton
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

_FRAME = ("frame", "frameindex", "frameidx", "framenumber", "framenum", "frameno", "frameid")
_IMAGE = (
    *(name for name in csv.IMAGE_COLUMNS if name not in ("name", "id")),  # which are a class and a track here
    *("source", "video", "videoname", "videopath"),
)
_SCORE = ("score", *csv.CONFIDENCE_COLUMNS)
_CORNERS = tuple(f"corner{number}{axis}" for number in "1234" for axis in "xy")


def _fits(names: set[str]) -> bool:
    return csv.box_columns(names) is not None


def recognises(path: Path) -> bool:
    return find_header(path, _fits) is not None


def read(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    for path in files:
        if not (header := find_header(path, _fits)):
            if path.stat().st_size > len("\r\n"):  # supervision writes its header with the first row
                raise DatasetError(f"{path} {csv.NO_HEADER}")
            continue
        yield _results(read_csv(path, header, list(filter(None, header.names))), resolver, len(files) == 1)


def read_records(path: Path, resolver: NameResolver) -> Results:
    """The same rows as a JSON list."""
    records = read_json(path, list[dict[str, object]], "a list of detections")
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record):
        cells = ["" if record.get(key) is None else str(record[key]).strip() for record in records]
        columns[plain_name(key)] = np.array(cells, np.dtypes.StringDType())
    return _results(Table(path, np.arange(len(records)), columns, "entry"), resolver, is_alone=True)


def _results(table: Table, resolver: NameResolver, is_alone: bool) -> Results:
    if not (layout := csv.box_columns(set(table.columns))):
        raise DatasetError(f"{table.path} has no keys for a box, such as xmin, ymin, xmax and ymax")
    boxes, blanks = csv.read_boxes(table, *layout)
    has_box = np.isfinite(boxes).all(axis=1)
    if columns := _class_columns(table):  # a spreadsheet's total has sums, but no class
        has_box &= np.any([table.columns[name] != "" for name in columns], axis=0)
    if (is_faulty := ~has_box & ~np.array(blanks, bool)).any():
        warn_of_skipped(table.where(int(is_faulty.argmax())), int(is_faulty.sum()), int(has_box.sum()))
    if not has_box.any():
        return make_results([], [], [], [])
    # The row of a page without objects shows which page is a file's first.
    is_located = np.array(has_box)
    if "filename" in table.columns:
        files = table.columns["filename"]
        photos = {name for name in set(files[has_box].tolist()) if is_image(written_path(name))}
        is_located[~has_box] = [name in photos for name in files[~has_box]]
    rows = np.flatnonzero(is_located)
    images = np.full(len(table), UNKNOWN)
    images[rows] = _images(table.take(rows), resolver, is_alone)
    kept = np.flatnonzero(has_box & (images != UNKNOWN))
    table = table.take(kept)
    scales = _scales(table, boxes[kept], images[kept], resolver)
    scores = np.full(len(table), np.nan)
    if column := _first(table, _SCORE):
        scored = np.flatnonzero(table.columns[column] != "")
        scores[scored] = table.take(scored).numbers(column)[:, 0]
    labels = _labels(table, resolver)
    results = make_results(images[kept], labels, scores_or_one(scores, table.path), boxes[kept] * scales)
    if "corners" in resolver.extras and set(_CORNERS) <= table.columns.keys():
        results = with_corners(results, table.numbers(*_CORNERS) * np.tile(scales, 2))
    if "points" in resolver.extras and (keypoints := _keypoints(table, resolver.skeleton)) is not None:
        keypoints[..., :2] *= scales[:, None, :2]
        results = with_keypoints(results, keypoints)
    return results


def _keypoints(table: Table, skeleton: Skeleton) -> Floats | None:
    """[N, K, 3], by the points' names where those are the truth's, and otherwise by their places."""
    names = [column[:-1] for column in table.columns if column.startswith("keypoint") and column[-1] == "x"]
    if not names:
        return None
    wanted = [plain_name(f"keypoint_{name}") for name in skeleton.names]
    if len(names) != len(wanted):
        raise DatasetError(f"{table.path} has {len(names)} keypoints, but the labels have {len(wanted)}")
    columns = [name + axis for name in (wanted if set(names) == set(wanted) else names) for axis in "xy"]
    if missing := [column for column in columns if column not in table.columns]:
        raise DatasetError(f"{table.path} has no column for {missing[0]}")
    points = table.numbers(*columns).reshape(len(table), len(names), 2)
    return np.dstack([points, np.ones(points.shape[:2])])


def _first(table: Table, names: tuple[str, ...]) -> str | None:
    """The first of these columns that holds anything."""
    return next((name for name in names if name in table.columns and (table.columns[name] != "").any()), None)


def _texts(table: Table, column: str) -> list[str]:
    return list(map(unguarded, table.columns[column].tolist())) if column in table.columns else []


def _images(table: Table, resolver: NameResolver, is_alone: bool) -> Ints:
    where = str(table.path)
    frame_column = _first(table, _FRAME)
    if frame_column and np.isnan(to_numbers(table.columns[frame_column])).all():
        frame_column = None  # it names images
    with_images = (name for name, cells in table.columns.items() if is_image(written_path(cells[0])))
    column = _first(table, tuple(name for name in (*_IMAGE, *with_images) if name != frame_column))
    if column:
        table.refuse(table.columns[column] == "", f"its {column} is empty")
    if frame_column:
        frames = _frames(table, frame_column)
        if not column:
            return frames_of(resolver, table.path, frames, where, is_alone=is_alone)
        return locate(resolver, _texts(table, column), [None if n < 0 else n for n in frames.tolist()], where)
    if column:
        names = _texts(table, column)
        if any(is_image(written_path(name)) or "/" in name for name in set(names)):
            return locate(resolver, names, [None] * len(names), where)
        return resolver.images(names, table.where)
    if resolver.index.named_like(table.path):
        return np.full(len(table), resolver.image_of_file(table.path))
    raise DatasetError(
        f"{table.path} does not say which image each row belongs to; add a column called filename or frame, "
        "which is custom_data in supervision, or name the file after its image"
    )


def _frames(table: Table, column: str) -> Ints:
    """From 0, and negative for a photo."""
    frames = table.numbers(column, default=-1)[:, 0]
    table.refuse((frames % 1 != 0) | (abs(frames) > 1e9), f"its {column} is not a whole number")
    is_ours = {"frame", "time", "id"} <= table.columns.keys()
    if is_ours or 0 in frames:
        return frames.astype(int)
    log.warning(
        "%s has no frame 0, so its frames were counted from 1; if they count from 0, add 1 to each",
        table.path,
    )
    return frames.astype(int) - 1


def _scales(table: Table, boxes: Floats, images: Ints, resolver: NameResolver) -> Floats:
    """The factors that bring each box into the truth's units."""
    if are_fractions(boxes):
        return image_scales(resolver.dataset)[images]
    scales = np.ones((len(table), 4))
    samples = resolver.dataset.samples
    if len(rows := np.flatnonzero([samples[image].size == FRACTIONS for image in images.tolist()])):
        if not {"width", "height"} <= table.columns.keys():
            raise DatasetError(f"{table.path} is in pixels, but {samples[images[rows[0]]].path} is missing")
        scales[rows] = 1 / np.tile(table.take(rows).numbers("width", "height"), 2)
    return scales


def _class_columns(table: Table) -> list[str]:
    return [name for name in csv.CLASS_COLUMNS if _first(table, (name,))]


def _labels(table: Table, resolver: NameResolver) -> Ints | int:
    """A column of names comes before one of numbers."""
    if not (columns := _class_columns(table)):
        return label_of_unnamed(resolver, table.path) if len(table) else UNKNOWN
    column = next(
        (name for name in columns if not all(map(is_number, filter(None, set(table.columns[name]))))),
        columns[0],
    )
    names = [name or UNNAMED for name in _texts(table, column)]
    numbers = {name: name.removesuffix(".0") for name in set(names)}
    if not all(map(str.isdecimal, numbers.values())):
        return resolver.labels(names)
    if not column.endswith("id") and any(map(str.isdecimal, resolver.dataset.classes)):
        return resolver.labels([numbers[name] for name in names])
    name_of = (column == "categoryid" and names_by_number(resolver.dataset)) or names_by_index(
        resolver, set(map(int, numbers.values())), table.path
    )
    mapped = resolver.class_map
    return resolver.labels(
        [n if n in mapped else name_of.get(int(n), n) for n in map(numbers.__getitem__, names)]
    )
