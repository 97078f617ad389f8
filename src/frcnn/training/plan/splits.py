"""Choosing the images to learn from and those to validate on."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.config.head_spec import HeadSpec
from frcnn.config.recipe import Recipe
from frcnn.data.cleaning import check_images, clean
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.objects import has_corners, is_ordinary
from frcnn.data.outlines import has_outline, without_outlines
from frcnn.data.problems import summarise
from frcnn.data.rotated import with_corners_from_outlines, with_corners_throughout
from frcnn.structures.provenance import Provenance, file_digests
from frcnn.training.budget import Budget, seconds_for
from frcnn.training.plan.leaks import separated
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError

NO_VALIDATION = "none"
_TIMED_IMAGES = 64
_MIN_CHECKED = 500  # of each split, however short the time
_BOXES_ALONE = HeadSpec()
_UNTRAINED = Provenance()


class Splits(NamedTuple):
    """Cleaned images. They keep their outlines only if those were asked for."""

    train: Dataset
    val: Dataset
    problems: int
    """How many the cleaning met."""
    leaked: Sequence[Path] = ()
    """The dataset's validation and test images that are too like training images for a fair score."""


def choose_splits(
    dataset: Dataset,
    train_split: str | None,
    val_split: str | None,
    recipe: Recipe,
    max_images: int | None = None,
    *,
    head: HeadSpec = _BOXES_ALONE,
    start: Provenance = _UNTRAINED,
) -> Splits:
    """Of each split, at most `max_images` are looked at. `start` is what the starting weights have seen."""
    train, val = as_named(dataset, train_split, val_split)
    train, val = _without_unlabelled(train, val, recipe)
    cleaned = cleaned_splits(train, val, max_images, head)
    used = {sample.path for sample in train.samples + val.samples}
    tests = [s for s in dataset.samples if "test" in s.splits and s.labelled and s.path not in used]
    test, _ = check_images(dataset.with_samples(_first_ranked(tests, max_images)))
    train, val, leaked = separated(
        cleaned.train,
        cleaned.val,
        test,
        start,
        0 if is_none(val_split) else recipe.held_out_fraction,
        keeps_train=train_split is not None,
        keeps_val=train_split is not None and val_split is not None,
    )
    if len(val) and not has_objects(val):
        log.warning("the validation images hold no objects, so the last weights will be kept")
        val = val.with_samples(())
    # Validation is shuffled so that its first few images stand for all.
    return Splits(train, val.shuffled(0), cleaned.problems, leaked)


def cleaned_splits(
    train: Dataset, val: Dataset, max_images: int | None, head: HeadSpec = _BOXES_ALONE
) -> Splits:
    """The images keep the labels that the head's branches learn from."""
    outlines = head.mask_head.enabled or head.rotated_head.enabled
    train = _at_most(train, max_images)
    val = _at_most(val, max_images)
    # Together, since a small split alone may not show that the recorded sizes are out of date.
    both, problems = clean(train.with_samples(dict.fromkeys(train.samples + val.samples)), outlines=outlines)
    summarise(problems)
    if head.rotated_head.enabled:
        both = with_corners_from_outlines(both)
        if not has_corners(both.all_objects()).any():
            raise DatasetError(
                f"{train.path} has no rotated boxes or outlines to learn from; leave --rotated out"
            )
        both = with_corners_throughout(both if head.mask_head.enabled else without_outlines(both))
    train = _counterparts(train, both)
    val = _counterparts(val, both)
    if head.mask_head.enabled and not has_outline(train.all_objects()).any():
        raise DatasetError(f"{train.path} has no outlines to learn masks from; leave --masks out")
    if not has_objects(train):
        raise DatasetError(
            f"{train.path} has no objects to learn from in its {len(train)} readable training images"
        )
    return Splits(train, val, len(problems))


def _counterparts(part: Dataset, cleaned: Dataset) -> Dataset:
    by_key = {(sample.id, sample.path): sample for sample in cleaned.samples}
    keys = ((sample.id, sample.path) for sample in part.samples)
    return cleaned.with_samples(by_key[key] for key in keys if key in by_key)


def checkable_images(dataset: Dataset, budget: Budget) -> int | None:
    """How many images can be checked in this time, going by a few of them, or None if all can."""
    if len(dataset) <= _MIN_CHECKED:
        return None
    trial = dataset.with_samples(dataset.samples[:: len(dataset) // _TIMED_IMAGES])
    seconds = budget.seconds_left()
    needed = seconds_for(check_images, trial) + seconds_for(file_digests, [s.path for s in trial.samples])
    count = len(trial) * seconds / needed
    return None if count >= len(dataset) else max(int(count), _MIN_CHECKED)


def is_none(val_split: str | None) -> bool:
    return val_split is not None and val_split.lower() == NO_VALIDATION


def as_named(dataset: Dataset, train_split: str | None, val_split: str | None) -> tuple[Dataset, Dataset]:
    """The splits that the user names, or else those that the dataset does."""
    if train_split is not None:
        train = dataset.split(train_split)
    else:
        # Each of the joined datasets gives what it would give alone, which may be its `trainval`.
        with_train = {s.origin for s in dataset.samples if "train" in s.splits and not is_none(val_split)}
        train = dataset.with_samples(
            s
            for s in dataset.samples
            if "train" in s.splits or (s.origin not in with_train and "test" not in s.splits)
        )

    chosen = set(train.samples)
    val = dataset.with_samples(())
    if val_split is not None and not is_none(val_split):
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
            train = train.with_samples(sample for sample in train.samples if sample not in shared)
        elif val_split is None:
            val = dataset.with_samples(())  # as with trainval, which holds all of val
        else:
            log.warning("%d validation images are trained on too, so the scores will flatter", len(shared))
    return train, val


def _without_unlabelled(train: Dataset, val: Dataset, recipe: Recipe) -> tuple[Dataset, Dataset]:
    samples = train.samples + val.samples
    silent = [sample for sample in samples if not (sample.labelled and sample.has_label_file)]
    if recipe.missing_labels == "auto":
        skipped = [sample for sample in silent if not sample.labelled]
    else:
        skipped = silent if recipe.missing_labels == "skip" else []
    if count := len(silent) - len(skipped):
        note(
            f"{count} of the {len(samples)} images have no label file, and are taken as background. "
            "If they hold objects, --set missing_labels=skip."
        )
    if skipped:
        log.warning(
            "%d of the %d images %s, and were left out. "
            "If %s and its like hold no objects, --set missing_labels=background",
            len(skipped),
            len(samples),
            "have not been labelled" if any(s.has_label_file for s in skipped) else "have no label file",
            skipped[0].path,
        )
    left_out = set(skipped)
    train, val = (part.with_samples(s for s in part.samples if s not in left_out) for part in (train, val))
    return train, val


def _at_most(part: Dataset, count: int | None) -> Dataset:
    if count is None or len(part) <= count:
        return part
    log.warning("there is time to check only %d of %d images; give more minutes to use all", count, len(part))
    return part.with_samples(_first_ranked(part.samples, count))


def _first_ranked(samples: Sequence[Sample], count: int | None) -> list[Sample]:
    """An image's rank stays the same, whatever becomes of the others."""

    def rank(sample: Sample) -> bytes:
        return hashlib.sha256(ascii(sample.path.parts[-2:]).encode()).digest()

    chosen = set(sorted(samples, key=rank)[:count])
    return [sample for sample in samples if sample in chosen]


def has_objects(dataset: Dataset) -> bool:
    return bool(is_ordinary(dataset.all_objects()).any())
