"""Class numbers, which a result file takes from the benchmark's own files."""

from collections.abc import Mapping

from frcnn.core.errors import DatasetError
from frcnn.data.dataset import Dataset


def names_by_number(dataset: Dataset) -> Mapping[int | str, str] | None:
    """The numbering of the classes, if the files that describe these images agree on one."""
    sources = {sample.source for sample in dataset.samples}
    own = [ids for source, ids in dataset.category_ids.items() if source in sources]
    numberings = own or list(dataset.category_ids.values())
    return numberings[0] if numberings and all(ids == numberings[0] for ids in numberings) else None


def numbers_by_label(dataset: Dataset) -> list[int | str]:
    if (names := names_by_number(dataset)) is None:
        raise DatasetError("this format numbers its classes; name the benchmark's own files with --benchmark")
    numbers = {name: number for number, name in names.items()}
    return [numbers.get(name, name) for name in dataset.classes]
