"""Giving each object an id that lasts from frame to frame, after ByteTrack."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.data.detections import UNCONFIRMED, Detections
from frcnn.data.images import ImageSource, read_image
from frcnn.data.pixels import is_tensor
from frcnn.structures.boxes import Flags, Floats, Ints, Size, area, clip, iou, nms, rescale, sides
from frcnn.structures.instances import ArrayInstances, Instances, concatenate, per_instance
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import log
from frcnn.utils.errors import SettingError
from frcnn.video.tracking import appearance, counting, motion
from frcnn.video.tracking.association import UNMATCHED, Association
from frcnn.video.tracking.counting import Line, LineCounter, Zone
from frcnn.video.tracking.motion import Tracks

_FIELDS = [
    ("serial", np.int64),  # which every track has, whereas only those that are confirmed use up an id
    ("id", np.int64),
    ("label", np.int64),
    ("votes", float),  # by how much its class leads all the others together
    ("evidence", float),
    ("hits", np.int64),
    ("misses", np.int64),  # updates since it was seen
    ("lost_frames", np.int64),
]
_DETECTIONS_FIELDS = [declared.name for declared in fields(Detections)]
_CONFIRMING_EVIDENCE = 1.4
_CONFIRMING_HITS = 4
_MIN_MISSES = 3  # which a track outlasts, however many frames lie between two updates
_COASTING_HITS = 4  # with fewer, a track's speed is mostly jitter, and would carry a lost one anywhere
_THRESHOLD = 0.25
_DUPLICATE_IOU = 0.8
_MAX_LABEL = 100_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrackedDetections(Detections):
    """One frame's detections with the counts so far, which picking some of them leaves as they are."""

    seen: dict[str, int]
    """How many distinct objects of each class have been tracked so far, commonest first."""
    lines: tuple[Line, ...] = ()
    zones: tuple[Zone, ...] = ()
    _is_counted: Flags = field(metadata=per_instance())

    def of(self, *names: str | Iterable[str]) -> Self:
        if self.width:
            return super().of(*names)
        # Of another detector's classes only this frame's are known, so an absent one is no mistake.
        wanted = {str(name) for given in names for name in ([given] if np.isscalar(given) else given)}
        return self[np.array([name in wanted for name in self.names], bool)]

    def to_dict(self) -> dict[str, Any]:
        if not (self.lines or self.zones):
            return super().to_dict()
        lines = [line.counts for line in self.lines]
        zones = [zone.counts for zone in self.zones]
        return super().to_dict() | {"counts": {"lines": lines, "zones": zones}}

    def _zone_cells(self) -> list[str | None]:
        return counting.zone_cells(self.zones, self.boxes, self._is_counted)


