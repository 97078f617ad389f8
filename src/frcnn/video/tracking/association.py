"""Which box continues which track."""

from collections.abc import Callable

import numpy as np

from frcnn.structures.boxes import Flags, Floats, Ints, iou, sides
from frcnn.video.tracking.motion import Tracks, boxes_of, centres, deviations

UNMATCHED = -1

_MIN_IOU = 0.2
_MIN_WEAK_IOU = 0.5
_OTHER_CLASS_PENALTY = 0.3  # of IoU, so that a car may turn into a truck, but not into its neighbour
_LOST_PENALTY = 0.15  # so that a track that was seen just now wins a close call
_MAX_DEVIATIONS = 3.0
_STRAYING = 0.4  # of its size and of the way that it has come
_LEAP = 0.9  # of its size, as when it sets off between two frames that lie far apart
_MAX_SIDE_RATIO = 1.6
_LIKENESS_WEIGHT = 1.2  # against IoU
_SURE_IOU = 0.5
_LEAST_GAIN = 1e-6


class Association:
    """ByteTrack's two rounds by overlap, strong boxes before weak ones, and then a round by distance.

    The last finds an object that is too fast to overlap itself, or that has strayed while it was hidden.
    In every round, the [tracks, boxes] `likeness` of their colours counts for or against a pair in reach.
    """

    def __init__(
        self, tracks: Tracks, boxes: Floats, labels: Ints, is_strong: Flags, likeness: Floats
    ) -> None:
        self.track_of = np.full(len(boxes), UNMATCHED)
        """The index of each box's track."""
        self._is_free = np.ones(len(tracks), bool)
        is_same_class = tracks["label"][:, None] == labels
        is_lost = tracks["misses"] > 0
        is_confirmed = tracks["id"] > 0
        overlap = iou(boxes_of(tracks), boxes) - np.where(is_same_class, 0, _OTHER_CLASS_PENALTY)
        bonus = _LIKENESS_WEIGHT * likeness

        def by_overlap(min_iou: float) -> Floats:
            gains = (overlap - _LOST_PENALTY * is_lost[:, None] - min_iou + bonus) * (overlap > 0)
            # An object that stays in sight keeps its id, even if the light changes all its colours.
            is_sure = (overlap > _SURE_IOU) & ~is_lost[:, None]
            return np.maximum(gains, _LEAST_GAIN * overlap * is_sure)

        def by_distance() -> Floats:
            nearness = _nearness(tracks, boxes) * is_same_class
            return (nearness + bonus) * (nearness > 0)

        self._match(is_confirmed, is_strong, lambda: by_overlap(_MIN_IOU))
        self._match(~is_confirmed, is_strong, lambda: by_overlap(_MIN_IOU))
        self._match(is_confirmed & ~is_lost, ~is_strong, lambda: by_overlap(_MIN_WEAK_IOU))
        self.overlaps = self.track_of != UNMATCHED
        """Whether each box lay where its track was expected."""
        self._match(np.ones(len(tracks), bool), is_strong, by_distance)

    def _match(self, may_take: Flags, may_be_taken: Flags, gains_of_all: Callable[[], Floats]) -> None:
        """Pair those that are still free, so that the positive [tracks, boxes] gains add up to the most."""
        (tracks,) = (may_take & self._is_free).nonzero()
        (boxes,) = (may_be_taken & (self.track_of == UNMATCHED)).nonzero()
        if len(tracks) and len(boxes):
            from scipy.optimize import linear_sum_assignment  # which takes a while to import

            gains = np.maximum(gains_of_all()[tracks][:, boxes], 0)
            rows, columns = linear_sum_assignment(gains, maximize=True)
            is_pair = gains[rows, columns] > 0
            self.track_of[boxes[columns[is_pair]]] = tracks[rows[is_pair]]
            self._is_free[tracks[rows[is_pair]]] = False


def _nearness(tracks: Tracks, boxes: Floats) -> Floats:
    """Positive where a box lies within a track's reach and is about its size."""
    widths, heights = (sides(boxes)[:, axis] / tracks["sides"][:, axis, None] for axis in (0, 1))
    ratios = np.maximum(widths, heights)  # since one side may be cut short by whatever hides the object
    is_alike = (ratios < _MAX_SIDE_RATIO) & (ratios > 1 / _MAX_SIDE_RATIO)
    travel = tracks["velocity"] * tracks["lost_frames"][:, None]
    # One that was seen just now may have turned any way. One that was hidden is sought where it was heading.
    is_lost = tracks["misses"] > 0
    origins = np.where(is_lost[:, None], tracks["centre"], tracks["centre"] - travel)
    reach = np.where(is_lost, _STRAYING, _LEAP) * np.sqrt(tracks["sides"].prod(axis=1))
    reach += np.hypot(*travel.T) * np.where(is_lost, _STRAYING, 1 + _STRAYING)
    # One of unknown speed is sought widely, but only at once, since soon that would mean anywhere.
    reach = np.where((tracks["hits"] > 1) | is_lost, reach, _MAX_DEVIATIONS * deviations(tracks))
    across, down = centres(boxes).T[:, None] - origins.T[..., None]
    return (1 - np.sqrt(across**2 + down**2) / reach[:, None]) * is_alike
