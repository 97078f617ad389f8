"""Fitting a preset's input size, anchors and proposal counts to a cleaned dataset."""

import numpy as np
from msgspec.structs import replace

from frcnn.core.anchors import fit_anchors
from frcnn.core.boxes import Floats, sides
from frcnn.core.spec import InputSpec, ModelSpec
from frcnn.data.dataset import Dataset, Objects

# The input is made large enough that all but this share of the objects measure this many pixels.
_SMALL_SHARE, _SMALL_OBJECT = 0.1, 24
LEAST_SCALE, _MOST_SCALE = 0.8, 2.0  # of the preset's size
_MOST_ENLARGEMENT = 2  # of the images' own
_PROPOSALS_PER_OBJECT, _MOST_PROPOSALS = 3, 1000


def relative_sides(dataset: Dataset, objects: Objects) -> Floats:
    """The [N, 2] sides of some of `all_objects`, as shares of their images' long sides."""
    return sides(objects["box"]) / dataset.sizes().max(axis=1)[objects["image"], None]


def wanted_input(preset: InputSpec, dataset: Dataset) -> InputSpec:
    """The input size that the objects call for."""
    if not len(objects := dataset.all_objects()):
        return preset
    small = np.quantile(np.sqrt(relative_sides(dataset, objects).prod(axis=1)), _SMALL_SHARE)
    native = np.median(dataset.sizes().max(axis=1))
    side = min(_SMALL_OBJECT / small, _MOST_SCALE * preset.long_side)
    return with_side(preset, min(max(side, LEAST_SCALE * preset.long_side), _MOST_ENLARGEMENT * native))


def with_side(spec: InputSpec, side: float) -> InputSpec:
    return replace(spec, long_side=max(round(side / spec.step), 2) * spec.step)


def fit_to_objects(spec: ModelSpec, dataset: Dataset) -> ModelSpec:
    """Give a specification anchors that cover the objects, and proposals enough for a crowded image."""
    crowded = np.quantile([len(sample.objects) for sample in dataset.samples], 0.99)
    enough = int(min(_PROPOSALS_PER_OBJECT * crowded, _MOST_PROPOSALS))
    rpn = replace(
        spec.rpn,
        proposals=max(spec.rpn.proposals, enough),
        training_proposals=max(spec.rpn.training_proposals, enough),
        candidates=max(spec.rpn.candidates, 5 * enough),
    )
    in_input = relative_sides(dataset, dataset.all_objects()) * spec.input.long_side
    return replace(spec, rpn=rpn, anchors=fit_anchors(spec.anchors, in_input))
