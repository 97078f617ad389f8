"""Keypoints, and the skeleton that says what each one is.

An object's keypoints are [K, 3] rows of x, y and a third number. For a detection that is a score. For a
label it is COCO's visibility: 0 where the point was not labelled, 1 where it is hidden, and 2 where it shows.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from frcnn.structures.boxes import Floats
from frcnn.structures.transform import Transform

MIN_KEYPOINT_SCORE = 0.5
"""Of a point that is drawn, or written as a label."""
Link = tuple[int, int]

_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")  # as in l_eye
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class Skeleton:
    names: tuple[str, ...]
    links: tuple[Link, ...] = ()
    """The pairs of points, counted from 0, between which a line is drawn."""
    flip: tuple[int, ...] | None = None
    """The point that each becomes in a mirror, if that is known."""
    sigmas: tuple[float, ...] | None = None
    """Each point's tolerance in the object keypoint similarity (OKS), if the labels state it."""

    @classmethod
    def of(
        cls,
        names: Iterable[object],
        links: Iterable[Sequence[int]] = (),
        flip: Sequence[int] = (),
        sigmas: Sequence[float] = (),
    ) -> Self:
        """From what a file says. What does not fit the names is not taken, and they may show the pairs."""
        texts = tuple(str(name).strip() for name in names)
        numbers = list(range(len(texts)))
        if len(set(texts) - {""}) < len(texts):
            texts = tuple(map(str, numbers))
        # Roboflow writes each point as its own mirror image, whatever the truth.
        is_flip = sorted(flip) == numbers != list(flip)
        return cls(
            texts,
            tuple((link[0], link[1]) for link in links if len(link) == 2 and set(link) <= set(numbers)),
            tuple(flip) if is_flip else _flip_by_names(texts),
            tuple(sigmas) if len(sigmas) == len(texts) and all(0 < x < np.inf for x in sigmas) else None,
        )

    @classmethod
    def numbered(cls, count: int) -> Self:
        return cls.of(range(count))

    @classmethod
    def union(cls, skeletons: Iterable[Self]) -> Self:
        """One for several classes or files, in which points of the same name are the same point."""
        parts = list(dict.fromkeys(skeletons))
        if len(parts) == 1:
            return parts[0]
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        links: list[Link] = []
        flip: dict[int, int] = {}
        sigmas: dict[int, float] = {}
        for part in parts:
            places = list(map(names.index, part.names))
            links += [(places[start], places[end]) for start, end in part.links]
            flip |= {place: places[other] for place, other in zip(places, part.flip or (), strict=False)}
            sigmas |= zip(places, part.sigmas or (), strict=False)
        return cls.of(
            names, dict.fromkeys(links), [flip[n] for n in sorted(flip)], [sigmas[n] for n in sorted(sigmas)]
        )

    def arranged(self, keypoints: Floats, names: Sequence[str]) -> Floats:
        """[..., K, 3] keypoints of these names, in this skeleton's order. Its others are not labelled."""
        if names == self.names:
            return keypoints
        arranged = np.zeros((*keypoints.shape[:-2], len(self.names), 3))
        arranged[..., list(map(self.names.index, names)), :] = keypoints
        return arranged


def _flip_by_names(names: Sequence[str]) -> tuple[int, ...] | None:
    folded = [name.casefold() for name in names]
    mirrored = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in folded]
    return tuple(map(folded.index, mirrored)) if mirrored != folded and set(mirrored) == set(folded) else None


def moved_keypoints(transform: Transform, keypoints: Floats) -> Floats:
    """The points keep their order. In a mirror, the caller swaps left and right."""
    return np.concatenate([transform.points(keypoints[..., :2]), keypoints[..., 2:]], axis=-1)


_PAIRS = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
_OF_HEAD = ((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6))
_OF_TRUNK = ((5, 6), (5, 11), (6, 12), (11, 12))
_OF_LIMBS = tuple((joint, joint + 2) for joint in (5, 6, 7, 8, 11, 12, 13, 14))
COCO_PERSON = Skeleton.of(
    ["nose", *(f"{side}_{part}" for part in _PAIRS for side in ("left", "right"))],
    _OF_HEAD + _OF_TRUNK + _OF_LIMBS,
    sigmas=[0.026, *(sigma for sigma in _PAIRS.values() for _ in "lr")],
)
