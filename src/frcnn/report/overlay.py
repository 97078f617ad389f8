"""Boxes, captions and masks on a picture, placed so that they hide as little as they can."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from frcnn.report.palette import class_colour
from frcnn.structures.boxes import Flags, Floats, Ints, Size, area, intersection, ratio, sides
from frcnn.structures.keypoints import MIN_KEYPOINT_SCORE, Link
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform

Caption = Sequence[str]
"""The wordings of one caption, longest first. The first that finds a place is drawn."""
Rectangle = tuple[float, float, float, float]

_OBJECTS_PER_VIEW = 16
_MIN_VIEW = 800
_MAX_HIDDEN = 0.25  # of any object, by all the captions together
_LATER_PLACE_COST = 0.02  # so that a caption leaves its usual place only for a reason
_TINT = 90  # of 255
_PIXELS_PER_LINE_WIDTH = 500
_MAX_LINE_WIDTH = 6
_NAME_SIZE = 12


def draw_boxes(
    picture: Image.Image,
    boxes: Floats,
    labels: Ints,
    captions: Sequence[Caption],
    *,
    line_width: int | None = None,
    font_size: int | None = None,
    reserved: Sequence[Rectangle] = (),
    corners: Floats | None = None,
    keypoints: Floats | None = None,
    links: Sequence[Link] = (),
) -> None:
    """Draw [N, 4] boxes on the picture itself. Earlier boxes lie on top, and place their captions first.

    No caption goes where other lettering has `reserved` the place. Rotated boxes are drawn by their
    `corners`, and have their captions at the highest of those.
    """
    if not len(boxes):
        return
    # Whoever has small objects in a vast image zooms in, so the lettering suits that view.
    view = min(max(picture.size), max(_OBJECTS_PER_VIEW * np.median(sides(boxes).max(axis=1)), _MIN_VIEW))
    face = font(font_size or max(round(view / 60), 11))
    line = line_width or math.ceil(view / 400)
    pen = ImageDraw.Draw(picture)
    colours = [class_colour(label) for label in labels.tolist()]
    for index in reversed(range(len(boxes))):
        if corners is None:
            pen.rectangle(boxes[index].tolist(), outline=colours[index], width=line)
        else:
            draw_ring(pen, corners[index], colours[index], line)
    layout = CaptionLayout(boxes, Size(*picture.size), reserved, corners)
    margin = face.size / 6
    for index, (caption, colour) in enumerate(zip(captions, colours, strict=True)):
        for wording in caption:
            text = " ".join(wording.split())
            if place := layout.place(index, face.getlength(text) + 2 * margin, 1.25 * face.size):
                pen.rectangle(place, fill=colour)
                pen.text((place[0] + margin, (place[1] + place[3]) / 2), text, "black", face, anchor="lm")
                break
    if keypoints is not None:  # last, since a point often lies on a box's edge, where its caption is
        for points, colour in zip(keypoints[::-1], colours[::-1], strict=True):
            draw_keypoints(picture, points, links, colour, line)


def draw_ring(pen: ImageDraw.ImageDraw, points: Floats, colour: str | tuple[int, ...], width: int) -> None:
    """Pillow's thick polygons take a copy of the whole picture each, and its lines do not."""
    pen.line(np.vstack([points, points[:2]]).ravel().tolist(), colour, width, joint="curve")


def draw_keypoints(
    picture: Image.Image,
    keypoints: Floats,
    links: Sequence[Link],
    colour: str | tuple[int, ...],
    line_width: int,
) -> None:
    """Draw one object's [K, 3] points and the links between them. Doubtful points are left out."""
    pen = ImageDraw.Draw(picture)
    shown = {
        index: (x, y) for index, (x, y, score) in enumerate(keypoints.tolist()) if score >= MIN_KEYPOINT_SCORE
    }
    for start, end in links:
        if start in shown and end in shown:
            pen.line([shown[start], shown[end]], colour, line_width)
    for point in shown.values():
        pen.circle(point, line_width + 2, fill=colour, outline="black")


