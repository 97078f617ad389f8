"""Holding annotations against their images. Each step gives the dataset as mended, and what was wrong."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from frcnn.core.boxes import Floats, Size, sides
from frcnn.core.errors import ImageError
from frcnn.core.rle import Patch
from frcnn.core.shapes import Bitmap, Polygons, Shape
from frcnn.data.dataset import NO_SHAPE, Dataset, Objects, Sample, by_image
from frcnn.data.deferred import DeferredShapes, Drawn
from frcnn.data.images import QUARTER_TURNS, inspect_image
from frcnn.data.outlines import has_outline, load_outlines, without_outlines
from frcnn.data.problems import Fault, Problem

# Tools that count from 0 in a format that counts from 1 overhang by a pixel; that is worth no warning.
_QUIET_OVERHANG = 1.001


def clean(dataset: Dataset, *, outlines: bool = False) -> tuple[Dataset, list[Problem]]:
    """With `outlines` those are read and checked too, and otherwise they are dropped unread."""
    readable, of_images = check_images(dataset if outlines else without_outlines(dataset))
    cleaned, of_boxes = clean_boxes(readable)
    cleaned, of_outlines = load_outlines(cleaned)
    return cleaned, of_images + of_boxes + of_outlines


def check_images(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Leave out the images that cannot be read, and give the others their true size and upright boxes."""
    with ThreadPoolExecutor() as pool:
        checked = list(pool.map(_check_image, dataset.samples))
    return dataset.holding(s for s, _ in checked if s), [problem for _, problem in checked if problem]


def with_sizes(dataset: Dataset) -> Dataset:
    """Look up the sizes that the labels do not give, where the images are at hand."""

    def sized(sample: Sample) -> Sample:
        if not (sample.size and min(sample.size) > 0):
            with suppress(ImageError):
                return replace(sample, size=inspect_image(sample.path)[0])
            return replace(sample, size=None)
        return sample

    return dataset.holding(map(sized, dataset.samples))


def clean_boxes(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Clip the boxes to their images, and drop those that have no area."""
    written = dataset.all_objects()
    limits = np.tile(np.nan_to_num(dataset.sizes(), nan=np.inf), 2)[written["image"]]
    objects = _moved(written, written["box"].clip(0, limits))
    usable = sides(objects["box"]).min(axis=1) > 0
    overhanging = (abs(objects["box"] - written["box"]) > _QUIET_OVERHANG).any(axis=1)
    problems = []
    for index in np.flatnonzero(~usable | overhanging):
        record = written[index]
        sample, corners = dataset.samples[record["image"]], ", ".join(f"{value:g}" for value in record["box"])
        box = f"{sample.source}: the {dataset.classes[record['label']]} at {corners} in {sample.path.name}"
        if usable[index]:
            problems.append(Problem(Fault.OUTSIDE, f"{box} leaves the image; it was clipped"))
        elif (record["sides"] > 0).all():
            problems.append(Problem(Fault.OUTSIDE, f"{box} lies outside the image; it was dropped"))
        else:
            problems.append(Problem(Fault.NO_AREA, f"{box} has no area; it was dropped"))
    dealt = by_image(objects[usable], objects["image"][usable], len(dataset))
    return dataset.holding(
        replace(sample, objects=kept) for sample, kept in zip(dataset.samples, dealt, strict=True)
    ), problems


def _check_image(sample: Sample) -> tuple[Sample | None, Problem | None]:
    try:
        size, orientation = inspect_image(sample.path, decode=True)
    except ImageError as error:
        return None, Problem(Fault.IMAGE, f"{error}; it was left out")
    if sample.size is None or sample.size == size:
        return replace(sample, size=size), None
    if orientation in QUARTER_TURNS and sample.size == size[::-1]:
        objects = _moved(sample.objects, _turn_upright(sample.objects["box"], orientation, size))
        message = (
            f"{sample.source}: the boxes of {sample.path.name} were drawn sideways; they were turned upright"
        )
        shapes = sample.instances().shapes or ()
        if shapes:
            objects["shape"] = np.where(has_outline(objects), np.arange(len(objects)), NO_SHAPE)
            shapes = DeferredShapes(
                sample.source, len(shapes), partial(_turned_shapes, shapes, orientation, size)
            )
        return replace(sample, size=size, objects=objects, shapes=shapes), Problem(Fault.SIZE, message)
    message = (
        f"{sample.source} gives {sample.path.name} the size {sample.size.width}x{sample.size.height}, "
        f"but it is {size.width}x{size.height}; the boxes were taken as they stand"
    )
    return replace(sample, size=size), Problem(Fault.SIZE, message)


def _moved(objects: Objects, boxes: Floats) -> Objects:
    changed = (boxes != objects["box"]).any(axis=1)
    moved = objects.copy()
    moved["box"], moved["sides"][changed] = boxes, sides(boxes[changed])
    return moved


def _turn_upright(boxes: Floats, orientation: int, upright: Size) -> Floats:
    y1, x1, y2, x2 = boxes.T  # every quarter turn is a transposition, then mirrorings
    if orientation in (6, 7):
        x1, x2 = upright.width - x2, upright.width - x1
    if orientation in (7, 8):
        y1, y2 = upright.height - y2, upright.height - y1
    return np.stack([x1, y1, x2, y2], axis=1)


def _turned_shapes(shapes: Sequence[Shape | None], orientation: int, upright: Size) -> list[Drawn]:
    def turned(index: int) -> Shape | None:
        if (shape := shapes[index]) is None:
            return None
        if isinstance(shape, Polygons):  # a point is a box of no size
            return Polygons.of(
                *(_turn_upright(np.tile(part, 2), orientation, upright)[:, :2] for part in shape.parts)
            )
        patch = shape.patch(Size(upright.height, upright.width))
        left, top, _, _ = _turn_upright(np.array([patch.box], float), orientation, upright)[0]
        down, across = (-1 if orientation in flipping else 1 for flipping in ((7, 8), (6, 7)))
        return Bitmap.of(Patch(int(left), int(top), patch.pixels.T[::down, ::across]))

    return [partial(turned, index) for index in range(len(shapes))]
