"""The images that a stopped run learned from and validated on."""

from collections import Counter
from functools import cache

import numpy as np

from frcnn.config.recipe import Recipe
from frcnn.data.dataset import Dataset, Sample
from frcnn.training.plan.splits import Splits, as_named, cleaned_splits, has_objects, is_none
from frcnn.training.run_folder import SplitNames, image_name, root_of
from frcnn.utils.outputs import is_ours


def resumed_splits(
    names: SplitNames | None,
    dataset: Dataset,
    train_split: str | None,
    val_split: str | None,
    recipe: Recipe,
    max_images: int | None,
    *,
    outlines: bool,
) -> Splits:
    """A run folder without `names` is of a release that did not record them, so its rules are applied."""
    if names:
        root = root_of(dataset)
        by_name = {image_name(sample, root): sample for sample in dataset.samples}
        train = dataset.with_samples(by_name[name] for name in names.train if name in by_name)
        val = dataset.with_samples(by_name[name] for name in names.val if name in by_name)
        cleaned = cleaned_splits(train, val, recipe, None, outlines=outlines)
        return cleaned._replace(leaked=[root / name for name in names.leaked])

    skipped = _skipped(dataset, recipe)
    train, val = as_named(dataset, train_split, val_split)
    train, val = (part.with_samples(s for s in part.samples if s not in skipped) for part in (train, val))
    train, val, problems, _ = cleaned_splits(train, val, recipe, max_images, outlines=outlines)
    if not is_none(val_split) and not len(val):
        train, val = _held_out_at_random(train, recipe.held_out_fraction)
    return Splits(train, val.shuffled(0) if has_objects(val) else val.with_samples(()), problems)


def _skipped(dataset: Dataset, recipe: Recipe) -> set[Sample]:
    """With `auto`, the images without a label file were left out where they were the majority."""
    # A dataset that we converted marks such images. Only its VOC files cannot be told from other people's.
    may_mark = cache(lambda source: "voc" in dataset.format or is_ours(source))
    without_file = {s for s in dataset.samples if not s.has_label_file}
    without_file |= {s for s in dataset.awaiting_labels() if may_mark(s.source)}
    if recipe.missing_labels != "auto":
        return without_file if recipe.missing_labels == "skip" else set()
    counts = Counter((s.origin, s in without_file) for s in dataset.samples if s.splits != {"test"})
    return {s for s in without_file if counts[s.origin, True] > counts[s.origin, False]}


def _held_out_at_random(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    present = {sample: np.unique(sample.objects["label"]) for sample in dataset.samples}
    left = np.bincount(np.concatenate(list(present.values())))
    held: set[Sample] = set()
    for sample in dataset.shuffled(0).samples:
        if len(held) < fraction * len(dataset) and (left[present[sample]] > 1).all():
            held.add(sample)
            left[present[sample]] -= 1
    return (
        dataset.with_samples(sample for sample in dataset.samples if sample not in held),
        dataset.with_samples(sample for sample in dataset.samples if sample in held),
    )
