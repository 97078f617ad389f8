"""The figures by which detection datasets are compared."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from frcnn.config.anchors import anchor_shapes
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import AnchorSpec
from frcnn.data.dataset import FRACTIONS, Dataset
from frcnn.data.fitting import fit_to_objects, input_sides, wanted_input
from frcnn.data.objects import Objects, has_corners, is_ordinary
from frcnn.data.outlines import has_outline
from frcnn.data.rotated import is_turned
from frcnn.structures.boxes import SIZES, Floats, sides

GRID = 16
_PAPER_ANCHORS = AnchorSpec(((128, 256, 512),))
_PAPER_SHORT_SIDE = 600
_PAPER_LONG_SIDE = 1000


@dataclass(frozen=True)
class ClassCount:
    images: int
    objects: int


@dataclass(frozen=True)
class Coverage:
    """Of each box's IoU with the anchor that fits it best when the two share a centre."""

    mean_iou: float
    over_50: float
    over_70: float
    histogram: list[int]
    """By twentieths."""


@dataclass(frozen=True)
class Statistics:
    """Crowded, difficult and ignored boxes count only in `ignored`."""

    images: int
    empty_images: int
    objects: int
    ignored: int
    objects_per_image: float
    classes_per_image: float
    splits: dict[str, int]
    classes: dict[str, ClassCount]
    images_by_objects: dict[int, int]
    images_by_classes: dict[int, int]
    sizes: dict[str, float]
    """The fractions of COCO's small, medium and large. This and what follows need the images' sizes."""
    centres: list[list[int]]
    """How many objects have their centre in each cell of a grid over the image, row by row."""
    anchors: dict[str, Coverage]
    """For the anchors that training would fit, and for the paper's."""
    outlined: int = 0
    """How many of the objects have an outline that is not their rotated box."""
    unlabelled_images: int = 0
    """How many of the `images` nobody has labelled. They count in `splits`, and in no other figure."""
    rotated: int = 0
    """How many of the objects have a box that is turned."""
    keypoints: dict[str, int] = field(default_factory=dict)
    """For each keypoint, in how many of the objects it is labelled."""


def describe(everything: Dataset, spec: ModelSpec) -> Statistics:
    dataset = everything.only_labelled()
    objects = dataset.ordinary_objects()
    classes = len(dataset.classes)
    images = len(dataset)
    holders, held = np.divmod(np.unique(objects["image"] * classes + objects["label"]), max(classes, 1))
    objects_in = np.bincount(objects["image"], minlength=images)
    classes_in = np.bincount(holders, minlength=images)
    counts = (np.bincount(labels, minlength=classes).tolist() for labels in (held, objects["label"]))
    sized = dataset.with_samples(sample for sample in dataset.samples if sample.size not in (None, FRACTIONS))
    placed = sized.ordinary_objects()
    ranges = np.searchsorted([high for _, high in SIZES.values()][:-1], placed["area"], "right")
    labelled = (dataset.all_keypoints()[is_ordinary(dataset.all_objects()), :, 2] > 0).sum(axis=0)
    return Statistics(
        images=len(everything),
        empty_images=int((objects_in == 0).sum()),
        objects=len(objects),
        ignored=sum(len(sample.objects) + len(sample.regions) for sample in dataset.samples) - len(objects),
        objects_per_image=len(objects) / max(images, 1),
        classes_per_image=len(holders) / max(images, 1),
        splits=dict(sorted(Counter(name for sample in everything.samples for name in sample.splits).items())),
        classes=dict(zip(dataset.classes, map(ClassCount, *counts), strict=True)),
        images_by_objects=dict(sorted(Counter(objects_in.tolist()).items())),
        images_by_classes=dict(sorted(Counter(classes_in.tolist()).items())),
        sizes={size: float(np.mean(ranges == place)) for place, size in enumerate(SIZES) if len(placed)},
        centres=_centres(sized, placed),
        anchors=_coverages(sized, placed, spec) if len(placed) else {},
        outlined=int((has_outline(objects) & ~has_corners(objects)).sum()),
        rotated=int(is_turned(objects).sum()),
        keypoints=dict(
            zip(dataset.skeleton.names if dataset.skeleton else (), labelled.tolist(), strict=True)
        ),
        unlabelled_images=len(everything) - images,
    )


def _centres(dataset: Dataset, objects: Objects) -> list[list[int]]:
    x, y = ((objects["box"][:, :2] + objects["box"][:, 2:]) / 2 / dataset.sizes()[objects["image"]]).T
    return np.histogram2d(y, x, GRID, [(0, 1), (0, 1)])[0].astype(int).tolist()


def _coverages(dataset: Dataset, objects: Objects, spec: ModelSpec) -> dict[str, Coverage]:
    spec = fit_to_objects(replace(spec, input=wanted_input(spec.input, dataset)), dataset)
    sizes = dataset.sizes()
    paper_scales = np.minimum(_PAPER_SHORT_SIDE / sizes.min(axis=1), _PAPER_LONG_SIDE / sizes.max(axis=1))
    return {
        "fitted": _coverage(input_sides(dataset, objects, spec.input), spec.two_stage.anchors),
        "paper": _coverage(sides(objects["box"]) * paper_scales[objects["image"], None], _PAPER_ANCHORS),
    }


def _coverage(boxes: Floats, anchors: AnchorSpec) -> Coverage:
    """For boxes of these [N, 2] sides."""
    best = np.zeros(len(boxes))
    areas = boxes.prod(axis=1)
    for anchor in sides(anchor_shapes([size for level in anchors.sizes for size in level], anchors.ratios)):
        shared = np.minimum(boxes, anchor).prod(axis=1)
        best = np.maximum(best, shared / (areas + anchor.prod() - shared))
    histogram = np.histogram(best.clip(max=1), 20, (0, 1))[0].tolist()
    return Coverage(float(best.mean()), float(np.mean(best >= 0.5)), float(np.mean(best >= 0.7)), histogram)
