"""Keeping what a run is scored on apart from what it learns from."""

from itertools import compress
from pathlib import Path

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.groups import Groups, have_fingerprints
from frcnn.evaluation.fairness import FEW_IMAGES
from frcnn.structures.boxes import Flags
from frcnn.structures.provenance import Provenance, split_digests
from frcnn.training.plan.hold_out import hold_out
from frcnn.utils.console import log, note

_AFFORDABLE_FRACTION = 0.05  # of the training images, that may be given up to keep another split whole
_LIKE = "copies, near duplicates or neighbouring frames"


def separated(
    train: Dataset,
    val: Dataset,
    test: Dataset,
    start: Provenance,
    fraction: float,
    *,
    keeps_train: bool,
    keeps_val: bool,
) -> tuple[Dataset, Dataset, list[Path]]:
    """Training and validation images that are not alike, also with what the weights at the `start` learned.

    If too few are left to validate on, a `fraction` of the training images is held out. Last come the
    files of `val` and `test` that are still like training images, which a fair score leaves out.
    """
    samples = train.samples + val.samples + test.samples
    groups = Groups(samples)
    parts = np.repeat([0, 1, 2], [len(train), len(val), len(test)])
    in_train, in_val, in_test = (parts == part for part in range(3))
    learned = _are_among(groups, start.trained_on) | have_fingerprints(samples, start.fingerprints)

    if not keeps_train:
        in_train = _without_twins(groups, in_train, in_val, "validation")
        in_train = _without_twins(groups, in_train, in_test, "test")

    in_val = _leaving_out(
        groups,
        in_val,
        groups.are_like(learned),
        f"images that the starting weights learned from, or {_LIKE} of those",
    )
    leaking = in_val & groups.are_like(in_train)
    if not keeps_val:
        in_val = _leaving_out(groups, in_val, leaking, f"{_LIKE} of training images")
    elif leaking.any():
        log.warning(
            "%d validation images are training images or %s of those, so the scores will flatter",
            leaking.sum(),
            _LIKE,
        )

    if fraction and in_val.sum() < max(min(len(val) / 2, FEW_IMAGES), 1):
        by_people = np.array([not sample.model_labelled for sample in samples], bool)
        pool = in_train & by_people if (by_people & ~in_test).any() else in_train
        kept, held = hold_out(groups, pool, learned, _are_among(groups, start.held_out), fraction)
        before = in_train
        in_train = kept | (in_train & ~pool & ~groups.are_like(held))
        in_val |= held
        cause = "Too few validation images are left" if len(val) else "There is no separate validation split"
        note(f"{cause}, so {held.sum()} of the {pool.sum()} images are held out.")
        if count := (pool & learned).sum():
            note(f"The starting weights learned from {count} of those {pool.sum()}, which stay in training.")
        if count := (before & ~in_train & ~held).sum():
            note(f"{count} more are left out, as a gap between the frames of training and of validation.")

    is_leaked = (parts > 0) & groups.are_like(in_train | learned)
    if count := (is_leaked & in_test).sum():
        log.warning(
            "%d of the %d test images are %s of training images; the model will know them, "
            "and `evaluate` will leave them out unless you name their --split",
            count,
            len(test),
            _LIKE,
        )
    leaked = [sample.path for sample in compress(samples, is_leaked)]
    return (
        train.with_samples(compress(samples, in_train)),
        val.with_samples(compress(samples, in_val)),
        leaked,
    )


def _are_among(groups: Groups, joined_digests: bytes) -> Flags:
    digests = split_digests(joined_digests)
    return np.array([digest in digests for digest in groups.digests], bool)


def _without_twins(groups: Groups, in_train: Flags, in_other: Flags, name: str) -> Flags:
    """Where few training images leak, leaving those out makes a split honest for whoever scores it later."""
    leaking = in_train & groups.are_like(in_other)
    if not 0 < leaking.sum() <= _AFFORDABLE_FRACTION * in_train.sum():
        return in_train
    labels = [sample.objects["label"].tolist() for sample in groups.samples]
    if set().union(*compress(labels, leaking)) - set().union(*compress(labels, in_train & ~leaking)):
        return in_train  # a class would not be learned at all
    log.warning(
        "%d training images, such as %s, are %s of %s images, and were left out",
        leaking.sum(),
        groups.samples[int(leaking.argmax())].path,
        _LIKE,
        name,
    )
    return in_train & ~leaking


def _leaving_out(groups: Groups, in_val: Flags, unfit: Flags, what: str) -> Flags:
    if (left_out := in_val & unfit).any():
        log.warning(
            "%d of the %d validation images, such as %s, are %s, and were left out",
            left_out.sum(),
            in_val.sum(),
            groups.samples[int(left_out.argmax())].path,
            what,
        )
    return in_val & ~unfit
