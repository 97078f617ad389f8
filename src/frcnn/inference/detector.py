"""From images of any size to detections in their own pixels."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from frcnn.core.boxes import Size, clip, rescale
from frcnn.core.detections import Detections
from frcnn.core.errors import ImageError, SettingError
from frcnn.data.images import ImageSource, Pixels, read_image, resized_pixels
from frcnn.inference.backend import DEFAULT_MAX_DETECTIONS, DEFAULT_THRESHOLD, Backend, Found, Selection


@dataclass(frozen=True)
class _Input:
    pixels: Pixels
    size: Size
    original: Size
    path: Path | None


class Detector:
    """A trained model, ready to use. `frcnn.load` and `frcnn.train` make one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def classes(self) -> tuple[str, ...]:
        return self._backend.classes

    def detect(
        self,
        image: ImageSource,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
    ) -> Detections:
        """Find the objects that score `threshold` or more in a file, a Pillow image or an RGB array."""
        return next(self.detect_many([image], threshold, classes=classes, max_detections=max_detections))

    def detect_many(
        self,
        images: Iterable[ImageSource],
        threshold: float = DEFAULT_THRESHOLD,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
        on_error: Callable[[ImageError], None] | None = None,
    ) -> Iterator[Detections]:
        """Like `detect`, lazily and in order. Given `on_error`, an unreadable image is skipped."""
        if isinstance(images, str | os.PathLike):
            raise SettingError(f"detect_many takes several images; for {images} alone, use detect")
        if not 0 <= threshold <= 1:
            raise SettingError(f"the threshold must be between 0 and 1, not {threshold}")
        if max_detections < 1:
            raise SettingError(f"the most detections must be 1 or more, not {max_detections}")
        selection = Selection(threshold, max_detections, None if classes is None else self._labels(classes))
        return self._run(self._inputs(images, on_error), selection)

    def _labels(self, names: Iterable[str]) -> frozenset[int]:
        wanted = {names} if isinstance(names, str) else set(names)
        if unknown := wanted - set(self.classes):
            raise SettingError(
                f"the model has no class {min(unknown)!r}; its classes are {', '.join(self.classes)}"
            )
        return frozenset(map(self.classes.index, wanted))

    def _inputs(
        self, images: Iterable[ImageSource], on_error: Callable[[ImageError], None] | None
    ) -> Iterator[_Input]:
        for source in images:
            try:
                image = read_image(source)
            except ImageError as error:
                if on_error is None:
                    raise
                on_error(error)
                continue
            size = self._backend.input.size_for(Size(*image.size))
            path = Path(source) if isinstance(source, str | os.PathLike) else None
            yield _Input(resized_pixels(image, size), size, Size(*image.size), path)

    def _run(self, inputs: Iterator[_Input], selection: Selection) -> Iterator[Detections]:
        while window := list(islice(inputs, self._backend.batch_size)):
            # Only images of one size share a batch, so that no padding makes a result depend on its company.
            for _, group in groupby(window, key=lambda item: item.size):
                batch = list(group)
                results = self._backend(np.stack([item.pixels for item in batch]), selection)
                for item, found in zip(batch, results, strict=True):
                    yield to_detections(found, self.classes, item.size, item.original, item.path)


def to_detections(
    found: Found, classes: tuple[str, ...], size: Size, original: Size, path: Path | None
) -> Detections:
    """Carry what was found in an input of one size back to the original image."""
    boxes = clip(rescale(found.boxes, size, original), original)
    return Detections(boxes, found.scores, found.labels, classes, *original, path)
