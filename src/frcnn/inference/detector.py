"""From images of any size to detections in their own pixels."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from PIL import Image

from frcnn.config.spec import PixelRange
from frcnn.data.detections import Detections, known_classes
from frcnn.data.images import (
    ImageSource,
    Pixels,
    is_one_image,
    pixel_range_of,
)
from frcnn.inference.backend import UNLIMITED, Backend, Selection
from frcnn.inference.pipeline import Detect, SourceResults, detect_in_pages, detect_in_video, run_pipeline
from frcnn.inference.sinks.drawings import drawn_copy
from frcnn.inference.sources import is_tiff
from frcnn.inference.thresholds import Threshold, by_class, with_default
from frcnn.structures.boxes import MERGING_IOU, Floats, Size, clip, iou
from frcnn.structures.corners import envelopes, squared
from frcnn.structures.instances import ArrayInstances, transformed, without_duplicates
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.provenance import Provenance
from frcnn.structures.tiles import Tile, merge, tiles_of
from frcnn.structures.transform import Transform
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import shortened
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.files import PathLike
from frcnn.utils.iteration import grouped, map_ahead, read_ahead
from frcnn.video.streams import Source, as_source
from frcnn.video.tracking.tracker import Tracker

_Job = Callable[[Pixels, Sequence[Floats]], list[ArrayInstances]]

Proposer = Callable[[Image.Image, Path | None], Floats]
"""Gives an image's [R, 4] proposals in its own pixels, best first. The path is that of its file."""

PROPOSAL_CLASSES = ("object",)
_BATCHES_IN_A_WINDOW = 6  # among whose images those of one shape are looked for


@dataclass(frozen=True)
class _Image:
    size: Size
    path: Path | None
    tiles: list[Tile]

    def detections(self, by_tile: list[ArrayInstances], classes: tuple[str, ...]) -> Detections:
        whole = by_tile[0] if len(by_tile) == 1 else merge(self.tiles, by_tile, MERGING_IOU)
        return Detections.from_instances(whole, classes, self.size, self.path)


@dataclass(frozen=True, eq=False)
class _Input:
    """One tile of an image, or the whole of it, as the network takes it."""

    pixels: Pixels
    transform: Transform
    image: _Image
    proposals: Floats | None


@dataclass(frozen=True)
class Origin:
    """What a report calls a model, and the flags that it was loaded with."""

    name: str = "a model"
    options: tuple[str, ...] = ()
    path: Path | None = None
    """Where its weights are, which the back end may have changed for speed."""
    modified: int | None = None
    """When that file was written."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Those that `frcnn.load` was given."""


