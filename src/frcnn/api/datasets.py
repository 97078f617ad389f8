"""Reading, checking, describing, drawing and converting datasets."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from frcnn.config.presets import DEFAULT_PRESET, preset_named
from frcnn.data import formats
from frcnn.data.audit import audit, leaks
from frcnn.data.cleaning import clean, clean_boxes, with_sizes
from frcnn.data.dataset import Dataset
from frcnn.data.export import export, guard_export
from frcnn.data.files import as_file_name
from frcnn.data.fitting import audited_input
from frcnn.data.outlines import load_outlines, outlined_fraction, without_outlines
from frcnn.data.problems import Fault, Problem, summarise
from frcnn.data.statistics import Statistics, describe
from frcnn.data.writers import writer_named
from frcnn.report.drawing import draw_labels
from frcnn.report.saving import save_picture
from frcnn.utils.console import log, track, warn_all
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike
from frcnn.utils.outputs import guard_outputs


def read_dataset(path: PathLike, *more: PathLike, format: str | None = None) -> Dataset:
    """Read a dataset's folder, archive or annotation file, and log its warnings. Several join by class name.

    The format is recognised from the files. `format` chooses where more than one fits.
    """
    dataset = formats.read_dataset(path, *more, format=format)
    warn_all(dataset.warnings)
    return dataset


def as_dataset(data: Dataset | PathLike | Sequence[PathLike], format: str | None = None) -> Dataset:
    if isinstance(data, Dataset):
        return data
    return read_dataset(*([data] if isinstance(data, str | os.PathLike) else data), format=format)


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


def describe_dataset(data: Dataset | PathLike, *, preset: str = DEFAULT_PRESET) -> Statistics:
    """Count what a dataset holds. It needs no images if the labels give their sizes."""
    spec = preset_named(preset).model
    dataset, _ = as_dataset(data).in_image_pixels()
    return describe(clean_boxes(with_sizes(dataset))[0], spec)


def draw_dataset(data: Dataset | PathLike, out: PathLike, *, count: int = 24) -> list[Path]:
    """Draw the labels on `count` images chosen at random, and return the pictures' paths."""
    if count < 1:
        raise SettingError(f"the count must be 1 or more, not {count}")
    dataset = as_dataset(data).shuffled(0)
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


def write_dataset(data: Dataset | PathLike, out: PathLike, format: str, *, masks: bool = True) -> None:
    """Write a cleaned dataset in another format, and log what that format cannot hold.

    The formats are `coco`, `voc`, `yolo`, `csv`, `labelstudio`, `cvat` and `labelme`. A single file of
    labels points at the images where they are. A folder gets copies of them. `masks=False` writes the
    boxes alone.
    """
    writer = writer_named(format)
    dataset = as_dataset(data)
    guard_export(dataset, Path(out), writer)
    # A format that holds an outline in place of its box gains nothing by one that is just that box.
    if not masks or (writer.name != "coco" and not outlined_fraction(dataset)):
        dataset = without_outlines(dataset)
    if any(map(os.path.exists, (sample.path for sample in dataset.samples))):  # a name may be too long
        dataset, problems = clean(dataset, outlines=True)
    else:
        log.warning("none of the images of %s is there, so its labels are taken unchecked", dataset.path)
        dataset, of_boxes = clean_boxes(dataset)
        dataset, of_outlines = load_outlines(dataset)
        problems = of_boxes + of_outlines
    summarise(problems)
    export(dataset, Path(out), writer)
