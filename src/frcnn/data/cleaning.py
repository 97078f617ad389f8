"""Holding annotations against their images. Each step gives the dataset as mended, and what was wrong."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from frcnn.data.dataset import Dataset, Objects, Sample, by_image
from frcnn.data.images import inspect_image, thumbnail
from frcnn.data.outlines import load_outlines, without_outlines
from frcnn.data.problems import Fault, Problem
from frcnn.data.resizing import Header, fitted_to_images
from frcnn.structures.boxes import Floats, sides
from frcnn.utils.errors import ImageError

# Tools that count from 0 in a format that counts from 1 overhang by a pixel; that is worth no warning.
_QUIET_OVERHANG = 1.001


def clean(dataset: Dataset, *, outlines: bool = False) -> tuple[Dataset, list[Problem]]:
    """With `outlines` those are read and checked too, and otherwise they are dropped unread."""
    readable, of_images = check_images(dataset if outlines else without_outlines(dataset))
    cleaned, of_boxes = clean_boxes(readable)
    cleaned, of_outlines = load_outlines(cleaned)
    return cleaned, of_images + of_boxes + of_outlines


def check_images(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Leave out the images that cannot be read. Give the others a thumbnail, and labels that fit them."""
    headers = {}
    problems = []
    with ThreadPoolExecutor() as pool:
        for checked in pool.map(_check_image, dataset.samples):
            if isinstance(checked, Problem):
                problems.append(checked)
            else:
                sample, header = checked
                headers[sample] = header
    readable, of_sizes = fitted_to_images(dataset.with_samples(headers), headers)
    return readable, problems + of_sizes


def in_image_pixels(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Fit the labels to those images that are at hand and have a recorded size. No pixels are decoded."""
    headers = {}
    for sample in dataset.samples:
        if sample.size and os.path.isfile(sample.path):  # noqa: PTH113, since `Path.is_file` can raise
            with suppress(ImageError):
                headers[sample] = Header(*inspect_image(sample.path))
    return fitted_to_images(dataset, headers)


def with_sizes(dataset: Dataset) -> Dataset:
    """Look up the sizes that the labels do not give, where the images are at hand."""

    def sized(sample: Sample) -> Sample:
        if not (sample.size and min(sample.size) > 0):
            with suppress(ImageError):
                return replace(sample, size=inspect_image(sample.path)[0])
            return replace(sample, size=None)
        return sample

    return dataset.with_samples(map(sized, dataset.samples))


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
        sample = dataset.samples[record["image"]]
        corners = ", ".join(f"{value:g}" for value in record["box"])
        box = f"{sample.source}: the {dataset.classes[record['label']]} at {corners} in {sample.path.name}"
        if usable[index]:
            problems.append(Problem(Fault.OUTSIDE, f"{box} leaves the image; it was clipped"))
        elif (record["sides"] > 0).all():
            problems.append(Problem(Fault.OUTSIDE, f"{box} lies outside the image; it was dropped"))
        else:
            problems.append(Problem(Fault.NO_AREA, f"{box} has no area; it was dropped"))
    dealt = by_image(objects[usable], objects["image"][usable], len(dataset))
    return dataset.with_samples(
        replace(sample, objects=kept) for sample, kept in zip(dataset.samples, dealt, strict=True)
    ), problems


def _check_image(sample: Sample) -> tuple[Sample, Header] | Problem:
    try:
        header = Header(*inspect_image(sample.path))
        return replace(sample, thumbnail=thumbnail(sample.path)), header
    except ImageError as error:
        return Problem(Fault.IMAGE, f"{error}; it was left out")


def _moved(objects: Objects, boxes: Floats) -> Objects:
    changed = (boxes != objects["box"]).any(axis=1)
    moved = objects.copy()
    moved["box"] = boxes
    moved["sides"][changed] = sides(boxes[changed])
    return moved
