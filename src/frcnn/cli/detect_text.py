"""What `frcnn detect` says of each image, frame and video."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from itertools import groupby

from frcnn.data.detections import Detections
from frcnn.inference.sighting import Sighting
from frcnn.report.counts import crossings, listed
from frcnn.tracking.tracked import TrackedDetections
from frcnn.utils.console import log

_FEW_BOXES = 5  # which may lack an id only because their objects have just appeared


def describe(sighting: Sighting) -> str:
    found = sighting.found
    if found.time is not None:
        return f"{sighting.source} at {found.time:.2f} s: {_contents(found, with_ids=True)}"
    width = max(map(len, found.names), default=0)
    rows = (
        f"\n  {one.name:<{width}}  {one.score:4.0%}  at {x1:.0f},{y1:.0f} to {x2:.0f},{y2:.0f}"
        + ("" if one.id is None else f"  #{one.id}")
        for one, (x1, y1, x2, y2) in zip(found, found.boxes, strict=True)
    )
    page = "" if found.frame is None else f", page {found.frame + 1}"
    return f"{found.image}{page}: {_contents(found, with_ids=False)}{zone_counts(found)}{''.join(rows)}"


def zone_counts(found: Detections) -> str:
    zones = enumerate(found.zones if isinstance(found, TrackedDetections) else (), 1)
    return "".join(f"\n  zone {number}: {listed(zone.counts, len(found))}" for number, zone in zones)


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


def with_totals(sightings: Iterable[Sighting], say: Callable[[str], None]) -> Generator[Sighting]:
    """The same sightings. After the last of each video, or an interruption, its totals are said."""
    for source, frames in groupby(sightings, lambda sighting: sighting.source):
        last = None
        peaks = dict[int, Counter[str]]()
        has_id = Counter[bool]()
        extent = " before the stop"
        try:
            for sighting in frames:
                if last is not None:  # every box of the first frame gets an id
                    has_id.update(one.id is not None for one in sighting.tracked or ())
                last = sighting.tracked
                for index, zone in enumerate(() if last is None else last.zones):
                    peaks[index] = Counter(zone.counts) | peaks.get(index, Counter())
                yield sighting
            extent = ""
        finally:
            if last is not None:
                say(f"Distinct objects in {source}{extent}: {_totals(last, peaks)}")
        if has_id[False] > max(has_id[True], _FEW_BOXES):
            log.warning(
                "%d of %d boxes in %s could not be followed from frame to frame, so its totals are "
                "unreliable; try a lower --every",
                has_id[False],
                has_id.total(),
                source,
            )


def _totals(last: TrackedDetections, peaks: dict[int, Counter[str]]) -> str:
    limit = len(last.classes)
    rows = [listed(last.seen, limit)]
    rows += [f"line {number}, {crossings(line, limit)}" for number, line in enumerate(last.lines, 1)]
    for index, zone in enumerate(last.zones):
        most = listed(peaks[index], limit)
        left = listed(zone.counts, limit)
        rows.append(f"zone {index + 1}, most at once: {most}; at the end: {left}")
    return "\n  ".join(rows)
