"""Scoring the network while it trains."""

import time
from dataclasses import dataclass

import torch

from frcnn.core.detections import Detections
from frcnn.data.dataset import Dataset, Sample
from frcnn.evaluation.case import make_case
from frcnn.evaluation.protocols import COCO
from frcnn.evaluation.results import Naming, collect
from frcnn.evaluation.scoring import score
from frcnn.inference.backend import SCORING_THRESHOLD, Selection
from frcnn.inference.detector import to_detections
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches, ViewKey
from frcnn.training.schedule import LEAST_IMAGES, Budget

_MOST_SHARE = 0.05  # of a timed run, for one evaluation


@dataclass(frozen=True)
class Validation:
    figures: dict[str, float]
    detections: dict[Sample, Detections]


@torch.no_grad()
def validate(network: FasterRcnn, runtime: Runtime, batches: Batches, dataset: Dataset) -> Validation:
    generator = torch.Generator().manual_seed(0)  # the same regions each time, so that losses compare
    loss, detections = 0.0, {}
    for sample in dataset.samples:
        batch = batches.make([ViewKey(sample)])
        with runtime.autocast():
            maps = network.maps(batch.features)
            loss += float(sum(network.losses(maps, batch.sizes, batch.targets, generator).values()))
            (found,) = network.detect(maps, batch.sizes, Selection(SCORING_THRESHOLD))
        assert sample.size is not None
        detections[sample] = to_detections(found, network.classes, batch.sizes[0], sample.size, sample.path)
    summary = score(make_case(dataset, collect(Naming(dataset), detections.values())), COCO).summary
    return Validation(
        {"val_loss": loss / len(dataset), "AP50": summary["AP50"], "AP": summary["AP"]}, detections
    )


def affordable_validation(
    network: FasterRcnn, runtime: Runtime, batches: Batches, dataset: Dataset, budget: Budget
) -> tuple[Dataset, float]:
    """The first images of `dataset` that a run has time to evaluate on, and the seconds that they take."""
    if not budget.timed or not len(dataset):
        return dataset, 0

    def timed(sample: Sample) -> float:
        started = time.monotonic()
        validate(network, runtime, batches, dataset.holding([sample]))
        return time.monotonic() - started

    each = min(map(timed, dataset.samples[:3]))  # the first pays for warming up
    count = max(int(_MOST_SHARE * budget.seconds_left() / each), LEAST_IMAGES)
    return dataset.holding(dataset.samples[:count]), each * min(count, len(dataset))
