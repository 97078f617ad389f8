"""A text file of detections for each image, as from Ultralytics' `save_txt` or for the mAP script."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn.data.box_layouts import are_fractions, as_corners, keypoint_shape, layout_of, lie_in_image
from frcnn.data.files import read_lines
from frcnn.data.formats.yolo_scope import is_name_list
from frcnn.data.tables import finite_numbers, is_number, numbered_fields
from frcnn.evaluation.results import NameResolver, Results, image_scales, make_results
from frcnn.evaluation.submissions.numbering import names_by_index
from frcnn.structures.boxes import Floats
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

_FORMS = "`class x y width height score` in fractions, or `name score left top right bottom` in pixels"


class _Row(NamedTuple):
    file: int
    name: str
    values: list[float]


def read(paths: Sequence[Path], resolver: NameResolver) -> list[Results]:
    files = [path for path in paths if not is_name_list(path)]
    images = np.array([resolver.image_of_file(path) for path in files], int)
    first_file: dict[int, Path] = {}
    for path, image in zip(files, images.tolist(), strict=True):
        if image >= 0 and first_file.setdefault(image, path) != path:
            raise DatasetError(
                f"{first_file[image]} and {path} hold the detections of one image; give only one"
            )
    rows = [row for index, path in enumerate(files) for row in _rows(index, path)]
    if not rows:
        return []
    source = files[rows[0].file]
    are_indices = all(row.name.isdecimal() for row in rows)
    boxes, scores = _boxes_and_scores([row.values for row in rows], source, are_indices)
    row_images = images[[row.file for row in rows]]
    if are_fractions(boxes):
        boxes = boxes * image_scales(resolver.dataset)[row_images]
    names = [row.name for row in rows]
    if are_indices:
        lists = [read_lines(path) for path in paths if is_name_list(path)]
        name_of = (
            dict(enumerate(lists[0])) if lists else names_by_index(resolver, set(map(int, names)), source)
        )
        names = [name if name in resolver.class_map else name_of.get(int(name), name) for name in names]
    return [make_results(row_images, resolver.labels(names), scores, boxes)]


def _rows(file: int, path: Path) -> list[_Row]:
    rows = []
    for line, fields in numbered_fields(path, 5):
        # A name may have several words, the last of which may be a number.
        words = 1 if is_number(fields[0]) else max(len(fields) - 5, 1)
        try:
            if len(fields) < 5:
                raise ValueError(f"it is not {_FORMS}")
            name = " ".join(fields[:words]).removesuffix(".0")
            rows.append(_Row(file, name, finite_numbers(fields[words:])))
        except ValueError as error:
            raise DatasetError(f"{path}, line {line}: {error}") from error
    return rows


def _boxes_and_scores(rows: list[list[float]], source: Path, are_indices: bool) -> tuple[Floats, Floats]:
    """The corners, in the rows' unit. All files are taken to have one layout, and a guess is said aloud."""
    lengths = {len(row) for row in rows}
    if lengths == {6} and all(row[5] >= 1 and row[5].is_integer() for row in rows):  # a track's id comes last
        rows = [row[:5] for row in rows]
        lengths = {5}
    if min(lengths) > 5:
        return _from_polygons(rows, source)
    if len(lengths) > 1:
        raise DatasetError(f"the rows of {source} and its like differ in length; each must be {_FORMS}")
    values = np.array(rows)
    boxes = values[:, :4]
    scores = values[:, -1]
    in_fractions = are_fractions(values)
    is_yolo = in_fractions and are_indices
    if lengths == {4}:
        scores = _without_scores(source, len(rows))
    elif _has_score_first(values, is_yolo):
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
    if_last = lie_in_image(values[:, :4])
    if_first = lie_in_image(values[:, 1:])
    if is_yolo:
        return if_first == len(values) and if_last < 0.75 * len(values)
    return not (if_last == len(values) and if_first < 0.75 * len(values))


def _from_polygons(rows: list[list[float]], source: Path) -> tuple[Floats, Floats]:
    may_be_keypoints = keypoint_shape(rows) or keypoint_shape([row[:-1] for row in rows])
    if may_be_keypoints or len({len(row) % 2 for row in rows}) > 1:
        raise DatasetError(
            f"the rows of {source} and its like may be polygons, or boxes with keypoints; "
            "give Ultralytics' predictions.json instead"
        )
    has_scores = len(rows[0]) % 2 == 1
    outlines = [np.reshape(row[:-1] if has_scores else row, (-1, 2)) for row in rows]
    boxes = np.array([[*points.min(axis=0), *points.max(axis=0)] for points in outlines])
    return boxes, np.array([row[-1] for row in rows]) if has_scores else _without_scores(source, len(rows))


def _without_scores(source: Path, count: int) -> Floats:
    log.warning(
        "%s and its like have no scores, so each got 1 and AP means little; save them with save_conf", source
    )
    return np.ones(count)
