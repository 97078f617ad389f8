"""PASCAL VOC: an XML file for each image, in the devkit's folders or beside the images."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from frcnn.core.boxes import Size
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset, Sample, canonical_split, make_objects
from frcnn.data.files import Folder, read_lines, written_path
from frcnn.data.images import is_image

_Object = tuple[str, list[float], bool]  # name, box, difficult


def find(folder: Folder) -> list[Path]:
    files = folder.with_suffix(".xml")
    if any(path.relative_to(folder.root).parts[0].lower() == "imagesets" for path in folder.files):
        # The folder is a devkit itself, so another one nested in it is not part of it.
        files = [path for path in files if path.parent.parent == folder.root] or files
    return files if any(map(_is_annotation, files)) else []


def read(folder: Folder, files: list[Path]) -> Dataset:
    warnings: list[str] = []
    entries: list[tuple[Sample, list[_Object]]] = []
    described = []
    for path in files:
        splits = folder.splits_of(path)
        image = folder.find_image(path.stem, path.parent, splits)
        try:
            root = _parse(path)
        except DatasetError as error:
            warnings.append(f"{error}; its image was left out")
            described.append(image or path)
            continue
        if root.tag != "annotation":
            continue
        written = written_path(root.findtext("filename") or path.stem)
        if image and path.stem.casefold() not in (written.stem.casefold(), written.name.casefold()):
            warnings.append(f"{path} says that it describes {written.name}; it was paired with {image.name}")
        image = image or folder.find_image(str(written), path.parent, splits) or path.with_suffix(".jpg")
        described.append(image)
        sample = Sample(path.stem, image, path, size=_size(root), splits=splits or folder.splits_of(image))
        entries.append((sample, _objects(root, path, warnings)))

    classes = tuple(sorted({name for _, objects in entries for name, _, _ in objects}))
    label_of = {name: label for label, name in enumerate(classes)}
    samples = []
    for sample, objects in entries:
        names, boxes, difficult = zip(*objects, strict=True) if objects else ((), (), ())
        samples.append(replace(sample, objects=make_objects(boxes, [label_of[n] for n in names], difficult)))
    samples = _with_listed_splits(folder, samples + folder.backgrounds(described), warnings)
    return Dataset(folder.root, classes, tuple(samples), tuple(warnings))


def _parse(path: Path) -> Element:
    try:
        root: Element = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ParseError, ValueError, LookupError, OSError) as error:
        raise DatasetError(f"{path} cannot be read as XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without any namespace
    return root


def _is_annotation(path: Path) -> bool:
    try:
        return _parse(path).tag == "annotation"
    except DatasetError:
        return True  # so that `read` names the damaged file


def _number(parent: Element, tag: str) -> float:
    text = parent.findtext(tag, "").strip()
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise DatasetError(f"<{tag}> is {text!r}, not a number" if text else f"<{tag}> is missing")
    return value


def _size(root: Element) -> Size | None:
    try:
        return Size(int(_number(root, "size/width")), int(_number(root, "size/height")))
    except DatasetError:
        return None


def _objects(root: Element, path: Path, warnings: list[str]) -> list[_Object]:
    objects = []
    # Only direct children count: a person's <part> has a name and a box of its own.
    for number, element in enumerate(root.findall("object"), 1):
        try:
            if not (name := element.findtext("name", "").strip()):
                raise DatasetError("<name> is missing")
            x1, y1, x2, y2 = (_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
        except DatasetError as error:
            warnings.append(f"{path}, object {number}: {error}; the object was left out")
            continue
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes")
        objects.append((name, [x1 - 1, y1 - 1, x2, y2], difficult))  # VOC counts from 1, both ends included
    return objects


def _with_listed_splits(folder: Folder, samples: list[Sample], warnings: list[str]) -> list[Sample]:
    """Apply the lists in `ImageSets/Main`, each to the images of its own devkit year."""
    with_id = defaultdict(list)
    for sample in samples:
        with_id[sample.id].append(sample)
    listed = defaultdict(set)
    for path in folder.with_suffix(".txt"):
        if [part.lower() for part in path.parts[-3:-1]] != ["imagesets", "main"]:
            continue
        devkit = path.parents[2]
        if not any(sample.source.is_relative_to(devkit) for sample in samples):
            continue
        lines = [line for _, line in read_lines(path)]
        if all(line not in with_id and line.split()[1:] in (["-1"], ["0"], ["1"]) for line in lines):
            continue  # one class's list, not a split
        for line in lines:
            name = Path(written_path(line))
            candidates = with_id.get(line) or with_id.get(name.stem if is_image(name) else name.name, [])
            members = [sample for sample in candidates if sample.source.is_relative_to(devkit)]
            if not members:
                warnings.append(f"{path} lists {line}, which has no readable annotation; it was left out")
            for sample in members:
                listed[sample].add(canonical_split(path.stem))
    return [replace(s, splits=frozenset(listed[s])) if s in listed else s for s in samples]
