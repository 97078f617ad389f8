"""The greedy matching of detections to objects, for all images, classes and thresholds at once.

A *group* is one class in one image. Axes: D detections, G objects, P pairs of the two, and K settings,
each an IoU threshold with its own set of ignored objects.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from frcnn.data.objects import box_areas
from frcnn.structures.boxes import Flags, Floats, Ints, intersection, ratio

Overlap = Callable[[NDArray[np.void], NDArray[np.void]], Callable[[Ints, Ints], Floats]]
"""Takes the detections and the objects, and gives a function from pairs of their indices to the overlaps."""
NO_MATCH = -1
_PAIRS_AT_ONCE = 1 << 16


def box_iou(found: NDArray[np.void], truth: NDArray[np.void]) -> Callable[[Ints, Ints], Floats]:
    """The boxes' intersection over their union. With a crowd, it is over the detection's area alone."""
    found_boxes = np.ascontiguousarray(found["box"])
    truth_boxes = np.ascontiguousarray(truth["box"])
    found_areas = box_areas(found)
    truth_areas = box_areas(truth)

    def of_pairs(detections: Ints, objects: Ints) -> Floats:
        shared = intersection(found_boxes.take(detections, 0), truth_boxes.take(objects, 0))
        detected = found_areas[detections]
        return ratio(
            shared, np.where(truth["crowd"][objects], detected, detected + truth_areas[objects] - shared)
        )

    return of_pairs


@dataclass(frozen=True)
class Pairs:
    """Detections and objects that overlap, sorted by detection."""

    detection: Ints
    truth: Ints
    overlap: Floats

    def __getitem__(self, which: Ints | Flags) -> Self:
        return type(self)(self.detection[which], self.truth[which], self.overlap[which])

    def by_preference(self, *, last_of_equals: bool) -> Self:
        """With each detection's closest object last."""
        return self[np.lexsort((self.truth if last_of_equals else -self.truth, self.overlap, self.detection))]


def run_starts(keys: Ints) -> Ints:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))


def places_in_runs(keys: Ints) -> Ints:
    """Each element's place within its run of equal keys: 7 7 9 gives 0 1 0."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def stable_order(keys: Ints) -> Ints:
    """A stable argsort of keys from 0 up. NumPy sorts the narrow integer types in linear time."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def overlapping_pairs(
    found: NDArray[np.void],
    found_groups: Ints,
    truth: NDArray[np.void],
    truth_groups: Ints,
    min_overlap: Floats,
    overlap: Overlap,
) -> Pairs:
    """The pairs within a group that overlap by each object's `min_overlap` or more."""
    by_group = np.argsort(truth_groups, kind="stable")
    starts = run_starts(truth_groups[by_group])
    groups = truth_groups[by_group[starts]]
    paired = np.flatnonzero(np.isin(found_groups, groups))  # most detections have no object in their group
    group = np.searchsorted(groups, found_groups[paired])
    counts = np.diff(starts, append=len(truth))[group]
    overlaps_of = overlap(found.take(paired), truth)
    # Crowded images have far more pairs than boxes, and few that overlap, so pairs are sifted in pieces.
    cuts = [0, *run_starts(counts.cumsum() // _PAIRS_AT_ONCE)[1:], len(paired)]
    pieces = []
    for start, stop in pairwise(cuts):
        d = np.repeat(np.arange(start, stop), counts[start:stop])
        g = by_group[starts[group[d]] + places_in_runs(d)]
        overlaps = overlaps_of(d, g)
        near = overlaps >= min_overlap[g]
        pieces.append((paired[d[near]], g[near], overlaps[near]))
    return Pairs(*map(np.concatenate, zip(*pieces, strict=True)))


def match(
    pairs: Pairs, groups: Ints, iou_thresholds: Floats, ignored: Flags, absorbs: Flags
) -> tuple[Ints, Ints]:
    """The C detections that overlap anything, and the [A, T, C] object that each takes, or `NO_MATCH`.

    The pairs are in order of preference, and `groups` is each detection's group; within one, the best
    detection comes first. `iou_thresholds` is [G, T], and `ignored` is [G, A]. An object that
    `absorbs` can be taken any number of times.

    Only detections of one group compete, so turn n settles the n-th contender of every group together.
    """
    starts = run_starts(pairs.detection)
    contenders = pairs.detection[starts]
    counts = np.diff(starts, append=len(pairs.detection))
    by_group = np.argsort(groups[contenders], kind="stable")
    turns = np.empty_like(contenders)
    turns[by_group] = places_in_runs(groups[contenders[by_group]])
    # Within a turn, those with the most choices come first, so that each later choice needs only a prefix.
    order = np.lexsort((-counts, turns))
    free = np.ones((*ignored.shape, iou_thresholds.shape[1]), bool)
    winners = np.empty((len(contenders), *free.shape[1:]), np.int32)
    for start, stop in pairwise([*run_starts(turns[order]), len(order)]):
        now = order[start:stop]
        won = np.full((len(now), *free.shape[1:]), NO_MATCH, np.int32)
        counted = np.zeros(won.shape, bool)
        choices = [starts[now[counts[now] > choice]] + choice for choice in range(counts[now[0]])]
        for pair in choices:
            g = pairs.truth[pair]
            some = slice(len(pair))
            available = free[g] & (pairs.overlap[pair, None] >= iou_thresholds[g])[:, None]
            # A later choice is closer and so wins, but an ignored object never beats a counted one.
            np.copyto(won[some], g[:, None, None], where=available & ~(counted[some] & ignored[g, :, None]))
            counted[some] |= available & ~ignored[g, :, None]
        for pair in choices:
            g = pairs.truth[pair]
            free[g] &= (won[: len(pair)] != g[:, None, None]) | absorbs[g, None, None]
        winners[now] = won
    return contenders, np.ascontiguousarray(winners.transpose(1, 2, 0))
