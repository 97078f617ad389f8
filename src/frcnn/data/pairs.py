"""A program's own map-style dataset, whose items are pairs of an image and its target."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from PIL import Image

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import read_image
from frcnn.data.outlines import with_shapes
from frcnn.data.targets import GivenObjects
from frcnn.utils.console import track
from frcnn.utils.errors import DatasetError, ImageError


@runtime_checkable
class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def read_pairs(pairs: MapStyleDataset, classes: Sequence[str], folder: Path) -> Dataset:
    """Take each item once. Training reads files, so an image that is not a path is saved in `folder`."""
    samples = [_sample(pairs[i], i, classes, folder) for i in track(range(len(pairs)), "Reading")]
    return Dataset(folder, tuple(dict.fromkeys(classes)), tuple(samples))


def _sample(pair: Any, index: int, classes: Sequence[str], folder: Path) -> Sample:
    where = f"data[{index}]"
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise DatasetError(f"{where} must be a pair of an image and its target, not {type(pair).__name__}")
    image, target = pair
    given = GivenObjects.of(target, f"the target of {where}", masks=True)
    if isinstance(image, str | os.PathLike):
        path = Path(image)
    else:
        path = folder / f"{index}.png"
        _picture(image, where).save(path, compress_level=1)
    sample = Sample(index, path, Path(where), given.records(classes), given.size)
    return with_shapes(sample, given.shapes) if given.shapes else sample


def _picture(image: Any, where: str) -> Image.Image:
    try:
        return read_image(image)
    except ImageError as error:
        raise DatasetError(f"{where}: {error}") from error
