"""The order of the classes, which some formats keep only in a file beside their labels."""

from collections.abc import Sequence
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.files import read_lines
from frcnn.data.folder import Folder
from frcnn.data.markup import read_xml
from frcnn.utils.errors import DatasetError

CLASS_LISTS = {
    "voc": "classes.txt",
    "csv": "classes.txt",
    "labelme": "labels.txt",
    "labelstudio": "label_config.xml",
}
_NO_CLASSES = ("__ignore__", "_background_", "__background__")
_TAGS_OF_SHAPES = ("labels", "rectanglelabels", "polygonlabels", "brushlabels", "ellipselabels")


def with_listed_classes(dataset: Dataset, folder: Folder) -> Dataset:
    """The classes of the nearest list come first, unless it lacks most of the dataset's, and is another's."""
    if dataset.format not in CLASS_LISTS or not dataset.samples:
        return dataset
    name = CLASS_LISTS[dataset.format]
    above = dataset.samples[0].source.parents
    lists = [
        path
        for path in folder.with_suffix(Path(name).suffix)
        if path.name.lower() == name and path.parent in above
    ]
    if not lists:
        return dataset
    listed = _names(max(lists, key=lambda path: len(path.parts)))
    if 2 * len(set(listed).intersection(dataset.classes)) < len(dataset.classes):
        return dataset
    return dataset.with_classes(tuple(dict.fromkeys([*listed, *dataset.classes])))


def class_list(classes: Sequence[str]) -> str:
    return "".join(f"{name}\n" for name in classes if "\n" not in name and "\r" not in name)


def _names(path: Path) -> list[str]:
    try:
        if path.suffix.lower() != ".xml":
            return [name for name in read_lines(path) if name not in _NO_CLASSES]
        tags = (tag for tag in read_xml(path).iter() if tag.tag in _TAGS_OF_SHAPES)
        labels = (label for tag in tags for label in tag.iter("label"))
        return [name for label in labels if (name := (label.get("alias") or label.get("value", "")).strip())]
    except DatasetError:  # the labels name their classes themselves
        return []
