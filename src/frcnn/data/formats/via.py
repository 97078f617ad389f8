"""The VGG Image Annotator: its JSON or CSV export, or its project file.

Version 3 has other files altogether, whose regions are restated as those of version 2.
"""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from frcnn.data.attributes import attributes_of, from_text
from frcnn.data.builder import UNNAMED, DatasetBuilder, ImageLabels, NamedBox
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, decode_json, read_json, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats import via3
from frcnn.data.formats.claims import Claim, claim_files, claim_keys, most_confident, quoted
from frcnn.data.geometry import Geometry, NoAreaError, box_from_corner, ellipse, polygon
from frcnn.data.images import is_image
from frcnn.data.tables import find_header, read_table
from frcnn.utils.errors import DatasetError

_WHAT = "an export of the VGG Image Annotator"
_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
_CLASS_ATTRIBUTES = (
    "class",
    "classes",
    "class_name",
    "label",
    "labels",
    "category",
    "name",
    "names",
    "type",
    "object",
)
_Regions = list[dict[str, Any]]


class _Image(msgspec.Struct):
    filename: str
    regions: _Regions | dict[str, dict[str, Any]] | None = None  # version 1 numbers them

    def listed_regions(self) -> _Regions:
        return list(self.regions.values()) if isinstance(self.regions, dict) else self.regions or []


class _Shape(msgspec.Struct):
    name: str
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float = math.nan
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0
    all_points_x: list[float] = []
    all_points_y: list[float] = []


def claim(folder: Folder) -> Claim | None:
    usual = ["regions", "region_attributes", "file_attributes", "_via_img_metadata", "fname", "vid", "xy"]
    tables = [path for path in folder.with_suffix(".csv", ".tsv") if find_header(path, _heads_a_table)]
    return most_confident(
        claim_keys(folder, ["filename", "shape_attributes"], usual),
        claim_keys(folder, ["fname", "fid_list", "metadata"], usual),
        claim_files(tables, "has a column of VIA's shapes"),
    )


def _heads_a_table(names: set[str]) -> bool:
    return names.issuperset(_COLUMNS) or names.issuperset(via3.COLUMNS)


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        is_json = path.suffix.lower() == ".json"
        images = (_read_json if is_json else _read_table)(path, builder.warnings)
        attributes = _class_attributes(path, [region for _, regions in images for region in regions])
        splits = folder.splits_of_file(path)
        regions_of: dict[Path, _Regions] = defaultdict(list)
        for name, regions in images:
            if regions or is_image(written_path(name)):
                image = builder.locate(name, path, splits)
                # A table has an entry for each region, but in JSON an image may have been added twice.
                regions_of[image] += (
                    [region for region in regions if region not in regions_of[image]] if is_json else regions
                )
            else:
                builder.warnings.append(f"{path}: {name!r} is no image; it was left out")
        for image, regions in regions_of.items():
            builder.add(_labels(path, image.name, regions, attributes), splits, image)
    return builder.dataset()


def _read_json(path: Path, warnings: list[str]) -> list[tuple[str, _Regions]]:
    content = read_json(path, object, _WHAT)
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)
    try:
        if isinstance(content, dict) and "view" in content:
            return via3.project_regions(path, content, warnings)
        images = convert(list(content.values()) if isinstance(content, dict) else content, list[_Image])
    except ValueError as error:
        raise DatasetError(f"{path} is not {_WHAT}: {error}") from error
    return [(image.filename, image.listed_regions()) for image in images]


def _read_table(path: Path, warnings: list[str]) -> list[tuple[str, _Regions]]:
    if header := find_header(path, {*via3.COLUMNS}.issubset):
        return via3.table_regions(path, header, warnings)
    fault = "lacks the columns filename, region_shape_attributes and region_attributes"
    table = read_table(path, {*_COLUMNS}.issubset, _COLUMNS, fault)
    regions_of: dict[str, _Regions] = defaultdict(list)
    for name, shape, attributes in zip(*table.columns.values(), strict=True):
        region = {"shape_attributes": _parsed(shape), "region_attributes": _parsed(attributes)}
        # An image without regions has a row with an empty shape.
        regions_of[name] += [] if region["shape_attributes"] == {} else [region]
    return list(regions_of.items())


def _parsed(cell: str) -> object:
    """A cell's JSON, or its text if it is none, which then costs only its region."""
    try:
        return decode_json(cell.replace(":undefined", ":null") or "{}", object)  # JavaScript's, for no value
    except ValueError:
        return cell


def _filled(region: dict[str, Any]) -> dict[str, list[str]]:
    """The values of a region's attributes. A check box can have several."""
    attributes = region.get("region_attributes")
    filled = {}
    for key, value in attributes.items() if isinstance(attributes, dict) else ():
        chosen = [option for option in value if value[option]] if isinstance(value, dict) else [value]
        if texts := [str(text).strip() for text in chosen if text is not None and str(text).strip()]:
            filled[key] = texts
    return filled


def _class_attributes(path: Path, regions: _Regions) -> list[str]:
    """The attributes that give the class. The tool leaves their names to its user."""
    filled = list(map(_filled, regions))
    names = list(dict.fromkeys(key for attributes in filled for key in attributes))
    if all(len(attributes) <= 1 for attributes in filled):
        return names
    likely = [name for wanted in _CLASS_ATTRIBUTES for name in names if name.strip().lower() == wanted]
    if not likely:
        raise DatasetError(
            f"{path}: any of the attributes {quoted(names)} may be the class; rename that one `class`"
        )
    return likely[:1]


def _labels(path: Path, name: str, regions: _Regions, attributes: list[str]) -> ImageLabels:
    def parse(region: dict[str, Any]) -> NamedBox:
        box, outline = _geometry(convert(region.get("shape_attributes"), _Shape))
        given = [(key, text) for key, texts in _filled(region).items() if key in attributes for text in texts]
        if not attributes:
            return NamedBox(UNNAMED, box, outline=outline)
        if len(given) != 1:
            raise ValueError(f"it has {len(given) or 'no'} values of {quoted(attributes)}")
        key, text = given[0]
        # Some people make an attribute of each class, and tick it.
        is_tick = len(attributes) > 1 and text.lower() in ("1", "true", "yes")
        others = {name: from_text(", ".join(texts)) for name, texts in _filled(region).items() if name != key}
        label = key.strip() if is_tick else text
        return NamedBox(label, box, outline=outline, attributes=attributes_of(others))

    # The tool lists every image that was added to a project, and has no way to mark one as done.
    labels = ImageLabels(path, name, labelled=bool(regions))
    return labels.read(f"{name}, region", enumerate(regions, 1), parse)


def _geometry(shape: _Shape) -> Geometry:
    kind = shape.name.strip().lower()
    if kind == "rect":
        return box_from_corner(shape.x, shape.y, shape.width, shape.height), None
    if kind in ("circle", "ellipse"):
        rx, ry = (shape.r, shape.r) if kind == "circle" else (shape.rx, shape.ry)
        return ellipse(shape.cx, shape.cy, rx, ry, math.degrees(shape.theta))
    if kind == "polygon":
        return polygon(list(zip(shape.all_points_x, shape.all_points_y, strict=True)))
    if kind in ("point", "polyline"):
        raise NoAreaError(f"a {kind} encloses no area")
    raise ValueError(f"{shape.name!r} is no kind of shape")
