"""Choosing the images on which a score is fair, and saying when it means little."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.looks import have_looks
from frcnn.evaluation.entries import Entry
from frcnn.structures.provenance import Provenance, file_digests, split_digests
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError

FEW_IMAGES = 20


def labelled_images(dataset: Dataset) -> Dataset:
    """Whatever a detector finds in an image that nobody has labelled would count as false."""
    if not (unlabelled := dataset.awaiting_labels()):
        return dataset
    if len(unlabelled) == len(dataset):
        raise DatasetError(
            f"none of the {len(dataset)} images being scored in {dataset.path} has been labelled"
        )
    log.warning(
        "%d of the %d images, such as %s, have not been labelled, and were not scored",
        len(unlabelled),
        len(dataset),
        unlabelled[0].path,
    )
    return dataset.with_samples(sample for sample in dataset.samples if sample.labelled)


def unseen_images(
    dataset: Dataset, provenance: Provenance, who: str = "model", *, may_choose: bool
) -> Dataset:
    """The images to score a model on. Where nothing says which, those that it has not learned from."""
    if not provenance.trained_on:
        return dataset
    digests = file_digests(sample.path for sample in dataset.samples)
    seen = split_digests(provenance.trained_on + provenance.leaked)
    is_seen = np.array([digest in seen for digest in digests], bool)
    is_seen[~is_seen] = have_looks(list(compress(dataset.samples, ~is_seen)), provenance.looks)
    if not (count := is_seen.sum()):
        return dataset
    is_exact = split_digests(provenance.leaked).isdisjoint(digests)
    fact = f"{who} was trained on {'' if is_exact else 'near duplicates or neighbouring frames of '}{count}"
    if not may_choose or count == len(dataset):
        log.warning("the %s of the %d scored images, so its scores will flatter", fact, len(dataset))
        return dataset
    log.warning("the %s of the %d images, which were not scored", fact, len(dataset))
    return dataset.with_samples(compress(dataset.samples, ~is_seen))


def warn_of_weak_truth(dataset: Dataset) -> None:
    caution_if_few(len(dataset), "scored")


def warn_of_lacking_classes(entry: Entry, objects: Mapping[str, int]) -> None:
    if entry.is_model and (lacking := entry.lacking(objects)):
        log.warning(
            "%s lacks %d of the %d classes that have objects, which all count as missed; "
            "if it calls them otherwise, rename its classes with --class-map",
            entry.name,
            len(lacking),
            sum(count > 0 for count in objects.values()),
        )


def caution_if_few(count: int, kind: str) -> None:
    if 0 < count < FEW_IMAGES:
        note(
            f"Caution: with only {count} {kind} image{'s' * (count > 1)}, the scores are only a rough guide."
        )
