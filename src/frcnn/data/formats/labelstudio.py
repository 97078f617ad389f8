"""Label Studio's JSON and JSON-MIN: a list of tasks, with coordinates in percent."""

import re
from pathlib import Path
from typing import Any

import msgspec

from frcnn.data.attributes import from_text
from frcnn.data.bitmaps import brush_pixels
from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox, class_name, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json, splits_listed_in, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_keys, most_confident
from frcnn.data.formats.labelstudio_images import Target, TaskImages, configured_keys
from frcnn.data.geometry import Geometry, NoAreaError, corners, ellipse, envelope, polygon, turned_corners
from frcnn.data.images import size_if_readable
from frcnn.structures.boxes import Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap
from frcnn.structures.transform import Transform
from frcnn.utils.iteration import grouped

MODEL_VERSION = "frcnn"
"""Marks the predictions that we write."""
_Fields = dict[str, Any]
_SHAPE_KEYS = {"x", "points", "rle", "vertices"}
_GEOMETRY = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle")
# Where a region keeps its attributes, each tag's choices and its image, under keys that no export has.
_MARKS = "frcnn marks"
_CHOICES = "frcnn choices"
_TARGET = "frcnn target"
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Result(msgspec.Struct):
    value: _Fields = {}
    from_name: object = None
    to_name: object = None
    item_index: int | None = None
    meta: object = None
    id: str | int | None = None
    original_width: float | None = None
    original_height: float | None = None
    score: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    model_version: object = None


class _Region(msgspec.Struct):
    x: float | None = None
    y: float = 0
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rotation: float | None = 0
    points: list[tuple[float, float]] = []
    rle: list[int] | None = None
    original_width: float | None = None
    original_height: float | None = None
    score: float | None = None


def claim(folder: Folder) -> Claim | None:
    usual = ["data", "annotations", "annotator", "predictions", "rectanglelabels", "from_name"]
    marks = ("result", "original_width", "inner_id", "annotation_id")
    return most_confident(*(claim_keys(folder, ["[", mark], usual) for mark in marks))


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        tasks = read_json(path, list[_Fields], "a Label Studio export")
        # An export has the key `annotations` even where it is empty. Pre-labels do not.
        are_prelabels = all(
            "predictions" in task and not task.keys() & {"annotations", "completions"} for task in tasks
        )
        marks_done = any("annotation_id" in task for task in tasks)
        keys = configured_keys(folder, path)
        done = []
        for number, task in enumerate(tasks, 1):
            name = f"task {number}"
            try:
                data = convert(task.get("data", task), _Fields)
                images = TaskImages(data, keys)
                name = images.shown[0].name
                if "data" in task:
                    regions = _regions(_chosen(task, are_prelabels, f"{path}: {name}", builder.warnings))
                else:
                    regions = _minimal_regions(task, marks_done)
                regions_of = grouped((images.find(region[_TARGET]), region) for region in regions)
            except ValueError as error:
                builder.warnings.append(f"{path}: {name} was left out, since {error}")
                continue
            done.append(
                (images, regions_of, splits_listed_in(data.get("split")) or folder.splits_of_file(path))
            )
        # A task may also hold a preview or a reference, on which nobody draws. That is no background.
        drawn_on = {shown.key for _, regions_of, _ in done for shown in regions_of}
        for images, regions_of, splits in done:
            for shown in [shown for shown in images.shown if shown.key in drawn_on] or images.shown[:1]:
                image = _find_image(folder, path, shown.name, splits)
                builder.add(_labels(path, image, regions_of.get(shown, [])), splits, image)
        all_regions = (region for _, regions_of, _ in done for some in regions_of.values() for region in some)
        if unnamed := sum(not _class_names(region) for region in all_regions):
            builder.warnings.append(
                f"{path} has {unnamed} shapes without a label; their class is {UNNAMED!r}"
            )
    return builder.dataset()


def _find_image(folder: Folder, path: Path, name: str, splits: frozenset[str]) -> Path:
    file_name = written_path(name).name
    # An upload gets a prefix, which the user's own copy lacks.
    found = (folder.find_image(one, path.parent, splits) for one in (name, _UPLOAD_PREFIX.sub("", file_name)))
    return next(filter(None, found), path.parent / file_name)


def _chosen(task: _Fields, are_prelabels: bool, where: str, warnings: list[str]) -> _Annotation:
    """What a person drew. A model's predictions are no truth, but a file of our pre-labels reads back."""
    if are_prelabels:
        predictions = convert(task["predictions"], list[_Annotation])
        given = [prediction for prediction in predictions if prediction.model_version == MODEL_VERSION]
    else:
        given = convert(task.get("annotations", task.get("completions", [])), list[_Annotation])
    if not (done := [annotation for annotation in given if not annotation.was_cancelled]):
        raise ValueError("its task was skipped" if given else "it has not been labelled")
    done = [annotation for annotation in done if annotation.ground_truth] or done
    if len(done) > 1:
        warnings.append(f"{where} was labelled {len(done)} times; the last was taken")
    return done[-1]


