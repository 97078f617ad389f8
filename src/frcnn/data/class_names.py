"""Files that list class names, and the order that they give the classes of a dataset."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.files import read_json, read_lines, read_xml, read_yaml
from frcnn.data.folder import Folder
from frcnn.data.tables import Header, find_header, read_csv
from frcnn.utils.errors import DatasetError

_SEPARATORS = ",;\t"
_NUMBER_FIRST = re.compile(r"(?P<number>\d{1,9})[\s,;:.)=]+(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+)[,;:=\t]\s*(?P<number>\d{1,9})")
_NAME_COLUMNS = (
    "displayname",
    "name",
    "classname",
    "categoryname",
    "labelname",
    "class",
    "category",
    "label",
)
_NUMBER_COLUMNS = ("id", "classid", "categoryid", "labelid", "index")
CLASS_LISTS = {
    "voc": "classes.txt",
    "csv": "classes.txt",
    "dota": "classes.txt",
    "labelme": "labels.txt",
    "labelstudio": "label_config.xml",
}
_COCO_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_NO_CLASSES = ("__ignore__", "_background_", "__background__")
_TAGS_OF_SHAPES = ("labels", "rectanglelabels", "polygonlabels", "brushlabels", "ellipselabels")


def read_class_names(path: Path) -> list[str]:
    """The names in lines of text, in a table, or in JSON or YAML: a list, a numbering, or a dataset's."""
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        lines = [line for line in read_lines(path) if not line.startswith("# ")]
        # A list or a dictionary that was printed by Python is YAML too.
        if not (lines and lines[0].startswith(("[", "{")) and lines[-1].endswith(("]", "}"))):
            header = find_header(path, _heads_a_table) if len(lines) > 1 else None
            return _in_table(path, header) if header else _in_lines(lines)
    content = read_json(path, object, "JSON") if path.suffix.lower() == ".json" else read_yaml(path)
    if isinstance(content, dict):
        keys = [key for key in ("names", "classes", "categories") if key in content]
        content = content[keys[0]] if keys else content
    if isinstance(content, list) and all(map(_is_category, content)):
        # Roboflow lists the other categories' parent first, and no object has it.
        parents = [category.get("supercategory") for category in content if category["id"] != 0]
        content = {category["id"]: category["name"] for category in content}
        if 0 in content and content[0] in parents:
            content[0] = "N/A"
    if isinstance(content, dict):
        if not all(str(key).isdecimal() for key in content):
            content = {str(number): name for name, number in content.items()}
        if all(str(key).isdecimal() for key in content):
            content = [content[key] for key in sorted(content, key=int)]
    if not isinstance(content, list) or not all(isinstance(name, str) and name for name in content):
        raise DatasetError(f"{path} must hold a list of class names, or pair names with numbers")
    return [name.strip() for name in content]


def _is_category(entry: object) -> bool:
    return isinstance(entry, dict) and {"id", "name"} <= entry.keys()


def _heads_a_table(cells: set[str]) -> bool:
    return (
        len(cells - {""}) > 1 and not cells.isdisjoint(_NAME_COLUMNS) and not any(map(str.isdecimal, cells))
    )


def _in_table(path: Path, header: Header) -> list[str]:
    table = read_csv(path, header, _NAME_COLUMNS + _NUMBER_COLUMNS)
    name_column = next(column for column in _NAME_COLUMNS if column in table.columns)
    names: list[str] = table.columns[name_column].tolist()
    if "" in names:
        raise DatasetError(f"{table.where(names.index(''))} has no class name")
    number_column = next((column for column in _NUMBER_COLUMNS if column in table.columns), None)
    if number_column is None:
        return names
    return [names[row] for row in table.numbers(number_column)[:, 0].argsort(kind="stable")]


def _in_lines(lines: list[str]) -> list[str]:
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line.replace('"', "")))]
        named = {int(match["number"]): _bare(match["name"]) for match in matches}
        # Names such as `1 euro` and `2 euro`, or `30 mph` and `50 zone`, are no numbering.
        if len(set(named.values())) == len(lines) > 1 and min(named) <= 1:
            return [named[number] for number in sorted(named)]
    if len(lines) == 1:  # the names are side by side
        lines = next(csv.reader(lines, delimiter=max(_SEPARATORS, key=lines[0].count), skipinitialspace=True))
    return [name for line in lines if (name := _bare(line))]


def _bare(text: str) -> str:
    return text.strip(f'{_SEPARATORS} "')


def matching_labels(classes: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """For each label whose class `others` has too, its label there. The closest spelling comes first."""
    matches: dict[int, int] = {}
    for spelling in (common_spelling, str.casefold, str):
        known = {spelling(name): label for label, name in enumerate(others)}
        matches |= {label: known[name] for label, name in enumerate(map(spelling, classes)) if name in known}
    return matches


def common_spelling(name: str) -> str:
    """One name for a class that VOC and COCO spell differently, in any letter case."""
    return _COCO_SPELLINGS.get(name.casefold(), name.casefold())


def mirrored_pair(classes: Sequence[str]) -> tuple[str, str] | None:
    """Two classes whose names differ only in left and right, if there are such."""
    by_name = {name.casefold(): name for name in classes}
    for folded, name in by_name.items():
        mirrored = re.sub(r"(?<![a-z])l(?![a-z])", "r", folded.replace("left", "right"))  # as in turn_l
        if mirrored != folded and len(folded) > 1 and (other := by_name.get(mirrored)):
            return name, other
    return None


def with_listed_classes(dataset: Dataset, folder: Folder) -> Dataset:
    """The classes of the nearest list come first, unless it lacks most of the dataset's, and is another's."""
    if dataset.format not in CLASS_LISTS or not dataset.samples:
        return dataset
    name = CLASS_LISTS[dataset.format]
    above = dataset.samples[0].source.parents
    files = folder.with_suffix(Path(name).suffix)
    lists = [path for path in files if path.name.lower() == name and path.parent in above]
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