class Detector:
    """A trained model, ready to use. `frcnn.load` and `frcnn.train` make one."""

    def __init__(
        self,
        backend: Backend,
        tile: int | None = None,
        proposer: Proposer | None = None,
        origin: Origin | None = None,
        agnostic_nms: bool = False,
    ) -> None:
        self._backend = backend
        self._feeder = backend.feeder
        self._tile = backend.input.tile if tile is None else tile
        self._proposer = proposer
        self._origin = origin or Origin()
        self._agnostic_nms = agnostic_nms
        self._omits_masks = False
        self._pixel_range = backend.input.pixel_range
        if proposer and self._tile:
            raise SettingError("proposals from outside the network cannot be cut into tiles; add --tile 0")

    def __repr__(self) -> str:
        return f"<Detector of {shortened(self.classes)}>"

    @property
    def classes(self) -> tuple[str, ...]:
        return self._backend.classes

    @property
    def gives_masks(self) -> bool:
        return not self._omits_masks and self._backend.gives_masks

    @property
    def skeleton(self) -> Skeleton | None:
        """The names of the keypoints and the links between them, if the model gives keypoints."""
        return getattr(self._backend, "skeleton", None)  # which only some kinds of back end can have

    @property
    def threshold(self) -> float:
        """The default threshold, at which the model counted best when it was calibrated."""
        return self._backend.threshold

    @property
    def best_thresholds(self) -> dict[str, float]:
        """What `threshold="best"` uses: by class, the threshold that had the best F1 in validation."""
        stored = self._backend.best_thresholds
        return {name: threshold for name, threshold in stored.items() if threshold is not None}

    @explains_arguments
    def detect(
        self,
        image: ImageSource,
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
        bgr: bool = False,
    ) -> Detections:
        """Find the objects in a file, its bytes, a file object, a Pillow image, an array or a tensor.

        `threshold` is the lowest score to keep, if not the model's own: a number, a mapping by class, or
        "best" for those of highest F1. `bgr` says that an array or a tensor has OpenCV's order of channels.
        """
        return next(
            self.detect_many([image], threshold, classes=classes, max_detections=max_detections, bgr=bgr)
        )

    @explains_arguments
    def detect_many(
        self,
        images: Iterable[ImageSource],
        threshold: Threshold = None,
        *,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
        bgr: bool = False,
        on_error: Callable[[ImageError], None] | None = None,
    ) -> Iterator[Detections]:
        """Like `detect`, lazily and in order. Given `on_error`, an unreadable image is skipped."""
        if is_one_image(images) or not isinstance(images, Iterable):
            given = images if isinstance(images, str | os.PathLike) else f"this {type(images).__name__}"
            raise SettingError(f"detect_many takes several images; for {given} alone, use detect")
        if max_detections is not None and not (
            isinstance(max_detections, Integral) and 1 <= max_detections <= UNLIMITED
        ):
            raise SettingError(
                f"the limit on detections must be 1 or more and below 2**63, not {max_detections!r}"
            )
        thresholds = thresholds_of(self, threshold)
        wanted = self.classes if classes is None else known_classes(classes, self.classes)
        selection = Selection.of(
            [thresholds[name] if name in wanted else math.inf for name in self.classes],
            UNLIMITED if self._agnostic_nms else max_detections or UNLIMITED,
            max_masks=0 if self._omits_masks else UNLIMITED,
        )

        def job(pixels: Pixels, proposals: Sequence[Floats]) -> list[ArrayInstances]:
            results = self._backend.detect(pixels, selection.with_near_misses(), proposals)
            if selection.may_be_crowded_out(results):
                results = self._backend.detect(pixels, selection, proposals)
            return results

        def finish(image: _Image, by_tile: list[ArrayInstances]) -> Detections:
            kept = image.detections([found[selection.keeps(found)] for found in by_tile], self.classes)
            weak = image.detections([found[~selection.keeps(found)] for found in by_tile], self.classes)
            if self._agnostic_nms:
                kept = kept[without_duplicates(kept, by_class=False)]
                weak = weak[(iou(weak.boxes, kept.boxes) <= MERGING_IOU).all(axis=1)]
            return replace(
                kept[:max_detections],
                weak=weak,
                model_threshold=self.threshold,
                pixel_range=self._pixel_range,
            )

        inputs = self._inputs(images, bgr, on_error)
        window_size = self._backend.batch_size
        if _may_read_ahead(images):
            window_size *= _BATCHES_IN_A_WINDOW if window_size > 1 else 1
            with self._feeder.selected():  # so that tensors are complete before other threads read them
                inputs = read_ahead(inputs, window_size)
        return (finish(image, by_tile) for image, by_tile in self._run(job, inputs, window_size))

    @explains_arguments
    def propose(self, image: ImageSource, *, bgr: bool = False) -> Detections:
        """The proposals that the box head would be given, best first, all of the class `object`."""
        source, by_tile = next(
            self._run(self._backend.propose, self._inputs([image], bgr, None), self._backend.batch_size)
        )
        return source.detections(by_tile, PROPOSAL_CLASSES)

    @explains_arguments
    def detect_video(
        self,
        path: PathLike | int,
        threshold: Threshold = None,
        *,
        every: int = 1,
        out: PathLike | None = None,
        classes: Iterable[str] | None = None,
        max_detections: int | None = None,
        track: bool | Tracker = False,
        certificate: PathLike | None = None,
    ) -> Iterator[Detections]:
        """Lazily detect in every n-th frame, and draw a copy of the video to the MP4 file `out`.

        `path` may also be a stream's address or a camera's number. Such a source gives its newest frame until
        you leave the loop. With `track` the detections have ids, and a `Tracker` there can also count them.
        `certificate` is a PEM file with a camera's own TLS certificate, or its authority's.
        The pages of a TIFF are taken as frames too, and its copy is a TIFF.
        """
        if not isinstance(track, bool | Tracker):
            raise SettingError(f"track must be True, False or a Tracker, not {track!r}")
        source = as_source(path, certificate)
        if every < 1:
            raise SettingError(f"the step between frames must be 1 or more, not {every}")
        detect = partial(
            self.detect_many,
            threshold=thresholds_of(self, threshold),
            classes=classes if classes is None or isinstance(classes, str) else list(classes),
            max_detections=max_detections,
        )
        tracker = Tracker(threshold=0) if track is True else track or None
        sinks = [] if out is None else [drawn_copy(source, Path(out))]
        opening = detect_in_frames(self, source, detect, every, tracker, gives_skipped=bool(sinks))
        return run_pipeline(opening, sinks)

    @cached_property
    def _best_or_default(self) -> dict[str, float]:
        """Cached, so that its warning is given once."""
        return with_default(self._backend.best_thresholds, self.classes, self.threshold)

    def _inputs(
        self, sources: Iterable[ImageSource], bgr: bool, on_error: Callable[[ImageError], None] | None
    ) -> Iterator[_Input]:
        def read(source: ImageSource) -> Iterable[_Input] | ImageError:
            try:
                picture = self._feeder.read(source, bgr, self._pixel_range)
            except ImageError as error:
                return error
            inputs = self._inputs_of(picture, Path(source) if isinstance(source, str | os.PathLike) else None)
            return inputs if self._tile else list(inputs)

        # Images that need tiles may be vast, so only one is held at a time.
        in_parallel = _may_read_ahead(sources) and not self._tile
        for inputs in map_ahead(read, sources, self._feeder.decoders if in_parallel else 1):
            if not isinstance(inputs, ImageError):
                yield from inputs
            elif on_error:
                on_error(inputs)
            else:
                raise inputs

    def _inputs_of(self, picture: Image.Image, path: Path | None) -> Iterator[_Input]:
        image = _Image(Size(*picture.size), path, tiles_of(Size(*picture.size), self._tile))
        for tile in image.tiles:
            transform = Transform(tile.window, self._backend.input.size_for(tile.size))
            proposals = transform.boxes(self._proposer(picture, path)) if self._proposer else None
            with self._feeder.selected():
                pixels = self._feeder.resized(picture, transform)
            # A vast image must be gone before the caller reads it again to draw.
            if tile is image.tiles[-1]:
                picture = Image.Image()
            yield _Input(pixels, transform, image, proposals)

    def _run(
        self, job: _Job, inputs: Iterator[_Input], window_size: int
    ) -> Iterator[tuple[_Image, list[ArrayInstances]]]:
        """Each image with the results of its tiles, in the pixels of the original."""
        by_tile = []
        while window := list(islice(inputs, window_size)):
            results: dict[_Input, ArrayInstances] = {}
            for alike in grouped(
                (self._feeder.canvas(item.transform.size), item) for item in window
            ).values():
                for start in range(0, len(alike), self._backend.batch_size):
                    batch = alike[start : start + self._backend.batch_size]
                    proposals = [item.proposals for item in batch if item.proposals is not None]
                    with self._feeder.selected():
                        found = job(self._feeder.stacked([item.pixels for item in batch]), proposals)
                    results.update(zip(batch, found, strict=True))
            for item in window:
                by_tile.append(in_original(results[item], item.transform, item.image.size))
                if len(by_tile) == len(item.image.tiles):
                    yield item.image, by_tile
                    by_tile = []


