"""Saying when a score would flatter a model, or mean little."""

from collections.abc import Mapping

from frcnn.core.console import log, note
from frcnn.core.provenance import Provenance, file_digests, split_digests
from frcnn.data.dataset import Dataset
from frcnn.evaluation.entries import Entry

FEW_IMAGES = 20


def unseen_images(
    dataset: Dataset, provenance: Provenance, who: str = "model", *, may_choose: bool
) -> Dataset:
    """The images to score a model on. Where nothing says which, those that its training held out."""
    if not provenance.trained_on:
        return dataset
    digests = file_digests(sample.path for sample in dataset.samples)
    trained_on, held_out = split_digests(provenance.trained_on), split_digests(provenance.held_out)
    if not (seen := sum(digest in trained_on for digest in digests)):
        return dataset
    if may_choose and not held_out.isdisjoint(digests):
        pairs = zip(dataset.samples, digests, strict=True)
        chosen = dataset.holding(sample for sample, digest in pairs if digest in held_out)
        note(
            f"The {who} was trained on {seen} of these images, so the {len(chosen)} held-out ones are scored."
        )
        return chosen
    log.warning(
        "the %s was trained on %d of the %d scored images, so its scores will flatter",
        who,
        seen,
        len(dataset),
    )
    return dataset


def warn_of_weak_truth(dataset: Dataset) -> None:
    if unlabelled := sum(not sample.labelled for sample in dataset.samples):
        log.warning(
            "%d of the %d scored images have no label file, so whatever is found in them counts as false",
            unlabelled,
            len(dataset),
        )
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
