"""Timing the backbone, to fit a design to the time that there is."""

import time

import numpy as np
import torch

from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Dataset
from frcnn.data.fitting import MIN_SCALE
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime

SIDE_EXPONENT = 0.4
"""The side grows as this power of the time, since attention makes time grow faster than the area."""
_TRIALS = 5  # the first pay for warming up, and any may meet a busy moment
_VIEW_TRIALS = 2
# A few photos are soon cached at any size, but they need many steps, and a large input slows those too.
_MIN_PACED_IMAGES = 200


def affordable_input(
    wanted: InputSpec, network: Network, runtime: Runtime, train: Dataset, seconds: float
) -> InputSpec:
    """The largest size up to `wanted` at which the backbone gets through every image in `seconds`."""
    smallest = min(wanted.long_side, MIN_SCALE * network.spec.input.long_side)
    if wanted.long_side - smallest < wanted.size_divisor:
        return wanted

    def affordable_side(trial: InputSpec) -> float:
        needed = max(len(train), _MIN_PACED_IMAGES) * _seconds_for_a_view(trial, network, runtime, train)
        return trial.long_side * (seconds / needed) ** SIDE_EXPONENT

    # Each trial is at the best guess so far, which is quicker and closer than one at the wanted size.
    best = wanted.with_side(smallest)
    for _ in range(_TRIALS):
        best = wanted.with_side(np.clip(affordable_side(best), best.long_side, wanted.long_side))
    return best


def affordable_views(
    size: InputSpec, network: Network, runtime: Runtime, train: Dataset, seconds: float
) -> float:
    """How many views of this size the backbone computes in `seconds`."""
    return seconds / min(_seconds_for_a_view(size, network, runtime, train) for _ in range(_VIEW_TRIALS))


def _seconds_for_a_view(size: InputSpec, network: Network, runtime: Runtime, train: Dataset) -> float:
    shapes = sorted((s.size for s in train.samples if s.size), key=lambda shape: min(shape) / max(shape))
    width, height = size.size_for(shapes[len(shapes) // 2])
    pixels = torch.zeros(1, height, width, 3, dtype=torch.uint8, device=runtime.device)
    started = time.monotonic()
    with torch.no_grad(), runtime.autocast():
        network.backbone(pixels)[-1].cpu()  # the copy waits for a GPU
    return max(time.monotonic() - started, 1e-6)
