"""Changing which classes, images and splits a dataset has. No file is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from frcnn.data.class_names import matching_labels
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import numbered_name
from frcnn.data.groups import Groups
from frcnn.utils.console import log, note, shortened
from frcnn.utils.errors import SettingError
from frcnn.utils.iteration import grouped

_SPLITS = ("train", "val", "test")
_MAX_SHIFT = 0.5  # of the smallest split, by which a cut may move to keep a group of images whole


def with_class_map(dataset: Dataset, class_map: Mapping[str, str]) -> Dataset:
    """Classes that get the same name are merged, and one that gets an empty name is dropped."""
    keys = list(class_map)
    matches = matching_labels(keys, dataset.classes)
    if not matches:
        raise SettingError(
            f"the class map names no class of {dataset.path}, which has {shortened(dataset.classes)}"
        )
    if unknown := [key for index, key in enumerate(keys) if index not in matches]:
        log.warning("the class map names %s, which %s lacks", shortened(unknown), dataset.path)
    names = list(dataset.classes)
    for index, label in matches.items():
        names[label] = class_map.get(dataset.classes[label], class_map[keys[index]]).strip()
    pairs = zip(dataset.classes, names, strict=True)
    if changes := [f"{old} to {new}" for old, new in pairs if new not in ("", old)]:
        note(f"Renaming {shortened(changes)}.")
    return _renamed(dataset, names)


def with_only_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """These classes, in this order. Every image stays, and other classes' objects become background."""
    matches = matching_labels(classes, dataset.classes)
    if unknown := [name for index, name in enumerate(classes) if index not in matches]:
        raise SettingError(
            f"{dataset.path} has no class {unknown[0]!r}; its classes are {', '.join(dataset.classes)}"
        )
    kept = tuple(dict.fromkeys(dataset.classes[label] for label in matches.values()))
    return _renamed(dataset, [name if name in kept else "" for name in dataset.classes]).with_classes(kept)


def without_background_class(dataset: Dataset) -> Dataset:
    """Many tools list the background as a class. A model would give it an output that nothing teaches."""
    used = set(dataset.all_objects()["label"].tolist())
    names = [
        "" if name.strip("_").casefold() == "background" and label not in used else name
        for label, name in enumerate(dataset.classes)
    ]
    return _renamed(dataset, names) if any(names) and not all(names) else dataset


def _renamed(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """`names` has each class's new name, or an empty one."""
    if not (classes := tuple(dict.fromkeys(filter(None, names)))):
        raise SettingError(f"that would drop every class of {dataset.path}")
    name_of = {old: new for old, new in zip(dataset.classes, names, strict=True) if new}
    new_label = np.array([classes.index(name) if name else -1 for name in names])

    def renamed(old_names: frozenset[str]) -> frozenset[str]:
        return frozenset(name_of[name] for name in old_names & name_of.keys())

    def edited(sample: Sample) -> Sample:
        objects = sample.objects[new_label[sample.objects["label"]] >= 0]
        objects["label"] = new_label[objects["label"]]
        verified = None if sample.verified is None else renamed(sample.verified)
        return replace(sample, objects=objects, verified=None if verified == frozenset(classes) else verified)

    if dropped := (new_label[dataset.all_objects()["label"]] < 0).sum():
        gone = [name for name in dataset.classes if name not in name_of]
        note(f"Dropping {dropped} objects of {shortened(gone)}, which now count as background.")
    return replace(
        dataset,
        classes=classes,
        samples=tuple(map(edited, dataset.samples)),
        category_ids={
            file: {number: name_of[name] for number, name in numbering.items() if name in name_of}
            for file, numbering in dataset.category_ids.items()
        },
        class_indices={
            index: name_of[name] for index, name in dataset.class_indices.items() if name in name_of
        },
        codes={name_of[name]: code for name, code in dataset.codes.items() if name in name_of},
        superclasses={
            name_of[name]: group for name, group in dataset.superclasses.items() if name in name_of
        },
        ancestors={
            name_of[name]: renamed(broader) - {name_of[name]}
            for name, broader in dataset.ancestors.items()
            if name in name_of
        },
    )


def sampled(dataset: Dataset, count: int, seed: int) -> Dataset:
    """So many random images, of which each split has its share. A larger sample holds every smaller one."""
    if count < 1:
        raise SettingError(f"the sample must be of 1 image or more, not {count}")
    if count > len(dataset):
        log.warning("%s has only %d images, so the sample is all of them", dataset.path, len(dataset))
    splits = grouped((sample.splits, sample) for sample in dataset.shuffled(seed).samples).values()
    places = {sample: (rank + 0.5) / len(split) for split in splits for rank, sample in enumerate(split)}
    chosen = set(sorted(places, key=places.__getitem__)[:count])
    return dataset.with_samples(sample for sample in dataset.samples if sample in chosen)


def with_new_splits(dataset: Dataset, shares: Sequence[float], seed: int) -> Dataset:
    """Deal the labelled images to train, val and test. Those that are alike stay together if they can."""
    if len(shares) not in (2, 3) or not (np.isfinite(shares).all() and min(shares) >= 0 and sum(shares) > 0):
        raise SettingError(
            f"give the shares of train, val and test, as in 80,10,10, not {','.join(map(str, shares))}"
        )
    labelled = dataset.only_labelled()
    quotas = len(labelled) * np.divide(shares, sum(shares))
    smallest = min(filter(None, quotas), default=0)
    groups = _groups_of_alike(labelled)
    groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    groups.sort(key=lambda group: len(group) <= smallest)  # one that only the first split may hold goes there
    ends = np.cumsum([0, *map(len, groups)])
    cuts = []
    for wanted in quotas.cumsum():
        nearest = ends[abs(ends - wanted).argmin()]
        cuts.append(nearest if abs(nearest - wanted) <= _MAX_SHIFT * smallest else round(wanted))
    if not np.isin(cuts, ends).all():
        log.warning("too many images are of one clip or one view to keep together, so they are cut by name")
    counts = np.diff([0, *cuts])
    if empty := list(compress(_SPLITS, (counts == 0) & (quotas > 0))):
        log.warning("there are too few images to give any to %s", " or ".join(empty))
    note(f"The new splits are {', '.join(f'{name} {n}' for name, n in zip(_SPLITS, counts, strict=False))}.")
    order = [sample for group in groups for sample in group]
    split_of = dict(zip(order, np.repeat(_SPLITS[: len(counts)], counts).tolist(), strict=True))
    return dataset.with_samples(
        replace(sample, splits=frozenset([split_of.get(sample, "train")]), origin=None)
        for sample in dataset.samples
    )


def _groups_of_alike(dataset: Dataset) -> list[list[Sample]]:
    """Each is in the order of its names. An image that cannot be read is like no other."""
    readable = check_images(dataset)[0].samples
    labels = Groups(readable).labels.tolist() if readable else []
    group_of = {sample.path: label for sample, label in zip(readable, labels, strict=True)}
    by_name = sorted(dataset.samples, key=lambda sample: numbered_name(sample.path))
    return list(grouped((group_of.get(sample.path, sample.path), sample) for sample in by_name).values())
