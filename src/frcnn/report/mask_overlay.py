"""Masks on a picture: a tint with a solid edge."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from frcnn.report.palette import class_colour
from frcnn.structures.boxes import Flags, Ints, Size
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform

_TINT = 90  # of 255
_PIXELS_PER_LINE_WIDTH = 500
_MAX_LINE_WIDTH = 6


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
