"""Choosing the images to learn from and those to validate on."""

import hashlib
import time

import numpy as np

from frcnn.core.console import log, note
from frcnn.core.errors import DatasetError
from frcnn.core.recipe import Recipe
from frcnn.data.cleaning import check_images, clean
from frcnn.data.dataset import Dataset, Sample, is_ordinary
from frcnn.data.outlines import has_outline
from frcnn.data.problems import summarise

NO_VALIDATION = "none"
_TIMED_IMAGES = 64
_MIN_CHECKED = 500  # of each split, however short the time


def choose_splits(
    dataset: Dataset,
    train_split: str | None,
    val_split: str | None,
    recipe: Recipe,
    max_images: int | None = None,
    *,
    outlines: bool = False,
) -> tuple[Dataset, Dataset, int]:
    """The cleaned training and validation images, and how many problems the cleaning met.

    Of each, at most `max_images` are looked at. They keep their outlines only with `outlines`.
    """
    train, val = _as_named(dataset, train_split, val_split)
    train, val = _without_unlabelled(train, val, dataset, recipe)
    if recipe.scheme == "masks":  # which learns nothing from the other images
        train, val = (
            part.holding(s for s in part.samples if has_outline(s.objects).any()) for part in (train, val)
        )
    (train, of_train), (val, of_val) = (
        clean(_at_most(part, max_images), outlines=outlines) for part in (train, val)
    )
    summarise(of_train + of_val)
    if outlines and not has_outline(train.all_objects()).any():
        raise DatasetError(f"{dataset.path} has no outlines to learn masks from; leave --masks out")
    if not _has_objects(train):
        raise DatasetError(
            f"{dataset.path} has no objects to learn from in its {len(train)} readable training images"
        )
    if not _is_none(val_split) and not len(val):
        train, val = _hold_out(train, recipe.held_out_fraction)
    if len(val) and not _has_objects(val):
        log.warning("the validation images hold no objects, so the last weights will be kept")
        val = val.holding(())
    # Validation is shuffled so that its first few images stand for all.
    return train, val.shuffled(0), len(of_train + of_val)


def checkable_images(dataset: Dataset, seconds: float) -> int | None:
    """How many images can be checked in this time, going by a few of them, or None if all can."""
    if len(dataset) <= _MIN_CHECKED:
        return None
    trial, started = dataset.holding(dataset.samples[:: len(dataset) // _TIMED_IMAGES]), time.monotonic()
    check_images(trial)
    count = seconds * len(trial) / max(time.monotonic() - started, 1e-6)
    return None if count >= len(dataset) else max(int(count), _MIN_CHECKED)


def _is_none(val_split: str | None) -> bool:
    return val_split is not None and val_split.lower() == NO_VALIDATION


def _as_named(dataset: Dataset, train_split: str | None, val_split: str | None) -> tuple[Dataset, Dataset]:
    """The splits that the user names, or else those that the dataset does."""
    if train_split is not None:
        train = dataset.split(train_split)
    else:
        # Each of the joined datasets gives what it would give alone, which may be its `trainval`.
        with_train = {s.origin for s in dataset.samples if "train" in s.splits and not _is_none(val_split)}
        train = dataset.holding(
            s
            for s in dataset.samples
            if "train" in s.splits or (s.origin not in with_train and "test" not in s.splits)
        )

    chosen = set(train.samples)
    val = dataset.holding(())
    if val_split is not None and not _is_none(val_split):
        val = dataset.split(val_split)
    elif val_split is None and "val" in dataset.splits:
        val = dataset.split("val")
    # A split that the user names says what to leave out, but only of the images that are in some split.
    used = chosen | set(val.samples)
    left_out = [s for s in dataset.samples if s not in used and not s.splits & {"val", "test"}]
    if unused := [sample for sample in left_out if train_split is None or not sample.splits]:
        where = f"only in {' and '.join(sorted(unused[0].splits))}" if unused[0].splits else "in no split"
        log.warning("%d images, such as %s, are %s and were left out", len(unused), unused[0].path, where)
    if shared := chosen & set(val.samples):
        if train_split is None and len(shared) < len(train):
            train = train.holding(sample for sample in train.samples if sample not in shared)
        elif val_split is None:
            val = dataset.holding(())  # as with trainval, which holds all of val
        else:
            log.warning("%d validation images are trained on too, so the scores will flatter", len(shared))
    return train, val


def _without_unlabelled(
    train: Dataset, val: Dataset, dataset: Dataset, recipe: Recipe
) -> tuple[Dataset, Dataset]:
    """A few images without a label file are backgrounds. Where they are most, they are just unlabelled."""
    samples = train.samples + val.samples
    unlabelled = {sample for sample in samples if not sample.labelled}
    skipped = set() if recipe.missing_labels == "background" else unlabelled
    if recipe.missing_labels == "auto":
        skipped = unlabelled.intersection(dataset.awaiting_labels())
    fact = f"of the {len(samples)} images have no label file"
    if count := len(unlabelled - skipped):
        note(f"{count} {fact}, and are taken as background. If they hold objects, --set missing_labels=skip.")
    if skipped:
        log.warning(
            "%d %s, and were left out. If they hold no objects, --set missing_labels=background",
            len(skipped),
            fact,
        )
    train, val = (part.holding(s for s in part.samples if s not in skipped) for part in (train, val))
    return train, val


def _at_most(part: Dataset, count: int | None) -> Dataset:
    if count is None or len(part) <= count:
        return part
    log.warning("there is time to check only %d of %d images; give more minutes to use all", count, len(part))

    # An image's rank stays the same for a resumed run, whatever becomes of the others.
    def rank(sample: Sample) -> bytes:
        return hashlib.sha256(ascii(sample.path.parts[-2:]).encode()).digest()

    chosen = set(sorted(part.samples, key=rank)[:count])
    return part.holding(sample for sample in part.samples if sample in chosen)


def _has_objects(dataset: Dataset) -> bool:
    return bool(is_ordinary(dataset.all_objects()).any())


def _hold_out(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """Set a fraction of the images aside, but never the last one of a class."""
    present = {sample: np.unique(sample.objects["label"]) for sample in dataset.samples}
    left = np.bincount(np.concatenate(list(present.values())))
    held: set[Sample] = set()
    # The seed is fixed, so that runs with different seeds are scored on the same images.
    for sample in dataset.shuffled(0).samples:
        if len(held) < fraction * len(dataset) and (left[present[sample]] > 1).all():
            held.add(sample)
            left[present[sample]] -= 1
    note(f"There is no separate validation split, so {len(held)} of the {len(dataset)} images are held out.")
    return (
        dataset.holding(sample for sample in dataset.samples if sample not in held),
        dataset.holding(sample for sample in dataset.samples if sample in held),
    )
