"""Giving a trained network its calibration and its thresholds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from frcnn.data.dataset import Sample
from frcnn.data.detections import Detections
from frcnn.evaluation.calibrating import THRESHOLDS, fitted_calibration, match_at_iou50
from frcnn.evaluation.curves import best_threshold, class_curves
from frcnn.evaluation.inputs import EvaluationInput
from frcnn.inference.backend import Selection
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import to_arrays
from frcnn.structures.boxes import Floats
from frcnn.training.checkpoint import State
from frcnn.training.data.collation import collate
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.schedule import Budget
from frcnn.training.validation import as_evaluation_input, in_image, predict

MIN_HELD_OUT = 10
"""With fewer validation images, some training images stand in for unseen ones."""
_MAX_STAND_INS = 100
_MEMORISED_IMAGES = 100  # a network that learns from fewer is far surer of them than of new ones
_TIME_FRACTION = 0.05  # of a timed run, for the stand-ins


def find_best_thresholds(network: Network, held_out: EvaluationInput) -> None:
    """Each class's calibrated score of highest F1."""
    curves = class_curves(match_at_iou50(held_out))
    network.best_thresholds = {
        name: best_threshold(replace(curve, scores=network.calibration(curve.scores.astype(np.float32))))
        for name, curve in curves.items()
    }


def leaving_time_for_stand_ins(budget: Budget) -> Budget:
    return replace(budget, minutes=(1 - _TIME_FRACTION) * budget.total_minutes) if budget.timed else budget


def calibrate_with_stand_ins(
    network: Network, runtime: Runtime, loader: Loader, state: State, budget: Budget
) -> None:
    held_out, _ = predict(network, runtime, loader, state.val)
    stand_ins = _stand_ins(network, runtime, loader.views, state.train, budget)
    case = as_evaluation_input({**held_out, **stand_ins}, network.classes)
    network.calibration = fitted_calibration(case, on_stand_ins=True)
    if held_out:
        find_best_thresholds(network, as_evaluation_input(held_out, network.classes))


@torch.no_grad()
def _stand_ins(
    network: Network, runtime: Runtime, views: Views, train: Sequence[int], budget: Budget
) -> dict[Sample, Detections]:
    """The detections in some training images. If those are few they are turned upside down, to look new."""
    is_turned = len(train) * runtime.group.size < _MEMORISED_IMAGES
    detections: dict[Sample, Detections] = {}
    for image in np.random.default_rng(0).permutation(train)[:_MAX_STAND_INS].tolist():
        if len(detections) >= MIN_HELD_OUT and budget.seconds_left() <= 0:
            break
        view = views[ViewKey(image)]
        if view.error or view.pixels is None:
            continue
        if is_turned:
            proposals = None if view.proposals is None else _upside_down(view.proposals, view.size.height)
            view = replace(view, pixels=view.pixels[::-1].copy(), proposals=proposals)
        with runtime.autocast():
            maps = network.feature_maps(collate([view], runtime.device))
            found = to_arrays(network.head.predict(maps, Selection(THRESHOLDS[0], max_masks=0))[0])
        if is_turned:
            found = replace(found, boxes=_upside_down(found.boxes, view.size.height))
        detections[views.samples[image]] = in_image(found, views, view.key)
    return detections


def _upside_down(boxes: Floats, height: int) -> Floats:
    x1, y1, x2, y2 = boxes.T
    return np.stack([x1, height - y2, x2, height - y1], axis=1)
