"""One module a format. Its `claim` says which of a folder's files are its own, and its `read` reads them."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from frcnn.data.archives import unpacked
from frcnn.data.class_names import with_listed_classes
from frcnn.data.dataset import Dataset
from frcnn.data.files import folder_of
from frcnn.data.folder import Folder
from frcnn.data.formats import csv, yolo, yolo_config
from frcnn.data.formats.claims import POSSIBLE, json_keys
from frcnn.data.formats.recognition import FORMATS, ONE_FILE, claims_to, describe_unknown, read_folder
from frcnn.data.joining import join, with_splits
from frcnn.data.unlabelled import with_labelled_decided
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike, check_whole

__all__ = ["FORMATS", "read_dataset"]


def read_dataset(source: PathLike, *more: PathLike, format: str | None = None) -> Dataset:
    """Read folders in any known layout, archives of them, or annotation files, as they are written."""
    if format is not None and (format := format.lower()) not in FORMATS:
        raise SettingError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    named = tuple(map(Path, (source, *more)))
    parts = []
    for path in named:
        part = with_labelled_decided(_read_source(path, format))
        if not len(part):
            causes = "; ".join(dict.fromkeys([*part.warnings[:1], *part.warnings[-1:]]))
            raise DatasetError(
                f"{path} has no image whose {part.format} labels can be read: {causes}".rstrip(": ")
            )
        parts.append(part)
    dataset = join(Path(source), with_splits(parts))
    return replace(dataset, warnings=(*dataset.warnings, *_twin_classes(dataset)), named=named)


def _read_source(path: Path, format: str | None) -> Dataset:
    if not path.exists():
        raise DatasetError(f"{path} does not exist")
    check_whole(path)
    if path.is_dir():
        folder = Folder(path)
        if not folder.images and (tables := folder.with_suffix(*csv.SUFFIXES)):
            folder = csv.with_sibling_images(folder, tables[0])
        return _found_in(folder, read_folder(folder, format))
    if path.suffix.lower() == ".zip":
        folder = Folder(unpacked(path))
        try:
            return _found_in(folder, read_folder(folder, format))
        except DatasetError as error:
            raise DatasetError(f"in {path}: {error}") from error
    if format == "yolo" or (format is None and path.suffix.lower() in yolo_config.SUFFIXES):
        return replace(yolo.read_config(path), format="yolo", folder=folder_of(path))
    return _read_file(path, format)


def _read_file(path: Path, format: str | None) -> Dataset:
    root = folder_of(path)
    path = path.absolute() if root.is_absolute() else path
    name = format or _format_of(Folder(root, [path]), path)
    if name not in ONE_FILE:
        raise DatasetError(
            f"{path} is not a whole dataset's annotation file, as {name} has none; give the dataset's folder"
        )
    folder = Folder(root)
    if path.suffix.lower() in csv.SUFFIXES:
        folder = csv.with_sibling_images(folder, path)
        path = path if folder.root == root else folder.rooted(path)
    return _found_in(folder, replace(FORMATS[name].read(folder, [path]), format=name))


def _found_in(folder: Folder, dataset: Dataset) -> Dataset:
    dataset = with_listed_classes(dataset, folder)
    return replace(dataset, warnings=(*folder.warnings, *dataset.warnings), folder=folder.root)


def _format_of(folder: Folder, path: Path) -> str:
    """The format of a file that was named by itself."""
    claims = claims_to(folder)
    if path.suffix.lower() == ".json" and folder.sniff(json_keys, path) >= {"[", "image_id", "bbox", "score"}:
        raise DatasetError(
            f"{path} holds a detector's results, not labels; give it to `evaluate --detections`"
        )
    if not claims:
        raise DatasetError(describe_unknown(path))
    name, claim = next(iter(claims.items()))
    # A table's reader can tell more once it sees the images.
    if claim.confidence < POSSIBLE and name != "csv":
        raise DatasetError(f"{path} is in no known format. It most resembles {name}: {claim.reason}")
    return name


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
