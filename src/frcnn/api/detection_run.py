"""The work of `frcnn detect`: which sources are read, and which sinks get their results."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from frcnn.api.detections import SUFFIXES, Labels
from frcnn.data.detections import Detections
from frcnn.evaluation.submissions import SUBMISSIONS
from frcnn.inference.detector import Detector, detect_in_frames, thresholds_of, with_shared_pixel_range
from frcnn.inference.pipeline import Detect, FrameResult, Sink, SourceResults, feed
from frcnn.inference.sinks.crops import Crops
from frcnn.inference.sinks.drawings import DrawnPhotos, drawing_paths, drawn_copy
from frcnn.inference.sinks.tables import TABLE_FORMATS, Tables
from frcnn.inference.sinks.text import JsonLines, Progress, Text, Totals, ZoneNotes
from frcnn.inference.sources import find_sources, frame_numbers, has_frames, is_tiff, is_video
from frcnn.inference.thresholds import ThresholdOption
from frcnn.utils.console import log, note
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.outputs import guard_outputs
from frcnn.utils.process_group import ProcessGroup
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Source
from frcnn.video.tracking.counting import Points
from frcnn.video.tracking.tracker import Tracker

FORMATS = list(SUFFIXES | TABLE_FORMATS)


@dataclass(frozen=True, kw_only=True)
class DetectOptions:
    """The command's options, but for those of the model."""

    sources: Sequence[str]
    certificate: Path | None
    threshold: ThresholdOption
    classes: Sequence[str]
    max_detections: int | None
    every: int
    track: bool
    lines: Sequence[Points]
    zones: Sequence[Points]
    out: Path | None
    format: str
    benchmark: Path | None
    class_map: Path | None
    as_json: bool
    crops: Path | None

    @property
    def tracks_photos(self) -> bool:
        """Whether the photos of a folder and the pages of a TIFF are the frames of a video, or are stills."""
        return self.track or bool(self.lines) or self.format == "mot"

    @property
    def has_tracker(self) -> bool:
        return self.tracks_photos or bool(self.zones)


