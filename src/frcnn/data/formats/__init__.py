"""One module a format. Each has `find`, which lists the files that mark the format, and `read`.

Where one file can hold a whole dataset, the module also says whether it `recognises` a file.
"""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from frcnn.core.errors import DatasetError, SettingError
from frcnn.core.files import PathLike
from frcnn.data.dataset import Dataset, join
from frcnn.data.files import Folder, folder_of
from frcnn.data.formats import (
    caltech,
    citypersons,
    coco,
    csv,
    cvat,
    ilsvrc,
    imagefolder,
    labelme,
    labelstudio,
    openimages,
    visdrone,
    voc,
    yolo,
)


def _by_name(*modules: ModuleType) -> dict[str, ModuleType]:
    return {module.__name__.rpartition(".")[2]: module for module in modules}


# A benchmark's layout is a special case of a general format, so it is tried first.
_BENCHMARKS = _by_name(caltech, citypersons, ilsvrc, openimages, visdrone)
_GENERAL = _by_name(voc, coco, yolo, cvat, labelme, labelstudio, csv, imagefolder)
FORMATS = _GENERAL | _BENCHMARKS
_ONE_FILE = _by_name(citypersons, openimages, labelstudio, imagefolder, cvat, csv, coco)
# What a file that nothing recognises is taken for, so that this reader can say what is wrong with it.
_LIKELIEST = {".json": "coco", ".csv": "csv", ".tsv": "csv", ".yaml": "yolo", ".yml": "yolo"}


def read_dataset(
    source: PathLike, *more: PathLike, format: str | None = None, find_images: bool = True
) -> Dataset:
    """Read folders in any known layout, or annotation files, as they are written.

    Without `find_images` the folders around a COCO file are not searched, which saves time in scoring.
    """
    if format is not None and (format := format.lower()) not in FORMATS:
        raise SettingError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    parts = []
    for path in map(Path, (source, *more)):
        if not path.exists():
            raise DatasetError(f"{path} does not exist")
        part = _read_folder(path, format) if path.is_dir() else _read_file(path, format, find_images)
        if not len(part):
            raise DatasetError(
                f"{path} has no image whose labels can be read"
                + "".join(f": {w}" for w in part.warnings[-1:])
            )
        parts.append(part)
    dataset = join(Path(source), parts)
    return replace(dataset, warnings=(*dataset.warnings, *_twin_classes(dataset)))


def _twin_classes(dataset: Dataset) -> Iterator[str]:
    """`Cat` is most likely a slip for `cat`, but `A` and `a` may well be two classes."""
    first: dict[str, str] = {}
    for name in dataset.classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".").split())
        if first.setdefault(plain, name) != name:
            yield (
                f"{dataset.path} has the classes {first[plain]!r} and {name!r}, which differ only in letter "
                "case or punctuation; they were kept apart, so spell them alike if they are one"
            )


def _read_folder(path: Path, format: str | None) -> Dataset:
    folder = Folder(path)
    tiers: list[Mapping[str, ModuleType]] = [{format: FORMATS[format]}] if format else [_BENCHMARKS, _GENERAL]
    for tier in tiers:
        found = {name: files for name, module in tier.items() if (files := module.find(folder))}
        if len(found) > 1:
            listed = " and ".join(f"{name} ({files[0]})" for name, files in found.items())
            raise DatasetError(
                f"{path} holds labels in more than one format: {listed}; choose one with --format"
            )
        for name, files in found.items():
            if name in _ONE_FILE and name in _GENERAL:
                # A split's file that is damaged past recognition must be refused, not passed over.
                names = {file.name for file in files}
                files = [file for file in folder.files if file.name in names]
            return replace(FORMATS[name].read(folder, files), format=name)
    refusal = f"{path} holds no labels in " + (
        f"the {format} format" if format else f"a known layout ({', '.join(FORMATS)})"
    )
    for suspect in folder.with_suffix(".csv", ".tsv", ".json")[: 0 if format else 1]:
        try:
            _read_file(suspect, None, find_images=False)
            refusal += f": if {suspect} holds them, name that file"
        except DatasetError as error:
            refusal += f": {error}"
    raise DatasetError(refusal)


def _read_file(path: Path, format: str | None, find_images: bool) -> Dataset:
    recognised = (name for name, module in _ONE_FILE.items() if module.recognises(path))
    name = format or next(recognised, _LIKELIEST.get(path.suffix.lower()))
    if name == "yolo":
        folder = Folder(path.parent)
        return replace(yolo.read(folder, yolo.find(folder), path), format=name)
    if name is None or name not in _ONE_FILE:
        raise DatasetError(f"{path} is not a whole dataset's annotation file; give the dataset's folder")
    root = folder_of(path)
    folder = Folder(root, listed=find_images or name not in ("coco", "citypersons"))
    return replace(FORMATS[name].read(folder, [path.absolute() if root.is_absolute() else path]), format=name)
