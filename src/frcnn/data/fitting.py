"""Fitting a preset's input size, anchors and proposal counts to a cleaned dataset."""

import numpy as np
from msgspec.structs import replace

from frcnn.config.anchors import fit_anchors, suit
from frcnn.config.head_spec import DenseSpec
from frcnn.config.presets import Preset
from frcnn.config.spec import MIN_TILE, InputSpec, ModelSpec
from frcnn.config.two_stage_spec import PROPOSALS_PER_OBJECT, TwoStageSpec
from frcnn.data.dataset import Dataset
from frcnn.data.objects import Objects
from frcnn.structures.boxes import Floats, sides

# The input is made large enough that all but this fraction of the objects measure this many pixels.
_SMALL_FRACTION = 0.1
_SMALL_OBJECT = 24
_MIN_CLASS_OBJECTS = 30  # a class with fewer counts for less, so that a few stray labels decide nothing
MIN_SCALE, _MAX_SCALE = 0.8, 2.0  # of the preset's size
_MAX_ENLARGEMENT = 2  # of the images' own size
_MAX_PROPOSALS = 1000
_CELLS_PER_OBJECT = 30  # that a dense head may score well, in the right class or another


def input_sides(dataset: Dataset, objects: Objects, spec: InputSpec) -> Floats:
    """The [N, 2] sides of some of `all_objects`, in the pixels of the network's input."""
    box_sides = sides(objects["box"])
    spans = dataset.sizes().max(axis=1)[objects["image"]]
    if spec.tile:  # a long object is found in a larger tile
        spans = np.minimum(spans, np.maximum(spec.tile, 2 * box_sides.max(axis=1)))
    if spec.square and not spec.tile:
        return box_sides * spec.long_side / dataset.sizes()[objects["image"]]
    scales = spec.long_side / spans
    if spec.short_side and not spec.tile:
        scales = np.minimum(scales, spec.short_side / dataset.sizes().min(axis=1)[objects["image"]])
    return box_sides * scales[:, None]


def wanted_input(
    preset: InputSpec, dataset: Dataset, *, may_tile: bool = True, by_class: bool = False
) -> InputSpec:
    """The input size that the objects call for, or tiles if most would be too small in a large image."""
    if preset.tile or not len(objects := dataset.all_objects()):
        return preset
    sizes = np.sqrt(input_sides(dataset, objects, preset).prod(axis=1))
    side = preset.long_side
    native = np.median(dataset.sizes().max(axis=1))
    if may_tile and native > _MAX_SCALE * side and np.median(sizes) < _SMALL_OBJECT / _MAX_SCALE:
        tile = max(native * np.median(sizes) / _SMALL_OBJECT, side / _MAX_ENLARGEMENT, MIN_TILE)
        return replace(preset, tile=round(tile))
    small = np.quantile(sizes, _SMALL_FRACTION)
    if by_class:
        small = min(small, _small_size_by_class(sizes, objects))
    scale = np.clip(_SMALL_OBJECT / small, MIN_SCALE, _MAX_SCALE)
    return preset.with_side(min(scale * side, _MAX_ENLARGEMENT * native))


def _small_size_by_class(sizes: Floats, objects: Objects) -> float:
    """The size of a small object when every class counts alike, as it does in mAP."""
    counts = np.bincount(objects["label"])[objects["label"]]
    weights = 1 / np.maximum(counts, _MIN_CLASS_OBJECTS)
    return float(np.quantile(sizes, _SMALL_FRACTION, weights=weights, method="inverted_cdf"))


def audited_input(preset: Preset, dataset: Dataset) -> InputSpec:
    """The input size at which both `data check` and `train` judge whether objects are too small."""
    if not preset.recipe.fits_data or preset.model.backbone.fixed_size:
        return preset.model.input
    # Images that training will hold out count too, since `data check` does not know which they are.
    learned = (s for s in dataset.samples if "train" in s.splits or not s.splits & {"val", "test"})
    labelled = dataset.with_samples(s for s in learned if s.labelled)
    return wanted_input(preset.model.input, labelled, by_class=preset.recipe.fits_rare_classes)


def fit_to_objects(spec: ModelSpec, dataset: Dataset, *, is_trained: bool = False) -> ModelSpec:
    """Give a specification anchors that cover the objects, and proposals enough for a crowded image.

    A trained RPN keeps its anchors if they will do, since it needs many steps to get used to others.
    """
    counts = np.array([len(sample.objects) for sample in dataset.samples], float)
    if spec.input.tile:  # objects flock, so a tile may hold a few times its share
        counts *= np.minimum(4 * spec.input.tile**2 / dataset.sizes().prod(axis=1), 1)
    crowded = np.quantile(counts, 0.99)
    if isinstance(spec.head, DenseSpec):
        top_k = max(spec.head.pre_nms_top_k, int(_CELLS_PER_OBJECT * crowded))
        return replace(spec, head=replace(spec.head, pre_nms_top_k=top_k))
    if not isinstance(spec.head, TwoStageSpec):
        return spec
    enough = int(min(PROPOSALS_PER_OBJECT * crowded, _MAX_PROPOSALS))
    rpn = spec.head.rpn
    rpn = replace(
        rpn,
        pre_nms_top_k=max(rpn.pre_nms_top_k, 5 * enough),
        post_nms_top_k=max(rpn.post_nms_top_k, enough),
        post_nms_top_k_train=max(rpn.post_nms_top_k_train, enough),
    )
    anchors = spec.head.anchors
    object_sides = input_sides(dataset, dataset.all_objects(), spec.input)
    if not (is_trained and suit(anchors, object_sides)):
        anchors = fit_anchors(anchors, object_sides)
    return replace(spec, head=replace(spec.head, rpn=rpn, anchors=anchors))