class Tracker:
    """Follows and counts the objects of one video. Give `update` each frame's detections, in order.

    A box that scores under `threshold` can continue a track, but never starts one. By default that is
    0.25, or the model's own threshold if lower. A track outlasts up to `patience` frames without a box. Each
    of `lines` is two points and each of `zones` is a polygon, in pixels, as (x, y) pairs or as a flat list.
    """

    @explains_arguments
    def __init__(
        self,
        *,
        lines: Iterable[ArrayLike] | None = None,
        zones: Iterable[ArrayLike] | None = None,
        threshold: float | None = None,
        patience: int = 40,
    ) -> None:
        if threshold is not None and not (isinstance(threshold, float | Real) and 0 <= threshold <= 1):
            raise SettingError(f"the tracker's threshold must be between 0 and 1, not {threshold!r}")
        if not (isinstance(patience, int | Integral) and patience >= 0):
            raise SettingError(f"the tracker's patience must be a whole number of frames, not {patience!r}")
        self._threshold = threshold
        self._patience = patience
        self._counter = LineCounter([counting.line_points(line) for line in (() if lines is None else lines)])
        self._zones = [counting.zone_points(zone) for zone in (() if zones is None else zones)]
        row = np.dtype([*_FIELDS, *motion.MOTION, *appearance.APPEARANCE, *self._counter.fields], align=True)
        self._tracks: Tracks = np.zeros(0, row)
        self._labels: dict[str, int] = {}  # our own, since another detector's may differ from frame to frame
        self._ended: Counter[int] = Counter()
        self._is_first_frame = True
        self._last_serial = 0
        self._last_id = 0
        self._frame: int | None = None
        self._sizes: list[Size] = []
        self._rows: Ints = np.zeros(0, int)
        """The track of each detection in the last update."""

    @explains_arguments
    def update(
        self,
        found: Any,
        scores: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        image: "ImageSource | None" = None,
    ) -> TrackedDetections:
        """The same detections in the same order, with their `ids` and the counts so far.

        `found` is a `Detections`, supervision's or torchvision's result, or [N, 4] boxes as x1, y1, x2, y2,
        which may have `scores`, and `labels` that are numbers or names. Given the frame as `image`, in
        RGB or BGR, the tracker also tells objects apart by their colours, and so mixes up fewer ids.
        """
        given = _as_detections(found, scores, labels)
        candidates = self._candidates(given)
        colours = None if image is None else _colours(image, given, candidates.boxes)
        self._check_lines_and_zones(Size(given.width, given.height))
        self._predict(given)
        threshold = min(_THRESHOLD, given.model_threshold) if self._threshold is None else self._threshold
        is_strong = (np.arange(len(candidates)) < len(given)) & (candidates.scores >= threshold)
        self._rows = self._match(candidates, is_strong, colours)[: len(given)]
        self._is_first_frame = False

        tracks = self._tracks
        names = list(self._labels)
        ids = track_field(self, "id")
        is_present = (ids > 0) & is_strong[: len(given)]
        centres = motion.centres(candidates.boxes[: len(given)][is_present])
        present = tracks["label"][self._rows[is_present]]
        seen = self._ended + Counter(tracks["label"][tracks["id"] > 0].tolist())
        columns = {name: getattr(given, name) for name in _DETECTIONS_FIELDS}
        columns["track_ids"] = np.where(ids > 0, ids, UNCONFIRMED)
        return TrackedDetections(
            **columns,
            _is_counted=is_present,
            seen={names[label]: count for label, count in seen.most_common()},
            lines=self._counter.lines(),
            zones=tuple(
                counting.count_inside(zone, centres, ids[is_present], present, names) for zone in self._zones
            ),
        )

    def __repr__(self) -> str:
        return f"<Tracker that has seen {self._last_id} object(s)>"

    def _check_lines_and_zones(self, size: Size) -> None:
        """Warn of a line or a zone that cannot count, and of the first change of the frames' size."""
        if not min(size) or size in self._sizes or len(self._sizes) > 1:
            return
        self._sizes.append(size)
        places = [*(line.points for line in self._counter.lines()), *self._zones]
        if places and len(self._sizes) > 1:
            log.warning(
                "the frames went from %dx%d to %dx%d; lines and zones, which are in pixels, may be misplaced",
                *self._sizes[0],
                *size,
            )
        for points in places:
            counting.warn_if_misplaced(points, size)

    def _predict(self, found: Detections) -> None:
        """Move the tracks on to this frame, and end those that can no longer be expected back."""
        step = 1 if found.frame is None or self._frame is None else found.frame - self._frame
        tracks = self._tracks
        self._frame = found.frame
        tracks["velocity"][(tracks["hits"] < _COASTING_HITS) & (tracks["misses"] >= _MIN_MISSES)] = 0
        motion.predict(tracks, max(step, 1))
        tracks["lost_frames"] += max(step, 1)
        is_over = (tracks["lost_frames"] > self._patience + 1) & (tracks["misses"] >= _MIN_MISSES)
        is_over |= (tracks["id"] == 0) & (tracks["misses"] > 0)
        is_over |= step < 0  # another video
        if found.width:  # or it would claim the next object that enters where it left
            visible = clip(motion.boxes_of(tracks), Size(found.width, found.height))
            is_over |= (tracks["misses"] > 0) & (area(visible) == 0)
        if is_over.any():
            self._ended.update(tracks["label"][is_over & (tracks["id"] > 0)].tolist())
            self._tracks = tracks.compress(~is_over)

    def _candidates(self, found: Detections) -> ArrayInstances:
        """The detections and then the boxes that fell short of the detector's threshold, under our labels."""
        joined = concatenate([found, found.weak]) if found.weak else found
        theirs = joined.labels.tolist()
        ours = {
            label: self._labels.setdefault(found.classes[label], len(self._labels)) for label in set(theirs)
        }
        labels = np.array([ours[label] for label in theirs], int)
        return Instances(joined.boxes.astype(float).reshape(-1, 4), joined.scores, labels)

    def _match(self, found: ArrayInstances, is_strong: Flags, colours: Floats | None) -> Ints:
        """Continue and start tracks, and give each box's row among them."""
        is_strong = is_strong & (sides(found.boxes) > 0).all(axis=1)
        likeness = np.zeros(()) if colours is None else appearance.likeness(self._tracks, colours)
        association = Association(self._tracks, found.boxes, found.labels, is_strong, likeness)
        rows = association.track_of
        self._tracks["misses"] += 1
        if (is_matched := rows != UNMATCHED).any():
            matched = self._tracks.take(rows[is_matched])  # which copies whole rows, and so beats indexing
            self._continue(matched, found[is_matched], association.overlaps[is_matched])
            self._tracks.put(rows[is_matched], matched)
        new = _without_duplicates(found, np.flatnonzero(is_strong & ~is_matched), is_matched & is_strong)
        if len(new):
            rows[new] = len(self._tracks) + np.arange(len(new))
            self._tracks = np.concatenate([self._tracks, self._start(found[new])], dtype=self._tracks.dtype)
        if colours is not None:
            has_track = rows != UNMATCHED
            seen = self._tracks.take(rows[has_track])
            appearance.learn(seen, colours[has_track])
            self._tracks.put(rows[has_track], seen)
        return rows

    def _continue(self, tracks: Tracks, found: ArrayInstances, was_expected: Flags) -> None:
        motion.correct(tracks, found.boxes)
        tracks["misses"] = tracks["lost_frames"] = 0
        # A running majority vote, which needs no tally for each class.
        tracks["votes"] += np.where(tracks["label"] == found.labels, found.scores, -found.scores)
        tracks["label"] = np.where(tracks["votes"] < 0, found.labels, tracks["label"])
        tracks["votes"] = abs(tracks["votes"])
        # Two stray boxes may lie near each other by chance, but a third will hardly lie in line with them.
        tracks["hits"] += 1
        tracks["evidence"] += _evidence(found.scores)
        is_sure = (tracks["evidence"] >= _CONFIRMING_EVIDENCE) | (tracks["hits"] >= _CONFIRMING_HITS)
        self._confirm(tracks, is_sure & was_expected)
        self._counter.update(tracks, found.boxes, list(self._labels))

    def _start(self, found: ArrayInstances) -> Tracks:
        tracks = np.zeros(len(found), self._tracks.dtype)
        tracks["serial"] = self._last_serial + 1 + np.arange(len(found))
        self._last_serial += len(found)
        tracks["label"] = found.labels
        tracks["hits"] = 1
        tracks["votes"] = found.scores
        tracks["evidence"] = _evidence(found.scores)
        motion.start(tracks, found.boxes)
        self._counter.start(tracks, found.boxes)
        self._confirm(tracks, np.full(len(found), self._is_first_frame))  # as ByteTrack does
        return tracks

    def _confirm(self, tracks: Tracks, is_sure: Flags) -> None:
        for row in np.flatnonzero(is_sure & (tracks["id"] == 0)):
            tracks["id"][row] = self._last_id = self._last_id + 1


