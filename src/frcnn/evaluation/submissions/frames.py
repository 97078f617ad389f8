"""Finding the frames of a video among the truth's images."""

import re
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from frcnn.data.builder import natural_order
from frcnn.data.dataset import Sample
from frcnn.data.files import written_path
from frcnn.data.images import is_image
from frcnn.evaluation.results import UNKNOWN, NameResolver
from frcnn.structures.boxes import Ints
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError
from frcnn.utils.iteration import grouped

_NUMBERED = re.compile(r"(.*?)[-_. ]*(?:frame[-_ ]?)?(\d{1,9})")


def locate(resolver: NameResolver, names: Sequence[str], frames: Sequence[int | None], where: str) -> Ints:
    """The image of each entry, from its photo or video and its frame, which counts from 0 or is None.

    A frame that the truth lacks is `UNKNOWN`, since a video is often labelled only in part.
    """
    images = np.full(len(names), UNKNOWN)
    rows_of = grouped((name, row) for row, name in enumerate(names))
    for name, rows in rows_of.items():
        numbers = np.array([frames[row] or 0 for row in rows])
        path = written_path(name)
        if is_image(path) or frames[rows[0]] is None:  # labels belong to the first page of a TIFF
            images[rows] = np.where(numbers == numbers.min(), resolver.image_at(name, where), UNKNOWN)
            if numbers.min() < numbers.max():
                log.warning("%s has several pages of %s; only the first was scored", where, name)
        else:
            images[rows] = frames_of(resolver, path, numbers, where, is_alone=len(rows_of) == 1)
    return images


def frames_of(resolver: NameResolver, video: PurePath, frames: Ints, where: str, *, is_alone: bool) -> Ints:
    """The images of one video's frames. If the results have no other video, its name need not fit."""
    samples = resolver.dataset.samples
    members = named_after(samples, video.name) or named_after(samples, video.stem)
    is_named = bool(members)
    if not is_named and is_alone:
        members = list(range(len(samples)))
    if len({samples[image].path.parent for image in members}) != 1:
        raise DatasetError(
            f"{where}: the video {video.stem!r} fits {'several' if is_named else 'none'} of the folders "
            "being scored; name it after the folder of its frames, and check the split"
        )
    if not is_named:
        folder = samples[0].path.parent
        log.warning("%s: the images in %s were taken for the frames of %s", where, folder, video.stem)
    image_of = _by_frame(resolver, members, int(frames.max()), where)
    images = np.array([image_of.get(frame, UNKNOWN) for frame in frames.tolist()], int)
    if lacking := len(np.unique(frames[images == UNKNOWN])):
        log.warning(
            "%s has %d frame(s) of %s that the truth lacks; they were not scored", where, lacking, video.stem
        )
    return images


def named_after(samples: Sequence[Sample], video: str) -> list[int]:
    """Those like `VIDEO_000012.jpg`, or else those in `VIDEO` or in a folder of it, such as `img1`."""
    stems = (_NUMBERED.fullmatch(sample.path.stem) for sample in samples)
    return [image for image, stem in enumerate(stems) if stem and stem[1] == video] or [
        image for image, sample in enumerate(samples) if video in sample.path.absolute().parts[-3:-1]
    ]


def _by_frame(resolver: NameResolver, members: list[int], last_frame: int, where: str) -> dict[int, int]:
    """The images by their frames, from 0. Their names may count from 0 or from 1, or not at all."""
    samples = resolver.dataset.samples
    members = sorted(members, key=lambda image: natural_order(samples[image].path.stem))
    is_mot = resolver.dataset.format == "mot"  # whose ids end in the frame, whatever the files are called
    names = (str(samples[image].id) if is_mot else samples[image].path.stem for image in members)
    numbers = [int(numbered[2]) for numbered in map(_NUMBERED.fullmatch, names) if numbered]
    first = int(is_mot or 0 not in numbers)
    by_number = {number - first: image for number, image in zip(numbers, members, strict=False)}
    if is_mot or list(by_number) == list(range(len(members))):
        return by_number
    goes_by_number = len(by_number) == len(members) and last_frame >= len(members)
    log.warning(
        "%s: %s and its like are not numbered one by one from 0 or 1; they were taken as frames %s",
        where,
        samples[members[0]].path,
        f"by their numbers, the video's first being {first}"
        if goes_by_number
        else "in the order of their names",
    )
    return by_number if goes_by_number else dict(enumerate(members))
