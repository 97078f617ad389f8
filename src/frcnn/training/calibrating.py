"""Calibrating a network that has too few validation images, with training images that stand in for more."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from frcnn.data.dataset import Sample
from frcnn.data.detections import Detections
from frcnn.evaluation.calibrating import THRESHOLDS, fitted_calibration
from frcnn.inference.backend import Selection
from frcnn.model.torch_backend import to_arrays
from frcnn.structures.boxes import Floats
from frcnn.training.budget import Budget
from frcnn.training.data.collation import collate
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.training.trainer import State
from frcnn.training.validation import (
    MIN_HELD_OUT,
    as_evaluation_input,
    find_best_thresholds,
    in_image,
    predict,
)

_MAX_STAND_INS = 100
_MEMORISED_IMAGES = 100  # a network that learns from fewer is far surer of them than of new ones


def calibrate_with_stand_ins(loader: Loader, state: State, budget: Budget) -> None:
    network = loader.network
    held_out, _ = predict(loader, state.val)
    both = as_evaluation_input({**held_out, **_stand_ins(loader, state.train, budget)}, network.classes)
    network.calibration = fitted_calibration(both, on_stand_ins=True)
    if held_out:
        find_best_thresholds(network, as_evaluation_input(held_out, network.classes))


@torch.no_grad()
def _stand_ins(loader: Loader, train: Sequence[int], budget: Budget) -> dict[Sample, Detections]:
    """The detections in some training images. If those are few they are turned upside down, to look new."""
    network = loader.network
    runtime = loader.runtime
    views = loader.views
    is_turned = len(train) * runtime.group.size < _MEMORISED_IMAGES
    detections: dict[Sample, Detections] = {}
    for image in np.random.default_rng(0).permutation(train)[:_MAX_STAND_INS].tolist():
        if len(detections) >= MIN_HELD_OUT and budget.is_spent:
            break
        view = views[ViewKey(image)]
        if view.error or view.pixels is None:
            continue
        if is_turned:
            proposals = None if view.proposals is None else _upside_down(view.proposals, view.size.height)
            view = replace(view, pixels=view.pixels[::-1].copy(), proposals=proposals)
        with runtime.autocast():
            maps = network.feature_maps(collate([view], runtime.device))
            found = to_arrays(
                network.head.predict(maps, Selection(THRESHOLDS[0], max_masks=0, max_keypoints=0))[0]
            )
        if is_turned:
            found = replace(found, boxes=_upside_down(found.boxes, view.size.height))
        detections[views.samples[image]] = in_image(found, views, view.key)
    return detections


def _upside_down(boxes: Floats, height: int) -> Floats:
    x1, y1, x2, y2 = boxes.T
    return np.stack([x1, height - y2, x2, height - y1], axis=1)
