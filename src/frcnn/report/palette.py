"""A colour for each class."""

from functools import cache
from itertools import product

import numpy as np

Colour = tuple[int, int, int]

_FIRST = (255, 221, 0)
_COUNT = 256
_MIN_LUMINANCE = 0.27  # black text then has a contrast of 6 to 1
_MIN_SPREAD = 85  # between the channels, since greys are lost on a photo


def class_colour(label: int) -> Colour:
    """A colour that is light enough to carry black text. The fewer the classes, the more they differ."""
    return _palette()[label % _COUNT]


@cache
def _palette() -> list[Colour]:
    """Glasbey's method: each colour is the one that lies farthest from all before it."""
    colours = np.array(list(product(range(0, 256, 17), repeat=3)))
    linear = (colours / 255) ** 2.2
    usable = (linear @ [0.2126, 0.7152, 0.0722] >= _MIN_LUMINANCE) & (np.ptp(colours, axis=1) >= _MIN_SPREAD)
    # Lightness and two opponent axes, much as in CIELAB, so that a distance is near to what the eye sees.
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ linear[usable].T)
    colours = colours[usable].tolist()
    points = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1)
    chosen = [colours.index(list(_FIRST))]
    distances = np.full(len(points), np.inf)
    while len(chosen) < _COUNT:
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return [tuple(colours[index]) for index in chosen]
