"""Writing a dataset: where its files go, and what the format cannot hold."""

import os
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from frcnn.config.spec import PixelRange
from frcnn.data.attributes import NO_ATTRIBUTES
from frcnn.data.class_names import CLASS_LISTS, class_list
from frcnn.data.dataset import FRACTIONS, Dataset
from frcnn.data.files import as_file_name, folder_of, walk
from frcnn.data.image_files import opened
from frcnn.data.images import SUFFIXES, inspect_image, is_image, pixel_range_of, read_image
from frcnn.data.objects import box_areas, has_corners, has_keypoints, is_ordinary
from frcnn.data.outlines import has_outline, with_mask_areas
from frcnn.data.writers import Writer, yolo
from frcnn.structures.corners import squared
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError, ImageError, SettingError
from frcnn.utils.files import Content, relative_path, write_folder, write_with_backup
from frcnn.utils.outputs import check_writable, guard_outputs, is_ours

_PHOTOS = ("HEIF", "AVIF")  # which are lossy already, and would be many times as large as PNG
_OFTEN_UNTURNED = ("PNG", "WEBP")  # not every program applies their EXIF orientation
_LOST_BY_ALL = ("regions", "visible", "hierarchy")
_LABEL_SUFFIXES = (".json", ".jsonl", ".csv", ".xml", ".yaml", ".txt")


def image_copies(paths: Sequence[Path], suffixes: Collection[str]) -> dict[Path, tuple[str, Content]]:
    """Each copy's suffix and content, for a tool that opens `suffixes`. Pixels are saved anew if need be."""
    copies: dict[Path, tuple[str, Content]] = {path: (path.suffix, path) for path in paths}
    to_save = {}
    for path in paths if suffixes else ():
        with suppress(ImageError), opened(path, path) as image:  # the error has been reported
            kind = "JPEG" if image.format == "MPO" else image.format or ""  # a JPEG with more after it
            true_suffix = SUFFIXES[kind][0] if kind in SUFFIXES else ""
            if true_suffix not in suffixes or (kind in _OFTEN_UNTURNED and inspect_image(path)[1] != 1):
                to_save[path] = "JPEG" if kind in _PHOTOS else "PNG"
            elif path.suffix.lower() not in suffixes:
                copies[path] = true_suffix, path
    pixel_range = pixel_range_of(list(to_save))
    for path, kind in to_save.items():
        copies[path] = SUFFIXES[kind][0], partial(_saved, path, kind, pixel_range)
    return copies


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
    if unsized := [s for s in dataset.samples if s.size == FRACTIONS and not _exists(s.path)]:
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
    losses = [*writer.loses, *_LOST_BY_ALL, "verified in frcnn" if writer.name == "coco" else "verified"]
    if not writer.holds_keypoints:
        losses.append("keypoints")
    if _is_one_file(out, writer) and writer.name in CLASS_LISTS:
        losses.append("unused classes")
    for number, warning in map(_possible_losses(dataset).__getitem__, losses):
        if number:
            log.warning("%s cannot hold everything: %d %s", writer.name, number, warning)


