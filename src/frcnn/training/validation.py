"""Scoring the network while it trains."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections, compacted
from frcnn.evaluation.inputs import EvaluationInput, evaluation_input
from frcnn.evaluation.masks import is_outlined
from frcnn.evaluation.protocols import COCO
from frcnn.evaluation.results import NameResolver, collect
from frcnn.evaluation.rules import Protocol
from frcnn.evaluation.scores import UNDEFINED
from frcnn.evaluation.scoring import score, with_room_for_truth
from frcnn.inference.backend import UNLIMITED, Selection
from frcnn.inference.detector import in_original
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import to_arrays
from frcnn.structures.calibration import SCORING_THRESHOLD
from frcnn.structures.instances import ArrayInstances
from frcnn.training.data.collation import collate
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey, Views
from frcnn.training.schedule import MIN_IMAGES, Budget

_MAX_TIME_FRACTION = 0.05  # of a timed run, for one evaluation
_TRIALS = 3  # the first pays for warming up
_DETECTIONS_PER_OBJECT = 2
_SPARE_MASKS = 6


@dataclass(frozen=True)
class Validation:
    figures: dict[str, float]
    case: EvaluationInput


def selection_metric(figures: Mapping[str, float]) -> float:
    """What the best weights have most of: the AP, or with masks the mean of both."""
    return (figures["AP"] + figures.get("mask_AP", figures["AP"])) / 2


@torch.no_grad()
def predict(
    network: Network, runtime: Runtime, loader: Loader, images: Sequence[int], *, with_loss: bool = False
) -> tuple[dict[Sample, Detections], float]:
    """The uncalibrated detections of each readable image, in their order, and the sum of their losses."""
    generator = torch.Generator().manual_seed(0)  # the same RoIs each time, so that losses compare
    loss = 0.0
    detections = {}
    samples = loader.views.samples
    for views in loader.load(loader.plan_by_size(map(ViewKey, images))):
        if not (views := [view for view in views if not view.error]):
            continue
        with runtime.autocast():
            maps = network.feature_maps(collate(views, runtime.device))  # once, for the losses too
            # Masks are dear, and those of an image's unlikeliest detections would hardly change the AP.
            max_masks = _SPARE_MASKS + _DETECTIONS_PER_OBJECT * max(
                len(view.target.objects) for view in views
            )
            results = network.head.predict(maps, Selection(SCORING_THRESHOLD, UNLIMITED, max_masks=max_masks))
            if with_loss:
                loss += len(views) * float(sum(network.head.losses(maps, generator).values()))
        for view, found in zip(views, results, strict=True):
            detections[view.key.image] = in_image(to_arrays(found), loader.views, view.key)
    return {samples[image]: detections[image] for image in images if image in detections}, loss


def in_image(found: ArrayInstances, views: Views, key: ViewKey) -> Detections:
    """What was found in a view, in the pixels of its image."""
    sample = views.samples[key.image]
    assert sample.size is not None
    moved = in_original(found, views.rendering(key).transform, sample.size)
    return compacted(Detections.from_instances(moved, tuple(views.classes), sample.size, sample.path))


def as_evaluation_input(detections: Mapping[Sample, Detections], classes: tuple[str, ...]) -> EvaluationInput:
    dataset = Dataset(Path("validation"), classes, tuple(detections))
    return evaluation_input(dataset, collect(NameResolver(dataset), detections.values()))


def validate(network: Network, runtime: Runtime, loader: Loader, images: Sequence[int]) -> Validation | None:
    """The result over every process's images together, or None if there are no images."""
    parts = runtime.group.all_gather(predict(network, runtime, loader, images, with_loss=True))
    detections = {sample: found for part, _ in parts for sample, found in part.items()}
    if not detections:
        return None
    case = as_evaluation_input(detections, network.classes)
    protocol = with_room_for_truth(COCO, case)
    scores = score(case, protocol)
    figures = {
        "val_loss": sum(loss for _, loss in parts) / len(detections),
        "AP50": scores.summary["AP50"],
        "AP": scores.summary["AP"],
    }
    if network.spec.head.mask_head.enabled:
        figures |= _mask_figures(case.dataset, detections, protocol)
    return Validation(figures, case)


def _mask_figures(
    dataset: Dataset, detections: Mapping[Sample, Detections], protocol: Protocol
) -> dict[str, float]:
    outlined = dataset.with_samples(filter(is_outlined, dataset.samples))
    masked = (
        found[: sum(map(bool, found.shapes or ()))] for found in map(detections.__getitem__, outlined.samples)
    )
    case = evaluation_input(outlined, collect(NameResolver(outlined, wants_masks=True), masked))
    summary = score(case, protocol.for_iou_type("segm")).summary if len(outlined) else {}
    return {
        f"mask_{name}": summary[name] for name in ("AP50", "AP") if summary.get(name, UNDEFINED) != UNDEFINED
    }


def affordable_validation(
    network: Network, runtime: Runtime, loader: Loader, images: list[int], budget: Budget
) -> tuple[list[int], float]:
    """The first of the images that a run has time to validate on, and the seconds that they take."""
    if not budget.timed or not images:
        return images, 0
    trial = images[: runtime.inference_batch_size]

    def seconds_an_image() -> float:
        started = time.monotonic()
        predict(network, runtime, loader, trial, with_loss=True)
        return (time.monotonic() - started) / len(trial)

    each = max(min(seconds_an_image() for _ in range(_TRIALS)), 1e-6)
    count = max(int(_MAX_TIME_FRACTION * budget.seconds_left() / each), MIN_IMAGES)
    return images[:count], each * min(count, len(images))
