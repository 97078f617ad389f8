"""What `frcnn detect` prints of each photo, frame and video."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from frcnn.data.detections import Detections, percent
from frcnn.inference.pipeline import FrameResult, Sink, SourceResults
from frcnn.utils.console import log, note, progress_bar
from frcnn.utils.errors import ImageError
from frcnn.video.streams import Source
from frcnn.video.tracking.counting import Zone, format_counts, format_crossings
from frcnn.video.tracking.tracker import TrackedDetections

_FEW_BOXES = 5  # which may lack an id only because their objects have just appeared


class Text(Sink):
    def write(self, result: FrameResult) -> None:
        found = result.found
        if found.time is not None:
            print(f"{result.source} at {found.time:.2f} s: {_contents(found, with_ids=True)}", flush=True)
            return
        page = "" if found.frame is None else f", page {found.frame + 1}"
        text = f"{found.image}{page}: {_contents(found, with_ids=False)}{_zone_counts(found)}"
        width = max(map(len, found.names), default=0)
        for one in found:
            x1, y1, x2, y2 = one.box
            track = "" if one.id is None else f"  #{one.id}"
            place = f"{x1:.0f},{y1:.0f} to {x2:.0f},{y2:.0f}"
            text += f"\n  {one.name:<{width}}  {percent(one.score):3}%  at {place}{track}"
        print(text, flush=True)


class JsonLines(Sink):
    def write(self, result: FrameResult) -> None:
        print(json.dumps(result.found.to_dict()), flush=True)


class ZoneNotes(Sink):
    """The counts of each still, for which a table on standard output has no place."""

    def write(self, result: FrameResult) -> None:
        if result.tracked is None:
            note(f"{result.source}:{_zone_counts(result.found)}")


class Progress(Sink):
    def __init__(self, photo_count: int) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task("Detecting", total=photo_count)

    def during_run(self) -> AbstractContextManager[object]:
        return self._bar

    def write(self, result: FrameResult) -> None:
        self._bar.advance(self._task)


class Totals(Sink):
    """What was tracked and counted in each video, said after its last frame or an interruption."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        self._last: TrackedDetections | None = None
        self._zone_peaks = defaultdict[int, Counter[str]](Counter)
        self._has_id = Counter[bool]()
        try:
            yield
        except BaseException as error:
            # A source that can be read no further has come to its end.
            self._report(opened.source, is_stopped=not isinstance(error, ImageError))
            raise
        self._report(opened.source, is_stopped=False)

    def write(self, result: FrameResult) -> None:
        if result.tracked is None:
            return
        if self._last is not None:  # every box of the first frame gets an id
            self._has_id.update(one.id is not None for one in result.tracked)
        self._last = result.tracked
        for number, zone in enumerate(result.tracked.zones, 1):
            self._zone_peaks[number] |= Counter(zone.counts)

    def _report(self, source: Source, is_stopped: bool) -> None:
        if (last := self._last) is None:
            return
        limit = len(last.classes)
        extent = " before the stop" if is_stopped else ""
        rows = [f"Distinct objects in {source}{extent}: {format_counts(last.seen, limit)}"]
        for number, line in enumerate(last.lines, 1):
            rows.append(f"line {number}, {format_crossings(line, limit)}")
        for number, zone in enumerate(last.zones, 1):
            most = format_counts(self._zone_peaks[number], limit)
            left = format_counts(zone.counts, limit)
            rows.append(f"zone {number}, most at once: {most}; at the end: {left}")
        self._say("\n  ".join(rows))
        if not is_stopped and self._has_id[False] > max(self._has_id[True], _FEW_BOXES):
            log.warning(
                "%d of %d boxes in %s could not be followed from frame to frame, so its totals are "
                "unreliable; try a lower --every",
                self._has_id[False],
                self._has_id.total(),
                source,
            )


@dataclass
class _Tally:
    """The sums over some stills."""

    images: int = 0
    empty_images: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    zones: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, found: Detections) -> None:
        self.images += 1
        self.empty_images += not len(found)
        self.counts.update(found.names)
        for number, zone in enumerate(_zones_of(found), 1):
            self.zones[number].update(zone.counts)

    def __str__(self) -> str:
        images = f"{self.images} image{'s' * (self.images > 1)}"
        empty = f", {self.empty_images} with nothing found" if self.empty_images else ""
        limit = len(self.counts)
        zones = (
            f"\n  zone {number}: {format_counts(counts, limit)}" for number, counts in self.zones.items()
        )
        return f"({images}{empty}): {format_counts(self.counts, limit)}{''.join(zones)}"


class FolderTotals(Sink):
    """What was found in the photos and pages of each folder, and in all, said at the end."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._by_folder = defaultdict[Path, _Tally](_Tally)
        self._overall = _Tally()

    @contextmanager
    def during_run(self) -> Iterator[None]:
        yield
        for folder, tally in self._by_folder.items():
            self._say(f"Total in {folder if folder.name else folder.resolve()} {tally}")
        if len(self._by_folder) > 1:
            self._say(f"Total in all folders {self._overall}")

    def write(self, result: FrameResult) -> None:
        if result.tracked is None and result.found.image:
            self._by_folder[result.found.image.parent].add(result.found)
            self._overall.add(result.found)


def _zones_of(found: Detections) -> tuple[Zone, ...]:
    return found.zones if isinstance(found, TrackedDetections) else ()


def _zone_counts(found: Detections) -> str:
    zones = enumerate(_zones_of(found), 1)
    return "".join(f"\n  zone {number}: {format_counts(zone.counts, len(found))}" for number, zone in zones)


def _contents(found: Detections, with_ids: bool) -> str:
    if miss := found.near_miss:
        percent = math.floor(100 * miss.score)  # so that 0.499 does not seem to reach 0.5
        return (
            f"nothing found; the nearest was {miss.name} at {percent}%, which a lower --threshold would show"
        )
    parts = []
    for name, count in found.counts().items():
        ids = sorted(one.id for one in found if with_ids and one.name == name and one.id is not None)
        parts.append(f"{count} {name}" + (f" ({' '.join(f'#{number}' for number in ids)})" if ids else ""))
    return ", ".join(parts) or "nothing found"
