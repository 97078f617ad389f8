"""Reading, checking, describing, drawing and converting datasets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from frcnn.config.presets import DEFAULT_PRESET, preset_named
from frcnn.data import editing, formats
from frcnn.data.audit import audit, leaks
from frcnn.data.class_maps import read_class_map
from frcnn.data.cleaning import clean, clean_boxes, with_sizes
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import listed_classes
from frcnn.data.export import export, guard_export
from frcnn.data.files import as_file_name
from frcnn.data.fitting import audited_input
from frcnn.data.joining import join_datasets
from frcnn.data.keypoints import without_keypoints
from frcnn.data.outlines import load_outlines, outlined_fraction, without_outlines
from frcnn.data.problems import Fault, Problem, summarise
from frcnn.data.rotated import with_corners_from_outlines, without_corners
from frcnn.data.statistics import Statistics, describe
from frcnn.data.writers import writer_named
from frcnn.report.drawing import draw_labels
from frcnn.report.saving import save_picture
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import log, track, warn_all
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike
from frcnn.utils.outputs import guard_outputs

Data = Dataset | PathLike | Sequence[Dataset | PathLike]
"""A dataset, or several that are to be joined."""


@explains_arguments
def read_dataset(path: PathLike, *more: PathLike, format: str | None = None) -> Dataset:
    """Read a dataset's folder, archive or annotation file, and log its warnings. Several join by class name.

    The format is recognised from the files. `format` chooses where more than one fits.
    """
    dataset = formats.read_dataset(path, *more, format=format)
    warn_all(dataset.warnings)
    return dataset


def as_dataset(data: Data, format: str | None = None) -> Dataset:
    parts = [data] if isinstance(data, Dataset | str | os.PathLike) else list(data)
    if not parts:
        raise DatasetError("the list of datasets is empty")
    paths = [part for part in parts if not isinstance(part, Dataset)]
    if len(paths) == len(parts):
        return read_dataset(*paths, format=format)
    datasets = [part if isinstance(part, Dataset) else read_dataset(part, format=format) for part in parts]
    if len(datasets) == 1:
        return datasets[0]
    joined = join_datasets(datasets)
    warn_all(joined.warnings[sum(len(part.warnings) for part in datasets) :])  # the others have been logged
    return joined


def as_class_names(classes: Sequence[str]) -> tuple[str, ...]:
    names = () if isinstance(classes, str) else tuple(classes)
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise SettingError(f'the classes must be a list of names, such as ["cat", "dog"], not {classes!r}')
    return names


@explains_arguments
def edit_dataset(
    data: Data,
    *,
    class_map: Mapping[str, str] | PathLike | None = None,
    classes: Sequence[str] | None = None,
    sample: int | None = None,
    resplit: Sequence[float] | None = None,
    seed: int = 0,
) -> Dataset:
    """A dataset with these changes, in this order, for `train` or `write_dataset`. No file is changed.

    `class_map` renames, merges or drops classes, and `classes` are the only ones to keep. `sample` is how
    many random images to keep. `resplit` gives the shares of new splits for training, validation and testing.
    """
    if seed < 0:
        raise SettingError(f"the seed must be 0 or more, not {seed}")
    dataset = as_dataset(data)
    if renaming := read_class_map(class_map):
        dataset = editing.with_class_map(dataset, renaming)
    if classes is not None:
        names = listed_classes([classes] if isinstance(classes, str) else classes, dataset.classes)
        dataset = editing.with_only_classes(dataset, as_class_names(names or ()))
    if sample is not None:
        dataset = editing.sampled(dataset, sample, seed)
    return dataset if resplit is None else editing.with_new_splits(dataset, resplit, seed)


@explains_arguments
def check_dataset(data: Dataset | PathLike, *, preset: str = DEFAULT_PRESET) -> list[Problem]:
    """Every problem with the labels and the images, as training with this preset would meet them."""
    design = preset_named(preset)
    dataset = data if isinstance(data, Dataset) else formats.read_dataset(data)
    cleaned, problems = clean(dataset, outlines=True)
    unread = [Problem(Fault.LABELS, warning) for warning in dataset.warnings]
    labelled = cleaned.only_labelled()
    audited = audit(labelled, audited_input(design, labelled))
    return [*unread, *_lack_of_labels(cleaned), *problems, *audited, *leaks(labelled)]


def _lack_of_labels(dataset: Dataset) -> Iterator[Problem]:
    if not any(len(sample.objects) for sample in dataset.samples):
        yield Problem(
            Fault.NO_OBJECTS, f"{dataset.path} has no objects in its {len(dataset)} readable images"
        )
    # A benchmark's test images come without labels.
    if unlabelled := [sample for sample in dataset.awaiting_labels() if sample.splits != {"test"}]:
        yield Problem(
            Fault.UNLABELLED,
            f"{len(unlabelled)} of the {len(dataset)} images, such as {unlabelled[0].path}, have not been "
            "labelled; `train` and `evaluate` leave them out",
        )


@explains_arguments
def describe_dataset(data: Data, *, preset: str = DEFAULT_PRESET) -> Statistics:
    """Count what a dataset holds. It needs no images if the labels give their sizes."""
    spec = preset_named(preset).model
    dataset, _ = as_dataset(data).in_image_pixels()
    return describe(clean_boxes(with_sizes(dataset))[0], spec)


@explains_arguments
def draw_dataset(data: Data, out: PathLike, *, count: int = 24) -> list[Path]:
    """Draw the labels on `count` images chosen at random, and return the pictures' paths."""
    if count < 1:
        raise SettingError(f"the count must be 1 or more, not {count}")
    dataset = as_dataset(data).shuffled(0)
    dataset = dataset.with_samples(sorted(dataset.samples, key=_is_missing))
    folder = Path(out)
    if folder.is_dir() and any(
        folder.samefile(home) for home in {s.path.parent for s in dataset.samples} if home.is_dir()
    ):
        raise SettingError(
            f"{folder} holds the dataset's images, and pictures would pass for more; choose another folder"
        )
    # The number keeps a picture from passing for its image, should it be saved inside the dataset.
    pictures = {
        sample.path: folder / f"{number}-{as_file_name(sample.path.stem)[:60]}.jpg"
        for number, sample in enumerate(dataset.samples[:count], 1)
    }
    guard_outputs(pictures.values(), dataset.files())
    shown, problems = clean(dataset[:count], outlines=True)
    summarise(problems)
    if not len(shown):
        raise DatasetError(f"none of the chosen images of {dataset.path} can be read")
    for sample in track(shown.samples, "Drawing"):
        save_picture(draw_labels(sample, shown.classes), pictures[sample.path])
    return [pictures[sample.path] for sample in shown.samples]


