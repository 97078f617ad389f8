"""Holding annotations against their images. Each step gives the dataset as mended, and what was wrong."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import ImageHeader, inspect_image, size_if_readable, thumbnail
from frcnn.data.objects import by_image, has_corners
from frcnn.data.outlines import load_outlines, without_outlines
from frcnn.data.problems import Fault, Problem, first_of_many
from frcnn.structures.boxes import Flags, Floats, sides
from frcnn.utils.errors import ImageError
from frcnn.utils.iteration import grouped

# Tools that count from 0 in a format that counts from 1 overhang by a pixel; that is worth no warning.
_QUIET_OVERHANG = 1.001
_FAR = 0.5  # of the image's long side


def clean(dataset: Dataset, *, outlines: bool = False) -> tuple[Dataset, list[Problem]]:
    """With `outlines` those are read and checked too, and otherwise they are dropped unread."""
    readable, of_images = check_images(dataset if outlines else without_outlines(dataset))
    cleaned, of_boxes = clean_boxes(readable)
    cleaned, of_outlines = load_outlines(cleaned)
    return cleaned, of_images + of_boxes + of_outlines


def check_images(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Leave out the images that cannot be read. Give the others a thumbnail, and labels that fit them."""
    with ThreadPoolExecutor() as pool:
        checked = list(pool.map(_check_image, dataset.samples))
    headers = dict(one for one in checked if not isinstance(one, Problem))
    # A folder that has none of its images is one problem.
    stocked = {sample.path.parent for sample in headers}
    causes = grouped(
        (s.path if s.path.parent in stocked or os.path.lexists(s.path) else s.path.parent, one.message)
        for s, one in zip(dataset.samples, checked, strict=True)
        if isinstance(one, Problem)
    )
    problems = [Problem(Fault.IMAGE, first_of_many(messages)) for messages in causes.values()]
    readable, of_sizes = dataset.with_samples(headers).fitted_to_images(headers)
    return readable, problems + of_sizes


def with_sizes(dataset: Dataset) -> Dataset:
    """Look up the sizes that the labels do not give, where the images are at hand."""
    return dataset.with_samples(
        s if s.size and min(s.size) > 0 else replace(s, size=size_if_readable(s.path))
        for s in dataset.samples
    )


def clean_boxes(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """Clip the boxes to their images, and drop those that have no area or have a point far outside."""
    written = dataset.all_objects()
    limits = np.tile(np.nan_to_num(dataset.sizes(), nan=np.inf), 2)[written["image"]]
    objects = written.copy()
    objects["box"] = written["box"].clip(0, limits)
    is_clipped = (objects["box"] != written["box"]).any(axis=1)
    objects["sides"][is_clipped] = sides(objects["box"][is_clipped])
    usable = sides(objects["box"]).min(axis=1) > 0
    is_astray = _are_far_outside(written["corners"], limits[:, :2])
    keypoints = dataset.all_keypoints()
    is_astray |= _are_far_outside(keypoints[..., :2] * (keypoints[..., 2:] > 0), limits[:, :2])
    usable &= ~is_astray
    overhanging = (abs(objects["box"] - written["box"]) > _QUIET_OVERHANG).any(axis=1)
    overhanging &= ~has_corners(written)  # a rotated box at the border must overhang to hold its object
    problems = []
    for index in np.flatnonzero(~usable | overhanging):
        record = written[index]
        sample = dataset.samples[record["image"]]
        box = f"{sample.source}: {dataset.object_text(sample, record)}"
        if usable[index]:
            problems.append(Problem(Fault.OUTSIDE, f"{box} leaves the image; it was clipped"))
        elif is_astray[index]:
            problems.append(
                Problem(Fault.OUTSIDE, f"{box} has a point far outside the image; it was dropped")
            )
        elif (record["sides"] > 0).all():
            problems.append(Problem(Fault.OUTSIDE, f"{box} lies outside the image; it was dropped"))
        else:
            problems.append(Problem(Fault.NO_AREA, f"{box} has no area; it was dropped"))
    dealt = by_image(objects[usable], objects["image"][usable], len(dataset))
    samples = (replace(sample, objects=kept) for sample, kept in zip(dataset.samples, dealt, strict=True))
    return dataset.with_samples(samples), problems


def _are_far_outside(points: Floats, sizes: Floats) -> Flags:
    """Which of N objects have one of their [N, P, 2] points further from their image than is plausible."""
    margins = _FAR * sizes.max(axis=1)[:, None, None]
    return ((points < -margins) | (points > sizes[:, None] + margins)).any(axis=(1, 2))


def _check_image(sample: Sample) -> tuple[Sample, ImageHeader] | Problem:
    try:
        header = inspect_image(sample.path)
        return replace(sample, thumbnail=thumbnail(sample.path)), header
    except ImageError as error:
        return Problem(Fault.IMAGE, f"{error}; it was left out")
