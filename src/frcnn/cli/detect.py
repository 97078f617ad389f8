"""`frcnn detect`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from frcnn.api.detection_run import FORMATS, DetectionRun, DetectOptions
from frcnn.api.distributed import join_process_group
from frcnn.cli.options import ClassMap, Masks, ModelOptions, with_model_options
from frcnn.cli.stopping import stopping_on_signals
from frcnn.evaluation.submissions import SUBMISSIONS
from frcnn.inference.thresholds import ThresholdOption
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.video.tracking.counting import line_points, zone_points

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
            help=f"Write labels, a submission or tracks: {', '.join(FORMATS)}.",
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
    default_threshold = SCORING_THRESHOLD if out_format in SUBMISSIONS else None
    run = DetectionRun(
        DetectOptions(
            sources=sources,
            certificate=certificate,
            track=tracking,
            lines=list(map(line_points, lines or [])),
            zones=list(map(zone_points, zones or [])),
            threshold=ThresholdOption.parse(thresholds or [], default_threshold),
            classes=classes or [],
            max_detections=max_detections,
            every=every,
            out=out,
            format=out_format,
            benchmark=benchmark,
            class_map=class_map,
            as_json=as_json,
            crops=crops,
        )
    )
    group = join_process_group(options.device)
    detector = replace(options, masks=masks).load()
    with stopping_on_signals(run.sources[0]):
        run.detect(detector, group)
    if run.unreadable:
        raise Exit(1)
