"""Writing a dataset: where its files go, and what the format cannot hold."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from frcnn.config.spec import PixelRange
from frcnn.data.attributes import NO_ATTRIBUTES
from frcnn.data.class_names import CLASS_LISTS, class_list
from frcnn.data.dataset import FRACTIONS, Dataset, Objects, box_areas, is_ordinary
from frcnn.data.files import as_file_name, folder_of, walk
from frcnn.data.image_files import opened
from frcnn.data.images import inspect_image, is_image, pixel_range_of, read_image
from frcnn.data.outlines import has_outline, with_mask_areas
from frcnn.data.writers import Writer, yolo
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError, ImageError, SettingError
from frcnn.utils.files import relative_path, write_with_backup
from frcnn.utils.folders import Content, write_folder
from frcnn.utils.outputs import check_writable, guard_outputs, is_ours

_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "TIFF": ".tif", "HEIF": ".heic"}
_PHOTOS = ("HEIF", "AVIF")  # which are lossy already, and would be many times as large as PNG
_OFTEN_UNTURNED = ("PNG", "WEBP")  # not every program applies their EXIF orientation
# Each loss's warning, and how many things it touches.
LOSSES: dict[str, tuple[str, Callable[[Dataset, Objects], int]]] = {
    "crowd as difficult": (
        "crowds will pass for difficult objects, except in frcnn",
        lambda _, o: (o["crowd"] & ~o["brushed"]).sum(),
    ),
    "marks": (
        "crowds and difficult objects were written as ordinary ones",
        lambda _, o: (~is_ordinary(o)).sum(),
    ),
    "attributes": (
        "objects' attributes, such as `truncated`, were left out",
        lambda _, o: (o["attributes"] != NO_ATTRIBUTES).sum(),
    ),
    "areas": (
        "masks' areas were left out",
        lambda _, o: ((abs(o["area"] - box_areas(o)) > 0.1 * o["area"]) & ~has_outline(o)).sum(),
    ),
    "outlines": ("outlines were left out, and their boxes kept", lambda _, o: has_outline(o).sum()),
    "bare boxes": (
        "boxes without an outline were written as polygons, like the other objects",
        lambda _, o: (~has_outline(o)).sum() if yolo.takes_polygons(o) else 0,
    ),
    "few outlines": (
        "outlines were left out, and their boxes kept, since most objects have none",
        lambda _, o: 0 if yolo.takes_polygons(o) else has_outline(o).sum(),
    ),
    "unused classes": (
        "classes without objects were left out",
        lambda d, o: len(d.classes) - len(set(o["label"])),
    ),
    "several splits": (
        "images in several splits went into one",
        lambda d, _: sum(len(s.splits) > 1 for s in d.samples),
    ),
    "scores": ("scores were left out", lambda _, o: np.isfinite(o["score"]).sum()),
    "missing labels": (
        "images that nobody has labelled will pass for backgrounds, except in frcnn",
        lambda d, _: sum(not s.labelled for s in d.samples),
    ),
    "regions": (
        "ignored regions of no class were left out",
        lambda d, _: sum(len(s.regions) for s in d.samples),
    ),
    "verified": (
        "images were not searched for every class, and will pass for backgrounds of the others",
        lambda d, _: sum(s.verified is not None for s in d.samples),
    ),
    "verified in frcnn": (
        "images were not searched for every class, which only frcnn will know",
        lambda d, _: sum(s.verified is not None for s in d.samples),
    ),
    "visible": ("objects' visible fractions were left out", lambda _, o: np.isfinite(o["visible"]).sum()),
    "hierarchy": ("classes' parents were left out", lambda d, _: sum(map(bool, d.ancestors.values()))),
}
_LOST_BY_ALL = ("regions", "visible", "hierarchy")
_LABEL_SUFFIXES = (".json", ".jsonl", ".csv", ".xml", ".yaml", ".txt")


class ImageCopy(NamedTuple):
    suffix: str
    content: Content


def image_copies(paths: Sequence[Path], suffixes: Collection[str] | None) -> list[ImageCopy]:
    """Each file for a tool that opens these `suffixes`. Its pixels are saved anew only if need be."""
    if suffixes is None:
        return [ImageCopy(path.suffix, path) for path in paths]
    copies = {}
    to_save = {}
    for path in paths:
        copies[path] = ImageCopy(path.suffix, path)
        with suppress(ImageError):  # which has been reported
            with opened(path, path) as image:
                kind = image.format or ""
            true_suffix = _SUFFIXES.get(kind, f".{kind.lower()}")
            if true_suffix not in suffixes or (kind in _OFTEN_UNTURNED and inspect_image(path)[1] != 1):
                to_save[path] = "JPEG" if kind in _PHOTOS else "PNG"
            elif path.suffix.lower() not in suffixes:
                copies[path] = ImageCopy(true_suffix, path)
    pixel_range = pixel_range_of(list(to_save))
    for path, kind in to_save.items():
        copies[path] = ImageCopy(_SUFFIXES.get(kind, ".png"), partial(_saved, path, kind, pixel_range))
    return [copies[path] for path in paths]


def _saved(path: Path, kind: str, pixel_range: PixelRange | None) -> bytes:
    """The upright 8-bit picture that the labels belong to."""
    content = BytesIO()
    read_image(path, pixel_range=pixel_range).save(content, kind, quality=95, exif=b"")
    return content.getvalue()


def guard_export(dataset: Dataset, out: Path, writer: Writer) -> None:
    """Refuse a place that `export` must not write to, before any work is spent on the labels."""
    around = dataset.named_folder_around(out)
    if _is_one_file(out, writer):
        # A file of ours inside the dataset may hold the labels of another split.
        guard_outputs([out], dataset.files(), may_replace=lambda path: is_ours(path) and not around)
    elif out.is_file() or out.suffix.lower() in _LABEL_SUFFIXES:
        choices = f"a {writer.suffix} file or a folder" if writer.one_file else "a folder"
        raise SettingError(f"{writer.name} is written as {choices}, and {out} is not that")
    else:
        check_writable(out)
        if around:
            raise SettingError(
                f"a copy in {out} would double the dataset {around}; choose a folder outside it"
            )


def refuse_other_data(folder: Path, own: Container[str] = ()) -> None:
    """Images or labels that are not among a dataset's `own` files would be read as part of it."""
    for path in walk(folder):
        if path.relative_to(folder).as_posix() in own:
            continue
        if path.suffix.lower() in _LABEL_SUFFIXES or (is_image(path) and not is_ours(path)):
            raise SettingError(
                f"{folder} holds images or labels already, such as {path}, which would mix with the new "
                "ones; choose another folder"
            )


