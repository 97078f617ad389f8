"""Which images a review looks at, and what it has to say of the others."""

from frcnn.data.cleaning import clean
from frcnn.data.dataset import Dataset, is_ordinary
from frcnn.data.problems import summarise
from frcnn.training.budget import Budget
from frcnn.training.plan.splits import checkable_images
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError


def reviewable(dataset: Dataset, budget: Budget) -> tuple[Dataset, int]:
    """The cleaned images that can be checked in this time, and how many there was no time for.

    They are shuffled, so that a review that runs out of time has still seen some of every split.
    """
    if unlabelled := set(dataset.awaiting_labels()):
        log.warning("%d images have not been labelled yet, and were not reviewed", len(unlabelled))
    labelled = dataset.with_samples(
        sample for sample in dataset.samples if sample not in unlabelled
    ).shuffled(0)
    chosen = labelled.with_samples(labelled.samples[: checkable_images(labelled, budget)])
    cleaned, problems = clean(chosen)
    summarise(problems)
    if not is_ordinary(cleaned.all_objects()).any():
        raise DatasetError(f"{dataset.path} has no objects to review in its {len(cleaned)} readable images")
    if unreadable := len(chosen) - len(cleaned):
        log.warning("%d images cannot be read, and were not reviewed", unreadable)
    return cleaned, len(labelled) - len(chosen)