def _may_read_ahead(images: Iterable[ImageSource]) -> bool:
    """Only in a list, since what a caller's generator gives next may depend on the last result."""
    return isinstance(images, Sequence) and len(images) > 1


def detect_in_frames(
    detector: Detector,
    source: Source,
    detect: Detect,
    every: int,
    tracker: Tracker | None,
    gives_skipped: bool,
) -> AbstractContextManager[SourceResults]:
    """Opens a source of several frames. `detect` is the detector's `detect_many`, with its options."""
    if is_tiff(source):
        return detect_in_pages(source, detect, every, tracker, detector._pixel_range)
    return detect_in_video(source, detect, every, tracker, batch_size_of(detector), gives_skipped)


def thresholds_of(detector: Detector, threshold: Threshold) -> dict[str, float]:
    """Every class's threshold, however the user gave them."""
    is_best = isinstance(threshold, str) and threshold == "best"
    return by_class(detector._best_or_default if is_best else threshold, detector.classes, detector.threshold)


def provenance_of(detector: Detector) -> Provenance:
    """Which images the model has seen. This is no method, so that it stays out of the public interface."""
    return detector._backend.provenance


def without_masks(detector: Detector) -> Detector:
    """The same model, which spends no time on masks."""
    twin = copy(detector)
    twin._omits_masks = True
    return twin


def batch_size_of(detector: Detector) -> int:
    return detector._backend.batch_size


def images_read_at_once(detector: Detector) -> int:
    """One on a CPU, so that a few vast images cannot fill its memory."""
    return min(detector._feeder.decoders, batch_size_of(detector))


def pixel_range_in(detector: Detector) -> PixelRange | None:
    return detector._pixel_range


def with_shared_pixel_range(detector: Detector, frames: Sequence[Path]) -> Detector:
    """The same model, to which an object is equally bright in all these images, however deep they are."""
    twin = copy(detector)
    twin._pixel_range = detector._pixel_range or pixel_range_of(frames)
    return twin


def origin_of(detector: Detector) -> Origin:
    return detector._origin


def in_original(found: ArrayInstances, transform: Transform, original: Size) -> ArrayInstances:
    """Carry what was found in a transform's output back to the original image."""
    moved = transformed(found, transform.inverse(original))
    if moved.corners is not None:
        corners = squared(moved.corners)
        moved = replace(moved, boxes=envelopes(corners), corners=corners)
    return replace(moved, boxes=clip(moved.boxes, original))