def _is_missing(sample: Sample) -> bool:
    return not os.path.exists(sample.path)  # noqa: PTH110, since `Path.exists` raises if a name is too long


@explains_arguments
def write_dataset(
    data: Data,
    out: PathLike,
    format: str,
    *,
    masks: bool = True,
    rotated: bool | None = None,
    keypoints: bool = True,
) -> None:
    """Write a cleaned dataset in another format, and log what that format cannot hold.

    The formats are `coco`, `voc`, `yolo`, `dota`, `csv`, `labelstudio`, `cvat` and `labelme`. A single file
    of labels points at the images where they are. A folder gets copies of them. `masks=False` leaves the
    outlines out. `rotated=True` turns them into rotated boxes, and False makes every box upright.
    `keypoints=False` leaves those out.
    """
    writer = writer_named(format)
    dataset = as_dataset(data)
    guard_export(dataset, Path(out), writer)
    # A format that holds an outline in place of its box gains nothing by one that is just that box.
    makes_corners = rotated or (rotated is None and writer.name == "dota")
    if not (masks or makes_corners) or (writer.name != "coco" and not outlined_fraction(dataset)):
        dataset = without_outlines(dataset)
    if not all(map(_is_missing, dataset.samples)):
        dataset, problems = clean(dataset, outlines=True)
    else:
        log.warning("none of the images of %s is there, so its labels are taken unchecked", dataset.path)
        dataset, of_boxes = clean_boxes(dataset)
        dataset, of_outlines = load_outlines(dataset)
        problems = of_boxes + of_outlines
    summarise(problems)
    if not keypoints:
        dataset = without_keypoints(dataset)
    if makes_corners:
        dataset = without_outlines(with_corners_from_outlines(dataset))
    export(without_corners(dataset) if rotated is False else dataset, Path(out), writer)
