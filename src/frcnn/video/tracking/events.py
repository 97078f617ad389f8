"""What happens at the lines and zones of one video, in the order of its frames."""

from dataclasses import dataclass
from typing import NamedTuple

from frcnn.video.tracking.counting import Zone, is_clear_of_edges
from frcnn.video.tracking.tracker import TrackedDetections

# An object that has not been seen in a zone for this many frames, and in this many looks, has left it.
_PATIENCE = 40
_MIN_MISSES = 3


class Event(NamedTuple):
    frame: int
    time: float | None
    id: int
    name: str
    place: str
    event: str


@dataclass
class _Visit:
    name: str
    exit: Event | None = None
    """At the first frame in which it was not inside, unless it has been since."""
    misses: int = 0


class EventLog:
    """An object that is hidden for a moment, or jitters on a zone's edge, makes one visit.

    An exit is therefore known only some frames later, and the events after it wait for it.
    """

    def __init__(self) -> None:
        self._visits: dict[tuple[str, int], _Visit] = {}  # by place and id
        self._waiting: list[Event] = []

    def update(self, found: TrackedDetections, frame: int) -> list[Event]:
        """The events that are now certain."""
        for number, line in enumerate(found.lines, 1):
            self._waiting += [
                Event(frame, found.time, crossing.id, crossing.name, f"line {number}", crossing.way)
                for crossing in line.crossings
            ]
        for number, zone in enumerate(found.zones, 1):
            self._follow_visits(f"zone {number}", zone, found, frame)
        first_in_doubt = min((event.frame for event in self._exits_in_doubt()), default=frame + 1)
        certain = [event for event in self._waiting if event.frame < first_in_doubt]
        self._waiting = [event for event in self._waiting if event.frame >= first_in_doubt]
        return sorted(certain)

    def finish(self) -> list[Event]:
        """The rest. Whatever is inside a zone in the last frame has no exit."""
        return sorted(self._waiting + self._exits_in_doubt())

    def _exits_in_doubt(self) -> list[Event]:
        return [visit.exit for visit in self._visits.values() if visit.exit]

    def _follow_visits(self, place: str, zone: Zone, found: TrackedDetections, frame: int) -> None:
        for track, name in zone.occupants.items():
            if (place, track) not in self._visits:
                self._waiting.append(Event(frame, found.time, track, name, place, "enter"))
            first_name = self._visits.get((place, track), _Visit(name)).name
            self._visits[place, track] = _Visit(first_name)
        box_of = dict(zip(found.ids or (), found.boxes, strict=True))
        for (visited, track), visit in list(self._visits.items()):
            if visited != place or track in zone.occupants:
                continue
            visit.exit = visit.exit or Event(frame, found.time, track, visit.name, place, "exit")
            visit.misses += 1
            is_overdue = frame - visit.exit.frame >= _PATIENCE and visit.misses > _MIN_MISSES
            if is_overdue or (track in box_of and is_clear_of_edges(zone.points, box_of[track])):
                self._waiting.append(visit.exit)
                del self._visits[place, track]
