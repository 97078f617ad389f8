"""From a model's detections to the boxes that a photo opens with, and to those that a click adds."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from frcnn.data.class_names import matching_labels
from frcnn.data.detections import Detections
from frcnn.labelling.assisted.labels import UNNAMED, Label, Point, boxes_of
from frcnn.labelling.assisted.project import Photo
from frcnn.labelling.assisted.tallies import MATCHING_IOU, RIGHT, savings
from frcnn.structures.boxes import MERGING_IOU, Floats, Ints, Size, iou, nms, sides

MIN_SCORE = 0.01
"""A click may mean a box that scores as little as this."""
TRIALS = 10
_MAX_CANDIDATES = 500
_SAME_BOX_IOU = 0.7
_PRIOR_OBJECTS = 10
_OTHER_CLASS_WEIGHT = 0.1
_CLICK_SPREAD = 0.2  # of a box's sides; people click near an object's middle


def as_labels(found: Detections) -> list[Label]:
    """Best first, with one class for each box."""
    kept = found[nms(found.boxes, found.scores, _SAME_BOX_IOU, _MAX_CANDIDATES)]
    boxes = kept.boxes.astype(float).round(1)
    return [
        Label(one.name, tuple(box.tolist()), score=round(one.score, 4))
        for one, box in zip(kept, boxes, strict=True)
        if sides(box).min() > 0
    ]


def in_classes(found: Sequence[Label], known: Sequence[str], classes: Sequence[str]) -> list[Label]:
    """The detections of a model of the `known` classes, under the user's names.

    What it takes for something else may still be one of them, and a click may mean it. That is unlikely if
    the model knows every class.
    """
    names = {known[theirs]: classes[ours] for theirs, ours in matching_labels(known, classes).items()}
    knows_all = classes and set(classes) <= set(names.values())
    guess = classes[0] if len(classes) == 1 and not knows_all else UNNAMED
    weight = _OTHER_CLASS_WEIGHT if knows_all else 1
    return [
        structs.replace(label, name=names[label.name])
        if label.name in names
        else structs.replace(label, name=guess, score=weight * (label.score or 0))
        for label in found
    ]


def distinct(found: Sequence[Label], threshold: float) -> list[Label]:
    """Those that reach the threshold, with one box for each object."""
    kept = [label for label in found if (label.score or 0) >= threshold]
    return [kept[index] for index in nms(boxes_of(kept), _scores(kept), MERGING_IOU)]


def proposal(found: Sequence[Label], point: Point, taken: Floats, size: Size) -> Label | None:
    """The likeliest box around a point, but for those that the [N, 4] boxes have `taken` already."""
    boxes = boxes_of(found)
    offsets = (np.array(point) - (boxes[:, :2] + boxes[:, 2:]) / 2) / sides(boxes)
    is_free = iou(boxes, taken).max(axis=1, initial=0) < MATCHING_IOU
    # The chance of the object, times that of a click just here if it was meant.
    density = np.exp(-np.square(offsets / _CLICK_SPREAD).sum(axis=1) / 2) / (sides(boxes) / size).prod(axis=1)
    odds = _scores(found) * density * is_free * (abs(offsets) <= 0.5).all(axis=1)
    return found[int(odds.argmax())] if odds.any() else None


@dataclass(frozen=True)
class _Trial:
    scores: Floats
    savings: Ints
    objects: int


@dataclass(eq=False)
class Suggester:
    """A model, and its record on the latest photos. It met each of them before it could learn from it."""

    name: str
    detect: Callable[[Photo], list[Label]]
    default_threshold: float
    default_merit: float
    trials: deque[_Trial] = field(default_factory=lambda: deque(maxlen=TRIALS))

    def try_on(self, photo: Photo) -> None:
        found = distinct(self.detect(photo), MIN_SCORE)
        labels = photo.labels()
        self.trials.append(_Trial(_scores(found), savings(found, labels), len(labels)))

    def threshold(self) -> float:
        """The one that would have saved the most work, drawn towards the default while objects are few."""
        best, _, objects = self._best()
        return float(np.average([best, self.default_threshold], weights=[objects, _PRIOR_OBJECTS]))

    def merit(self) -> float:
        """The fraction of the work of drawing that it would have saved."""
        _, saved, objects = self._best()
        return saved / (RIGHT * objects) if objects else self.default_merit

    def _best(self) -> tuple[float, int, int]:
        """The best threshold, what it would have saved, and the number of objects."""
        trials = list(self.trials)
        scores = np.concatenate([[1], *(trial.scores for trial in trials)])
        order = np.argsort(-scores, kind="stable")
        totals = np.concatenate([[0], *(trial.savings for trial in trials)])[order].cumsum()
        last = int(totals.argmax())
        # It lies between the last score that is kept and the next. With none kept, that is no evidence of 1.
        around = scores[order][max(last, 1) : last + 2]
        best = float(around.mean()) if len(around) else self.default_threshold
        return best, int(totals[last]), sum(trial.objects for trial in trials)


def _scores(found: Sequence[Label]) -> Floats:
    return np.array([label.score for label in found], float)
