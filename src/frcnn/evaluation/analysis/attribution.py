"""The one classification of errors, after TIDE (Bolya et al., 2020), at the headline's lowest IoU."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from frcnn.evaluation.matching import NO_MATCH, overlapping_pairs
from frcnn.evaluation.outcomes import FALSE_POSITIVE, TRUE_POSITIVE, Outcomes, thresholds_by_object
from frcnn.evaluation.rules import Protocol
from frcnn.structures.boxes import Flags, Ints

Kind = Literal["wrong class", "loose box", "duplicate", "background", "missed"]
# A false positive is of the last of these that fits it.
FALSE_KINDS: tuple[Kind, ...] = ("background", "loose box", "wrong class", "duplicate")
KINDS: tuple[Kind, ...] = (*FALSE_KINDS, "missed")
LOOSE_IOU = 0.1
_BACKGROUND, _LOOSE, _WRONG_CLASS, _DUPLICATE = range(4)


@dataclass(frozen=True)
class ErrorAttribution:
    """For each detection its kind of error, if it is one, and the object that it was meant for."""

    outcomes: Outcomes
    kinds: Ints
    """Indices into `FALSE_KINDS`, or `NO_MATCH`."""
    targets: Ints

    @property
    def hits(self) -> Flags:
        return np.equal(self.outcomes.states[0, 0], TRUE_POSITIVE)

    @property
    def imprecise(self) -> Flags:
        """The true positives that a stricter IoU threshold of the headline turns into something else."""
        return self.hits & (self.outcomes.states[0] != TRUE_POSITIVE).any(axis=0)

    def of_kind(self, kind: Kind) -> Flags:
        return np.equal(self.kinds, FALSE_KINDS.index(kind))

    def kept(self, threshold: float) -> Flags:
        return self.outcomes.found["score"] >= threshold

    def unfound(self, threshold: float = -np.inf) -> Flags:
        """The counted objects that no detection of this score hits."""
        unfound = self.outcomes.counted[0].copy()
        unfound[self.outcomes.matches[self.kept(threshold) & self.hits]] = False
        return unfound

    def missed(self, threshold: float = -np.inf) -> Flags:
        """Those of them that none even aims at."""
        missed = self.unfound(threshold)
        missed[self.targets[self.kept(threshold) & (self.targets != NO_MATCH)]] = False
        return missed


def attribute_errors(outcomes: Outcomes, protocol: Protocol) -> ErrorAttribution:
    wrong = np.flatnonzero(outcomes.states[0, 0] == FALSE_POSITIVE)
    counted = np.flatnonzero(outcomes.counted[0] & ~outcomes.truth["crowd"])
    found = outcomes.found[wrong]
    truth = outcomes.truth[counted]
    enough = thresholds_by_object(truth, outcomes.thresholds[:1], protocol.slack)[:, 0]
    min_overlap = np.minimum(enough, LOOSE_IOU)
    pairs = overlapping_pairs(found, found["image"], truth, truth["image"], min_overlap, protocol.overlap)
    same = found["label"][pairs.detection] == truth["label"][pairs.truth]
    close = pairs.overlap >= enough[pairs.truth]
    pair_kinds = np.select([same & close, close, same], [_DUPLICATE, _WRONG_CLASS, _LOOSE], _BACKGROUND)
    order = np.lexsort((pairs.overlap, pair_kinds, pairs.detection))
    best = order[np.flatnonzero(np.diff(pairs.detection[order], append=-1))]
    best = best[pair_kinds[best] != _BACKGROUND]
    kinds, targets = np.full((2, len(outcomes.found)), NO_MATCH)
    kinds[wrong] = _BACKGROUND
    kinds[wrong[pairs.detection[best]]] = pair_kinds[best]
    targets[wrong[pairs.detection[best]]] = counted[pairs.truth[best]]
    return ErrorAttribution(outcomes, kinds, targets)
