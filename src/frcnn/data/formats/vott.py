"""Microsoft's VoTT 2: its JSON export, or the file that it saves for each image as people work."""

from pathlib import Path
from urllib.parse import unquote

import msgspec

from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, class_name, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_files, json_keys, resemblance
from frcnn.data.geometry import NoAreaError, box_from_corner, polygon
from frcnn.utils.errors import DatasetError

_KEYS = ("asset", "regions")
_VIDEO = 2  # as an asset's type; its labelled frames are assets of their own
_NOT_VISITED = 0


class _Size(msgspec.Struct):
    width: float | None = None
    height: float | None = None


class _Asset(msgspec.Struct):
    name: str
    path: str = ""
    size: _Size | None = None
    type: int = 1
    state: int = 1


class _Entry(msgspec.Struct):
    asset: _Asset
    regions: list[object] = []


class _Tag(msgspec.Struct):
    name: str | int


class _Export(msgspec.Struct):
    assets: dict[str, _Entry]
    tags: list[_Tag] = []


class _Box(msgspec.Struct):
    left: float
    top: float
    width: float
    height: float


class _Point(msgspec.Struct):
    x: float
    y: float


class _Region(msgspec.Struct, rename="camel"):
    bounding_box: _Box
    type: str = "RECTANGLE"
    tags: list[str | int] = []
    points: list[_Point] = []


def claim(folder: Folder) -> Claim | None:
    files = [path for path in folder.with_suffix(".json") if folder.sniff(json_keys, path).issuperset(_KEYS)]
    # An export repeats the working files, for its own copies of the images.
    exports = [path for path in files if "assets" in folder.sniff(json_keys, path)]
    first_version = ["frames", "framerate", "inputTags", "visitedFrames"]
    return claim_files(exports or files, "has `asset`, `regions`") or resemblance(
        folder, _KEYS, first_version
    )


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        if "assets" in folder.sniff(json_keys, path):
            export = read_json(path, _Export, "an export of VoTT")
            builder.classes += [name for tag in export.tags if (name := str(tag.name).strip())]
            for entry in export.assets.values():
                _add(builder, path, entry, folder.splits_of_file(path))
            continue
        try:
            _add(builder, path, read_json(path, _Entry, "a file of VoTT"), folder.splits_of(path))
        except DatasetError as error:
            builder.leave_out(None, error)
    return builder.dataset(with_backgrounds=files[0].name.endswith("-asset.json"))


def _add(builder: DatasetBuilder, path: Path, entry: _Entry, splits: frozenset[str]) -> None:
    asset = entry.asset
    if asset.type == _VIDEO:
        return
    # Names are escaped as in a link. The originals are not, but the export's copies are.
    name = unquote(asset.name, errors="surrogateescape")
    spellings = (
        (asset.name, name) if "-asset" not in path.name else (unquote(asset.path) or name, name, asset.name)
    )
    found = (builder.folder.find_image(spelling, path.parent, splits) for spelling in spellings)
    size = recorded_size(asset.size.width, asset.size.height) if asset.size else None
    labels = ImageLabels(path, name, size, labelled=asset.state != _NOT_VISITED)

    def parse(fields: object) -> None:
        labels.objects += _objects(convert(fields, _Region))

    labels.read(f"{name}, region", enumerate(entry.regions, 1), parse)
    builder.add(labels, splits, next(filter(None, found), None))


def _objects(region: _Region) -> list[NamedBox]:
    """One for each tag, as in VoTT's other exports."""
    kind = region.type.strip().lower()
    if kind in ("point", "polyline"):
        raise NoAreaError(f"a {kind} encloses no area")
    box = box_from_corner(*msgspec.structs.astuple(region.bounding_box))
    outline = None
    if kind == "polygon":
        box, outline = polygon([(point.x, point.y) for point in region.points])
    return [NamedBox(class_name(tag), box, outline=outline) for tag in region.tags or [""]]
