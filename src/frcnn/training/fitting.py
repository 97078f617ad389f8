"""Fitting a preset's input size, anchors and proposal counts to the data, and to the time that there is."""

import time

import numpy as np
import torch
from msgspec.structs import replace

from frcnn.core.anchors import fit_anchors
from frcnn.core.boxes import Floats, Size, sides
from frcnn.core.spec import InputSpec, ModelSpec
from frcnn.data.dataset import Dataset
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime

# The input is made large enough that all but this share of the objects measure this many pixels.
_SMALL_SHARE, _SMALL_OBJECT = 0.1, 24
_LEAST_SCALE, _MOST_SCALE = 0.8, 2.0  # of the preset's size
_MOST_ENLARGEMENT = 2  # of the images' own
_PROPOSALS_PER_OBJECT, _MOST_PROPOSALS = 3, 1000


def wanted_input(preset: InputSpec, train: Dataset) -> InputSpec:
    """The input size that the objects call for."""
    small = np.quantile(np.sqrt(_relative_sides(train).prod(axis=1)), _SMALL_SHARE)
    native = np.median([max(size) for size in _sizes(train)])
    side = min(_SMALL_OBJECT / small, _MOST_SCALE * preset.long_side)
    side = min(max(side, _LEAST_SCALE * preset.long_side), _MOST_ENLARGEMENT * native)
    return _with_side(preset, side)


def affordable_input(
    wanted: InputSpec, network: FasterRcnn, runtime: Runtime, train: Dataset, seconds: float
) -> InputSpec:
    """The largest size up to `wanted` at which the backbone gets through every image in `seconds`."""
    least = min(wanted.long_side, _LEAST_SCALE * network.spec.input.long_side)
    if wanted.long_side - least < wanted.step:
        return wanted
    typical = sorted(_sizes(train), key=lambda size: min(size) / max(size))[len(train) // 2]
    width, height = wanted.size_for(typical)
    pixels = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=runtime.device)

    def timed() -> float:
        started = time.monotonic()
        with torch.no_grad(), runtime.autocast():
            network.features(pixels)[-1].cpu()  # the copy waits for a GPU
        return time.monotonic() - started

    # Time grows with the area, and a little faster where there is attention.
    scale = (seconds / (len(train) * min(timed(), timed()))) ** 0.4
    return _with_side(wanted, np.clip(scale * wanted.long_side, least, wanted.long_side))


def fit_to_objects(spec: ModelSpec, train: Dataset) -> ModelSpec:
    """Give a specification anchors that cover the objects, and proposals enough for a crowded image."""
    crowded = np.quantile([len(sample.objects) for sample in train.samples], 0.99)
    enough = int(min(_PROPOSALS_PER_OBJECT * crowded, _MOST_PROPOSALS))
    rpn = replace(
        spec.rpn,
        proposals=max(spec.rpn.proposals, enough),
        training_proposals=max(spec.rpn.training_proposals, enough),
        candidates=max(spec.rpn.candidates, 5 * enough),
    )
    return replace(
        spec, rpn=rpn, anchors=fit_anchors(spec.anchors, _relative_sides(train) * spec.input.long_side)
    )


def _with_side(spec: InputSpec, side: float) -> InputSpec:
    return replace(spec, long_side=max(round(side / spec.step), 2) * spec.step)


def _sizes(dataset: Dataset) -> list[Size]:
    return [sample.size for sample in dataset.samples if sample.size]


def _relative_sides(dataset: Dataset) -> Floats:
    """The objects' [N, 2] sides, as shares of their images' long sides."""
    return np.concatenate([sides(s.objects["box"]) / max(s.size) for s in dataset.samples if s.size])
