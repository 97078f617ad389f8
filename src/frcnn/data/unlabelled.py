"""Telling the images that hold no objects from those that nobody has labelled yet.

A reader marks an image as not labelled where its files say nothing of it. This is the one place that
overrules a reader, by the conventions of its format.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import numbered_name
from frcnn.utils.iteration import grouped
from frcnn.utils.outputs import is_ours

# These tools export an entry for every image of a project, whether or not anyone has opened it.
_LIST_EVERY_IMAGE = ("cvat", "supervisely", "vott")
_MAX_BACKGROUND_FRACTION = 1 / 3  # of a folder; Ultralytics advises up to a tenth
_LONG_RUN = 5


def with_labelled_decided(dataset: Dataset) -> Dataset:
    if dataset.format == "yolo":
        changed = {sample for folder in _by_folder(dataset) for sample in _yolo_backgrounds(folder)}
    elif dataset.format in _LIST_EVERY_IMAGE:
        ours = cache(is_ours)  # our own files mark such images

        def is_blank(sample: Sample) -> bool:
            return not (len(sample.objects) or len(sample.regions) or ours(sample.source))

        changed = {sample for folder in _by_folder(dataset) for sample in _not_reached(folder, is_blank)}
    else:
        return dataset
    return dataset.with_samples(
        replace(sample, labelled=dataset.format == "yolo") if sample in changed else sample
        for sample in dataset.samples
    )


def _by_folder(dataset: Dataset) -> Iterable[list[Sample]]:
    return grouped((sample.path.parts[:-1], sample) for sample in dataset.samples).values()


def _yolo_backgrounds(folder: Sequence[Sample]) -> set[Sample]:
    """In YOLO an image without a label file is a background, unless the labelling is plainly unfinished."""
    without_file = {sample for sample in folder if not sample.labelled}
    if not without_file or _are_many(len(without_file), folder):
        return set()
    return without_file.difference(_not_reached(folder, without_file.__contains__))


def _not_reached(folder: Sequence[Sample], is_blank: Callable[[Sample], bool]) -> Iterator[Sample]:
    """People label images in the order of their names, so a long blank run at either end is still to do."""
    if _are_many(len(last := list(takewhile(is_blank, reversed(folder)))), folder):
        yield from last  # whatever their names
    named = sorted(((numbered_name(sample.path), sample) for sample in folder), key=lambda pair: pair[0])
    series = grouped((name.pattern if name.numbers else "", sample) for name, sample in named)
    for pattern, members in series.items():
        run = list(takewhile(is_blank, reversed(members)))
        # Blank images with names of their own, such as `background_1`, were added on purpose.
        was_begun = len(run) < len(members)
        if _are_many(len(run), folder) or (was_begun and len(run) >= _LONG_RUN):
            yield from run
        if pattern and was_begun and len(first := list(takewhile(is_blank, members))) >= _LONG_RUN:
            yield from first


def _are_many(count: int, folder: Sequence[Sample]) -> bool:
    return count > max(_MAX_BACKGROUND_FRACTION * len(folder), 1)
