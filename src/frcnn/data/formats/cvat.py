"""CVAT's own XML: one file for a whole task, with shapes by image or, for a video, by track."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.data.attributes import from_text, is_true
from frcnn.data.bitmaps import cvat_bitmap
from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, class_name, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_xml, splits_named_in
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_files, root_tag
from frcnn.data.geometry import Geometry, NoAreaError, box_from_corner, ellipse, polygon, turned_box
from frcnn.data.tables import optional_number, required_number
from frcnn.utils.errors import DatasetError

_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def claim(folder: Folder) -> Claim | None:
    files = [path for path in folder.with_suffix(".xml") if folder.sniff(root_tag, path) == "annotations"]
    return claim_files(files, "holds <annotations>")


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    for path in files:
        root = read_xml(path)
        if root.tag != "annotations":
            raise DatasetError(f"{path} is not a whole dataset's annotation file; give the dataset's folder")
        for label in root.iterfind("meta/*/labels/label"):
            if label.findtext("type") not in _WITHOUT_AREA and (name := label.findtext("name", "").strip()):
                builder.classes.append(name)
        for image in [*root.findall("image"), *_frames(root)]:
            _add(builder, path, image)
    return builder.dataset()


def _frames(root: Element) -> list[Element]:
    """A video's tracks, rearranged as images."""
    shapes_in = defaultdict(list)
    for track in root.findall("track"):
        for shape in track:
            shape.set("label", track.get("label", ""))
            if not is_true(shape.get("outside")):
                shapes_in[shape.get("frame", "")].append(shape)
    images = []
    for frame, shapes in shapes_in.items():
        images.append(Element("image", name=f"frame_{frame.zfill(6)}.png"))
        images[-1].extend(shapes)
    return images


def _add(builder: DatasetBuilder, path: Path, image: Element) -> None:
    name = image.get("name", "")
    subset = image.get("subset", "")
    size = recorded_size(optional_number(image.get("width")), optional_number(image.get("height")))
    labels = ImageLabels(path, name, size, labelled=is_true(image.get("labelled", "1")))
    # Tags and attributes describe the whole image.
    shapes = [shape for shape in image if shape.tag not in ("tag", "attribute")]
    labels.read(f"{name}, shape", enumerate(shapes, 1), _object)
    splits = splits_named_in(subset) or builder.folder.splits_of_file(path)
    found = builder.folder.find_image(f"{subset}/{name}", path.parent, splits) if subset else None
    builder.add(labels, splits, found)


def _object(shape: Element) -> NamedBox:
    marks = {element.get("name", ""): from_text(element.text) for element in shape.findall("attribute")}
    marks.setdefault("occluded", shape.get("occluded", ""))
    scores = [marks.pop(name) for name in list(marks) if name.lower() == "score"]
    box, outline = _geometry(shape)
    score = optional_number(str(scores[0])) if scores else None
    return NamedBox(class_name(shape.get("label")), box, score=score, outline=outline).with_marks(marks)


def _geometry(shape: Element) -> Geometry:
    def values(*names: str) -> list[float]:
        return [required_number(shape.get(name), name) for name in names]

    degrees = required_number(shape.get("rotation") or "0", "rotation")
    if shape.tag == "box":
        return turned_box(values("xtl", "ytl", "xbr", "ybr"), degrees), None
    if shape.tag == "ellipse":
        x, y, rx, ry = values("cx", "cy", "rx", "ry")
        return ellipse(x, y, rx, ry, degrees)
    if shape.tag == "mask":
        box = box_from_corner(*values("left", "top", "width", "height"))
        return box, partial(cvat_bitmap, shape.get("rle", ""), box)
    if shape.tag == "polygon":
        pairs = shape.get("points", "").strip("; ").split(";")
        return polygon([[required_number(text, "a point") for text in pair.split(",")] for pair in pairs])
    raise NoAreaError(f"a {shape.tag.removesuffix('s')} encloses no area")
