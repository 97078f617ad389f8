"""One image's objects as a program holds them: a mapping of arrays or tensors, as in torchvision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from frcnn.data.dataset import LabelledImage
from frcnn.data.detections import Detections
from frcnn.data.objects import Objects, make_objects
from frcnn.data.pixels import is_tensor
from frcnn.structures.boxes import Floats, Ints, Size
from frcnn.structures.corners import clockwise
from frcnn.structures.instances import Shapes
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap
from frcnn.utils.errors import DatasetError

_MARKS = {
    "crowd": "crowd",
    "iscrowd": "crowd",
    "difficult": "difficult",
    "area": "area",
    "corners": "corners",
}


@dataclass(frozen=True)
class GivenObjects:
    where: str
    """What a message calls them."""
    boxes: Floats
    labels: list[int | str]
    scores: Floats
    marks: Mapping[str, Any]
    """Further fields of `Objects`."""
    shapes: Shapes | None = None
    size: Size | None = None
    """That of the image, if masks tell it."""

    @classmethod
    def of(cls, given: object, where: str, *, scored: bool = False, masks: bool = False) -> Self:
        """Check `Detections` or a mapping. Only with `masks` are those read, since they are large."""
        if isinstance(given, Detections):
            marks: dict[str, Any] = {"crowd": given.ignored} if isinstance(given, LabelledImage) else {}
            marks |= {} if given.corners is None else {"corners": given.corners}
            size = Size(given.width, given.height)
            shapes = given.shapes if masks else None
            return cls(where, given.boxes, list(given.names), given.scores, marks, shapes, size)
        if not isinstance(given, Mapping):
            raise DatasetError(f"{where} must be a mapping with boxes and labels, not {type(given).__name__}")
        needed = ("labels", "boxes", "scores") if scored else ("labels", "boxes")
        if missing := set(needed) - given.keys():
            raise DatasetError(f"{where} has no {min(missing)!r}")
        arrays = {key: _array(given[key], f"{where}[{key!r}]") for key in (*needed, *_MARKS) if key in given}
        count = arrays["labels"].size
        for key, values in arrays.items():
            shape = (count, *{"boxes": (4,), "corners": (4, 2)}.get(key, ()))
            if values.shape != shape and (count or values.size):
                raise DatasetError(f"{where}[{key!r}] has the shape {list(values.shape)}, not {list(shape)}")
            if key != "labels" and (values.dtype.kind not in "biuf" or not np.isfinite(values).all()):
                raise DatasetError(f"{where}[{key!r}] holds something that is not a finite number")
            arrays[key] = values.reshape(shape)
        if "corners" in arrays:
            arrays["corners"] = clockwise(arrays["corners"].astype(float))
        return cls(
            where,
            _as_corners(arrays["boxes"].astype(float), given["boxes"]),
            [int(x) if isinstance(x, float) and x.is_integer() else x for x in arrays["labels"].tolist()],
            arrays.get("scores", np.ones(count)),
            {field: arrays[key] for key, field in _MARKS.items() if key in arrays},
            *(_shapes(given["masks"], count, f"{where}['masks']") if masks and "masks" in given else ()),
        )

    def indices(self, classes: Sequence[str]) -> Ints:
        """The labels, which may be names or numbers, as indices into the distinct names of `classes`."""
        index_of: dict[int | str, int] = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        index_of |= {number: index_of[name] for number, name in enumerate(classes)}
        if unknown := [label for label in self.labels if label not in index_of]:
            hint = "; labels count from 0, and none is the background" if unknown[0] == len(classes) else ""
            raise DatasetError(
                f"{self.where}: the label {unknown[0]!r} is not one of the {len(classes)} classes{hint}"
            )
        return np.array([index_of[label] for label in self.labels], np.int64)

    def records(self, classes: Sequence[str]) -> Objects:
        return make_objects(
            self.boxes, self.indices(classes), **self.marks, area_is_stated="area" in self.marks
        )


def _array(value: Any, where: str) -> NDArray[Any]:
    """A tensor may be of any type, on any device, and need a gradient."""
    if is_tensor(value):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    if isinstance(value, list | tuple) and any(map(is_tensor, value)):
        value = [_array(row, where) for row in value]
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DatasetError(f"{where} is no array: {error}") from error


def _as_corners(boxes: Floats, given: object) -> Floats:
    """torchvision's `BoundingBoxes` say which format they have."""
    layout = getattr(getattr(given, "format", None), "name", "XYXY")
    if layout == "XYXY":
        return boxes
    starts = boxes[:, :2] - (boxes[:, 2:] / 2 if layout == "CXCYWH" else 0)
    return np.hstack([starts, starts + boxes[:, 2:]])


def _shapes(given: Any, count: int, where: str) -> tuple[Shapes, Size | None]:
    masks = _array(given, where)
    if masks.ndim == 4 and masks.shape[1] == 1:  # as torchvision's models give them
        masks = masks[:, 0]
    if not (count or masks.size or masks.ndim == 3):
        return (), None
    if masks.ndim != 3 or len(masks) != count or masks.dtype.kind not in "biuf":
        raise DatasetError(f"{where} must be numbers of the shape [{count}, H, W], not {list(masks.shape)}")
    return [Bitmap.of(Patch(0, 0, mask > 0.5)) for mask in masks], Size(masks.shape[2], masks.shape[1])
