"""Lines and zones with their counts, drawn on a frame."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from frcnn.report.overlay import font
from frcnn.structures.boxes import Floats
from frcnn.utils.console import shortened
from frcnn.video.tracking.counting import Line, inward
from frcnn.video.tracking.tracker import TrackedDetections

_SHADE = (255, 255, 255, 36)
_PANEL = (0, 0, 0, 170)
_MAX_CLASSES = 4


def format_counts(counts: Mapping[str, int], limit: int = _MAX_CLASSES) -> str:
    """Such as `3 car, 1 bus`, commonest first."""
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return shortened([f"{count} {name}" for name, count in ordered if count], limit) or "none"


def format_crossings(line: Line, limit: int = _MAX_CLASSES) -> str:
    ways = {way: {name: counts[way] for name, counts in line.counts.items()} for way in ("in", "out")}
    return "; ".join(f"{way}: {format_counts(counts, limit)}" for way, counts in ways.items())


def draw_places(picture: Image.Image, found: TrackedDetections, font_size: int | None = None) -> None:
    """Draw on the picture itself, in white with a black edge, which no class has and any background shows."""
    size = np.array(picture.size)
    scale = size / (found.width, found.height) if found.width else 1
    face = _face(picture, font_size)
    pen = ImageDraw.Draw(picture, "RGBA")
    width = math.ceil(face.size / 8)

    def mark(text: str, point: Floats) -> None:
        margin = np.array([face.getlength(text) / 2 + width, face.size])
        x, y = np.minimum(point, size - margin).clip(margin)
        pen.text((x, y), text, "white", face, anchor="mm", stroke_width=width, stroke_fill="black")

    for number, zone in enumerate(found.zones, 1):
        corners = np.array(zone.points) * scale
        pen.polygon(corners.ravel().tolist(), fill=_SHADE)
        _stroke(pen, np.vstack([corners, corners[:1]]), width)
        mark(f"zone {number}", corners[corners[:, 1].argmin()] - (0, face.size))
    for number, line in enumerate(found.lines, 1):
        ends = np.array(line.points) * scale
        middle = ends.clip(0, size).mean(axis=0)
        step = inward(ends) * face.size
        tip = middle + 1.5 * step
        across = step[::-1] * (0.4, -0.4)
        _stroke(pen, ends, width)
        _stroke(pen, np.array([middle, tip, tip - step / 2 + across, tip, tip - step / 2 - across]), width)
        mark("in" if len(found.lines) == 1 else f"in {number}", tip + 1.3 * step)


def draw_counts(picture: Image.Image, found: TrackedDetections, font_size: int | None = None) -> None:
    rows = [f"line {number}   {format_crossings(line)}" for number, line in enumerate(found.lines, 1)]
    rows += [f"zone {number}   {format_counts(zone.counts)}" for number, zone in enumerate(found.zones, 1)]
    if rows:
        text = "\n".join(row.replace("\n", " ") for row in rows)
        face = _face(picture, font_size)
        margin = face.size / 2
        pen = ImageDraw.Draw(picture, "RGBA")
        *_, right, bottom = pen.multiline_textbbox((margin, margin), text, face)
        pen.rectangle((0, 0, right + margin, bottom + margin), fill=_PANEL)
        pen.multiline_text((margin, margin), text, "white", face)


def _face(picture: Image.Image, font_size: int | None) -> ImageFont.FreeTypeFont:
    return font(font_size or max(round(max(picture.size) / 50), 11))


def _stroke(pen: ImageDraw.ImageDraw, points: Floats, width: int) -> None:
    for colour, thickness in (("black", width + 2), ("white", width)):
        pen.line(points.ravel().tolist(), colour, thickness)