def track_field(tracker: Tracker, name: str) -> NDArray[Any]:
    """A field of the track of each detection in the last update, or 0. As a function it is not public."""
    column = tracker._tracks[name]
    rows = tracker._rows
    values = np.zeros((len(rows), *column.shape[1:]), column.dtype)
    values[rows != UNMATCHED] = column[rows[rows != UNMATCHED]]
    return values


def _colours(image: ImageSource, found: Detections, boxes: Floats) -> Floats:
    """The histograms of boxes in the pixels of `found`, whose image may have been resized since."""
    picture = read_image(image, pixel_range=found.pixel_range)
    if found.width:
        boxes = rescale(boxes, Size(found.width, found.height), Size(*picture.size))
    return appearance.histograms(picture, boxes)


def _evidence(scores: Floats) -> Floats:
    """Two boxes that score 0.9 confirm a track, and so do three that score 0.8."""
    return scores**3


def _without_duplicates(found: ArrayInstances, new: Ints, is_tracked: Flags) -> Ints:
    """NMS works by class, so one object can have a box as a car and another as a truck."""
    if not len(new):
        return new
    new = new[~(iou(found.boxes[new], found.boxes[is_tracked]) > _DUPLICATE_IOU).any(axis=1)]
    return new[nms(found.boxes[new], found.scores[new], _DUPLICATE_IOU)]


