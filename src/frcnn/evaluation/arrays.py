"""Truth and detections that are in memory, as `Detections` or a mapping of arrays for each image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.outlines import with_shapes
from frcnn.data.targets import GivenObjects
from frcnn.evaluation.masks import with_masks
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.evaluation.rotated import with_corners
from frcnn.structures.boxes import Size
from frcnn.utils.errors import DatasetError

Arrays = Mapping[str, Any] | Detections


def from_arrays(
    truth: Iterable[Arrays],
    detections: Iterable[Arrays],
    classes: Sequence[str] | None,
    extras: Sequence[str],
) -> tuple[Dataset, Results]:
    """`extras` are the fields that the protocol scores in place of the boxes."""
    masks = "mask" in extras
    if any(isinstance(side, Mapping | Detections) for side in (truth, detections)):
        raise DatasetError("give the truth and the detections as lists, with an item for each image")
    truth = list(truth)
    detections = list(detections)
    if len(truth) != len(detections):
        raise DatasetError(f"there is truth for {len(truth)} images, but detections for {len(detections)}")
    images = [GivenObjects.of(one, f"truth[{n}]", masks=masks) for n, one in enumerate(truth)]
    found = [
        GivenObjects.of(one, f"detections[{n}]", scored=True, masks=masks) for n, one in enumerate(detections)
    ]
    if classes is None:
        # `Detections` know their classes, and numbers are indices into those. Otherwise a number is a name.
        known = [name for one in (*truth, *detections) if isinstance(one, Detections) for name in one.classes]
        used = {
            label for one in (*images, *found) for label in one.labels if isinstance(label, str) or not known
        }
        others = sorted(used, key=lambda label: (isinstance(label, str), label))
        classes = list(dict.fromkeys([*known, *map(str, others)]))
        if not known:
            images, found = (
                [replace(one, labels=list(map(str, one.labels))) for one in side] for side in (images, found)
            )
    samples = []
    parts = []
    for number, (objects, results) in enumerate(zip(images, found, strict=True)):
        size = objects.size or results.size
        sample = Sample(
            number, Path(f"image {number}"), Path(), objects.records(classes), size if masks else None
        )
        part = make_results(number, results.indices(classes), results.scores, results.boxes)
        if masks:
            _check_masks(objects, size)
            _check_masks(results, size)
            sample = with_shapes(sample, objects.shapes or ())
            part = with_masks(part, [shape.encoded(size) for shape in results.shapes or () if shape and size])
        if "corners" in extras:
            if results.labels and "corners" not in results.marks:
                raise DatasetError(f"{results.where} lacks 'corners'; give them, or score the upright boxes")
            part = with_corners(part, results.marks.get("corners", ()))
        samples.append(sample)
        parts.append(part)
    dataset = Dataset(Path("the arrays"), tuple(dict.fromkeys(classes)), tuple(samples))
    return dataset, NameResolver(dataset, extras=extras).finish(parts, "the arrays")


def _check_masks(objects: GivenObjects, size: Size | None) -> None:
    if sum(map(bool, objects.shapes or ())) < len(objects.labels):
        raise DatasetError(f"{objects.where} lacks 'masks'; give one for each object, or score the boxes")
    if objects.labels and objects.size and objects.size != size:
        raise DatasetError(
            f"{objects.where} has {objects.size.width}x{objects.size.height} masks, unlike its truth"
        )