class DetectionRun:
    """Making one refuses what it can before a model is loaded. An unreadable source is named and skipped."""

    def __init__(self, options: DetectOptions) -> None:
        self._options = options
        self.sources = find_sources(options.sources, options.certificate)
        self.unreadable = 0
        self._files = [source for source in self.sources if isinstance(source, Path)]
        self._photos = [file for file in self._files if not has_frames(file)]
        self._clips = list(filter(has_frames, self.sources))  # videos, streams and TIFFs of several pages
        self._drawings: dict[Source, Path] = {}
        self._sinks = self._choose_sinks()

    def detect(self, detector: Detector, group: ProcessGroup) -> None:
        """Each process takes some of the photos. Only rank 0 has outputs, and reads the other sources."""
        options = self._options
        detect_many = partial(
            Detector.detect_many,
            classes=_class_names(options.classes, detector.classes),
            threshold=thresholds_of(detector, options.threshold.general) | options.threshold.by_name,
            max_detections=options.max_detections,
        )
        if options.tracks_photos and len(self._photos) > 1:
            note("Taking the images of each folder as the frames of one video, in the order of their names.")
        with closing(self._photo_results(detector, detect_many, group)) as results, ExitStack() as stack:
            for sink in reversed(self._sinks if group.is_rank_zero else []):
                stack.enter_context(sink.during_run())
            for source, part in groupby(results, lambda result: result.source):
                deque(feed(nullcontext(SourceResults(source, part)), self._sinks), maxlen=0)
            for source in self._clips if group.is_rank_zero else []:
                try:
                    self._detect_in_clip(source, detector, partial(detect_many, detector))
                except ImageError as error:
                    self._skip(error)
        places = [str(place) for place in (options.out, options.crops) if place]
        if places and self.unreadable < len(self.sources):
            note(f"The results are in {' and '.join(places)}.")

    def _photo_results(
        self, detector: Detector, detect_many: partial[Iterator[Detections]], group: ProcessGroup
    ) -> Generator[FrameResult]:
        photos = self._photos
        if self._options.tracks_photos:
            detector = with_shared_pixel_range(detector, photos)
            numbers = frame_numbers(photos)
            photos = [photo for photo, number in numbers.items() if number % self._options.every == 0]
        trackers = defaultdict[Path, Tracker](self._new_tracker)
        for found in group.map_sharded(partial(detect_many, detector, on_error=self._skip), photos):
            if not group.is_rank_zero:
                continue
            assert found.image
            if self._options.tracks_photos:
                tracked = trackers[found.image.parent].update(found)
                yield FrameResult(found.image.parent, tracked, tracked, numbers[found.image])
            else:
                yield FrameResult(found.image, self._count_still(found))

    def _detect_in_clip(self, source: Source, detector: Detector, detect: Detect) -> None:
        options = self._options
        are_stills = is_tiff(source) and not options.tracks_photos
        copy = [drawn_copy(source, self._drawings[source])] if source in self._drawings else []
        opening = detect_in_frames(
            detector,
            source,
            (lambda pages: map(self._count_still, detect(pages))) if are_stills else detect,
            every=options.every,
            tracker=self._new_tracker() if options.has_tracker and not are_stills else None,
            gives_skipped=bool(copy),
        )
        deque(feed(opening, [*copy, *self._sinks]), maxlen=0)

    def _new_tracker(self) -> Tracker:
        """Whatever the detector reports may start a track."""
        return Tracker(lines=self._options.lines, zones=self._options.zones, threshold=0)

    def _count_still(self, found: Detections) -> Detections:
        """To a zone, a still is a video of one frame, whose objects need no ids."""
        return replace(self._new_tracker().update(found), track_ids=None) if self._options.zones else found

    def _skip(self, error: ImageError) -> None:
        log.error("%s", error)
        self.unreadable += 1

    def _choose_sinks(self) -> list[Sink]:
        """In the order in which they get each result."""
        options = self._options
        out = options.out
        is_table = self._is_table()
        is_labels = bool(options.format) and not is_table
        # A table leaves --out free for a drawn video, since it can go to standard output.
        prints_table = is_table and (out is None or is_video(out))
        if (options.benchmark or options.class_map) and not is_labels:
            raise SettingError(
                "--benchmark and --class-map apply only to the labels of images that --format writes to --out"
            )
        if prints_table and options.as_json:
            raise SettingError(
                f"--json and --format {options.format} would both print; give --out a place for the table"
            )
        if out and (prints_table or not options.format):
            self._drawings = drawing_paths(self.sources, out)
            guard_outputs(self._drawings.values(), self._files)
            guard_with_partials(filter(is_video, self._drawings.values()), self._files)
        self._warn_of_likely_mistakes(is_labels)

        sinks = self._printers(prints_table)
        if is_table:
            table_format = TABLE_FORMATS[options.format]
            sinks.append(Tables(table_format, None if prints_table else out, self._sequences(), self._files))
        elif out and is_labels:
            sources = [*options.sources, *self._files]
            sinks.append(Labels(out, options.format, options.benchmark, options.class_map, sources))
        if options.crops:
            sinks.insert(0, Crops(options.crops, self.sources))
        return [*sinks, DrawnPhotos(self._drawings)]

    def _printers(self, prints_table: bool) -> list[Sink]:
        options = self._options
        if options.as_json:
            return [JsonLines(), Totals(note)]
        if options.format in SUBMISSIONS:  # whose hundreds of unlikely boxes an image nobody wants to read
            return [Progress(len(self.sources))]
        if not prints_table:
            return [Text(), Totals(print if options.has_tracker else note)]
        return [ZoneNotes(), Totals(note)] if options.zones else [Totals(note)]

    def _is_table(self) -> bool:
        """Whether the format is a running table. The `csv` of plain images in a file is a dataset instead."""
        options = self._options
        name = options.format
        if name in TABLE_FORMATS:
            return bool(self._clips or options.has_tracker or not options.out)
        if name and name not in FORMATS:
            raise SettingError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
        if name and not options.out:
            raise SettingError(f"--format {name} needs --out, the folder to write to")
        if name and (self._clips or options.tracks_photos):
            fault = (
                f"{self._clips[0]} has several frames or pages" if self._clips else "has no room for tracks"
            )
            raise SettingError(f"--format {name} labels images, and {fault}; use csv, mot or --json")
        return False

    def _sequences(self) -> Sequence[Source]:
        """The sources as their results name them, with tracked photos under their folders."""
        if not self._options.tracks_photos:
            return self.sources
        folders = {photo: photo.parent for photo in self._photos}
        return list(dict.fromkeys(folders.get(file, file) for file in self._files)) or self.sources

    def _warn_of_likely_mistakes(self, is_labels: bool) -> None:
        options = self._options
        suffix = options.out.suffix.lower() if options.out else ""
        if not options.format and suffix in (".csv", ".json", ".txt"):
            log.warning(
                "%s will be a folder of drawings; for a table use --format csv, or --json", options.out
            )
        if is_labels and suffix in (".json", ".txt", ".xml"):
            log.warning("%s will be a folder, with the files of %s inside it", options.out, options.format)
        if options.every > 1 and self._photos and not options.tracks_photos:
            log.warning("--every applies to videos, and to images only with --track; every image is read")


def _class_names(texts: Iterable[str], known: Sequence[str]) -> list[str] | None:
    """What `--classes` lists, or None for all."""
    names = []
    for text in filter(None, texts):
        parts = [name.strip() for name in text.split(",") if name.strip()]
        # A name may hold a comma itself. Text without a name stays, to be refused.
        names += [text] if text in known or not parts else parts
    return names or None
