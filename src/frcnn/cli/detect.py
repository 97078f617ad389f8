"""`frcnn detect`: its options choose the sources, a detector, and the sinks that get the results."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from frcnn.api.detections import SUFFIXES, Labels
from frcnn.api.distributed import join_process_group
from frcnn.cli.options import ClassMap, Masks, ModelOptions, with_model_options
from frcnn.cli.stopping import stopping_on_signals
from frcnn.data.detections import Detections, listed_classes
from frcnn.evaluation.submissions import SUBMISSIONS
from frcnn.inference.detector import Detector, detect_in_frames, thresholds_of, with_shared_pixel_range
from frcnn.inference.pipeline import Detect, FrameResult, Sink, SourceResults, run_pipeline
from frcnn.inference.sinks.crops import Crops
from frcnn.inference.sinks.drawings import DrawnPhotos, drawing_paths, drawn_copy
from frcnn.inference.sinks.tables import TABLE_FORMATS, Events, Tables
from frcnn.inference.sinks.text import FolderTotals, JsonLines, Progress, Text, Totals, ZoneNotes
from frcnn.inference.sources import find_sources, frame_numbers, has_frames, is_tiff, is_video
from frcnn.inference.thresholds import parse_thresholds
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.utils.console import log, note
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.outputs import guard_outputs
from frcnn.utils.process_group import ProcessGroup
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Source
from frcnn.video.tracking.counting import line_points, zone_points
from frcnn.video.tracking.tracker import Tracker

_FORMATS = list(SUFFIXES | TABLE_FORMATS)
_VideoOption = partial(Option, rich_help_panel="Video")


@dataclass(frozen=True)
class DetectArguments:
    sources: Annotated[
        list[str],
        Argument(help="Images, videos or folders of them, or a camera's number, or a stream's address."),
    ]
    options: ModelOptions
    threshold: Annotated[
        list[str] | None,
        Option(
            metavar="T",
            help="The lowest score to report: a number, best, or a list such as 0.4,car=0.6,bus=0.3.",
            show_default=f"the model's own, or {SCORING_THRESHOLD} for a submission",
        ),
    ] = None
    classes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Report only these classes.", show_default="all")
    ] = None
    max_detections: Annotated[
        int | None, Option(help="The most to report in an image.", show_default="all")
    ] = None
    out: Annotated[
        Path | None,
        Option(help="A folder for drawn pictures or for what --format writes, or one picture's file."),
    ] = None
    format: Annotated[
        str | None, Option(help=f"Write labels, a submission or tracks: {', '.join(_FORMATS)}.")
    ] = None
    benchmark: Annotated[
        Path | None, Option(help="The dataset whose image and class ids a submission uses.")
    ] = None
    class_map: ClassMap = None
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each image.")] = False
    masks: Masks = None
    crops: Annotated[
        Path | None, Option(metavar="DIR", help="Save a picture of each object, in a folder for its class.")
    ] = None
    every: Annotated[int, _VideoOption(min=1, metavar="N", help="Look at every N-th frame of a video.")] = 1
    track: Annotated[
        bool, _VideoOption("--track", help="Give each object an id that lasts from frame to frame.")
    ] = False
    lines: Annotated[
        list[str] | None,
        _VideoOption(
            "--line", metavar="X1,Y1,X2,Y2", help="Count what crosses a line, in pixels. Repeatable."
        ),
    ] = None
    zones: Annotated[
        list[str] | None,
        _VideoOption(
            "--zone",
            metavar="X1,Y1,X2,Y2,X3,Y3...",
            help="Count what is inside a polygon, in each frame or photo. Repeatable.",
        ),
    ] = None
    events: Annotated[
        Path | None,
        _VideoOption(
            metavar="FILE",
            help="Write a CSV row for each crossing of a line, and each entry to or exit from a zone.",
        ),
    ] = None
    certificate: Annotated[
        Path | None,
        _VideoOption(
            metavar="FILE", help="Trust a camera's own TLS certificate, or its authority's, in PEM format."
        ),
    ] = None


@with_model_options
@wraps(DetectArguments, assigned=(), updated=())  # which shows Typer its fields as the parameters
def detect(**given: Any) -> None:
    """Find objects in images, videos and live streams, and track and count them."""
    args = DetectArguments(**given)
    run = _Run(args)
    group = join_process_group(args.options.device)
    detector = replace(args.options, masks=args.masks).load()
    with stopping_on_signals(run.sources[0]):
        run.detect(detector, group)
    places = [str(place) for place in (args.out, args.crops, args.events) if place]
    if places and run.unreadable < len(run.sources):
        note(f"The results are in {' and '.join(places)}.")
    if run.unreadable:
        raise Exit(1)


class _Run:
    """Making one refuses what it can before a model is loaded. An unreadable source is named and skipped."""

    def __init__(self, args: DetectArguments) -> None:
        self._args = args
        self._format = (args.format or "").lower()
        # The photos of a folder and the pages of a TIFF are either the frames of a video, or stills.
        self._tracks_photos = bool(args.track or args.lines or args.events or self._format == "mot")
        self._has_tracker = self._tracks_photos or bool(args.zones)
        lines = list(map(line_points, args.lines or []))
        zones = list(map(zone_points, args.zones or []))
        self._new_tracker = partial(Tracker, lines=lines, zones=zones, threshold=0)
        default = SCORING_THRESHOLD if self._format in SUBMISSIONS else None
        self._threshold, self._class_thresholds = parse_thresholds(args.threshold or [], default)
        self.sources = find_sources(args.sources, args.certificate)
        self.unreadable = 0
        self._files = [source for source in self.sources if isinstance(source, Path)]
        self._photos = [file for file in self._files if not has_frames(file)]
        self._clips = list(filter(has_frames, self.sources))  # videos, streams and TIFFs of several pages
        self._drawings: dict[Source, Path] = {}
        self._sinks = self._choose_sinks()

    def detect(self, detector: Detector, group: ProcessGroup) -> None:
        """Each process takes some of the photos. Only rank 0 has outputs, and reads the other sources."""
        detect_many = partial(
            Detector.detect_many,
            classes=listed_classes(self._args.classes or [], detector.classes),
            threshold=thresholds_of(detector, self._threshold) | self._class_thresholds,
            max_detections=self._args.max_detections,
        )
        if self._tracks_photos and len(self._photos) > 1:
            note("Taking the images of each folder as the frames of one video, in the order of their names.")
        with closing(self._photo_results(detector, detect_many, group)) as results, ExitStack() as stack:
            for sink in reversed(self._sinks if group.is_rank_zero else []):
                stack.enter_context(sink.during_run())
            for source, part in groupby(results, lambda result: result.source):
                deque(run_pipeline(nullcontext(SourceResults(source, part)), self._sinks), maxlen=0)
            for source in self._clips if group.is_rank_zero else []:
                try:
                    self._detect_in_clip(source, detector, partial(detect_many, detector))
                except ImageError as error:
                    self._skip(error)

    def _photo_results(
        self, detector: Detector, detect_many: partial[Iterator[Detections]], group: ProcessGroup
    ) -> Generator[FrameResult]:
        photos = self._photos
        if self._tracks_photos:
            detector = with_shared_pixel_range(detector, photos)
            numbers = frame_numbers(photos)
            photos = [photo for photo, number in numbers.items() if number % self._args.every == 0]
        trackers = defaultdict[Path, Tracker](self._new_tracker)
        for found in group.map_sharded(partial(detect_many, detector, on_error=self._skip), photos):
            if not group.is_rank_zero:
                continue
            assert found.image
            if self._tracks_photos:
                tracked = trackers[found.image.parent].update(found, image=found.image)
                yield FrameResult(found.image.parent, tracked, tracked, numbers[found.image])
            else:
                yield FrameResult(found.image, self._count_still(found))

    def _detect_in_clip(self, source: Source, detector: Detector, detect: Detect) -> None:
        are_stills = is_tiff(source) and not self._tracks_photos
        copy = [drawn_copy(source, self._drawings[source])] if source in self._drawings else []
        opening = detect_in_frames(
            detector,
            source,
            (lambda pages: map(self._count_still, detect(pages))) if are_stills else detect,
            every=self._args.every,
            tracker=self._new_tracker() if self._has_tracker and not are_stills else None,
            gives_skipped=bool(copy),
        )
        deque(run_pipeline(opening, [*copy, *self._sinks]), maxlen=0)

    def _count_still(self, found: Detections) -> Detections:
        """To a zone, a still is a video of one frame, whose objects need no ids."""
        return replace(self._new_tracker().update(found), track_ids=None) if self._args.zones else found

    def _skip(self, error: ImageError) -> None:
        log.error("%s", error)
        self.unreadable += 1

    def _choose_sinks(self) -> list[Sink]:
        """In the order in which they get each result."""
        args = self._args
        out = args.out
        is_table = self._is_table()
        is_labels = bool(self._format) and not is_table
        # A table leaves --out free for a drawn video, since it can go to standard output.
        prints_table = is_table and (out is None or is_video(out))
        if (args.benchmark or args.class_map) and not is_labels:
            raise SettingError(
                "--benchmark and --class-map apply only to the labels of images that --format writes to --out"
            )
        if prints_table and args.as_json:
            raise SettingError(
                f"--json and --format {self._format} would both print; give --out a place for the table"
            )
        if args.events and not (args.lines or args.zones):
            raise SettingError("--events needs a --line or a --zone, at which the events happen")
        if out and (prints_table or not self._format):
            self._drawings = drawing_paths(self.sources, out)
            guard_outputs(self._drawings.values(), self._files)
            guard_with_partials(filter(is_video, self._drawings.values()), self._files)
        self._warn_of_likely_mistakes(is_labels)

        sinks = self._printers(prints_table)
        outputs = [out, args.crops, *self._drawings.values()]
        if is_table:
            table_format = TABLE_FORMATS[self._format]
            tables = Tables(table_format, None if prints_table else out, self._sequences(), self._files)
            sinks.append(tables)
            outputs += tables.paths.values()
        elif out and is_labels:
            sources = [*map(Path, args.sources), *self._files]
            sinks.append(Labels(out, self._format, args.benchmark, args.class_map, sources))
        if args.events:
            sinks.append(Events(args.events, self._sequences(), self._files, filter(None, outputs)))
        if args.crops:
            sinks.insert(0, Crops(args.crops, self.sources))
        return [*sinks, DrawnPhotos(self._drawings)]

    def _printers(self, prints_table: bool) -> list[Sink]:
        is_text = not (self._args.as_json or prints_table)
        totals: list[Sink] = [Totals(print if is_text and self._has_tracker else note)]
        if self._clips or self._files != [Path(self._args.sources[0])]:  # a lone photo is its own total
            totals.append(FolderTotals(print if is_text else note))
        if self._args.as_json:
            return [JsonLines(), *totals]
        if self._format in SUBMISSIONS:  # whose hundreds of unlikely boxes an image nobody wants to read
            return [Progress(len(self.sources))]
        if is_text:
            return [Text(), *totals]
        return [ZoneNotes(), *totals] if self._args.zones else totals

    def _is_table(self) -> bool:
        """Whether the format is a running table. The `csv` of plain images in a file is a dataset instead."""
        name = self._format
        if not name:
            return False
        if name in TABLE_FORMATS:
            return bool(self._clips or self._has_tracker or not self._args.out)
        if name not in _FORMATS:
            raise SettingError(f"there is no format {name!r}; choose from {', '.join(_FORMATS)}")
        if not self._args.out:
            raise SettingError(f"--format {name} needs --out, the folder to write to")
        if self._clips or self._tracks_photos:
            why = f"{self._clips[0]} has several frames or pages" if self._clips else "has no room for tracks"
            raise SettingError(f"--format {name} labels images, and {why}; use csv, mot or --json")
        return False

    def _sequences(self) -> Sequence[Source]:
        """The sources as their results name them, with tracked photos under their folders."""
        folders = {photo: photo.parent for photo in self._photos if self._tracks_photos}
        return list(dict.fromkeys(folders.get(file, file) for file in self._files)) or self.sources

    def _warn_of_likely_mistakes(self, is_labels: bool) -> None:
        out = self._args.out
        suffix = out.suffix.lower() if out else ""
        if not self._format and suffix in (".csv", ".json", ".txt"):
            log.warning("%s will be a folder of drawings; for a table use --format csv, or --json", out)
        if is_labels and suffix in (".json", ".txt", ".xml"):
            log.warning("%s will be a folder, with the files of %s inside it", out, self._format)
        if self._args.every > 1 and self._photos and not self._tracks_photos:
            log.warning("--every applies to videos, and to images only with --track; every image is read")
