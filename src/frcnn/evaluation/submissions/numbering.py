"""The numbers and ids by which a result file calls classes and images."""

from collections.abc import Mapping
from pathlib import Path

from frcnn.data.builder import UNNAMED
from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.evaluation.results import NameResolver
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

PEOPLE = ("person", "pedestrian")
_MAX_SHOWN = 5


def names_by_number(dataset: Dataset) -> Mapping[int | str, str] | None:
    """The numbering of the classes, if the files that describe these images agree on one."""
    sources = {sample.source for sample in dataset.samples}
    in_use = [ids for source, ids in dataset.category_ids.items() if source in sources]
    numberings = in_use or list(dataset.category_ids.values())
    return numberings[0] if numberings and all(ids == numberings[0] for ids in numberings) else None


def names_by_index(resolver: NameResolver, used: set[int], source: Path) -> Mapping[int, str]:
    """The classes that a YOLO model counts from 0. Only a YOLO dataset says which those are."""
    dataset = resolver.dataset
    if dataset.class_indices:
        return dataset.class_indices
    if all(str(index) in resolver.class_map or str(index) in dataset.classes for index in used):
        return {}
    shown = ", ".join(f"{index} is {name}" for index, name in enumerate(dataset.classes[:_MAX_SHOWN]))
    log.warning(
        "%s gives classes by index, and they were taken in the dataset's order (%s); "
        "if the detector's differs, give each index's name with --class-map",
        source,
        shown,
    )
    return dict(enumerate(dataset.classes))


def label_of_unnamed(resolver: NameResolver, source: Path) -> int:
    """The class of rows that give none. The formats that have no classes were made for people."""
    classes = resolver.dataset.classes
    if UNNAMED in resolver.class_map:
        return resolver.label(UNNAMED)
    if len(classes) == 1:
        return 0
    remedy = f"with a row such as `{UNNAMED},car` in --class-map"
    person = next((name for name in classes if name.lower() in PEOPLE), None)
    if person is None:
        raise DatasetError(f"{source} gives no classes, and the truth has {len(classes)}; name one {remedy}")
    log.warning(
        "%s gives no classes, so each box was taken for a %s; name another %s", source, person, remedy
    )
    return classes.index(person)


def distinct_ids(dataset: Dataset) -> list[str]:
    """The images' ids, for a format that has no other way to tell them apart."""
    first_path: dict[str, Path] = {}
    for sample in dataset.samples:
        first = first_path.setdefault(as_file_name(str(sample.id)), sample.path)
        if first != sample.path:
            raise DatasetError(
                f"this format would call both {first} and {sample.path} {sample.id!r}; rename one"
            )
    return [str(sample.id) for sample in dataset.samples]


def numbers_by_label(dataset: Dataset) -> list[int | str]:
    if (names := names_by_number(dataset)) is None:
        raise DatasetError("this format numbers its classes; name the benchmark's own files with --benchmark")
    numbers = {name: number for number, name in names.items()}
    return [numbers.get(name, name) for name in dataset.classes]