def export(dataset: Dataset, out: Path, writer: Writer) -> None:
    """Write one label file that points at the images where they are, or a folder with copies of them."""
    if unsized := [s for s in dataset.samples if s.size == FRACTIONS and not s.path.exists()]:
        raise DatasetError(
            f"{unsized[0].source} gives boxes as fractions of {unsized[0].path}, which is missing"
        )
    if "areas" not in writer.loses:
        dataset = with_mask_areas(dataset)
    if _is_one_file(out, writer):
        root = dataset.folder or folder_of(dataset.path)
        image_paths = [PurePosixPath(relative_path(s.path, root).as_posix()) for s in dataset.samples]
        (text,) = writer.files(dataset, image_paths).values()
        write_with_backup(out, text)
    else:
        _write_with_images(dataset, out, writer)
    objects = dataset.all_objects()
    losses = [*writer.loses, *_LOST_BY_ALL, "verified in frcnn" if writer.name == "coco" else "verified"]
    if _is_one_file(out, writer) and writer.name in CLASS_LISTS:
        losses.append("unused classes")
    for loss in losses:
        warning, counted = LOSSES[loss]
        if number := counted(dataset, objects):
            log.warning("%s cannot hold everything: %d %s", writer.name, number, warning)


def _write_with_images(dataset: Dataset, folder: Path, writer: Writer) -> None:
    copies = image_copies([sample.path for sample in dataset.samples], writer.image_suffixes)
    image_paths = list(_new_image_paths(dataset, copies, writer))
    contents: dict[str, Content] = {
        str(place): copy.content
        for place, copy, sample in zip(image_paths, copies, dataset.samples, strict=True)
        if sample.path.exists()
    }
    contents |= writer.files(dataset, image_paths)
    if writer.name in CLASS_LISTS:
        contents.setdefault(CLASS_LISTS[writer.name], class_list(dataset.classes))
    refuse_other_data(folder, contents)
    write_folder(folder, contents)
    if saved := [s.path for s, copy in zip(dataset.samples, copies, strict=True) if callable(copy.content)]:
        note(
            f"{len(saved)} images, such as {saved[0]}, are not fit for {writer.name}'s tool, "
            "so their copies were saved as upright 8-bit JPEG or PNG."
        )


def _is_one_file(out: Path, writer: Writer) -> bool:
    return writer.one_file and out.suffix.lower() == writer.suffix


def _new_image_paths(
    dataset: Dataset, copies: Sequence[ImageCopy], writer: Writer
) -> Iterator[PurePosixPath]:
    """A place for each image's copy. Labels go by the stem, so no two share one, even in another case."""
    taken = {"classes", "labels"}  # which would pass for YOLO's lists of names
    numbers = count(2)
    for sample, copy in zip(dataset.samples, copies, strict=True):
        stem = first_choice = as_file_name(sample.path.stem.strip()) or "image"
        while stem.casefold() in taken:
            stem = f"{first_choice}-{next(numbers)}"
        taken.add(stem.casefold())
        yield PurePosixPath(writer.image_folder(sample), as_file_name(stem + (copy.suffix or ".jpg")))
