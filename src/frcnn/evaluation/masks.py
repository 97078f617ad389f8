"""Scoring masks. The engine is that of boxes: only the records and the measure of overlap differ."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike, NDArray

from frcnn.data.cleaning import with_sizes
from frcnn.data.dataset import FRACTIONS, Dataset, Sample
from frcnn.data.geometry import corners
from frcnn.data.objects import Objects, box_areas
from frcnn.data.outlines import has_outline, load_outlines
from frcnn.data.problems import summarise
from frcnn.evaluation.matching import run_starts
from frcnn.structures import rle
from frcnn.structures.boxes import Floats, Ints, intersection
from frcnn.structures.rle import Rle
from frcnn.structures.shapes import Polygons
from frcnn.utils.console import log, note
from frcnn.utils.errors import DatasetError


def has_field(records: NDArray[np.void] | np.void, name: str) -> bool:
    return name in (records.dtype.names or ())


def has_masks(records: NDArray[np.void] | np.void) -> bool:
    return has_field(records, "mask")


def with_masks(records: NDArray[np.void], masks: Sequence[Rle]) -> NDArray[np.void]:
    """Records with a `mask`, its `area` and its `envelope`. A `ValueError` says that a mask is damaged."""
    extended = with_fields(records, area=np.float64, envelope=(np.float64, 4), mask=object)
    extended["area"], extended["envelope"] = rle.areas_and_envelopes(masks)
    extended["mask"] = masks
    return extended


def with_fields(records: NDArray[np.void], **kinds: DTypeLike) -> NDArray[np.void]:
    fields = {name: records.dtype[name] for name in records.dtype.names or ()}
    extended = np.zeros(len(records), list((fields | kinds).items()))
    for name in fields:
        extended[name] = records[name]
    return extended


def detected_areas(found: NDArray[np.void]) -> Floats:
    return found["area"] if has_field(found, "area") else box_areas(found)


def mask_iou(found: NDArray[np.void], truth: NDArray[np.void]) -> Callable[[Ints, Ints], Floats]:
    """The masks' intersection over their union. With a crowd, it is over the detection's area alone."""

    def of_pairs(detections: Ints, objects: Ints) -> Floats:
        overlaps = np.zeros(len(objects))
        near = np.flatnonzero(intersection(found["envelope"][detections], truth["envelope"][objects]) > 0)
        order = near[np.argsort(objects[near], kind="stable")]
        masks = found["mask"][detections[order]].tolist()
        starts = run_starts(objects[order])
        others = truth[objects[order[starts]]]
        spans = pairwise([*starts.tolist(), len(order)])
        for (start, stop), other, is_crowd in zip(spans, others["mask"], others["crowd"], strict=True):
            overlaps[order[start:stop]] = rle.ious(masks[start:stop], other, is_crowd=is_crowd)
        return overlaps

    return of_pairs


def with_true_masks(dataset: Dataset) -> Dataset:
    """A dataset with the sizes and the outlines that scoring masks needs."""
    dataset, problems = load_outlines(with_sizes(dataset), must_fit=False)
    summarise(problems)
    if not has_outline(dataset.all_objects()).any():
        raise DatasetError(f"{dataset.path} has no outlines in the images being scored, so masks cannot be")
    if unsized := next((sample for sample in dataset.samples if sample.size in (None, FRACTIONS)), None):
        raise DatasetError(f"masks need the size of {unsized.path}, which is missing and is not recorded")
    return dataset


def is_outlined(sample: Sample) -> bool:
    return not len(sample.objects) or bool(has_outline(sample.objects).any())


def outlined_images(dataset: Dataset) -> Dataset:
    """Those in which masks can be scored. VOC, for one, outlines only a few of its images."""
    outlined = dataset.with_samples(filter(is_outlined, dataset.samples))
    if len(outlined) < len(dataset):
        note(f"Scoring {len(outlined)} of the {len(dataset)} images, since the others have only boxes.")
    if bare := int((~has_outline(outlined.all_objects())).sum()):
        log.warning(
            "%d objects have no outline; they are not counted, nor is a mask inside their boxes", bare
        )
    return outlined


def true_masks(dataset: Dataset) -> Objects:
    """All the objects, with masks. One that has only a box becomes a crowd that fills it."""
    objects = dataset.all_objects()
    masks = []
    for image, index, box in zip(
        *(objects[name].tolist() for name in ("image", "shape", "box")), strict=True
    ):
        sample = dataset.samples[image]
        assert sample.size is not None
        shape = sample.shapes[index] if index >= 0 else None
        masks.append((shape or Polygons.of(corners(*box))).encoded(sample.size))
    truth = with_masks(objects, masks)
    truth["crowd"] |= ~has_outline(objects)
    # As in COCO's own tool, an area that the file states decides an object's size.
    truth["area"] = np.where(objects["area_is_stated"], objects["area"], truth["area"])
    return truth
