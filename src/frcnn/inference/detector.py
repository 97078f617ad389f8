"""From images of any size to detections in their own pixels."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from frcnn.core.boxes import Floats, Size, clip, rescale
from frcnn.core.detections import Detections
from frcnn.core.errors import ImageError, SettingError, needing_extra
from frcnn.core.files import PathLike
from frcnn.core.tiles import Tile, merge, tiles_of
from frcnn.data.images import ImageSource, Pixels, read_image, resized_pixels, sampled_pixels
from frcnn.inference.backend import DEFAULT_MAX_DETECTIONS, DEFAULT_THRESHOLD, Backend, Found, Selection
from frcnn.inference.proposers import PROPOSAL_CLASSES, Proposer

_MERGING_IOU = 0.5


@dataclass(frozen=True)
class _Image:
    size: Size
    path: Path | None
    tiles: list[Tile]


@dataclass(frozen=True)
class _Input:
    pixels: Pixels
    size: Size
    tile: Tile
    image: _Image
    regions: Floats | None


class Detector:
    """A trained model, ready to use. `frcnn.load` and `frcnn.train` make one."""

    def __init__(self, backend: Backend, tile: int | None = None, proposer: Proposer | None = None) -> None:
        self._backend, self._tile = backend, backend.input.tile if tile is None else tile
        self._proposer = proposer
        if proposer and self._tile:
            raise SettingError("tiles need the RPN's proposals; add --tile 0")

    @property
    def classes(self) -> tuple[str, ...]:
        return self._backend.classes

    def detect(
        self,
        image: ImageSource,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
    ) -> Detections:
        """Find the objects that score `threshold` or more in a file, a Pillow image or an RGB array.

        Without `max_detections` there are at most 300 in the image, or in each of its tiles.
        """
        return next(self.detect_many([image], threshold, classes=classes, max_detections=max_detections))

    def detect_many(
        self,
        images: Iterable[ImageSource],
        threshold: float = DEFAULT_THRESHOLD,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
        on_error: Callable[[ImageError], None] | None = None,
    ) -> Iterator[Detections]:
        """Like `detect`, lazily and in order. Given `on_error`, an unreadable image is skipped."""
        if isinstance(images, str | os.PathLike):
            raise SettingError(f"detect_many takes several images; for {images} alone, use detect")
        if not 0 <= threshold <= 1:
            raise SettingError(f"the threshold must be between 0 and 1, not {threshold}")
        if max_detections is not None and max_detections < 1:
            raise SettingError(f"the most detections must be 1 or more, not {max_detections}")
        labels = None if classes is None else self._labels(classes)
        selection = Selection(threshold, max_detections or DEFAULT_MAX_DETECTIONS, labels)
        inputs = self._inputs(images, on_error)
        # Only from a list, since what a caller's generator gives next may depend on the last result.
        if isinstance(images, Sequence) and len(images) > 1:
            inputs = _read_ahead(inputs, self._backend.batch_size)
        return (found[:max_detections] for found in self._run(inputs, selection))

    def propose(self, image: ImageSource) -> Detections:
        """The regions that the head would be given, best first, all of the class `object`."""
        return next(self._run(self._inputs([image], None), Selection(0, proposals=True)))

    def detect_video(
        self,
        path: PathLike,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        every: int = 1,
        out: PathLike | None = None,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
    ) -> Iterator[Detections]:
        """Lazily detect in every n-th frame, and draw a copy of the video to the MP4 file `out`."""
        if every < 1:
            raise SettingError(f"the step between frames must be 1 or more, not {every}")
        with needing_extra("video"):
            from frcnn.inference.video import watch

        names = classes if classes is None or isinstance(classes, str) else list(classes)
        detect = partial(self.detect, threshold=threshold, classes=names, max_detections=max_detections)
        return watch(Path(path), detect, every, None if out is None else Path(out))

    def _labels(self, names: Iterable[str]) -> frozenset[int]:
        wanted = {names} if isinstance(names, str) else set(names)
        if unknown := wanted - set(self.classes):
            raise SettingError(
                f"the model has no class {min(unknown)!r}; its classes are {', '.join(self.classes)}"
            )
        return frozenset(map(self.classes.index, wanted))

    def _inputs(
        self, sources: Iterable[ImageSource], on_error: Callable[[ImageError], None] | None
    ) -> Iterator[_Input]:
        for source in sources:
            try:
                picture = read_image(source)
            except ImageError as error:
                if on_error is None:
                    raise
                on_error(error)
                continue
            path = Path(source) if isinstance(source, str | os.PathLike) else None
            image = _Image(Size(*picture.size), path, tiles_of(Size(*picture.size), self._tile))
            for tile in image.tiles:
                size = self._backend.input.size_for(tile.size)
                resize = resized_pixels if self._backend.input.antialias else sampled_pixels
                regions = rescale(self._proposer(picture, path), image.size, size) if self._proposer else None
                yield _Input(resize(picture, size, tile.window), size, tile, image, regions)

    def _run(self, inputs: Iterator[_Input], selection: Selection) -> Iterator[Detections]:
        parts, classes = [], PROPOSAL_CLASSES if selection.proposals else self.classes
        while window := list(islice(inputs, self._backend.batch_size)):
            # Only inputs of one size share a batch, so that no padding makes a result depend on its company.
            for _, group in groupby(window, key=lambda item: item.size):
                batch = list(group)
                regions = tuple(item.regions for item in batch if item.regions is not None)
                results = self._backend(
                    np.stack([item.pixels for item in batch]), replace(selection, regions=regions)
                )
                for item, found in zip(batch, results, strict=True):
                    parts.append(to_detections(found, classes, item.size, item.tile.size, item.image.path))
                    if len(parts) == len(item.image.tiles):
                        yield parts[0] if len(parts) == 1 else _merged(item.image.tiles, parts)
                        parts = []


def _read_ahead(inputs: Iterator[_Input], count: int) -> Iterator[_Input]:
    """The same inputs, of which the next `count` are decoded while the network works on the last."""
    with ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, inputs, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, inputs, None))
            yield item


def _merged(tiles: list[Tile], parts: list[Detections]) -> Detections:
    """One image's detections, from each tile's in its own pixels."""
    parts = [part[tile.answers_for(part.boxes)] for tile, part in zip(tiles, parts, strict=True)]
    whole = replace(
        parts[-1],
        boxes=np.concatenate([part.boxes + tile.offset for tile, part in zip(tiles, parts, strict=True)]),
        scores=np.concatenate([part.scores for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
    )
    return whole[merge(tiles, whole.boxes, whole.scores, whole.labels, _MERGING_IOU)]


def to_detections(
    found: Found, classes: tuple[str, ...], size: Size, original: Size, path: Path | None
) -> Detections:
    """Carry what was found in an input of one size back to the original image."""
    boxes = clip(rescale(found.boxes, size, original), original)
    return Detections(boxes, found.scores, found.labels, classes, *original, path)
