"""Whether a mask's values are classes, and what they are called."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.files import read_json, read_lines
from frcnn.data.folder import Folder
from frcnn.data.tables import find_header, read_csv
from frcnn.structures.boxes import Flags, Ints

COLOURS = "labelmap.txt"  # CVAT's list
INDICES = "class_names.txt"  # LabelMe's
_DATUMARO = "dataset_meta.json"
_COLOURED_NAME = re.compile(r"([^#].*?):\s*(\d+),\s*(\d+),\s*(\d+)")
_NAME_COLUMNS = ("class", "name", "classname", "classnames", "label")
_VALUE_COLUMNS = (("pixelvalue",), ("r", "g", "b"))
_NO_CLASS = re.compile(r"(?i)_*(background|bg|void|ignore|unlabell?ed)_*")
_MIN_PART = 0.05  # of the largest part's pixels; a smaller one is a speck
_MAX_SPREAD = 2  # the area of an object's box, as a multiple of those of its parts
_MAX_SCATTERED_FRACTION = 0.1  # of the objects in masks of instances
_NEIGHBOURS = np.ones((3, 3))


class _Meta(msgspec.Struct):
    label_map: dict[int, str] = {}
    segmentation_colors: list[tuple[int, int, int]] = []


def legends(folder: Folder, masks: Iterable[Path]) -> dict[Path, Path | None]:
    """The file that names each mask's values, which is the nearest in or above its folder."""
    lists = [path for path in folder.files if path.name in (COLOURS, INDICES, _DATUMARO)]
    tables = [path for path in folder.with_suffix(".csv", ".tsv") if find_header(path, _heads_a_legend)]
    by_folder = {path.parent: path for path in [*lists, *tables]}
    return {mask: next(filter(None, map(by_folder.get, mask.parents)), None) for mask in masks}


def _heads_a_legend(names: set[str]) -> bool:
    return not names.isdisjoint(_NAME_COLUMNS) and any(map(names.issuperset, _VALUE_COLUMNS))


def names_by_value(legend: Path) -> Mapping[int, str]:
    """A file with a palette holds each class's place in a list of colours, which no likely colour equals."""
    if legend.name == INDICES:
        return dict(enumerate(read_lines(legend)))
    if legend.name == _DATUMARO:
        meta = read_json(legend, _Meta, "a list of classes")
        colours = map(_value_of, meta.segmentation_colors)
        return meta.label_map | dict(zip(colours, meta.label_map.values(), strict=False))
    if header := find_header(legend, _heads_a_legend):
        columns = next(filter(set(header.names).issuperset, _VALUE_COLUMNS))
        label = next(name for name in _NAME_COLUMNS if name in header.names)
        table = read_csv(legend, header, [label, *columns])
        names = table.columns[label].tolist()
        values = dict(zip(map(_value_of, table.numbers(*columns)), names, strict=True))
        return values if len(columns) == 1 else dict(enumerate(names)) | values
    entries = [entry.groups() for line in read_lines(legend) if (entry := _COLOURED_NAME.match(line))]
    if not entries:  # other tools give this name to a plain list
        return dict(enumerate(read_lines(legend)))
    return dict(enumerate(name for name, *_ in entries)) | {_value_of(rgb): name for name, *rgb in entries}


def _value_of(channels: Iterable[float | str]) -> int:
    return sum(int(channel) * 256**place for place, channel in enumerate(channels))


def is_class(name: str) -> bool:
    return not _NO_CLASS.fullmatch(name)


def name_without_legend(value: int) -> str:
    """The number, or the colour as HTML writes it."""
    return f"#{value.to_bytes(3, 'little').hex()}" if 256 <= value < 256**3 else str(value)


def is_scattered(pixels: Flags) -> bool:
    """Whether a mask's parts lie further apart than those of a half-hidden object do."""
    numbers, count = scipy.ndimage.label(pixels, _NEIGHBOURS)
    if count < 2:
        return False
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in scipy.ndimage.find_objects(numbers)])
    areas = np.bincount(numbers.ravel())[1:]
    boxes = boxes[areas >= _MIN_PART * areas.max()]
    whole = np.prod(boxes[:, 2:].max(axis=0) - boxes[:, :2].min(axis=0))
    return bool(whole > _MAX_SPREAD * np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).sum())


def look_like_classes(masks: Iterable[Ints]) -> bool:
    """Objects are numbered from 1 in each image, and few lie in distant places. Classes are neither."""
    scattered = []
    skips_numbers = False
    for values in masks:
        present = np.unique(values[values > 0])
        if len(present) < 256:  # or else they are no classes, and would take long
            scattered += [is_scattered(values == value) for value in present]
        skips_numbers |= len(present) < present.max(initial=0) < 256
    count = sum(scattered)
    return (count > 0 and skips_numbers) or count > max(1, _MAX_SCATTERED_FRACTION * len(scattered))