def name_keypoints(picture: Image.Image, keypoints: Floats, names: Sequence[str]) -> None:
    """Write the names beside one object's labelled [K, 3] points, except where another name lies."""
    pen = ImageDraw.Draw(picture)
    face = font(_NAME_SIZE)
    taken = np.zeros((0, 4))
    for (x, y, visibility), name in zip(keypoints.tolist(), names, strict=True):
        text = " ".join(name.split())
        left = min(x + _NAME_SIZE / 2, picture.width - face.getlength(text))
        top = min(y, picture.height - 1.25 * _NAME_SIZE)
        place = np.array(pen.textbbox((left, top), text, face))
        if visibility and not intersection(taken, place).any():
            pen.text((left, top), text, "white", face, stroke_width=2, stroke_fill="black")
            taken = np.vstack([taken, place])


class CaptionLayout:
    """Gives each caption a place at its box, where it covers no other caption and buries no object."""

    def __init__(
        self, boxes: Floats, size: Size, reserved: Sequence[Rectangle] = (), corners: Floats | None = None
    ) -> None:
        self._boxes = boxes.astype(float)
        self._corners = corners
        self._size = size
        self._hidden = np.zeros(len(boxes))
        self._captions = np.vstack([np.zeros_like(self._boxes), *reserved])

    def place(self, index: int, width: float, height: float) -> list[float] | None:
        """Take the place that hides least for the caption of one box, if there is any."""
        anchor = self._boxes[index]
        if self._corners is not None:  # the corners of its envelope may be far from a rotated box
            anchor = np.tile(
                min(self._corners[index].tolist(), key=lambda point: (round(point[1]), point[0])), 2
            )
        places = self._places(anchor, width, height)
        reach = np.concatenate([places[:, :2].min(axis=0), places[:, 2:].max(axis=0)])
        near = np.flatnonzero(intersection(self._boxes, reach))
        captions = self._captions[intersection(self._captions, reach) > 0]
        boxes = self._boxes[near]
        hides = ratio(intersection(places[:, None], boxes), area(boxes))  # [places, near]
        is_free = ~intersection(places[:, None], captions).any(axis=1)
        is_free &= (self._hidden[near] + hides <= _MAX_HIDDEN).all(axis=1)
        if not is_free.any():
            return None
        costs = hides.sum(axis=1) + _LATER_PLACE_COST * np.arange(len(places))
        best = np.where(is_free, costs, np.inf).argmin()
        self._hidden[near] += hides[best]
        self._captions[index] = places[best]
        return places[best].tolist()

    def _places(self, box: Floats, width: float, height: float) -> Floats:
        """Above the box, inside its top, below it, inside its bottom and beside it, all in the picture."""
        x1, y1, x2, y2 = box
        corners = [(x, y) for y in (y1 - height, y1, y2, y2 - height) for x in (x1, x2 - width)]
        corners += [(x2, y1), (x1 - width, y1)]
        moved = np.minimum(corners, np.subtract(self._size, (width, height))).clip(0)
        return np.hstack([moved, moved + np.array([width, height])])


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu Sans, which has the accents and alphabets that Pillow's own font lacks."""
    package = find_spec("matplotlib")  # found, not imported, which takes a while
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def draw_masks(picture: Image.Image, shapes: Sequence[Shape | None], labels: Ints, source: Size) -> None:
    """Draw on the picture itself the shapes of an image of the size `source`. Earlier lie on top."""
    resize = Transform.resize(source, Size(*picture.size))
    width = min(-(-max(picture.size) // _PIXELS_PER_LINE_WIDTH), _MAX_LINE_WIDTH)
    for shape, label in reversed(list(zip(shapes, labels.tolist(), strict=True))):
        if shape is not None:
            draw_mask(picture, shape.transformed(resize), class_colour(label), width)


def draw_mask(
    picture: Image.Image, shape: Shape, colour: str | tuple[int, ...], line_width: int, tint: int = _TINT
) -> None:
    patch = shape.patch(Size(*picture.size))
    if patch.pixels.size:
        opacity = np.where(_eroded(patch.pixels, line_width), np.uint8(tint), patch.pixels * np.uint8(255))
        picture.paste(colour, patch.box, Image.fromarray(opacity))


def _eroded(mask: Flags, steps: int) -> Flags:
    for _ in range(steps):
        padded = np.pad(mask, 1)
        mask = mask & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return mask
