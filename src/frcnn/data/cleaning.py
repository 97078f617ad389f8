"""Holding annotations against their images. Each step adds what it changed to the dataset's warnings."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from frcnn.core.boxes import Floats, Size, clip, sides
from frcnn.core.errors import ImageError
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import QUARTER_TURNS, inspect_image

# Tools that count from 0 in a format that counts from 1 overhang by a pixel; that is worth no warning.
_QUIET_OVERHANG = 1.001


def check_images(dataset: Dataset) -> Dataset:
    """Leave out the images that cannot be read, and give the others their true size and upright boxes."""
    with ThreadPoolExecutor() as pool:
        checked = list(pool.map(_check_image, dataset.samples))
    samples = tuple(sample for sample, _ in checked if sample)
    return replace(dataset, samples=samples, warnings=(*dataset.warnings, *(w for _, w in checked if w)))


def clean(dataset: Dataset) -> Dataset:
    """Check the images, clip the boxes to them, and drop the boxes that have no area."""
    dataset = check_images(dataset)
    samples, warnings = [], list(dataset.warnings)
    for sample in dataset.samples:
        assert sample.size is not None
        objects = sample.objects.copy()
        objects["box"] = clip(objects["box"], sample.size)
        usable = (sides(objects["box"]) > 0).all(axis=1)
        overhanging = (abs(objects["box"] - sample.objects["box"]) > _QUIET_OVERHANG).any(axis=1)
        where = f"{sample.source}: of the boxes in {sample.path.name},"
        if dropped := (~usable).sum():
            warnings.append(f"{where} {dropped} had no area inside the image and got dropped")
        if clipped := (usable & overhanging).sum():
            warnings.append(f"{where} {clipped} left the image and got clipped")
        samples.append(replace(sample, objects=objects[usable]))
    return replace(dataset, samples=tuple(samples), warnings=tuple(warnings))


def _check_image(sample: Sample) -> tuple[Sample | None, str | None]:
    try:
        size, orientation = inspect_image(sample.path, decode=True)
    except ImageError as error:
        return None, f"{error}; it was left out"
    if sample.size in (None, size):
        return replace(sample, size=size), None
    if orientation in QUARTER_TURNS and sample.size == size[::-1]:
        objects = sample.objects.copy()
        objects["box"] = _turn_upright(objects["box"], orientation, size)
        warning = (
            f"{sample.source}: the boxes of {sample.path.name} were drawn sideways and were turned upright"
        )
        return replace(sample, size=size, objects=objects), warning
    assert sample.size is not None
    warning = (
        f"{sample.source} gives {sample.path.name} the size {sample.size.width}x{sample.size.height}, "
        f"but it is {size.width}x{size.height}; the boxes were taken as they stand"
    )
    return replace(sample, size=size), warning


def _turn_upright(boxes: Floats, orientation: int, upright: Size) -> Floats:
    y1, x1, y2, x2 = boxes.T  # every quarter turn is a transposition, then mirrorings
    if orientation in (6, 7):
        x1, x2 = upright.width - x2, upright.width - x1
    if orientation in (7, 8):
        y1, y2 = upright.height - y2, upright.height - y1
    return np.stack([x1, y1, x2, y2], axis=1)
