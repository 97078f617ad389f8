"""The one container of objects, which serves for ground truth, proposals and detections alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", bound="NDArray[Any] | Tensor")
OtherArray = TypeVar("OtherArray", bound="NDArray[Any] | Tensor")


@dataclass(frozen=True, eq=False)
class Instances(Generic[Array]):
    """The objects of one image. The columns are tensors inside the network, and NumPy arrays elsewhere."""

    boxes: Array
    """[N, 4] x1, y1, x2, y2."""
    scores: Array
    """[N], from 0 to 1. Ground truth scores 1."""
    labels: Array
    """[N] class indices, from 0. Proposals all have the label 0."""
    shapes: Sequence[Shape | None] | None = field(default=None, kw_only=True, repr=False)
    """Each object's shape, if any has one. Shapes differ in size, so they are never packed into an array."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> Self:
        """The instances that a mask, an index array or a slice picks."""
        columns: dict[str, Any] = {name: column[which] for name, column in self._columns().items()}
        if self.shapes is not None:
            picked = np.arange(len(self))[which if isinstance(which, slice | list) else which.tolist()]
            columns["shapes"] = tuple(self.shapes[index] for index in picked)
        return replace(self, **columns)

    def converted(self, convert: Callable[[Array], OtherArray]) -> "Instances[OtherArray]":
        """The same instances with each column converted, as from an array to a tensor."""
        columns = {name: convert(column) for name, column in self._columns().items()}
        return Instances(**columns, shapes=self.shapes)

    def _columns(self) -> dict[str, Array]:
        return {"boxes": self.boxes, "scores": self.scores, "labels": self.labels}


ArrayInstances = Instances[NDArray[Any]]


def transformed(instances: ArrayInstances, transform: Transform) -> ArrayInstances:
    """Carry the boxes and the shapes to a transform's output. Nothing is clipped."""
    shapes = instances.shapes and tuple(
        None if shape is None else shape.transformed(transform) for shape in instances.shapes
    )
    return replace(instances, boxes=transform.boxes(instances.boxes), shapes=shapes)


def concatenate(parts: Sequence[ArrayInstances]) -> ArrayInstances:
    names = parts[0]._columns()
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in names
    }
    if all(part.shapes is None for part in parts):
        return Instances(**columns)
    shapes = tuple(shape for part in parts for shape in part.shapes or (None,) * len(part))
    return Instances(**columns, shapes=shapes)
