"""`frcnn detect`."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from frcnn.api.crops import Crops
from frcnn.api.detection_run import DetectionRun
from frcnn.api.detection_tables import TABLE_FORMATS, Tables
from frcnn.api.detections import SUFFIXES, write_detections
from frcnn.api.distributed import join_process_group
from frcnn.cli.detect_text import describe, with_totals, zone_counts
from frcnn.cli.options import ClassMap, Masks, ModelOptions, with_model_options
from frcnn.cli.stopping import stopping_on_signals
from frcnn.evaluation.submissions import SUBMISSIONS
from frcnn.inference.detector import thresholds_of
from frcnn.inference.sighting import Sighting
from frcnn.inference.sources import find_sources, has_frames, images_among, is_video, picture_paths
from frcnn.inference.thresholds import TypedThreshold
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.tracking.counting import line_points, zone_points
from frcnn.tracking.tracker import Tracker
from frcnn.utils.console import log, note, track
from frcnn.utils.errors import SettingError
from frcnn.utils.outputs import guard_outputs
from frcnn.video.partial_files import guard_with_partials
from frcnn.video.streams import Source

_FORMATS = list(SUFFIXES | TABLE_FORMATS)
_VIDEO = "Video"


@with_model_options
def detect(
    sources: Annotated[
        list[str],
        Argument(help="Images, videos or folders of them, or a camera's number, or a stream's address."),
    ],
    options: ModelOptions,
    thresholds: Annotated[
        list[str] | None,
        Option(
            "--threshold",
            metavar="T",
            help="The lowest score to report: a number, best, or a list such as 0.4,car=0.6,bus=0.3.",
            show_default=f"the model's own, or {SCORING_THRESHOLD} for a submission",
        ),
    ] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Report only these classes.", show_default="all")
    ] = None,
    max_detections: Annotated[
        int | None,
        Option(help="The most to report in an image.", show_default="all"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            help="A folder for drawn pictures or for what --format writes, or one picture's file.",
            show_default=False,
        ),
    ] = None,
    out_format: Annotated[
        str | None,
        Option(
            "--format",
            help=f"Write labels, a submission or tracks: {', '.join(_FORMATS)}.",
            show_default=False,
        ),
    ] = None,
    benchmark: Annotated[
        Path | None,
        Option(help="The dataset whose image and class ids a submission uses.", show_default=False),
    ] = None,
    class_map: ClassMap = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each image.")] = False,
    masks: Masks = None,
    crops: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Save a picture of each object, in a folder for its class.",
            show_default=False,
        ),
    ] = None,
    every: Annotated[
        int, Option(min=1, metavar="N", help="Look at every N-th frame of a video.", rich_help_panel=_VIDEO)
    ] = 1,
    tracking: Annotated[
        bool,
        Option(
            "--track", help="Give each object an id that lasts from frame to frame.", rich_help_panel=_VIDEO
        ),
    ] = False,
    lines: Annotated[
        list[str] | None,
        Option(
            "--line",
            metavar="X1,Y1,X2,Y2",
            help="Count what crosses a line, in pixels. Repeatable.",
            rich_help_panel=_VIDEO,
            show_default=False,
        ),
    ] = None,
    zones: Annotated[
        list[str] | None,
        Option(
            "--zone",
            metavar="X1,Y1,X2,Y2,X3,Y3...",
            help="Count what is inside a polygon, in each frame or photo. Repeatable.",
            rich_help_panel=_VIDEO,
            show_default=False,
        ),
    ] = None,
    certificate: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Trust a camera's own TLS certificate, or its authority's, in PEM format.",
            rich_help_panel=_VIDEO,
            show_default=False,
        ),
    ] = None,
) -> None:
    """Find objects in images, videos and live streams, and track and count them."""
    out_format = (out_format or "").lower()
    images_are_frames = bool(tracking or lines or out_format == "mot")
    new_tracker = _tracker_maker(lines or [], zones or []) if images_are_frames or zones else None
    submitting = out_format in SUBMISSIONS
    threshold = TypedThreshold.parse(thresholds or [], SCORING_THRESHOLD if submitting else None)
    inputs = find_sources(sources, certificate)
    files = [source for source in inputs if isinstance(source, Path)]

    # A table leaves --out free for a drawn video, since it can go to standard output.
    is_table = _is_table(
        out_format, inputs, out, bool(new_tracker) if out_format in TABLE_FORMATS else images_are_frames
    )
    is_drawn = not out_format or (is_table and out is not None and is_video(out))
    prints_table = is_table and (is_drawn or not out)
    if (benchmark or class_map) and (is_table or not out_format):
        raise SettingError(
            "--benchmark and --class-map apply only to the labels of images that --format writes to --out"
        )
    if prints_table and as_json:
        raise SettingError(
            f"--json and --format {out_format} would both print; give --out a place for the table"
        )
    pictures = picture_paths(inputs, out) if out and is_drawn else {}
    guard_outputs(pictures.values(), files)
    guard_with_partials(filter(is_video, pictures.values()), files)
    if out and not out_format and out.suffix.lower() in (".csv", ".json", ".txt"):
        log.warning("%s will be a folder of drawings; for a table use --format csv, or --json", out)
    if out and out_format and not is_table and out.suffix.lower() in (".json", ".txt", ".xml"):
        log.warning("%s will be a folder, with the files of %s inside it", out, out_format)
    if every > 1 and not images_are_frames and images_among(inputs):
        log.warning("--every applies to videos, and to images only with --track; every image is read")
    tables = None
    if is_table:
        sequences = [file.parent if images_are_frames and not has_frames(file) else file for file in files]
        tables = Tables(
            TABLE_FORMATS[out_format],
            None if prints_table else out,
            list(dict.fromkeys(sequences)) or inputs,
            files,
        )
    cropper = Crops(crops, inputs) if crops else None

    group = join_process_group(options.device)
    detector = replace(options, masks=masks).load()
    names = [name for text in classes or [] if text for name in _class_names(text, detector.classes)] or None
    min_scores = {**thresholds_of(detector, threshold.general), **threshold.by_name}
    run = DetectionRun(
        detector, group, min_scores, names, max_detections, every, pictures, new_tracker, images_are_frames
    )
    if images_are_frames and len(images_among(inputs)) > 1:
        note("Taking the images of each folder as the frames of one video, in the order of their names.")
    sightings = run.results(inputs)
    results: Iterable[Sighting] = sightings
    if cropper:
        results = _passing(results, cropper.save)
    if as_json:
        results = _passing(results, lambda sighting: print(json.dumps(sighting.found.to_dict()), flush=True))
    elif submitting:  # which has hundreds of unlikely boxes an image, that nobody wants to read
        results = track(results, "Detecting", len(inputs))
    elif not prints_table:
        results = _passing(results, lambda sighting: print(describe(sighting), flush=True))
    elif zones and not images_are_frames:  # the table has no place for a still's counts
        results = _passing(results, _note_zones)
    results = with_totals(results, print if new_tracker and not (as_json or prints_table) else note)
    # Closing them finishes a video and says its totals, wherever an interruption comes.
    with stopping_on_signals(inputs[0]), closing(results), closing(sightings):
        if tables:
            tables.write(results)
        elif out and out_format and group.is_rank_zero:
            detections = (sighting.found for sighting in results)
            write_detections(
                detections,
                out,
                out_format,
                benchmark=benchmark,
                class_map=class_map,
                sources=[*sources, *files],
            )
        deque(results, maxlen=0)  # which runs through whatever is left
    if cropper and group.is_rank_zero:
        cropper.warn_of_leftovers()
    if (places := [str(place) for place in (out, crops) if place]) and len(run.unreadable) < len(inputs):
        note(f"The results are in {' and '.join(places)}.")
    if run.unreadable:
        raise Exit(1)


def _note_zones(sighting: Sighting) -> None:
    if sighting.tracked is None:
        note(f"{sighting.source}:{zone_counts(sighting.found)}")


def _tracker_maker(lines: list[str], zones: list[str]) -> Callable[[], Tracker]:
    """Whatever the detector reports may start a track."""
    return partial(
        Tracker, lines=list(map(line_points, lines)), zones=list(map(zone_points, zones)), threshold=0
    )


def _is_table(out_format: str, sources: Sequence[Source], out: Path | None, is_tracking: bool) -> bool:
    """Whether the format is a running table. The `csv` of plain images in a file is a dataset instead."""
    clips = list(filter(has_frames, sources))
    if out_format in TABLE_FORMATS:
        return bool(clips or is_tracking or not out)
    if out_format and out_format not in _FORMATS:
        raise SettingError(f"there is no format {out_format!r}; choose from {', '.join(_FORMATS)}")
    if out_format and not out:
        raise SettingError(f"--format {out_format} needs --out, the folder to write to")
    if out_format and (clips or is_tracking):
        fault = f"{clips[0]} has several frames or pages" if clips else "has no room for tracks"
        raise SettingError(f"--format {out_format} labels images, and {fault}; use csv, mot or --json")
    return False


def _class_names(text: str, known: tuple[str, ...]) -> list[str]:
    if text in known:  # a name may hold a comma itself
        return [text]
    return [name.strip() for name in text.split(",") if name.strip()] or [text]  # which is then refused


def _passing(sightings: Iterable[Sighting], action: Callable[[Sighting], None]) -> Iterator[Sighting]:
    for sighting in sightings:
        action(sighting)
        yield sighting
