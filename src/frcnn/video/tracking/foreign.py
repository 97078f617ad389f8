"""Any detector's boxes as `Detections`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from frcnn.data.detections import Detections
from frcnn.data.pixels import is_tensor
from frcnn.utils.errors import SettingError

_MAX_LABEL = 100_000


def as_detections(given: Any, scores: Any = None, labels: Any = None) -> Detections:
    """The image's size is unknown unless `given` is ours, and is then 0 by 0."""
    if isinstance(given, Detections):
        return given
    if isinstance(given, Mapping) and "boxes" in given:  # torchvision's
        given, scores, labels = given["boxes"], given.get("scores"), given.get("labels")
    elif hasattr(given, "xyxy") and hasattr(given, "confidence"):  # supervision's
        given, scores, labels = given.xyxy, given.confidence, given.data.get("class_name", given.class_id)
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
