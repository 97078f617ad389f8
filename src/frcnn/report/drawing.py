"""Detections, labels, and a tracker's lines and zones, drawn on images."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from PIL import Image, ImageDraw
from PIL.ImageFont import FreeTypeFont

from frcnn.data.dataset import LabelledImage, Sample
from frcnn.data.detections import Detection, Detections, boxes_at, percent, points_at
from frcnn.data.images import ImageSource, read_image
from frcnn.data.objects import has_corners, is_ordinary
from frcnn.report.overlay import Caption, Rectangle, draw_boxes, draw_masks, font, name_keypoints
from frcnn.structures.boxes import Floats, Size, area, rescale
from frcnn.structures.instances import transformed
from frcnn.structures.transform import Transform
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import SettingError
from frcnn.video.tracking.counting import format_counts, format_crossings, inward
from frcnn.video.tracking.tracker import TrackedDetections

_COMPARISON_SIDE = 720
_LABELS_SIDE = 1000
_MAX_PIXELS = 2000
_SHADE = (255, 255, 255, 36)
_PANEL = (0, 0, 0, 170)


@explains_arguments
def draw(
    image: ImageSource,
    found: Detections,
    *,
    captions: bool = True,
    scores: bool = True,
    line_width: int | None = None,
    font_size: int | None = None,
    bgr: bool = False,
) -> Image.Image:
    """An RGB copy of the image with the detections on it. A model's class always has the same colour.

    A caption has the track's id, the class and, with `scores`, a detection's score. One that would cover
    another or bury an object is shortened or left out. `line_width` and `font_size` are in pixels, and suit
    the image unless they are given. `bgr` says that an array or a tensor has OpenCV's order of channels.
    A tracker's lines and zones are drawn too, with their counts.
    """
    if not isinstance(found, Detections):
        raise SettingError(
            f"draw takes an image and then its frcnn.Detections, not {type(found).__name__}; "
            "to draw one of them, pick it with a slice, as in found[:1]"
        )
    for name, pixels in (("line_width", line_width), ("font_size", font_size)):
        if pixels is not None and not (isinstance(pixels, Integral) and 1 <= pixels <= _MAX_PIXELS):
            raise SettingError(f"{name} must be a whole number from 1 to {_MAX_PIXELS}, not {pixels!r}")
    picture = read_image(image, bgr=bgr, pixel_range=found.pixel_range)
    if picture is image:
        picture = picture.copy()
    boxes = boxes_at(Size(*picture.size), found)
    corners = None if found.corners is None else points_at(Size(*picture.size), found, found.corners)
    keypoints = found.keypoints
    if keypoints is not None:
        keypoints = np.dstack([points_at(Size(*picture.size), found, keypoints[..., :2]), keypoints[..., 2:]])
    if found.shapes:
        draw_masks(picture, found.shapes, found.labels, Size(found.width, found.height))
    with_scores = scores and not isinstance(found, LabelledImage)
    texts = [_caption(one, with_scores) if captions else () for one in found]
    lettering: list[Rectangle] = []
    counts = ""
    face = font(font_size or max(round(max(picture.size) / 50), 11))
    if isinstance(found, TrackedDetections):  # first, so that no line strikes through a caption
        lettering = _draw_lines_and_zones(picture, found, face)
        counts = _counts(found)
    if counts:
        lettering.append(_panel(picture, counts, face))
    draw_boxes(
        picture,
        boxes,
        found.labels,
        texts,
        line_width=line_width,
        font_size=font_size,
        reserved=lettering,
        corners=corners,
        keypoints=keypoints,
        links=found.skeleton.links if found.skeleton else (),
    )
    if counts:  # last, so that no box strikes through them
        pen = ImageDraw.Draw(picture, "RGBA")
        pen.rectangle(lettering[-1], fill=_PANEL)
        pen.multiline_text((face.size / 2, face.size / 2), counts, "white", face)
    return picture


def _caption(one: Detection, with_score: bool) -> Caption:
    """Where room is short, a caption loses its score. That of a track then loses its class too."""
    short = [one.name] if one.id is None else [f"#{one.id} {one.name}", f"#{one.id}"]
    return [f"{short[0]} {percent(one.score)}%", *short] if with_score else short


def with_long_side(image: Image.Image, long_side: int) -> Image.Image:
    scale = long_side / max(image.size)
    return image.resize(Size(*(max(round(side * scale), 1) for side in image.size)))


def draw_labels(sample: Sample, classes: Sequence[str], long_side: int = _LABELS_SIDE) -> Image.Image:
    """An image with its true boxes on it. Those that training ignores say so, and regions are grey."""
    image = read_image(sample.path)
    objects = sample.objects
    picture = with_long_side(image, long_side)
    size = Size(*picture.size)
    for box in rescale(sample.regions["box"], Size(*image.size), size).tolist():
        if box[0] < box[2] and box[1] < box[3]:
            ImageDraw.Draw(picture, "RGBA").rectangle(box, fill="#80808090")
    shown = transformed(sample.instances(), Transform.resize(Size(*image.size), size))
    if shown.shapes:
        # A file of rotated boxes may hold each as an outline too.
        shapes = [
            None if turned else one for one, turned in zip(shown.shapes, has_corners(objects), strict=True)
        ]
        draw_masks(picture, shapes, shown.labels, size)
    marks = np.where(is_ordinary(objects), "", np.where(objects["difficult"], " (difficult)", " (crowd)"))
    captions = [[classes[label] + mark] for label, mark in zip(objects["label"], marks.tolist(), strict=True)]
    draw_boxes(
        picture,
        shown.boxes,
        shown.labels,
        captions,
        corners=shown.corners,
        keypoints=shown.keypoints,
        links=sample.skeleton.links if sample.skeleton else (),
    )
    if sample.skeleton and shown.keypoints is not None and len(shown):
        # The names show swapped points, and on every object they would bury the picture.
        largest = (area(shown.boxes) * shown.keypoints[..., 2].any(axis=1)).argmax()
        name_keypoints(picture, shown.keypoints[largest], sample.skeleton.names)
    return picture


def beside_truth(sample: Sample, found: Detections, threshold: float) -> Image.Image:
    """An image twice: with its labels on the left, and with the detections on the right."""
    truth = draw_labels(sample, found.classes, _COMPARISON_SIDE)
    size = Size(*truth.size)
    predicted = draw(read_image(sample.path).resize(size), found[found.scores >= threshold])
    gap = 8
    banner = 30
    sheet = Image.new("RGB", (2 * size.width + gap, size.height + banner), "white")
    panels = (0, "Truth", truth), (size.width + gap, f"Predicted, score {threshold:g} or more", predicted)
    for left, title, picture in panels:
        sheet.paste(picture, (left, banner))
        ImageDraw.Draw(sheet).text((left + gap, banner / 2), title, "black", font(18), anchor="lm")
    return sheet


def _draw_lines_and_zones(
    picture: Image.Image, found: TrackedDetections, face: FreeTypeFont
) -> list[Rectangle]:
    """Draw on the picture itself, and give the places of the names.

    They are white with a black edge, which no class has and any background shows.
    """
    size = np.array(picture.size)
    scale = size / (found.width, found.height) if found.width else 1
    pen = ImageDraw.Draw(picture, "RGBA")
    width = math.ceil(face.size / 8)
    names = []

    def mark(text: str, point: Floats) -> None:
        margin = np.array([face.getlength(text) / 2 + width, face.size])
        x, y = np.minimum(point, size - margin).clip(margin)
        pen.text((x, y), text, "white", face, anchor="mm", stroke_width=width, stroke_fill="black")
        names.append(pen.textbbox((x, y), text, face, anchor="mm", stroke_width=width))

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
    return names


def _counts(found: TrackedDetections) -> str:
    rows = [f"line {number}   {format_crossings(line)}" for number, line in enumerate(found.lines, 1)]
    rows += [f"zone {number}   {format_counts(zone.counts)}" for number, zone in enumerate(found.zones, 1)]
    return "\n".join(row.replace("\n", " ") for row in rows)


def _panel(picture: Image.Image, counts: str, face: FreeTypeFont) -> Rectangle:
    margin = face.size / 2
    *_, right, bottom = ImageDraw.Draw(picture).multiline_textbbox((margin, margin), counts, face)
    return 0, 0, right + margin, bottom + margin


def _stroke(pen: ImageDraw.ImageDraw, points: Floats, width: int) -> None:
    for colour, thickness in (("black", width + 2), ("white", width)):
        pen.line(points.ravel().tolist(), colour, thickness)
