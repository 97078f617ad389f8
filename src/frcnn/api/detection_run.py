"""Detecting in the sources that a user names: the work of `frcnn detect`."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

from frcnn.data.detections import Detections
from frcnn.inference.detector import Detector, for_frames, pixel_range_in, sightings_in
from frcnn.inference.pages import sightings_in_pages
from frcnn.inference.sighting import Sighting
from frcnn.inference.sources import has_frames, images_among, in_frame_order, is_video
from frcnn.inference.thresholds import Threshold
from frcnn.report.drawing import draw
from frcnn.report.saving import save_picture
from frcnn.tracking.tracked import TrackedDetections
from frcnn.tracking.tracker import Tracker
from frcnn.utils.console import log
from frcnn.utils.errors import ImageError
from frcnn.utils.process_group import ProcessGroup
from frcnn.video.streams import Source


@dataclass
class DetectionRun:
    """A source that cannot be read is named, counted and skipped."""

    detector: Detector
    group: ProcessGroup
    threshold: Threshold
    classes: Sequence[str] | None
    max_detections: int | None
    every: int
    pictures: Mapping[Source, Path]
    """Where to draw each source."""
    new_tracker: Callable[[], Tracker] | None = None
    """With this each video is tracked, and each image or page has its zones counted."""
    images_are_frames: bool = False
    """Whether the images of each folder are tracked too, as the frames of one video, and so are pages."""
    unreadable: list[ImageError] = field(default_factory=list)

    def results(self, sources: Sequence[Source]) -> Generator[Sighting]:
        """The images' detections and then those of videos and pages. Every process must go through them all.

        Each takes some of the images. Only rank 0 gets any results, draws, and reads the other sources.
        """
        for sighting in self._in_images(images_among(sources)):
            yield sighting
            self._draw(sighting.found)
        if self.group.is_rank_zero:
            for source in filter(has_frames, sources):
                try:
                    if isinstance(source, Path) and not is_video(source):
                        yield from self._in_pages(source)
                    else:
                        yield from self._in_video(source)
                except ImageError as error:
                    self._skip(error)

    def _detecting(self, detector: Detector) -> partial[Iterator[Detections]]:
        return partial(
            detector.detect_many,
            threshold=self.threshold,
            classes=self.classes,
            max_detections=self.max_detections,
        )

    def _in_images(self, images: list[Path]) -> Iterator[Sighting]:
        detector = for_frames(self.detector, images) if self.images_are_frames else self.detector
        detect = partial(self._detecting(detector), on_error=self._skip)
        images = in_frame_order(images) if self.images_are_frames else images
        counters: dict[Path, Iterator[int]] = defaultdict(count)
        frames = {image: next(counters[image.parent]) for image in images}
        if self.images_are_frames:
            images = [image for image in images if frames[image] % self.every == 0]
        trackers = defaultdict[Path, Tracker](self.new_tracker)
        for found in self.group.map_sharded(detect, images):
            if not self.group.is_rank_zero:
                continue
            assert found.image
            if self.images_are_frames:
                tracked = trackers[found.image.parent].update(found)
                yield Sighting(found.image.parent, tracked, tracked, frames[found.image])
            else:
                yield Sighting(found.image, self._count_still(found) if self.new_tracker else found)

    def _count_still(self, found: Detections) -> TrackedDetections:
        """A still is a video of one frame, whose objects need no ids."""
        assert self.new_tracker
        return replace(self.new_tracker().update(found), track_ids=None)

    def _draw(self, found: Detections) -> None:
        if found.image and found.image in self.pictures:
            save_picture(draw(found.image, found), self.pictures[found.image])

    def _in_pages(self, path: Path) -> Iterator[Sighting]:
        counter = None
        if self.new_tracker:
            counter = self.new_tracker().update if self.images_are_frames else self._count_still
        detect = self._detecting(self.detector)
        out = self.pictures.get(path)
        return sightings_in_pages(path, detect, pixel_range_in(self.detector), self.every, out, counter)

    def _in_video(self, source: Source) -> Iterator[Sighting]:
        return sightings_in(
            self.detector,
            source,
            self.threshold,
            every=self.every,
            out=self.pictures.get(source),
            classes=self.classes,
            max_detections=self.max_detections,
            tracker=self.new_tracker() if self.new_tracker else None,
        )

    def _skip(self, error: ImageError) -> None:
        log.error("%s", error)
        self.unreadable.append(error)
