"""The project file and the CSV export of the VGG Image Annotator 3, restated as version 2's regions."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from frcnn.data.files import convert, decode_json, numbered_lines, written_path
from frcnn.data.images import is_image
from frcnn.data.tables import Header, csv_rows
from frcnn.utils.errors import DatasetError

COLUMNS = ("filelist", "temporalcoordinates", "spatialcoordinates", "metadata")
_ImageRegions = list[tuple[str, list[dict[str, Any]]]]
# Each kind of shape by its number, with the names of the values that follow.
_SHAPES = {
    1: ("point", ""),
    2: ("rect", "x y width height"),
    3: ("circle", "cx cy r"),
    4: ("ellipse", "cx cy rx ry"),
    5: ("polyline", ""),
    6: ("polyline", ""),
}
_POLYGON = 7
_EXTREME_RECTANGLE = 8
_EXTREME_CIRCLE = 9
_CHECKBOX = 2


class _Attribute(msgspec.Struct):
    aname: str
    type: int = 1
    options: dict[str, str] = {}


class _File(msgspec.Struct):
    fname: str
    src: str = ""

    def name(self) -> str:
        """`src` is a path, a link, the image's own bytes, or nothing."""
        return self.src if self.src.endswith(self.fname) else self.fname


class _View(msgspec.Struct):
    fid_list: list[int | str]


class _Metadata(msgspec.Struct):
    vid: int | str = ""
    z: list[float] = []
    xy: list[float] = []
    av: dict[str, object] = {}


class _Project(msgspec.Struct):
    file: dict[str, _File]
    view: dict[str, _View]
    metadata: dict[str, object]
    attribute: dict[str, _Attribute] = {}


def project_regions(path: Path, content: object, warnings: list[str]) -> _ImageRegions:
    project = convert(content, _Project)
    names_of = {
        key: [project.file[str(fid)].name() for fid in view.fid_list if str(fid) in project.file]
        for key, view in project.view.items()
    }
    entries = []
    for key, fields in project.metadata.items():
        try:
            entry = convert(fields, _Metadata)
            entries.append((names_of.get(str(entry.vid), []), entry))
        except ValueError as error:
            warnings.append(f"{path}, region {key}: {error}; it was left out")
    listed: _ImageRegions = [
        (name, []) for file in project.file.values() if is_image(written_path(name := file.name()))
    ]
    return listed + _regions(path, entries, project.attribute, warnings)


def table_regions(path: Path, header: Header, warnings: list[str]) -> _ImageRegions:
    attributes = _described_attributes(path, header)
    if not attributes:
        warnings.append(f"{path} describes no attributes; their values were taken as they are written")
    places = [header.names.index(name) for name in COLUMNS]
    entries = []
    for line, row in csv_rows(path, header.delimiter, header.line):
        try:
            names, *cells = (row[place].strip() for place in places)
            z, xy, av = (decode_json(cell, object) for cell in cells)
            files = decode_json(names, list[str]) if names.startswith("[") else [names]
            entries.append((files, convert({"z": z, "xy": xy, "av": av}, _Metadata)))
        except (ValueError, IndexError):
            warnings.append(f"{path}, line {line} is not a region of VIA 3; it was left out")
    return _regions(path, entries, attributes, warnings)


def _described_attributes(path: Path, header: Header) -> dict[str, _Attribute]:
    """They are JSON in a comment, which a spreadsheet cuts into cells whose first word loses its quotes."""
    for _, line in islice(numbered_lines(path), header.line):
        if not re.match(r'"?# ATTRIBUTES? =', line):
            continue
        joined = ",".join(next(csv.reader([line], delimiter=header.delimiter)))
        mended = re.sub(r",(\w+):", r',"\1":', joined)
        for text in (line, mended):
            with suppress(ValueError):
                given = decode_json(text[text.find("{") : text.rfind("}") + 1], dict[str, Any])
                # Early versions give only the names.
                return convert(
                    {k: {"aname": v} if isinstance(v, str) else v for k, v in given.items()},
                    dict[str, _Attribute],
                )
        raise DatasetError(f"{path} has a damaged line `# ATTRIBUTE`; export it again")
    return {}


def _regions(
    path: Path,
    entries: Iterable[tuple[list[str], _Metadata]],
    attributes: Mapping[str, _Attribute],
    warnings: list[str],
) -> _ImageRegions:
    regions_of = defaultdict(list)
    elsewhere = 0
    for names, entry in entries:
        if not entry.xy:  # it describes a whole file, or a span of time
            continue
        if entry.z or len(names) != 1:
            elsewhere += 1
            continue
        values = dict(
            _named(attributes.get(key) or _Attribute(key), value) for key, value in entry.av.items()
        )
        regions_of[names[0]].append({"shape_attributes": _shape(*entry.xy), "region_attributes": values})
    if elsewhere:
        warnings.append(
            f"{path} has {elsewhere} regions that are in a video, or on no one image; they were left out"
        )
    return list(regions_of.items())


def _named(attribute: _Attribute, value: object) -> tuple[str, object]:
    """An attribute's name and value, where the file has the ids of the chosen options."""
    if attribute.type == _CHECKBOX:
        return attribute.aname, {attribute.options.get(key, key): True for key in str(value).split(",")}
    return attribute.aname, attribute.options.get(str(value), value)


def _shape(kind: float, *values: float) -> dict[str, object]:
    xs = values[::2]
    ys = values[1::2]
    if kind == _POLYGON:
        return {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
    if kind == _EXTREME_RECTANGLE and ys:
        return _shape(2, min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
    if kind == _EXTREME_CIRCLE and len(values) == 6:
        first, second, third = map(complex, xs, ys)
        u = second - first
        v = third - first
        if cross := u.conjugate() * v - u * v.conjugate():  # which is 0 if the points lie on a line
            to_centre = u * v * (u - v).conjugate() / cross
            centre = first + to_centre
            return _shape(3, centre.real, centre.imag, abs(to_centre))
    name, fields = _SHAPES.get(int(kind) if kind in _SHAPES else 0, (f"shape {kind:g}", ""))
    return {"name": name} | dict(zip(fields.split(), values, strict=False))
