"""Problems that cleaning cannot mend, since only the dataset's owner knows what was meant."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.fitting import input_sides
from frcnn.data.groups import NO_IMAGE, Groups
from frcnn.data.objects import Objects
from frcnn.data.problems import Fault, Problem
from frcnn.structures.boxes import Flags
from frcnn.utils.iteration import grouped

MIN_SIZE = 8
"""Input pixels: about one cell of the finest feature map."""
_SPLITS = ("train", "val", "test")
_MAX_NAMED = 5
_KEYPOINT_MARGIN = 0.125  # of a side


def audit(dataset: Dataset, size: InputSpec) -> list[Problem]:
    """What is amiss in a cleaned dataset that is to be learned at this input size."""
    objects = dataset.ordinary_objects()
    return [
        *_repeated_boxes(dataset, objects),
        *_stray_keypoints(dataset),
        *_repeated_images(dataset),
        *_absent_classes(dataset, objects),
        *_small_objects(dataset, objects, size),
    ]


def _repeated_boxes(dataset: Dataset, objects: Objects) -> Iterator[Problem]:
    # Two rotated boxes that cross like an X share their envelope.
    slopes = (
        np.nan_to_num(
            (objects["corners"] - objects["corners"].mean(axis=1)[:, None]).prod(axis=2).sum(axis=1)
        )
        > 1
    )
    rows = np.column_stack([objects["image"], objects["label"], objects["box"].round(), slopes]).astype(int)
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    for (image, label, *box, _), count in zip(distinct[counts > 1].tolist(), counts[counts > 1], strict=True):
        sample = dataset.samples[image]
        yield Problem(
            Fault.REPEATED_BOX,
            f"{sample.source}: the {dataset.classes[label]} at {', '.join(map(str, box))} "
            f"in {sample.path.name} is labelled {count} times; all were kept",
        )


def _stray_keypoints(dataset: Dataset) -> Iterator[Problem]:
    """The keypoint head looks only a little way beyond a box."""
    if not dataset.skeleton:
        return
    objects = dataset.all_objects()
    keypoints = dataset.all_keypoints()
    boxes = objects["box"][:, None]
    distances = np.maximum(boxes[..., :2] - keypoints[..., :2], keypoints[..., :2] - boxes[..., 2:])
    is_labelled = keypoints[..., 2] > 0
    is_stray = is_labelled & (distances > _KEYPOINT_MARGIN * objects["sides"][:, None]).any(axis=2)
    for record in objects[2 * is_stray.sum(axis=1) > is_labelled.sum(axis=1)]:
        sample = dataset.samples[record["image"]]
        what = dataset.object_text(sample, record)
        yield Problem(
            Fault.KEYPOINTS, f"{sample.source}: most keypoints of {what} lie outside it; it was kept"
        )


def _repeated_images(dataset: Dataset) -> Iterator[Problem]:
    for sample in dataset.samples:
        if len(shared := _exclusive_splits([sample])) > 1:
            yield Problem(Fault.LEAK, f"{sample.path} is listed in {' and '.join(shared)}; it stays in each")
    # Only files of equal length need to be read.
    for suspects in _repeats(dataset.samples, lambda sample: sample.path.stat().st_size):
        for copies in _repeats(suspects, lambda sample: hashlib.sha256(sample.path.read_bytes()).digest()):
            splits = _exclusive_splits(copies)
            paths = _named(copies)
            if len(splits) > 1:
                where = " and ".join(splits)
                yield Problem(Fault.LEAK, f"{paths} are the same image, in {where}; all were kept")
            else:
                yield Problem(Fault.REPEATED_IMAGE, f"{paths} are the same image; all were kept")


def leaks(dataset: Dataset) -> Iterator[Problem]:
    """The images that are like one of an earlier split. `audit` names those that are the same file."""
    ranks = np.array([_rank(sample) for sample in dataset.samples])
    if len(set(ranks.tolist())) < 2:
        return
    groups = Groups(dataset.samples)
    for rank in range(1, len(_SPLITS)):
        twins = groups.twins(ranks < rank)
        for image in np.flatnonzero((ranks == rank) & (twins != NO_IMAGE)):
            twin = twins[image]
            if groups.digests[image] != groups.digests[twin]:
                is_copy = groups.photos[image] == groups.photos[twin]
                how = "a copy" if is_copy else "a near duplicate or a neighbouring frame"
                yield Problem(
                    Fault.LEAK,
                    f"{dataset.samples[image].path}, in {_SPLITS[rank]}, is {how} of "
                    f"{dataset.samples[twin].path}, in {_SPLITS[ranks[twin]]}",
                )


def _rank(sample: Sample) -> int:
    """The place of an image's split among `_SPLITS`. One in none of them may be trained on."""
    return next((rank for rank, name in enumerate(_SPLITS) if name in sample.splits), 0)


def _named(copies: list[Sample]) -> str:
    """A stalled camera can give thousands of copies of one frame."""
    names = [str(sample.path) for sample in copies[:_MAX_NAMED]]
    if len(copies) > _MAX_NAMED:
        names.append(f"{len(copies) - _MAX_NAMED} more files")
    return " and ".join(names)


def _exclusive_splits(samples: Iterable[Sample]) -> list[str]:
    """Those of the images' splits that should share nothing. `trainval` holds `train` and `val`."""
    names = {name for sample in samples for name in sample.splits}
    if not names & {"train", "val"} and "trainval" in names:
        return sorted(names & {"trainval", "test"})
    return [name for name in _SPLITS if name in names]


def _absent_classes(dataset: Dataset, objects: Objects) -> Iterator[Problem]:
    used = set(objects["label"].tolist())
    sought = {sample.verified for sample in dataset.samples}
    for label, name in enumerate(dataset.classes):
        if sought and all(names is not None and name not in names for names in sought):
            continue  # as with a class that only the starting model has
        if label not in used and not any(name in above for above in dataset.ancestors.values()):
            yield Problem(Fault.ABSENT_CLASS, f"{dataset.path} has no {name} at all; the class was kept")
    for split in _SPLITS:
        members = np.array([split in sample.splits for sample in dataset.samples], bool)
        if members.any():
            # A run may have made the split itself, so it is called by its use.
            use = {"train": "training", "val": "validation"}.get(split, split)
            effect = "learned" if split == "train" else "scored there"
            absent = used - set(objects["label"][members[objects["image"]]].tolist())
            for name in (dataset.classes[label] for label in sorted(absent)):
                fact = f"{dataset.path} has no objects of the class {name} in its {use} images"
                yield Problem(Fault.ABSENT_CLASS, f"{fact}; the class was kept, but cannot be {effect}")


def are_too_small(dataset: Dataset, objects: Objects, size: InputSpec) -> Flags:
    return np.sqrt(input_sides(dataset, objects, size).prod(axis=1)) < MIN_SIZE


def _small_objects(dataset: Dataset, objects: Objects, size: InputSpec) -> Iterator[Problem]:
    small = are_too_small(dataset, objects, size)
    for image, count in zip(*np.unique(objects["image"][small], return_counts=True), strict=True):
        yield Problem(
            Fault.SMALL,
            f"{dataset.samples[image].path}: at an input of {size.long_side} pixels, {count} of its objects "
            f"will measure under {MIN_SIZE} pixels; all were kept",
        )


def _repeats(samples: Iterable[Sample], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    """The groups of several samples that have the same key."""
    return [group for group in grouped((key(s), s) for s in samples).values() if len(group) > 1]
