"""Setting groups of images aside for validation, such that more images change no earlier one's side."""

import hashlib
import math
from itertools import takewhile

import numpy as np

from frcnn.data.files import numbered_name, roboflow_original
from frcnn.data.groups import Groups
from frcnn.data.objects import is_ordinary
from frcnn.structures.boxes import Flags, Ints
from frcnn.utils.console import note
from frcnn.utils.iteration import grouped

_LONG_CLIP = 100  # images
_GAP_FRACTION = 1 / 3  # of a clip's held-out frames


def hold_out(
    groups: Groups, pool: Flags, learned: Flags, held_before: Flags, fraction: float
) -> tuple[Flags, Flags]:
    """Which images of the `pool` to learn from, and which to validate on.

    The starting weights have `learned` some of the images, and were validated on those `held_before`.
    """
    split = _Split(groups, pool)
    is_new = pool & ~learned & ~held_before
    new_count = int(is_new.sum())
    fresh = []
    clips = []
    for members in _members(groups, pool):
        new = int(is_new[members].sum())
        if new == len(members) and _fits(new, new_count, fraction):
            fresh.append(members)
        elif new < len(members) and not learned[members].any() and 2 * new <= len(members):
            split.hold(members)
        elif not _fits(len(members), int(pool.sum()), fraction):
            clips.append(members)

    is_short = not _draw(split, fresh, new_count, fraction)
    ends = [
        split.hold_end(members, learned, fraction)
        for members in clips
        if (is_short and is_new[members].any()) or held_before[members].any()
    ]
    if any(ends):
        note("Too many images are of one clip or one view to hold them all out, so the last by name are.")
    return split.train, split.held


def _members(groups: Groups, pool: Flags) -> list[Ints]:
    """The images of each group, in the order of their names."""
    images = np.flatnonzero(pool).tolist()
    by_name = sorted(images, key=lambda image: numbered_name(groups.samples[image].path))
    members = grouped((groups.labels[image], image) for image in by_name)
    return [np.array(images) for images in members.values()]


def _most(count: int, fraction: float) -> float:
    """How many images may be held out: twice as many as are wanted, but never nearly all."""
    return min(math.ceil(2 * fraction * count), count * (1 + fraction) / 2)


def _fits(size: int, count: int, fraction: float) -> bool:
    """Whether a group can be held out whole. A short clip may be as much as half of the images."""
    return size <= max(_most(count, fraction), min(count / 2, _LONG_CLIP))


def _draw(split: "_Split", fresh: list[Ints], count: int, fraction: float) -> bool:
    """Hold out a fraction of some groups, which are among `count` images. Says whether that gave enough."""
    lots = sorted((_lot(split.groups, members[0]), index) for index, members in enumerate(fresh))
    fewest = fraction * count / 2
    most = _most(count, fraction)
    held = 0
    for lot, index in lots:
        if lot < fraction and held + len(fresh[index]) <= most:
            held += split.hold(fresh[index])
    # Among few groups, the lots may give too few images, or none with an object. The next in line make it up.
    for limit in (most, count / 2):
        for _, index in lots:
            is_wanted = held < fewest if split.has_objects else split.class_counts(fresh[index]).any()
            if is_wanted and held + len(fresh[index]) <= limit:
                held += split.hold(fresh[index])
    return held >= fewest and split.has_objects


def _lot(groups: Groups, image: int) -> float:
    """A number from 0 to 1 that depends on the image alone. Roboflow's exports differ in their bytes."""
    original = roboflow_original(groups.samples[image].path)
    digest = hashlib.sha256(ascii(original).encode()).digest() if original else groups.digests[image]
    return int.from_bytes(digest[:4]) / 2**32


class _Split:
    def __init__(self, groups: Groups, pool: Flags) -> None:
        self.groups = groups
        self.train = pool.copy()
        self.held = np.zeros_like(pool)
        self.has_objects = False
        self._classes = [np.unique(s.objects["label"][is_ordinary(s.objects)]) for s in groups.samples]
        self._left = np.bincount(self._labels(np.flatnonzero(pool)))

    def class_counts(self, images: Ints) -> Ints:
        """How many of these images each class is in."""
        return np.bincount(self._labels(images), minlength=len(self._left))

    def hold(self, images: Ints) -> int:
        """Hold images out, unless they are the last of a class. Returns how many were."""
        if not self._take_from_training(images):
            return 0
        self.held[images] = True
        self.has_objects |= bool(self.class_counts(images).any())
        return len(images)

    def hold_end(self, clip: Ints, learned: Flags, fraction: float) -> int:
        """Hold out a clip's last frames, and leave a gap before them. Returns how many were held out."""
        copies = grouped((self.groups.photos[image], image) for image in clip)
        # The first frame is always learned from.
        frames = [np.array(images) for images in copies.values()][:0:-1]
        frames = list(takewhile(lambda images: not learned[images].any(), frames))
        wanted = math.ceil(fraction * len(copies))
        held = sum(map(self.hold, frames[:wanted]))
        is_near = self.groups.are_like(self.held)
        for images in frames[wanted:][: math.ceil(_GAP_FRACTION * wanted)]:
            if is_near[images].any():
                self._take_from_training(images)
        return held

    def _take_from_training(self, images: Ints) -> bool:
        counts = self.class_counts(images)
        if not self.train[images].all() or (counts >= np.maximum(self._left, 1)).any():
            return False
        self._left -= counts
        self.train[images] = False
        return True

    def _labels(self, images: Ints) -> Ints:
        return np.concatenate([np.zeros(0, np.int64), *(self._classes[image] for image in images)])
