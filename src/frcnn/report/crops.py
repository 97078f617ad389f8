"""A close look at each error."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.images import read_image
from frcnn.evaluation.analysis.examples import Example
from frcnn.report.inputs import ReportInput
from frcnn.report.overlay import draw_keypoints, draw_mask
from frcnn.report.saving import base64_jpeg
from frcnn.structures.boxes import Size
from frcnn.structures.keypoints import Link, moved_keypoints
from frcnn.structures.transform import Transform
from frcnn.utils.errors import ImageError
from frcnn.utils.iteration import grouped

_SIDE = 220
_CONTEXT = 1.5
_MIN_VIEW = 64
_DETECTED = "#ff3b30"
_TRUE = "#30e060"
_WIDTHS = {_TRUE: 6, _DETECTED: 4}  # the truth still shows under a detection that fits it
_TINT = 50  # of 255


class Picture(NamedTuple):
    jpeg: str = ""
    """In base64."""
    reason: str = ""
    """Why there is none."""


def pictures_of(examples: Iterable[Example], report_input: ReportInput) -> dict[Example, Picture]:
    """Each example's crop. An image is decoded once, however many examples it holds."""
    by_image = grouped((example.image, example) for example in examples)
    links = skeleton.links if (skeleton := report_input.dataset.skeleton) else ()
    pictures: dict[Example, Picture] = {}
    for index, held in by_image.items():
        try:
            image = read_image(report_input.dataset.samples[index].path)
        except ImageError as error:
            pictures |= dict.fromkeys(held, Picture(reason=str(error)))
        else:
            # With JPEG's usual subsampling, a thin line would lose its colour.
            pictures |= {
                example: Picture(base64_jpeg(crop(image, example, links), subsampling=0)) for example in held
            }
    return pictures


def crop(image: Image.Image, example: Example, links: Sequence[Link] = ()) -> Image.Image:
    """A square around an error, with the detection in red and the true object in green."""
    boxes = {_TRUE: example.true_box, _DETECTED: example.box}
    masks = {_TRUE: example.true_mask, _DETECTED: example.mask}
    keypoints = {_TRUE: example.true_keypoints, _DETECTED: example.keypoints}
    if example.score is None:  # it is an object, not a detection
        keypoints = {_TRUE: example.keypoints}
        boxes = {_TRUE: example.box}
        masks = {_TRUE: example.mask}
    corners = {
        colour: np.sort(np.clip(np.reshape(box, (2, 2)), 0, image.size), axis=0)
        for colour, box in boxes.items()
        if box
    }
    points = np.concatenate(list(corners.values()))
    side = min(max(_CONTEXT * np.ptp(points, axis=0).max(), _MIN_VIEW), max(image.size))
    room = np.array(image.size) - side
    # The square slides to stay inside the image, and is centred on it along a side that is too short.
    wanted = (points.min(axis=0) + points.max(axis=0) - side) / 2
    origin = np.where(room < 0, room / 2, np.clip(wanted, 0, abs(room))).round().astype(int)
    low = origin.clip(0)
    high = np.minimum(origin + round(side), image.size)
    scale = _SIDE / side
    part = image.resize(tuple(((high - low) * scale).round().clip(1).astype(int)), box=(*low, *high))
    picture = Image.new("RGB", (_SIDE, _SIDE), "#222")
    picture.paste(part, tuple(((low - origin) * scale).round().astype(int)))
    view = Transform((*origin, *(origin + side)), Size(_SIDE, _SIDE))
    # Black goes first and is wider, which gives each line an edge that any background shows.
    strokes = [(whose, "black", _WIDTHS[whose] + 2, 0) for whose in corners]
    strokes += [(whose, whose, _WIDTHS[whose], _TINT) for whose in corners]
    for whose, colour, width, tint in strokes:
        if mask := masks[whose]:
            draw_mask(picture, mask.transformed(view), colour, width, tint)
        else:
            corners_in_view = ((corners[whose] - origin) * scale).ravel().tolist()
            ImageDraw.Draw(picture).rectangle(corners_in_view, outline=colour, width=width)
    for whose in filter(keypoints.get, corners):
        # Every point of a detection is scored, however doubtful.
        shown = moved_keypoints(view, np.array(keypoints[whose])) + np.array([0, 0, whose == _DETECTED])
        draw_keypoints(picture, shown, links, whose, 2)
    return picture
