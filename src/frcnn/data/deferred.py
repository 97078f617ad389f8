"""Outlines that are read only when they are wanted, so that they cost nothing where boxes are enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from frcnn.structures.boxes import Ints
from frcnn.structures.shapes import Shape
from frcnn.utils.errors import DatasetError

LazyShape = Shape | Callable[[], Shape | None] | None
"""An object's outline, or a function that decodes it and whose `ValueError` says why it cannot."""


@dataclass(frozen=True, eq=False)
class DeferredShapes(Sequence[Shape | None]):
    """The outlines in one file. Asking for a damaged one raises a `DatasetError`."""

    source: Path
    length: int
    read: Callable[[], Sequence[LazyShape]]
    notices: Sequence[str] = ()
    """What reading them has left out of the file."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(drawn := self._drawn, DatasetError):
            raise DatasetError(*drawn.args)
        outline = drawn[index]
        try:
            return outline() if callable(outline) else outline
        except ValueError as error:
            raise DatasetError(f"{self.source} has an outline that cannot be read: {error}") from error

    @cached_property
    def _drawn(self) -> Sequence[LazyShape] | DatasetError:
        """A fault is kept too, so that a file is not read again for each of its objects."""
        try:
            drawn = self.read()
        except DatasetError as error:
            return error
        if len(drawn) != self.length:
            return DatasetError(f"{self.source} has changed since it was read")
        return drawn


@dataclass(frozen=True, eq=False)
class PickedShapes(Sequence[Shape | None]):
    """Some of a store's shapes. A negative index stands for none."""

    store: Sequence[Shape | None]
    indices: Ints

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return PickedShapes(self.store, self.indices[place])
        return None if (index := int(self.indices[place])) < 0 else self.store[index]
