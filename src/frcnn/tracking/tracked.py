"""One frame's detections, with what the tracker knew at that frame."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from frcnn.data.detections import Detections
from frcnn.tracking.counting import Line, Zone


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrackedDetections(Detections):
    """Picking some of the detections leaves the counts as they are."""

    seen: dict[str, int]
    """How many distinct objects of each class have been tracked so far, commonest first."""
    lines: tuple[Line, ...] = ()
    zones: tuple[Zone, ...] = ()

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