def _as_detections(given: Any, scores: Any, labels: Any) -> Detections:
    """Any detector's boxes. Unless `given` is ours, the image's size is unknown, and is given as 0 by 0."""
    if isinstance(given, Detections):
        return given
    if isinstance(given, Mapping) and "boxes" in given:  # torchvision's
        return _as_detections(given["boxes"], given.get("scores"), given.get("labels"))
    if hasattr(given, "xyxy") and hasattr(given, "confidence"):  # supervision's
        return _as_detections(given.xyxy, given.confidence, given.data.get("class_name", given.class_id))
    try:
        boxes = _array(given).astype(float)
        scores = np.ones(len(boxes)) if scores is None else _array(scores).astype(float)
        labels = np.full(len(boxes), "object") if labels is None else _array(labels)
    except (TypeError, ValueError) as error:
        raise SettingError(
            "the tracker takes one frame's Detections, or its boxes, scores and labels as arrays or lists, "
            f"and this {type(given).__name__} is neither"
        ) from error
    if not len(boxes):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not scores.shape == labels.shape == (len(boxes),):
        raise SettingError(
            "the tracker takes boxes of shape [N, 4], each with a score and a label, but the shapes are "
            f"{list(boxes.shape)}, {list(scores.shape)} and {list(labels.shape)}"
        )
    if not (np.isfinite(boxes) & np.tile(boxes[:, 2:] >= boxes[:, :2], 2)).all():
        raise SettingError("the tracker takes finite x1, y1, x2, y2, with x1 <= x2 and y1 <= y2")
    if not ((scores >= 0) & (scores <= 1)).all():
        raise SettingError("the tracker takes boxes, then scores from 0 to 1, and then labels")
    return Detections(boxes, scores, *_numbered(labels), 0, 0)


def _array(values: Any) -> NDArray[Any]:
    return np.array(values.tolist()) if is_tensor(values) else np.asarray(values)


def _numbered(labels: NDArray[Any]) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Labels and classes. Class numbers stay what they are, and are their own names."""
    if labels.dtype.kind in "iuf" and ((labels >= 0) & (labels < _MAX_LABEL) & (labels % 1 == 0)).all():
        return labels.astype(int), tuple(map(str, range(int(labels.max(initial=0)) + 1)))
    classes, numbers = np.unique(labels.astype(str), return_inverse=True)
    return numbers, tuple(classes.tolist())
