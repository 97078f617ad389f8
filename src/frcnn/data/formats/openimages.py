"""Open Images: CSV files of boxes and of verified labels, with the classes' names and their hierarchy."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from frcnn.data.attributes import FLAG_STORE, flag_indices
from frcnn.data.dataset import FRACTIONS, MAX_FRACTION, Dataset, Sample
from frcnn.data.files import first_bytes, outermost, read_json, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import CERTAIN, Claim, claim_files
from frcnn.data.formats.coco import look_up_indices
from frcnn.data.images import is_image, size_if_readable
from frcnn.data.joining import join
from frcnn.data.objects import by_image, make_objects
from frcnn.data.tables import Table, find_header, read_cells, read_table
from frcnn.utils.iteration import grouped

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = ("istruncated", "isoccluded")
_KEYS = ("imageid", "labelname")
_NO_HEADER = "lacks Open Images' columns ImageID, LabelName, XMin, XMax, YMin and YMax"


class _Node(msgspec.Struct, rename={"code": "LabelName", "children": "Subcategory"}):
    code: str
    children: list["_Node"] = []


def _holds_boxes(names: set[str]) -> bool:
    return names >= {*_KEYS, *CORNERS} and "score" not in names


def _holds_labels(names: set[str]) -> bool:
    return names >= {*_KEYS, "confidence"} and "xmin" not in names


def _fits(path: Path) -> bool:
    if not (header := find_header(path, _holds_boxes)):
        return False
    # Anyone's CSV may have the other names, with corners in pixels.
    return "isgroupof" in header.names or b"/m/" in first_bytes(path)


def claim(folder: Folder) -> Claim | None:
    files = outermost(filter(_fits, folder.with_suffix(".csv")))
    return claim_files(files, "has Open Images' columns", CERTAIN)


def read(folder: Folder, files: list[Path]) -> Dataset:
    tables = folder.with_suffix(".csv")
    label_files = outermost(path for path in tables if find_header(path, _holds_labels))
    listing = [
        path for path in tables if path.stem.lower() == "classes" or "description" in path.stem.lower()
    ]
    names = {code: name for path in outermost(listing) for code, name, *_ in read_cells(path)}
    ancestors = _ancestors(folder)
    parts = []
    for path in files:
        splits = folder.splits_of_file(path)
        boxes = read_table(path, _holds_boxes, (*_KEYS, *CORNERS, "isgroupof", *_FLAGS), _NO_HEADER)
        labels = [
            read_table(label_file, _holds_labels, (*_KEYS, "confidence"), _NO_HEADER)
            for label_file in label_files
            if folder.splits_of_file(label_file) in (splits, frozenset())
        ]
        parts.append(_assemble(folder, boxes, labels, names, ancestors))
    return join(folder.root, parts)


def _ancestors(folder: Folder) -> dict[str, set[str]]:
    """Each class's ancestors, on the path to any of the places where it appears."""
    ancestors: dict[str, set[str]] = defaultdict(set)
    hierarchies = outermost(
        path for path in folder.with_suffix(".json") if b'"Subcategory"' in first_bytes(path)
    )
    for path in hierarchies[:1]:
        root = read_json(path, _Node, "an Open Images hierarchy")
        waiting: list[tuple[_Node, set[str]]] = [(child, set()) for child in root.children]
        while waiting:
            node, above = waiting.pop()
            ancestors[node.code] |= above - {node.code}
            waiting += [(child, above | {node.code}) for child in node.children]
    return dict(ancestors)


def _assemble(
    folder: Folder, boxes: Table, labels: list[Table], names: dict[str, str], ancestors: dict[str, set[str]]
) -> Dataset:
    name_of = _unique_names(chain(ancestors, boxes.columns["labelname"]), names)
    verified = _verified(boxes, labels, ancestors)
    label_of = {code: label for label, code in enumerate(name_of)}
    place_of = {key: place for place, key in enumerate(verified)}
    corners = boxes.numbers(*CORNERS)
    in_pixels = corners.max(axis=1) > MAX_FRACTION
    boxes.refuse(in_pixels, "the corners are not fractions of the image; for pixels, use --format csv")
    splits = folder.splits_of_file(boxes.path)
    images = [folder.find_image(key, boxes.path.parent, splits) for key in verified]
    sizes = [(image and size_if_readable(image)) or FRACTIONS for image in images]
    places = look_up_indices(lambda image: place_of[str(image)], boxes.columns["imageid"])
    objects = make_objects(
        corners * np.tile(np.reshape(sizes, (-1, 2)), 2)[places],
        look_up_indices(lambda code: label_of[str(code)], boxes.columns["labelname"]),
        crowd=boxes.numbers("isgroupof", default=0)[:, 0] == 1 if "isgroupof" in boxes.columns else False,
    )
    if boxes.columns.keys() >= set(_FLAGS):
        objects["attributes"] = flag_indices(*(boxes.columns[name] == "1" for name in _FLAGS))
    samples = []
    dealt = by_image(objects, places, len(verified))
    for key, image, size, image_objects in zip(verified, images, sizes, dealt, strict=True):
        known = frozenset(name_of[code] for code in verified[key] if code in name_of)
        name = key if is_image(written_path(key)) else f"{key}.jpg"
        path = image or boxes.path.with_name("images") / name
        samples.append(
            Sample(key, path, boxes.path, image_objects, size, splits, verified=known, attributes=FLAG_STORE)
        )
    missing = (
        f"{boxes.path} has no file of image-level labels beside it, so only classes with a box are verified"
    )
    return Dataset(
        boxes.path,
        tuple(name_of.values()),
        tuple(samples),
        () if labels else (missing,),
        codes={name: code for code, name in name_of.items()},
        ancestors={
            name_of[code]: frozenset(map(name_of.__getitem__, above)) for code, above in ancestors.items()
        },
    )


def _unique_names(codes: Iterable[str], names: dict[str, str]) -> dict[str, str]:
    plain = {code: names.get(code) or code for code in sorted(set(codes))}
    uses = Counter(plain.values())
    return {code: name if uses[name] == 1 else f"{name} ({code})" for code, name in plain.items()}


def _verified(boxes: Table, labels: list[Table], ancestors: dict[str, set[str]]) -> dict[str, set[str]]:
    """The classes known in each image. Where there is a dog there is an animal; where no animal, no dog."""
    descendants = grouped((ancestor, code) for code, above in ancestors.items() for ancestor in above)
    verified: dict[str, set[str]] = defaultdict(set)
    for table in (boxes, *labels):
        present = [True] * len(table) if table is boxes else (table.numbers("confidence")[:, 0] > 0).tolist()
        for image, code, is_there in zip(*(table.columns[key] for key in _KEYS), present, strict=True):
            verified[image].update([code], (ancestors if is_there else descendants).get(code, ()))
    return verified
