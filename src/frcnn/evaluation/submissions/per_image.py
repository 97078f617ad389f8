"""A text file of detections for each image, as from Ultralytics' `save_txt` or for the mAP script."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.box_layouts import are_fractions, as_corners, keypoint_shape, layout_of, lie_in_image
from frcnn.data.class_names import read_class_names
from frcnn.data.dataset import MAX_FRACTION
from frcnn.data.files import read_lines
from frcnn.data.formats.yolo_scope import is_name_list
from frcnn.data.geometry import corners
from frcnn.data.tables import finite_numbers, is_number, numbered_fields
from frcnn.evaluation.keypoints import with_keypoints
from frcnn.evaluation.masks import with_masks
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
from frcnn.evaluation.submissions.frames import locate, named_after
from frcnn.evaluation.submissions.numbering import names_by_index
from frcnn.structures.boxes import Floats, Ints
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.shapes import Polygons
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

_FORMS = "`class x y width height score` in fractions, or `name score left top right bottom` in pixels"
_CLEAR_LEAD = 0.25  # of the rows, by which one reading must fit the image better than the usual one
_FRAME_FILE = re.compile(r"(.+)_([1-9]\d{0,8})")  # Ultralytics' name for a video's frame, from 1


class _Row(NamedTuple):
    file: int
    line: int
    name: str
    values: list[float]


def lists_names(path: Path) -> bool:
    return is_name_list(path) or path.name == "data.yaml"


def read(paths: Sequence[Path], resolver: NameResolver) -> list[Results]:
    files = [path for path in paths if not lists_names(path)]
    images = _images(files, resolver)
    first_file: dict[int, Path] = {}
    for path, image in zip(files, images.tolist(), strict=True):
        if image >= 0 and first_file.setdefault(image, path) != path:
            raise DatasetError(
                f"{first_file[image]} and {path} hold the detections of one image; give only one"
            )
    rows = _whole_rows([row for index, path in enumerate(files) for row in _rows(index, path)], files)
    if not rows:
        return []
    source = files[rows[0].file]
    are_indices = all(row.name.isdecimal() for row in rows)
    rows, keypoints = _split_keypoints(rows, resolver.dataset.skeleton if are_indices else None)
    rows = _without_ids(rows)
    is_box = np.array([len(row.values) < 6 for row in rows])
    _refuse_keypoints([row.values for row in rows if len(row.values) >= 6], source)
    # After the pairs of numbers, an odd one is the score.
    scores = np.array([row.values[-1] if len(row.values) % 2 else math.nan for row in rows])
    boxes = np.array([row.values[:4] for row in rows])
    polygons = {n: _points(rows[n]) for n in np.flatnonzero(~is_box).tolist()}
    for n, points in polygons.items():
        boxes[n] = *points.min(axis=0), *points.max(axis=0)
    if is_box.any():
        values = np.column_stack([boxes, scores])[is_box]
        boxes[is_box], scores[is_box] = _corners_and_scores(values, source, are_indices)
    row_images = images[[row.file for row in rows]]
    scales = image_scales(resolver.dataset)[row_images] if are_fractions(boxes) else np.ones_like(boxes)
    names = [row.name for row in rows]
    if are_indices:
        lists = [_listed_names(path) for path in paths if lists_names(path)]
        name_of = (
            dict(enumerate(lists[0])) if lists else names_by_index(resolver, set(map(int, names)), source)
        )
        names = [name if name in resolver.class_map else name_of.get(int(name), name) for name in names]
    scores = scores_or_one(scores, source.parent, "Ultralytics saves them with save_conf" * are_indices)
    results = make_results(row_images, resolver.labels(names), scores, boxes * scales)
    polygons = {n: points * scales[n, :2] for n, points in polygons.items()}
    if "corners" in resolver.extras and [len(points) for points in polygons.values()] == [4] * len(rows):
        results = with_corners(results, np.array(list(polygons.values())))
    if "points" in resolver.extras and keypoints is not None:
        keypoints[..., :2] *= scales[:, None, :2]
        results = with_keypoints(results, keypoints)
    if resolver.wants_masks and polygons:
        results = _with_polygons(results, polygons, resolver, source)
    return [results[row_images != UNKNOWN]]


def _points(row: _Row) -> Floats:
    return np.reshape(row.values[: len(row.values) // 2 * 2], (-1, 2))


def _listed_names(path: Path) -> list[str]:
    return read_lines(path) if is_name_list(path) else read_class_names(path)


def _images(files: Sequence[Path], resolver: NameResolver) -> Ints:
    frames = [match for path in files if (match := _FRAME_FILE.fullmatch(path.stem))]
    if files and len(frames) == len(files) and not any(map(resolver.index.named_like, files)):
        videos = [match[1] for match in frames]
        if len(set(videos)) == 1 or named_after(resolver.dataset.samples, videos[0]):
            return locate(resolver, videos, [int(match[2]) - 1 for match in frames], str(files[0].parent))
    return np.array([resolver.image_of_file(path) for path in files], int)


def _rows(file: int, path: Path) -> list[_Row]:
    rows = []
    for line, fields in numbered_fields(path, 5):
        # A name may have several words, the last of which may be a number.
        words = 1 if is_number(fields[0]) else max(len(fields) - 5, 1)
        name = " ".join(fields[:words]).removesuffix(".0")
        try:
            rows.append(_Row(file, line, name, finite_numbers(fields[words:]) if len(fields) >= 5 else []))
        except ValueError as error:
            raise DatasetError(f"{path}, line {line}: {error}; a row must be {_FORMS}") from error
    return rows


def _whole_rows(rows: list[_Row], files: Sequence[Path]) -> list[_Row]:
    """Ultralytics has written rows without points for tiny masks, and a last row may be cut short."""
    lengths = Counter(len(row.values) for row in rows)
    # Where the score may come first, four numbers among rows of five are no box.
    are_yolo = (row.name.isdecimal() and max(row.values[:4]) <= MAX_FRACTION for row in rows if row.values)
    min_length = 5 if lengths[5] > lengths[4] > 0 and not all(are_yolo) else 4
    whole = [row for row in rows if len(row.values) >= min_length]
    if short := next((row for row in rows if len(row.values) < min_length), None):
        warn_of_skipped(f"{files[short.file]}, line {short.line}", len(rows) - len(whole), len(whole))
    return whole


def _split_keypoints(rows: list[_Row], skeleton: Skeleton | None) -> tuple[list[_Row], Floats | None]:
    """The rows without the [N, K, 3] keypoints that Ultralytics writes between a box and its score."""
    count = len(skeleton.names) if skeleton else 0
    for end in (4 + 3 * count, 4 + 2 * count):
        if count and all(0 <= len(row.values) - end <= 2 for row in rows):
            given = np.reshape([row.values[4:end] for row in rows], (len(rows), count, -1))
            keypoints = np.dstack([given, np.ones((len(rows), count))])[..., :3]
            return [row._replace(values=row.values[:4] + row.values[end:]) for row in rows], keypoints
    return rows, None


def _without_ids(rows: list[_Row]) -> list[_Row]:
    """Ultralytics ends a row in its track's id, if it has one, with or without a score before that.

    An id of 1 looks like a score or a coordinate. It is an id if the row then has a score where the other
    rows of its file have one, or else those of the other files, and has none where they have none.
    """
    if not any(map(_ends_in_id, rows)):
        return rows
    if not are_fractions(np.array([row.values[:4] for row in rows])):
        are_tracked = all(len(row.values) == 6 and _ends_in_id(row) for row in rows)
        return [row._replace(values=row.values[:5]) for row in rows] if are_tracked else rows
    votes = Counter[int]()  # by file, for having scores
    for row in rows:
        if row.values[-1] != 1:
            votes[row.file] += 1 if (len(row.values) - _ends_in_id(row)) % 2 else -1
    usual_vote = votes.total()
    stripped = []
    for row in rows:
        has_id = len(row.values) > 4 and _ends_in_id(row)
        if has_id and row.values[-1] == 1:
            has_score = (votes[row.file] or usual_vote) >= 0
            has_id = (len(row.values) % 2 == 0) == has_score
        stripped.append(row._replace(values=row.values[:-1]) if has_id else row)
    return stripped


def _ends_in_id(row: _Row) -> bool:
    return row.values[-1] >= 1 and row.values[-1].is_integer()


def _refuse_keypoints(rows: list[list[float]], source: Path) -> None:
    if keypoint_shape(rows) or keypoint_shape([row[:-1] for row in rows]):
        raise DatasetError(
            f"the rows of {source} and its like may be polygons, or boxes with keypoints; "
            "give Ultralytics' predictions.json instead"
        )


def _corners_and_scores(values: Floats, source: Path, are_indices: bool) -> tuple[Floats, Floats]:
    """From [N, 5] numbers, whose last may be NaN. All have one layout, and a guess is said aloud."""
    boxes = values[:, :4]
    scores = values[:, 4]
    has_scores = np.isfinite(scores).all()
    in_fractions = are_fractions(values if has_scores else boxes)
    is_yolo = in_fractions and are_indices
    if has_scores and _has_score_first(values, is_yolo):
        boxes = values[:, 1:]
        scores = values[:, 0]
        is_yolo = False
    layout = "centre and size" if is_yolo else layout_of(boxes)
    if not is_yolo and (layout != "corners" or in_fractions):
        unit = "fractions of the image" if in_fractions else "pixels"
        log.warning(
            "%s and its like are not %s; each box was read as its %s, in %s", source, _FORMS, layout, unit
        )
    return as_corners(boxes, layout), scores


def _has_score_first(values: Floats, is_yolo: bool) -> bool:
    if not are_fractions(values):  # the score is the one number that is no pixel
        return are_fractions(values[:, 0]) or not are_fractions(values[:, 4])
    # A detector clips its boxes to the image, and numbers that are shifted by one would overhang it.
    lead = (lie_in_image(values[:, 1:]) - lie_in_image(values[:, :4])) / len(values)
    return lead > _CLEAR_LEAD if is_yolo else lead >= -_CLEAR_LEAD


def _with_polygons(
    results: Results, polygons: dict[int, Floats], resolver: NameResolver, source: Path
) -> Results:
    if bare := len(results) - len(polygons):
        log.warning(
            "%d rows of %s and its like are boxes, and were scored as rectangular masks", bare, source
        )
    masks = []
    for n, found in enumerate(results):
        size = resolver.dataset.samples[found["image"]].size
        assert size is not None
        masks.append(Polygons.of(polygons.get(n, corners(*found["box"]))).encoded(size))
    return with_masks(results, masks)
