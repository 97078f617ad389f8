"""One image of a dataset, as a script sees it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from frcnn.data.detections import Detections
from frcnn.structures.boxes import Flags


@dataclass(frozen=True, eq=False, repr=False)
class LabelledImage(Detections):
    """An image's labels, in its upright pixels. They can do all that detections can, and each scores 1."""

    splits: tuple[str, ...] = field(kw_only=True)
    ignored: Flags = field(kw_only=True)
    """[N], true for crowds and difficult objects, which are neither learned from nor counted."""

    @property
    def path(self) -> Path:
        assert self.image is not None
        return self.image

    def _extra_columns(self) -> dict[str, Any]:
        return super()._extra_columns() | {"ignored": self.ignored}
