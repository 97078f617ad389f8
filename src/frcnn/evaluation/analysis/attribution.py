"""Each error's kind, after TIDE (Bolya et al., 2020) at the headline's lowest IoU, and each kind's cost."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from statistics import fmean
from typing import Literal, Self

import numpy as np

from frcnn.evaluation.matching import NO_MATCH, overlapping_pairs
from frcnn.evaluation.metric_values import read_metric
from frcnn.evaluation.outcomes import DROPPED, FALSE_POSITIVE, TRUE_POSITIVE, Outcomes, thresholds_by_object
from frcnn.evaluation.protocols import Metric, Protocol
from frcnn.structures.boxes import Flags, Ints

Kind = Literal["wrong class", "loose box", "duplicate", "background", "missed"]
# A false positive is of the last of these that fits it, and counted objects go before difficult ones.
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
    threshold: float = -np.inf
    """The least score of a detection that is kept."""

    def at(self, threshold: float) -> Self:
        return replace(self, threshold=threshold)

    @property
    def kept(self) -> Flags:
        return self.outcomes.found["score"] >= self.threshold

    @property
    def imprecise(self) -> Flags:
        """The true positives that a stricter IoU threshold of the headline turns into something else."""
        return self.kept & self.outcomes.hits & (self.outcomes.states[0] != TRUE_POSITIVE).any(axis=0)

    def false_positives(self, kind: Kind | None = None) -> Flags:
        return self.kept & (self.kinds == FALSE_KINDS.index(kind) if kind else self.kinds != NO_MATCH)

    @property
    def unfound(self) -> Flags:
        """The counted objects that no kept detection hits."""
        unfound = self.outcomes.counted[0].copy()
        unfound[self.outcomes.matches[self.kept & self.outcomes.hits]] = False
        return unfound

    @property
    def missed(self) -> Flags:
        """Those of them that none even aims at."""
        missed = self.unfound
        missed[self.targets[self.kept & (self.targets != NO_MATCH)]] = False
        return missed


def attribute_errors(outcomes: Outcomes, protocol: Protocol) -> ErrorAttribution:
    wrong = np.flatnonzero(outcomes.states[0, 0] == FALSE_POSITIVE)
    # A difficult object has a label too. A crowd is left out, since it may well hold unlabelled things.
    labelled = np.flatnonzero(~outcomes.truth["crowd"])
    found = outcomes.found[wrong]
    truth = outcomes.truth[labelled]
    enough = thresholds_by_object(truth, outcomes.thresholds[:1], protocol.pixel_tolerance)[:, 0]
    min_overlap = np.minimum(enough, LOOSE_IOU)
    pairs = overlapping_pairs(found, found["image"], truth, truth["image"], min_overlap, protocol.overlap)
    same = found["label"][pairs.detection] == truth["label"][pairs.truth]
    close = pairs.overlap >= enough[pairs.truth]
    pair_kinds = np.select([same & close, close, same], [_DUPLICATE, _WRONG_CLASS, _LOOSE], _BACKGROUND)
    is_on_counted = outcomes.counted[0, labelled[pairs.truth]] & (pair_kinds != _BACKGROUND)
    order = np.lexsort((pairs.overlap, pair_kinds, is_on_counted, pairs.detection))
    best = order[np.flatnonzero(np.diff(pairs.detection[order], append=-1))]
    best = best[pair_kinds[best] != _BACKGROUND]
    kinds, targets = np.full((2, len(outcomes.found)), NO_MATCH)
    kinds[wrong] = _BACKGROUND
    kinds[wrong[pairs.detection[best]]] = pair_kinds[best]
    targets[wrong[pairs.detection[best]]] = labelled[pairs.truth[best]]
    return ErrorAttribution(outcomes, kinds, targets)


def error_costs(attribution: ErrorAttribution, metric: Metric, protocol: Protocol) -> dict[Kind, float]:
    """Each kind's share of the gap to a perfect score, for a metric at the IoU of the attribution.

    What mending one kind gains depends on which others are mended already, so TIDE's costs do not add up to
    the gap. A kind's cost here is its Shapley value: its mean gain over every order of mending. Those do.
    """
    weights = read_metric(attribution.outcomes, metric, protocol).weights
    oracle = _Oracle(attribution)
    if not weights.any():
        return dict.fromkeys(KINDS, 0)

    @cache
    def gap(mended: frozenset[Kind]) -> float:
        per_class = read_metric(oracle.without(mended), metric, protocol).per_class
        # A class whose every object is excused has no gap left, and keeps its say in the mean.
        return float(np.average(np.nan_to_num(abs(metric.perfect - per_class)), weights=weights))

    def gain(kind: Kind, order: tuple[Kind, ...]) -> float:
        earlier = frozenset(order[: order.index(kind)])
        return gap(earlier) - gap(earlier | {kind})

    return {kind: fmean(gain(kind, order) for order in permutations(KINDS)) for kind in KINDS}


class _Oracle:
    """Gives the outcomes without some kinds of error, with no need to match again.

    Each false positive that aims at an unfound object has a corrected twin, which is ranked in that object's
    class and is dropped until it is needed.
    """

    def __init__(self, attribution: ErrorAttribution) -> None:
        outcomes = attribution.outcomes
        found = attribution.outcomes.found
        tries = np.flatnonzero(attribution.targets != NO_MATCH)
        tries = tries[attribution.unfound[attribution.targets[tries]]]
        tries = tries[np.argsort(-found["score"][tries], kind="stable")]
        originals = np.append(np.arange(len(found)), tries)
        labels = np.append(found["label"], outcomes.truth["label"][attribution.targets[tries]])
        order = np.lexsort((originals, -found["score"][originals], labels))
        originals = originals[order]
        ranked = found.take(originals)
        ranked["label"] = labels[order]

        self._twins = np.argsort(order)[len(found) :]  # best first
        self._kinds = attribution.kinds[originals]
        self._targets = attribution.targets[originals]
        self._missed = attribution.missed
        self._outcomes = replace(
            outcomes,
            found=ranked,
            states=outcomes.states[:1, :1, originals],
            class_starts=np.searchsorted(ranked["label"], np.arange(len(outcomes.class_starts))),
            places=outcomes.places[originals],
            matches=outcomes.matches[originals],
        )
        self._outcomes.states[0, 0, self._twins] = DROPPED

    def without(self, kinds: Collection[Kind]) -> Outcomes:
        """The false positives of these kinds go, except that the best try at an unfound object now hits."""
        is_mended = np.isin(self._kinds, [code for code, kind in enumerate(FALSE_KINDS) if kind in kinds])
        twins = self._twins[is_mended[self._twins]]
        states = self._outcomes.states.copy()
        counted = self._outcomes.counted
        states[0, 0, is_mended] = DROPPED
        states[0, 0, twins[np.unique(self._targets[twins], return_index=True)[1]]] = TRUE_POSITIVE
        if "missed" in kinds:
            counted = counted & ~self._missed
        return replace(self._outcomes, states=states, counted=counted)
