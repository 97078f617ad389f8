"""Telling the user what a smaller input would save and cost, where a run has chosen a slow one."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import takewhile

from msgspec.structs import replace

from frcnn.config.spec import InputSpec
from frcnn.data.dataset import Sample
from frcnn.data.detections import Detections
from frcnn.evaluation.protocols import COCO
from frcnn.evaluation.scores import score, with_room_for_truth
from frcnn.inference.detector import Detector, without_masks
from frcnn.model.torch_backend import TorchBackend
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.training.budget import Budget, seconds_for
from frcnn.training.data.loading import Loader
from frcnn.training.validation import MIN_HELD_OUT, as_evaluation_input, predict
from frcnn.utils.console import note

_SLOW_SIDE = 560
_SMALLER = 0.7  # of each side, which halves the pixels
_MAX_IMAGES = 60


def is_worth_trying(loader: Loader, images: Sequence[int]) -> bool:
    size = loader.network.spec.input
    is_slow = loader.runtime.on_cpu and size.long_side >= _SLOW_SIDE
    return is_slow and not size.tile and bool(set(images) - loader.unreadable)


def try_smaller_size(loader: Loader, images: Sequence[int], budget: Budget) -> None:
    """Compare the two sizes on as many of these validation images as there is time for."""
    size = loader.network.spec.input
    smaller = size.with_side(_SMALLER * size.long_side)
    quick = _detector(loader, smaller)
    samples = loader.views.samples
    readable = [image for image in images if image not in loader.unreadable][:_MAX_IMAGES]
    photo = samples[readable[0]].path
    fraction = seconds_for(quick.detect, photo) / seconds_for(_detector(loader, size).detect, photo)
    saving = f"With --size {smaller.long_side}, detection takes about {fraction:.0%} of the time"
    trying = budget.share(0.6)  # the rest is for the full size, whose features are cached
    tried = {
        image: quick.detect(samples[image].path, SCORING_THRESHOLD)
        for image in takewhile(lambda _: not trying.is_spent, readable)
    }
    if len(tried) < MIN_HELD_OUT:
        note(f"{saving}. `frcnn evaluate` with that flag tells what it costs.")
        return
    classes = loader.network.classes
    before = _average_precision(predict(loader, list(tried))[0], classes)
    after = _average_precision({samples[image]: found for image, found in tried.items()}, classes)
    note(f"{saving}, and the AP on {len(tried)} validation images goes from {before:.3f} to {after:.3f}.")


def _detector(loader: Loader, size: InputSpec) -> Detector:
    network = deepcopy(loader.network)  # since a back end rewrites it
    network.spec = replace(network.spec, input=size)
    return without_masks(Detector(TorchBackend(network, loader.runtime)))


def _average_precision(detections: Mapping[Sample, Detections], classes: tuple[str, ...]) -> float:
    held_out = as_evaluation_input(detections, classes)
    return score(held_out, with_room_for_truth(COCO, held_out)).summary["AP"]
