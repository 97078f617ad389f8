"""Label Studio's JSON and JSON-MIN: a list of tasks, with coordinates in percent."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from frcnn.core.boxes import Size
from frcnn.core.errors import ImageError
from frcnn.data.dataset import Dataset
from frcnn.data.files import Folder, json_opening, read_json, splits_named_in, written_path
from frcnn.data.gathering import (
    UNNAMED,
    Box,
    Gathering,
    Named,
    corners,
    ellipse_envelope,
    envelope,
    recorded_size,
)
from frcnn.data.images import inspect_image, is_image

_Fields = dict[str, Any]
_SHAPE_KEYS = {"x", "points", "rle", "vertices"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Result(msgspec.Struct):
    value: _Fields = {}
    id: str | int | None = None
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Region(msgspec.Struct):
    x: float | None = None
    y: float = 0
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rotation: float | None = 0
    points: list[tuple[float, float]] = []
    original_width: float | None = None
    original_height: float | None = None


def recognises(path: Path) -> bool:
    start = json_opening(path) if path.suffix.lower() == ".json" else b""
    return start.startswith(b"[") and any(
        key in start for key in (b'"result"', b'"original_width"', b'"inner_id"')
    )


def find(folder: Folder) -> list[Path]:
    return list(filter(recognises, folder.files))


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder)
    for path in files:
        for place, task in enumerate(read_json(path, list[_Fields], "a Label Studio export"), 1):
            name = f"task {place}"
            try:
                name = _image_name(msgspec.convert(task.get("data", task), _Fields).values())
                _add(gathering, path, name, _regions(task, f"{path}: {name}", gathering.warnings))
            except (ValueError, msgspec.ValidationError) as error:
                gathering.warnings.append(f"{path}: {name} was left out, since {error}")
    return gathering.dataset()


def _image_name(values: Iterable[object]) -> str:
    for text in (value for value in values if isinstance(value, str)):
        # Local storage gives the path in a query, and a signed link has a query after it.
        name = unquote(text.partition("?d=")[2] or text.partition("?")[0])
        if is_image(written_path(name)):
            return name
    raise ValueError("it names no image")


def _regions(task: _Fields, where: str, warnings: list[str]) -> list[_Fields]:
    """The shapes that a person drew, which are not the model's predictions."""
    if "data" not in task:  # JSON-MIN, with a list of shapes under each control's name
        lists = (value for value in task.values() if isinstance(value, list))
        return [own for value in lists for own in value if isinstance(own, dict) and own.keys() & _SHAPE_KEYS]
    given = msgspec.convert(
        task.get("annotations", task.get("completions", [])), list[_Annotation], strict=False
    )
    if not (done := [annotation for annotation in given if not annotation.was_cancelled]):
        raise ValueError("its task was skipped" if given else "it has not been labelled")
    done = [annotation for annotation in done if annotation.ground_truth] or done
    if len(done) > 1:
        warnings.append(f"{where} was labelled {len(done)} times; the last was taken")
    regions: dict[object, _Fields] = {}
    for place, result in enumerate(done[-1].result):  # a shape and its label may be two results of one id
        size = {"original_width": result.original_width, "original_height": result.original_height}
        key = result.id or place, str([result.value.get(name) for name in ("x", "y", "points")])
        regions.setdefault(key, size).update(result.value)
    return [region for region in regions.values() if region.keys() & _SHAPE_KEYS]


def _add(gathering: Gathering, path: Path, name: str, regions: list[_Fields]) -> None:
    folder, written = gathering.folder, written_path(name)
    splits = splits_named_in(path.stem) or folder.splits_of(path)
    # An upload gets a prefix, which the user's own copy lacks.
    names = name, _UPLOAD_PREFIX.sub("", written.name)
    image = next(
        filter(None, (folder.find_image(own, path.parent, splits) for own in names)),
        path.parent / written.name,
    )
    size, objects = None, []
    with suppress(ImageError):  # which is reported when the image is needed
        size = inspect_image(image)[0]
    for fields in regions:
        labels = [
            value[0]
            for key, value in fields.items()
            if key.endswith("labels") and isinstance(value, list) and value
        ]
        label = str(labels[0]).strip() if labels else UNNAMED
        try:
            region = msgspec.convert(fields, _Region, strict=False)
            # Percentages suit a resized image too, but cleaning must see that they were drawn sideways.
            recorded = recorded_size(region.original_width, region.original_height)
            size = recorded if size is None or recorded == size[::-1] else size
            objects.append(Named(label, _box(region, size)))
        except (ValueError, msgspec.ValidationError) as error:
            gathering.warnings.append(f"{path}: a {label} in {written.name} was left out, since {error}")
    gathering.add(image, path, objects, size, splits)


def _box(region: _Region, size: Size | None) -> Box:
    if size is None:
        raise ValueError("the image's size is unknown")
    across, down, degrees = size.width / 100, size.height / 100, region.rotation or 0
    if region.points:
        return envelope([(x * across, y * down) for x, y in region.points])
    if region.x is not None:
        x, y = region.x * across, region.y * down
        if region.radius_x is not None and region.radius_y is not None:
            return ellipse_envelope(x, y, region.radius_x * across, region.radius_y * down, degrees)
        if region.width is not None and region.height is not None:
            return envelope(
                corners(x, y, x + region.width * across, y + region.height * down), degrees, (x, y)
            )
    raise ValueError("it is a point, a line or a brush stroke")
