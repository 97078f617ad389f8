"""Making one dataset of whatever `train` is given."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.datasets import Data, as_class_names, as_dataset, edit_dataset
from frcnn.api.words import holds_labels, unlabelled_dataset, with_words
from frcnn.data.dataset import Dataset
from frcnn.data.editing import without_background_class
from frcnn.data.pairs import MapStyleDataset, read_pairs
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike


def training_dataset(
    data: Data | MapStyleDataset,
    out: Path,
    scratch: Path,
    *,
    format: str | None,
    classes: Sequence[str] | None,
    class_map: Mapping[str, str] | PathLike | None,
    words: Sequence[str] | None,
    unlabelled: PathLike | None,
) -> Dataset:
    """`scratch` keeps the images of pairs. With `words`, unlabelled photos are part of the dataset."""
    if (sources := _sources(data)) is None:
        if classes is None:
            raise SettingError(
                'a dataset of pairs needs the names of its classes, as in classes=["cat", "dog"]'
            )
        assert isinstance(data, MapStyleDataset)
        sources = [read_pairs(data, as_class_names(classes), scratch)]
        classes = None
    if words:
        sources = [
            part
            if isinstance(part, Dataset) or format or holds_labels(Path(part))
            else unlabelled_dataset(Path(part), out)
            for part in sources
        ]
        sources += [] if unlabelled is None else [unlabelled_dataset(Path(unlabelled), out)]
    dataset = edit_dataset(as_dataset(sources, format), classes=classes, class_map=class_map)
    dataset = without_background_class(dataset)
    return with_words(dataset, words) if words else dataset


def _sources(data: Data | MapStyleDataset) -> list[Dataset | PathLike] | None:
    """None stands for a map-style dataset. A list may be one, so its first item decides."""
    if isinstance(data, Dataset | str | os.PathLike):
        return [data]
    if not len(data):
        raise DatasetError("the data to train on is empty")
    if isinstance(data, list | tuple) and isinstance(data[0], Dataset | str | os.PathLike):
        return list(data)
    return None
