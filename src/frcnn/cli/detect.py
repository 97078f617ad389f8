"""`frcnn detect`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from frcnn import api
from frcnn.cli.options import Device, Model, Precision
from frcnn.core.console import log, note
from frcnn.core.detections import Detections
from frcnn.core.errors import ImageError
from frcnn.inference.backend import DEFAULT_MAX_DETECTIONS, DEFAULT_THRESHOLD
from frcnn.inference.sources import find_images, picture_paths
from frcnn.report.drawing import draw


def detect(
    sources: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    model: Model = None,
    threshold: Annotated[float, Option(help="The least score to report.")] = DEFAULT_THRESHOLD,
    classes: Annotated[
        str | None, Option(metavar="NAME,...", help="Report only these classes.", show_default="all")
    ] = None,
    max_detections: Annotated[int, Option(help="The most to report in an image.")] = DEFAULT_MAX_DETECTIONS,
    out: Annotated[Path | None, Option(help="A folder for pictures with the boxes drawn.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each image.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Find objects in images."""
    images = find_images(sources, without=out)
    pictures = picture_paths(images, out) if out else {}
    detector = api.load(model, device=device, precision=precision)
    unreadable = []

    def skip(error: ImageError) -> None:
        log.error("%s", error)
        unreadable.append(error)

    names = _class_names(classes, detector.classes) if classes else None
    results = detector.detect_many(
        images, threshold, classes=names, max_detections=max_detections, on_error=skip
    )
    for found in results:
        print(json.dumps(found.to_dict()) if as_json else _summary(found), flush=True)
        if found.image in pictures:
            pictures[found.image].parent.mkdir(parents=True, exist_ok=True)
            draw(found.image, found).save(pictures[found.image], quality=92)
    if out and len(unreadable) < len(images):
        note(f"The pictures are in {out}.")
    if unreadable:
        raise Exit(1)


def _class_names(text: str, known: tuple[str, ...]) -> list[str]:
    if text in known:  # a name may hold a comma itself
        return [text]
    return [name.strip() for name in text.split(",") if name.strip()]


def _summary(found: Detections) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in Counter(found.names).most_common())
    width = max(map(len, found.names), default=0)
    rows = (
        f"\n  {name:<{width}}  {score:4.0%}  at {x1:.0f},{y1:.0f} to {x2:.0f},{y2:.0f}"
        for name, score, (x1, y1, x2, y2) in zip(found.names, found.scores, found.boxes, strict=True)
    )
    return f"{found.image}: {counts or 'nothing found'}{''.join(rows)}"
