"""CVAT's own XML: one file for a whole task, with shapes by image or, for a video, by track."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.data.attributes import from_text, is_true
from frcnn.data.bitmaps import cvat_bitmap
from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, NamedPoints, class_name, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_xml, splits_named_in
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_files, root_tag
from frcnn.data.formats.cvat_skeletons import box_around, declared_skeletons, keypoints_of
from frcnn.data.formats.cvat_video import images_and_frames, numbered_series
from frcnn.data.geometry import (
    Geometry,
    NoAreaError,
    box_from_corner,
    ellipse,
    envelope,
    polygon,
    turned_corners,
)
from frcnn.data.parts import join_groups, overlap, with_holes
from frcnn.data.tables import optional_number, required_number
from frcnn.utils.errors import DatasetError
from frcnn.utils.outputs import is_ours

_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")
_BACKGROUND = "background"


def claim(folder: Folder) -> Claim | None:
    files = [path for path in folder.with_suffix(".xml") if folder.sniff(root_tag, path) == "annotations"]
    return claim_files(files, "holds <annotations>")


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    series = numbered_series(folder, files)
    for path in files:
        root = read_xml(path)
        if root.tag != "annotations":
            raise DatasetError(f"{path} is not a whole dataset's annotation file; give the dataset's folder")
        has_holes = not is_ours(path)  # in a file that we wrote, `background` is a class like any other
        for label in root.iterfind("meta/*/labels/label"):
            name = label.findtext("name", "").strip()
            if (
                name
                and label.findtext("type") not in _WITHOUT_AREA
                and not (has_holes and _is_background(name))
            ):
                builder.classes.append(name)
        builder.skeletons += declared_skeletons(root)
        near = series.get(path.parent) or series.get(None, [])
        for image, file in images_and_frames(builder, path, root, near):
            subset = image.get("subset", "")
            splits = splits_named_in(subset) or folder.splits_of_file(path)
            labels = _labels(path, image, has_holes=has_holes)
            if subset and not file:
                file = folder.find_image(f"{subset}/{labels.image_name}", path.parent, splits)
            builder.add(labels, splits, file)
    return builder.dataset()


def _is_background(name: str) -> bool:
    return name.strip().casefold() == _BACKGROUND


def _labels(path: Path, image: Element, *, has_holes: bool) -> ImageLabels:
    name = image.get("name", "")
    size = recorded_size(optional_number(image.get("width")), optional_number(image.get("height")))
    labels = ImageLabels(path, name, size, labelled=is_true(image.get("labelled", "1")))
    # Tags and attributes describe the whole image.
    shapes = [shape for shape in image if shape.tag not in ("tag", "attribute")]
    holes = {}
    # Among boxes alone, `background` is a class that someone wants to detect.
    if has_holes and any(shape.tag in ("polygon", "mask", "ellipse") for shape in shapes):
        for shape in shapes:
            with suppress(ValueError):  # which is reported below
                if _is_background(shape.get("label", "")):
                    holes[shape] = _object(shape)
    # A skeleton that is grouped with another shape gives that its keypoints.
    hosts = {_group(shape) for shape in shapes if shape.tag not in _WITHOUT_AREA and shape not in holes} - {
        None
    }
    keypoints: dict[float | None, NamedPoints] = {}
    groups = []
    used = set()

    def parse(shape: Element) -> NamedBox | None:
        if shape in holes:
            return None
        if shape.tag == "skeleton" and _group(shape) in hosts and _group(shape) not in keypoints:
            keypoints[_group(shape)] = keypoints_of(shape)
            return None
        named = _object(shape)
        above = [hole for hole in holes if named.outline and _cuts(hole, holes[hole], shape, named)]
        if above:
            used.update(above)
            named = with_holes(named, [holes[hole] for hole in above])
        groups.append(None if shape.tag == "skeleton" else _group(shape))
        return named

    labels.read(f"{name}, shape", enumerate(shapes, 1), parse)
    labels.objects = join_groups(
        (group, named._replace(keypoints=keypoints.pop(group, named.keypoints)))
        for group, named in zip(groups, labels.objects, strict=True)
    )
    if unused := len(holes) - len(used):
        labels.warnings.append(
            f"{path}: {name} has {unused} shape(s) of {_BACKGROUND} above no other; they were left out, "
            "so rename that label if it is a class"
        )
    return labels


def _group(shape: Element) -> float | None:
    return optional_number(shape.get("group_id")) or None  # 0 is no group


def _cuts(hole: Element, drawn: NamedBox, shape: Element, named: NamedBox) -> bool:
    """Whether it lies above the shape or, where nobody has ordered the two, within it."""
    upper, lower = (optional_number(element.get("z_order")) or 0 for element in (hole, shape))
    is_within = all(
        named.box[axis] <= drawn.box[axis] and drawn.box[axis + 2] <= named.box[axis + 2] for axis in (0, 1)
    )
    return overlap(drawn, named) and (upper > lower or (upper == lower and is_within))


def _object(shape: Element) -> NamedBox:
    marks = {element.get("name", ""): from_text(element.text) for element in shape.findall("attribute")}
    marks.setdefault("occluded", shape.get("occluded", ""))
    scores = [marks.pop(name) for name in list(marks) if name.lower() == "score"]
    box, outline = _geometry(shape)
    score = optional_number(str(scores[0])) if scores else None
    named = NamedBox(class_name(shape.get("label")), box, score=score, outline=outline).with_marks(marks)
    if shape.tag == "skeleton":
        return named._replace(keypoints=keypoints_of(shape))
    return named.with_corners(turned_corners(box, _degrees(shape))) if shape.tag == "box" else named


def _degrees(shape: Element) -> float:
    return required_number(shape.get("rotation") or "0", "rotation")


def _geometry(shape: Element) -> Geometry:
    def values(*names: str) -> list[float]:
        return [required_number(shape.get(name), name) for name in names]

    if shape.tag == "box":
        return envelope([values("xtl", "ytl"), values("xbr", "ybr")]), None
    if shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        return ellipse(x, y, rx, ry, _degrees(shape))
    if shape.tag == "mask":
        box = box_from_corner(*values("left", "top", "width", "height"))
        return box, partial(cvat_bitmap, shape.get("rle", ""), box)
    if shape.tag == "cuboid":
        corners = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]
        return envelope([values(f"x{corner}", f"y{corner}") for corner in corners]), None
    if shape.tag == "skeleton":
        return box_around(keypoints_of(shape)), None
    if shape.tag == "polygon":
        pairs = shape.get("points", "").strip("; ").split(";")
        return polygon([[required_number(text, "a point") for text in pair.split(",")] for pair in pairs])
    raise NoAreaError(f"a {shape.tag.removesuffix('s')} encloses no area")