def _regions(annotation: _Annotation) -> list[_Fields]:
    regions: dict[object, _Fields] = {}
    for number, result in enumerate(annotation.result):  # a shape and its label may be two results of one id
        target = Target(str(result.to_name or ""), str(result.from_name or ""), result.item_index)
        key = (
            result.id or number,
            target.image_tag,
            str([result.value.get(name) for name in ("x", "y", "points")]),
        )
        facts = {name: getattr(result, name) for name in ("original_width", "original_height", "score")}
        region = regions.setdefault(key, facts | {_MARKS: {}, _CHOICES: {}, _TARGET: target})
        region.update(result.value)
        if isinstance(result.meta, dict) and isinstance(marks := result.meta.get("attributes"), dict):
            region[_MARKS] |= marks
        if isinstance(choices := result.value.get("choices"), list) and result.from_name:
            region[_CHOICES][str(result.from_name)] = from_text(", ".join(map(str, choices)))
    return [region for region in regions.values() if region.keys() & _SHAPE_KEYS]


def _minimal_regions(task: _Fields, marks_done: bool) -> list[_Fields]:
    """JSON-MIN has a list under each tag's name, and no ids: a shape comes again with its label."""
    regions = [
        entry | {_TARGET: Target("", tag, None)}
        for tag, entries in task.items()
        if isinstance(entries, list)
        for entry in entries
        if isinstance(entry, dict) and entry.keys() & _SHAPE_KEYS
    ]
    if not regions and marks_done and not task.get("annotation_id"):
        raise ValueError("it has not been labelled")

    def geometry(region: _Fields) -> str:
        return str([region.get(name) for name in _GEOMETRY])

    named = {geometry(region) for region in regions if _class_names(region)}
    return [region for region in regions if _class_names(region) or geometry(region) not in named]


def _class_names(region: _Fields) -> list[object]:
    lists = (value for key, value in region.items() if key.endswith("labels") and isinstance(value, list))
    choices = region.get("choices")  # which a project may ask for each shape instead
    return next(filter(None, lists), choices if isinstance(choices, list) else [])


def _labels(path: Path, image: Path, regions: list[_Fields]) -> ImageLabels:
    labels = ImageLabels(path, size=size_if_readable(image))

    def parse(fields: _Fields) -> NamedBox:
        region = convert(fields, _Region)
        names = _class_names(fields) or [UNNAMED]
        if len(names) > 1:
            labels.warnings.append(
                f"{path}: a shape in {image.name} has the labels {names}; the first was taken"
            )
        # Percentages suit a resized image too, but cleaning must see that they were drawn sideways.
        recorded = recorded_size(region.original_width, region.original_height)
        if labels.size is None or recorded == labels.size[::-1]:
            labels.size = recorded
        if "vertices" in fields:
            raise ValueError("vectors are not read")
        name = class_name(names[0])
        box, outline = _geometry(region, labels.size)
        choices = {} if names == fields.get("choices") else fields.get(_CHOICES, {})  # but for the class
        named = NamedBox(name, box, score=region.score, outline=outline)
        if outline is None:  # a rectangle, which turns about its first corner
            named = named.with_corners(turned_corners(box, region.rotation or 0, about=box[:2]))
        return named.with_marks(fields.get(_MARKS, {}) | choices)

    return labels.read(f"{image.name}, shape", enumerate(regions, 1), parse)


def _geometry(region: _Region, size: Size | None) -> Geometry:
    if size is None:
        raise ValueError("the image's size is unknown")
    if region.rle is not None:
        painted = recorded_size(region.original_width, region.original_height) or size
        if not (pixels := brush_pixels(region.rle, painted)).any():
            raise NoAreaError("its brush has painted nothing")
        bitmap = Bitmap.of(Patch(0, 0, pixels)).transformed(Transform.resize(painted, size))
        return bitmap.window, bitmap
    across = size.width / 100
    down = size.height / 100
    degrees = region.rotation or 0
    if region.points:
        return polygon([(x * across, y * down) for x, y in region.points])
    if region.x is not None:
        x = region.x * across
        y = region.y * down
        if region.radius_x is not None and region.radius_y is not None:
            return ellipse(x, y, region.radius_x * across, region.radius_y * down, degrees)
        if region.width is not None and region.height is not None:
            points = corners(x, y, x + region.width * across, y + region.height * down)
            return envelope(points), None
    raise NoAreaError("a point encloses no area")
