"""Hugging Face's imagefolder: a `metadata.jsonl` beside the images, with a line for each."""

from pathlib import Path
from typing import Any

import msgspec

from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, decode_json, numbered_lines
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_keys, json_keys
from frcnn.data.geometry import box_from_corner
from frcnn.utils.errors import DatasetError

_LINE_KEYS = ("file_name", "objects")
_CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "category_id")


class _Line(msgspec.Struct):
    file_name: str
    objects: dict[str, list[Any]] | list[dict[str, Any]] | None


class _Object(msgspec.Struct):
    bbox: tuple[float, float, float, float]
    name: str | int
    iscrowd: bool | None = False


def claim(folder: Folder) -> Claim | None:
    return claim_keys(folder, _LINE_KEYS, ["bbox", "category", "categories"], ".jsonl")


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        if not folder.sniff(json_keys, path).issuperset(_LINE_KEYS):
            raise DatasetError(f"{path} does not begin with a line that has `file_name` and `objects`")
        for number, text in numbered_lines(path):
            try:
                line = decode_json(text, _Line)
                records = _records(line.objects or [])
            except ValueError as error:
                builder.leave_out(None, f"{path}, line {number}: {error}")
                continue
            labels = ImageLabels(path, line.file_name, labelled=line.objects is not None)
            labels.read(f"line {number}, object", enumerate(records, 1), _named)
            builder.add(labels, folder.splits_of(path))
    return builder.dataset()


def _records(objects: dict[str, list[Any]] | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The objects one by one. They usually come as a list for each field."""
    if isinstance(objects, list):
        return objects
    columns = {key: values for key, values in objects.items() if key in ("bbox", "iscrowd", *_CLASS_KEYS)}
    if "bbox" not in columns or len(set(map(len, columns.values()))) > 1:
        raise ValueError("`objects` needs a list `bbox`, and a class for each box")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _named(fields: dict[str, Any]) -> NamedBox:
    name = next((fields[key] for key in _CLASS_KEYS if key in fields), fields.get("name", UNNAMED))
    parsed = convert({**fields, "name": name}, _Object)
    return NamedBox(str(parsed.name).strip(), box_from_corner(*parsed.bbox), bool(parsed.iscrowd))
