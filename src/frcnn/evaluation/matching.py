"""The greedy matching of detections to objects, for all images, classes and thresholds at once.

A *group* is one class in one image. Axes: D detections, G objects, P pairs of the two, and K settings,
each an IoU threshold with its own set of ignored objects.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from frcnn.core.boxes import Flags, Floats, Ints, intersection, share

_PAIRS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Pairs:
    """Detections and the objects that they might match, sorted by detection and then by preference."""

    detection: Ints
    truth: Ints
    overlap: Floats


def run_starts(keys: Ints) -> Ints:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))


def places_in_runs(keys: Ints) -> Ints:
    """Each element's place within its run of equal keys: 7 7 9 gives 0 1 0."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def overlapping_pairs(
    found: NDArray[np.void],
    found_groups: Ints,
    truth: NDArray[np.void],
    truth_groups: Ints,
    least: float,
    *,
    second_choice: bool,
) -> Pairs:
    """The pairs within a group that overlap by `least` or more. The objects must be sorted by group."""
    first = np.searchsorted(truth_groups, found_groups)
    counts = np.searchsorted(truth_groups, found_groups, "right") - first
    # Crowded images have far more pairs than boxes, and few that overlap, so pairs are sifted in pieces.
    cuts = [0, *run_starts(counts.cumsum() // _PAIRS_AT_ONCE)[1:], len(found)]
    pieces = []
    for start, stop in pairwise(cuts):
        d = np.repeat(np.arange(start, stop), counts[start:stop])
        g = first[d] + places_in_runs(d)
        shared, own = intersection(found["box"][d], truth["box"][g]), found["box_area"][d]
        overlap = share(shared, np.where(truth["crowd"][g], own, own + truth["box_area"][g] - shared))
        near = overlap >= least
        pieces.append((d[near], g[near], overlap[near]))
    d, g, overlap = map(np.concatenate, zip(*pieces, strict=True))
    if second_choice:
        order = np.lexsort((g, overlap, d))  # the best comes last, and so does the later of two equals
    else:
        order = np.lexsort((g, -overlap, d))
        order = order[run_starts(d[order])]  # only the best, and the earlier of two equals
    return Pairs(d[order], g[order], overlap[order])


def match(
    pairs: Pairs, groups: Ints, thresholds: Floats, ignored: Flags, absorbs: Flags
) -> tuple[Flags, Flags]:
    """Which [D, K] detections found a counted object, and which an ignored one.

    `groups` is each detection's group; detections are sorted by it and then best first. `thresholds` is
    [K] and `ignored` [G, K]. An object that `absorbs` can be matched any number of times.

    Only detections of one group compete, so turn n settles the n-th contender of every group together.
    """
    hit = np.zeros((len(groups), len(thresholds)), bool)
    excused = np.zeros_like(hit)
    taken = np.zeros_like(ignored)
    contenders, contender_of_pair = np.unique(pairs.detection, return_inverse=True)
    turns = places_in_runs(groups[contenders])[contender_of_pair]
    by_turn = np.argsort(turns, kind="stable")
    for start, stop in pairwise([*run_starts(turns[by_turn]), len(turns)]):
        now = by_turn[start:stop]
        d, g, count = pairs.detection[now], pairs.truth[now], len(now)
        available = (pairs.overlap[now, None] >= thresholds) & ~taken[g]
        # Any counted object outranks every ignored one; among each kind the pairs' order decides.
        rank = np.where(available, np.arange(count)[:, None] + count * ~ignored[g], -1)
        best = np.maximum.reduceat(rank, run_starts(d))
        row, setting = np.nonzero(best >= 0)
        counted, pair = np.divmod(best[row, setting], count)
        hit[d[pair], setting] = counted == 1
        excused[d[pair], setting] = counted == 0
        taken[g[pair], setting] = ~absorbs[g[pair]]
    return hit, excused
