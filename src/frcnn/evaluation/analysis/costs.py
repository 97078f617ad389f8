"""Sharing out the gap between a score and a perfect one among the kinds of error.

What mending one kind gains depends on which others are mended already, so TIDE's costs do not add up to the
gap. A kind's cost here is its Shapley value: its mean gain over every order of mending. Those do add up.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import permutations
from statistics import fmean

import numpy as np

from frcnn.evaluation.analysis.attribution import FALSE_KINDS, KINDS, ErrorAttribution, Kind
from frcnn.evaluation.matching import NO_MATCH
from frcnn.evaluation.metric_values import read_metric
from frcnn.evaluation.outcomes import DROPPED, TRUE_POSITIVE, Outcomes
from frcnn.evaluation.rules import Metric, Protocol


def error_costs(attribution: ErrorAttribution, metric: Metric, protocol: Protocol) -> dict[Kind, float]:
    """Each kind's share of the gap, for a metric at the IoU threshold that the errors were attributed at."""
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
        tries = tries[attribution.unfound()[attribution.targets[tries]]]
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
        self._missed = attribution.missed()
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
        return replace(
            self._outcomes, states=states, counted=counted & ~self._missed if "missed" in kinds else counted
        )
