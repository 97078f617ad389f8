"""Hugging Face's imagefolder: a `metadata.jsonl` beside the images, with a line for each."""

import math
from pathlib import Path
from typing import Any

import msgspec

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset
from frcnn.data.files import Folder, numbered_lines, opening
from frcnn.data.gathering import UNNAMED, Gathering, Named

_CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "category_id")


class _Line(msgspec.Struct):
    file_name: str
    objects: dict[str, list[Any]] | list[dict[str, Any]] | None


class _Object(msgspec.Struct):
    bbox: tuple[float, float, float, float]
    name: str | int
    iscrowd: bool | None = False


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" and all(
        key in opening(path) for key in (b'"file_name"', b'"objects"')
    )


def find(folder: Folder) -> list[Path]:
    return list(filter(recognises, folder.files))


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering = Gathering(folder)
    for path in files:
        splits = folder.splits_of(path)
        if not recognises(path):
            raise DatasetError(f"{path} does not begin with a line that has `file_name` and `objects`")
        for number, text in numbered_lines(path):
            try:
                line = msgspec.json.decode(text, type=_Line)
                records = _records(line.objects or [])
            except RecursionError:
                raise DatasetError(f"{path}, line {number} is nested too deeply") from None
            except (ValueError, msgspec.DecodeError) as error:
                gathering.warnings.append(f"{path}, line {number}: {error}; its image was left out")
                continue
            objects = []
            for place, fields in enumerate(records, 1):
                try:
                    objects.append(_named(fields))
                except (ValueError, msgspec.ValidationError) as error:
                    gathering.warnings.append(
                        f"{path}, line {number}, object {place}: {error}; it was left out"
                    )
            gathering.add(gathering.locate(line.file_name, path, splits), path, objects, None, splits)
    return gathering.dataset()


def _records(objects: dict[str, list[Any]] | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The objects one by one. They usually come as a list for each field."""
    if isinstance(objects, list):
        return objects
    columns = {key: values for key, values in objects.items() if key in ("bbox", "iscrowd", *_CLASS_KEYS)}
    if "bbox" not in columns or len(set(map(len, columns.values()))) > 1:
        raise ValueError("`objects` needs a list `bbox`, and a class for each box")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _named(fields: dict[str, Any]) -> Named:
    name = next((fields[key] for key in _CLASS_KEYS if key in fields), fields.get("name", UNNAMED))
    own = msgspec.convert({**fields, "name": name}, _Object, strict=False)
    x, y, width, height = own.bbox
    if not math.isfinite(x + y + width + height):
        raise ValueError("its bbox holds a number that is not finite")
    return Named(str(own.name).strip(), (x, y, x + width, y + height), bool(own.iscrowd))
