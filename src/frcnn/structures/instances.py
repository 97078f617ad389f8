"""The one container of objects, which serves for ground truth, proposals and detections alike.

A field that is declared `per_instance` is indexed, converted, joined and moved without being named again.
It holds an array with a row for each instance, or a sequence of values that differ in size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from frcnn.structures.boxes import MERGING_IOU, Ints, nms
from frcnn.structures.corners import ROTATED_NMS_IOU, moved_corners, rotated_iou
from frcnn.structures.keypoints import Skeleton, moved_keypoints
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", bound="NDArray[Any] | Tensor")
OtherArray = TypeVar("OtherArray", bound="NDArray[Any] | Tensor")
Shapes = Sequence[Shape | None]
Move = Callable[[Transform, Any], Any]


def per_instance(move: Move = lambda _, column: column) -> dict[str, Move]:
    """The metadata of a field with a value for each instance. `move` carries it to a transform's output."""
    return {"move": move}


def _moved_shapes(transform: Transform, shapes: Shapes) -> Shapes:
    return tuple(None if shape is None else shape.transformed(transform) for shape in shapes)


@dataclass(frozen=True, eq=False)
class Instances(Generic[Array]):
    """The objects of one image. The arrays are tensors inside the network, and NumPy's elsewhere."""

    boxes: Array = field(metadata=per_instance(Transform.boxes))
    """[N, 4] x1, y1, x2, y2."""
    scores: Array = field(metadata=per_instance())
    """[N], from 0 to 1. Ground truth scores 1."""
    labels: Array = field(metadata=per_instance())
    """[N] class indices, from 0. Proposals all have the label 0."""
    shapes: Shapes | None = field(
        default=None, kw_only=True, repr=False, metadata=per_instance(_moved_shapes)
    )
    """Each object's outline or mask, if any has one."""
    corners: Array | None = field(
        default=None, kw_only=True, repr=False, metadata=per_instance(moved_corners)
    )
    """[N, 4, 2] corners of rotated boxes, clockwise on the screen. `boxes` are then their envelopes."""
    keypoints: Array | None = field(
        default=None, kw_only=True, repr=False, metadata=per_instance(moved_keypoints)
    )
    """[N, K, 3] x, y, and a detection's score or a label's visibility."""
    skeleton: Skeleton | None = field(default=None, kw_only=True, repr=False)
    """What the K points are."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> Self:
        """The instances that a mask, an index array or a slice picks."""
        return replace(self, **{name: _picked(column, which) for name, column in self.columns().items()})

    def columns(self) -> dict[str, Any]:
        """The per-instance fields that it has, by name."""
        return {name: column for name, column, _ in _per_instance_fields(self) if column is not None}

    def converted(self, convert: Callable[[Array], OtherArray]) -> "Instances[OtherArray]":
        """The same instances with each array converted, as from NumPy's to a tensor."""
        arrays: dict[str, Any] = {
            name: convert(column)
            for name, column in self.columns().items()
            if not isinstance(column, Sequence)
        }
        return cast(Instances[OtherArray], replace(self, **arrays))


ArrayInstances = Instances[NDArray[Any]]


def transformed(instances: ArrayInstances, transform: Transform) -> ArrayInstances:
    """Carry the instances to a transform's output. Nothing is clipped."""
    moved = {
        name: move(transform, column)
        for name, column, move in _per_instance_fields(instances)
        if column is not None
    }
    if transform.mirrored and "keypoints" in moved and instances.skeleton and instances.skeleton.flip:
        moved["keypoints"] = moved["keypoints"][:, list(instances.skeleton.flip)]
    return replace(instances, **moved)


def concatenate(parts: Sequence[ArrayInstances]) -> ArrayInstances:
    """Where some parts lack an optional field, a sequence is filled with None and an array is left out."""
    joined: dict[str, Any] = {}
    for name, _, _ in _per_instance_fields(parts[0]):
        columns: list[Any] = [getattr(part, name, None) for part in parts]
        if any(isinstance(column, Sequence) for column in columns):
            filled = (column or [None] * len(part) for column, part in zip(columns, parts, strict=True))
            joined[name] = tuple(value for column in filled for value in column)
        else:
            joined[name] = None if any(column is None for column in columns) else np.concatenate(columns)
    return replace(parts[0], **joined)


def without_duplicates(found: ArrayInstances, iou: float = MERGING_IOU, *, by_class: bool) -> Ints:
    """The indices, best first, that are left where several tiles or classes have found one object."""
    groups = found.labels if by_class else None
    if found.corners is None:
        return nms(found.boxes, found.scores, iou, groups=groups)
    return nms(
        found.corners,
        found.scores,
        min(iou, ROTATED_NMS_IOU),
        groups=groups,
        overlap=lambda a, b: rotated_iou(a[:, None], b),
    )


def _per_instance_fields(instances: Instances[Any]) -> Iterator[tuple[str, Any, Move]]:
    for declared in fields(instances):
        if move := declared.metadata.get("move"):
            yield declared.name, getattr(instances, declared.name), move


def _picked(column: Any, which: Any) -> Any:
    if not isinstance(column, Sequence):
        return column[which]
    rows = np.arange(len(column))[which if isinstance(which, slice | list) else which.tolist()]
    return tuple(column[row] for row in rows)
