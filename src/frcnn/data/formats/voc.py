"""PASCAL VOC: an XML file for each image, in the devkit's folders or beside the images."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.core.boxes import Size
from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset, Sample, canonical_split
from frcnn.data.files import Folder, opening, read_lines, written_path
from frcnn.data.gathering import Gathering, Named
from frcnn.data.images import is_image
from frcnn.data.markup import is_true, number, read_xml

ONE_BASED = (1, 1, 0, 0)
"""What VOC adds to the corners: it counts pixels from 1 and includes both ends."""
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT = re.compile(rb"<(\w+:)?annotation[\s/>]", re.IGNORECASE)


def find(folder: Folder) -> list[Path]:
    files = folder.with_suffix(".xml")
    if any(path.name.lower() == "imagesets" for path in folder.root.iterdir()):
        # The folder is a devkit itself, so another one nested in it is not part of it.
        files = [path for path in files if path.parent.parent == folder.root] or files
    return files if any(_ROOT.search(opening(path)) for path in files) else []


def read(folder: Folder, files: list[Path]) -> Dataset:
    gathering, unread = Gathering(folder), []
    for path in files:
        splits = folder.splits_of(path)
        image = folder.image_of(path)
        try:
            root = read_xml(path)
        except DatasetError as error:
            gathering.warnings.append(f"{error}; its image was left out")
            unread.append(image or path)
            continue
        if root.tag != "annotation":
            continue
        written = written_path(root.findtext("filename") or path.stem)
        if image and path.stem.casefold() not in (written.stem.casefold(), written.name.casefold()):
            gathering.warnings.append(
                f"{path} says that it describes {written.name}; it was paired with {image.name}"
            )
        image = image or folder.find_image(str(written), path.parent, splits) or path.with_suffix(".jpg")
        gathering.add(image, path, objects_in(root, path, gathering.warnings), size_in(root), splits)
    dataset, warnings = gathering.dataset(backgrounds_besides=unread), gathering.warnings
    # Lists and result files call an image by its XML file's name.
    samples = _with_listed_splits(folder, [replace(s, id=s.source.stem) for s in dataset.samples], warnings)
    return replace(dataset.holding(samples), warnings=tuple(warnings))


def size_in(root: Element) -> Size | None:
    try:
        return Size(*(int(number(root.findtext(f"size/{tag}"), tag)) for tag in ("width", "height")))
    except ValueError:
        return None


def objects_in(root: Element, path: Path, warnings: list[str]) -> list[Named]:
    objects = []
    # Only direct children count: a person's <part> has a name and a box of its own.
    for place, element in enumerate(root.findall("object"), 1):
        try:
            if not (name := element.findtext("name", "").strip()):
                raise ValueError("<name> is missing")
            if (box := element.find("bndbox")) is None:
                raise ValueError("<bndbox> is missing")
            x1, y1, x2, y2 = (number(box.findtext(tag), f"<{tag}>") for tag in CORNERS)
        except ValueError as error:
            warnings.append(f"{path}, object {place}: {error}; the object was left out")
            continue
        objects.append(
            Named(name, (x1 - 1, y1 - 1, x2, y2), difficult=is_true(element.findtext("difficult")))
        )
    return objects


def _with_listed_splits(folder: Folder, samples: list[Sample], warnings: list[str]) -> list[Sample]:
    """Apply the lists in `ImageSets/Main`, each to the images of its own devkit year."""
    lists = defaultdict(list)
    for path in folder.with_suffix(".txt"):
        if [part.lower() for part in path.parts[-3:-1]] == ["imagesets", "main"]:
            lists[path.parents[2]].append(path)
    listed = defaultdict(set)
    for devkit, paths in lists.items():
        with_id = defaultdict(list)
        for sample in samples:
            if sample.source.parts[: len(devkit.parts)] == devkit.parts:
                with_id[sample.id].append(sample)
        for path in paths if with_id else ():
            lines = read_lines(path)
            if all(line not in with_id and line.split()[1:] in (["-1"], ["0"], ["1"]) for line in lines):
                continue  # one class's list, not a split
            for line in lines:
                name = written_path(line)
                members = with_id.get(line) or with_id.get(name.stem if is_image(name) else name.name, [])
                if not members:
                    warnings.append(f"{path} lists {line}, which has no readable annotation; it was left out")
                for sample in members:
                    listed[sample].add(canonical_split(path.stem))
    return [replace(s, splits=frozenset(listed[s])) if s in listed else s for s in samples]