def _possible_losses(dataset: Dataset) -> dict[str, tuple[int, str]]:
    """For each thing that some format cannot hold, how many the dataset has, and the warning."""
    samples = dataset.samples
    objects = dataset.all_objects()
    is_outlined = has_outline(objects)
    crowds = (objects["crowd"] & ~objects["brushed"]).sum()
    marked = (~is_ordinary(objects)).sum()
    described = (objects["attributes"] != NO_ATTRIBUTES).sum()
    is_rotated = has_corners(objects)
    differs = abs(objects["area"] - box_areas(objects)) > 0.1 * objects["area"]
    areas = (differs & ~is_outlined & ~is_rotated).sum()
    task = yolo.task_of(objects)
    has_polygons = task == "segment"
    bare, few = ((~is_outlined).sum(), 0) if has_polygons else (0, is_outlined.sum() * (task != "pose"))
    corners = objects["corners"][is_rotated]
    skewed = (abs(corners[:, 0] - corners[:, 1] + corners[:, 2] - corners[:, 3]) > 1).any(axis=1)
    skewed |= (abs(squared(corners) - corners) > 1).any(axis=(1, 2))
    outlines_win = "rotated boxes were left out, and outlines kept"
    unused = len(dataset.classes) - len(np.unique(objects["label"]))
    unlabelled = len(dataset.awaiting_labels())
    verified = sum(sample.verified is not None for sample in samples)
    unsearched = "images were not searched for every class"
    return {
        "crowd as difficult": (crowds, "crowds will pass for difficult objects, except in frcnn"),
        "crowds": (crowds, "crowds were written as difficult objects"),
        "corners": (is_rotated.sum(), "rotated boxes were written as the upright boxes around them"),
        "corners beside outlines": ((is_rotated & is_outlined).sum(), outlines_win),
        "corners beside polygons": (is_rotated.sum() * has_polygons, outlines_win),
        "quadrilaterals": (
            skewed.sum(),
            "rotated boxes are no rectangles, and became the smallest around them",
        ),
        "keypoints": (has_keypoints(objects).sum(), "objects' keypoints were left out"),
        "beside keypoints": (
            (is_rotated | is_outlined).sum() * (task == "pose"),
            "outlines or rotated boxes were left out, and keypoints kept",
        ),
        "marks": (marked, "crowds and difficult objects were written as ordinary ones"),
        "attributes": (described, "objects' attributes, such as `truncated`, were left out"),
        "areas": (areas, "masks' areas were left out"),
        "outlines": (is_outlined.sum(), "outlines were left out, and their boxes kept"),
        "bare boxes": (bare, "boxes without an outline were written as polygons, like the other objects"),
        "few outlines": (few, "outlines were left out, and their boxes kept, since most objects have none"),
        "unused classes": (unused, "classes without objects were left out"),
        "several splits": (sum(len(s.splits) > 1 for s in samples), "images in several splits went into one"),
        "scores": (np.isfinite(objects["score"]).sum(), "scores were left out"),
        "missing labels": (
            unlabelled,
            "images that nobody has labelled will pass for backgrounds, except in frcnn",
        ),
        "regions": (sum(len(s.regions) for s in samples), "ignored regions of no class were left out"),
        "verified": (verified, f"{unsearched}, and will pass for backgrounds of the others"),
        "verified in frcnn": (verified, f"{unsearched}, which only frcnn will know"),
        "visible": (np.isfinite(objects["visible"]).sum(), "objects' visible fractions were left out"),
        "hierarchy": (sum(map(bool, dataset.ancestors.values())), "classes' parents were left out"),
    }


def _write_with_images(dataset: Dataset, folder: Path, writer: Writer) -> None:
    copies = image_copies([sample.path for sample in dataset.samples], writer.image_suffixes)
    image_paths = []
    contents: dict[str, Content] = {}
    for sample, stem in zip(dataset.samples, _new_stems(dataset), strict=True):
        suffix, content = copies[sample.path]
        place = PurePosixPath(writer.image_folder(sample), as_file_name(stem + (suffix or ".jpg")))
        image_paths.append(place)
        if _exists(sample.path):
            contents[str(place)] = content
    contents |= writer.files(dataset, image_paths)
    if writer.name in CLASS_LISTS:
        contents.setdefault(CLASS_LISTS[writer.name], class_list(dataset.classes))
    refuse_other_data(folder, contents)
    write_folder(folder, contents)
    if saved := [path for path, (_, content) in copies.items() if callable(content)]:
        note(
            f"{len(saved)} images, such as {saved[0]}, are not fit for {writer.name}'s tool, "
            "so their copies were saved as upright 8-bit JPEG or PNG."
        )


def _is_one_file(out: Path, writer: Writer) -> bool:
    return writer.one_file and out.suffix.lower() == writer.suffix


def _new_stems(dataset: Dataset) -> Iterator[str]:
    """A name for each image's copy. Labels go by the stem, so no two share one, even in another case."""
    taken = {"classes", "labels"}  # which would pass for YOLO's lists of names
    numbers = count(2)
    for sample in dataset.samples:
        stem = first_choice = as_file_name(sample.path.stem.strip()) or "image"
        while stem.casefold() in taken:
            stem = f"{first_choice}-{next(numbers)}"
        taken.add(stem.casefold())
        yield stem


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110, since `Path.exists` raises on a name that is too long
