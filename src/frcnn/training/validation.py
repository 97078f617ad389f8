"""Scoring the network while it trains."""

import time
from collections.abc import Sequence

import torch

from frcnn.core.detections import Detections
from frcnn.core.team import team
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


@torch.no_grad()
def predict(
    network: FasterRcnn,
    runtime: Runtime,
    batches: Batches,
    samples: Sequence[Sample],
    *,
    with_loss: bool = True,
) -> tuple[dict[Sample, Detections], float]:
    """Each image's detections, and the sum of their losses."""
    generator = torch.Generator().manual_seed(0)  # the same regions each time, so that losses compare
    loss, detections = 0.0, {}
    for sample in samples:
        batch = batches.make([ViewKey(sample)])
        with runtime.autocast():
            maps = network.maps(batch.features)
            if with_loss:
                loss += float(sum(network.losses(maps, batch.sizes, batch.targets, generator).values()))
            given = [] if sample.proposals is None else [batch.targets[0].proposals]
            proposals = network.propose(maps, batch.sizes, given)
            (found,) = network.detect(maps, batch.sizes, Selection(SCORING_THRESHOLD), proposals)
        assert sample.size is not None
        detections[sample] = to_detections(found, network.classes, batch.sizes[0], sample.size, sample.path)
    return detections, loss


def validate(network: FasterRcnn, runtime: Runtime, batches: Batches, own: Dataset) -> dict[str, float]:
    """The figures over every member's images together, and none if there are no images."""
    parts = team().gather(predict(network, runtime, batches, own.samples))
    detections = {sample: found for part, _ in parts for sample, found in part.items()}
    if not detections:
        return {}
    dataset = own.holding(detections)
    summary = score(make_case(dataset, collect(Naming(dataset), detections.values())), COCO).summary
    return {
        "val_loss": sum(loss for _, loss in parts) / len(dataset),
        "AP50": summary["AP50"],
        "AP": summary["AP"],
    }


def affordable_validation(
    network: FasterRcnn, runtime: Runtime, batches: Batches, dataset: Dataset, budget: Budget
) -> tuple[Dataset, float]:
    """The first images of `dataset` that a run has time to evaluate on, and the seconds that they take."""
    if not budget.timed or not len(dataset):
        return dataset, 0

    def timed(sample: Sample) -> float:
        started = time.monotonic()
        predict(network, runtime, batches, [sample])
        return time.monotonic() - started

    each = min(map(timed, dataset.samples[:3]))  # the first pays for warming up
    count = max(int(_MOST_SHARE * budget.seconds_left() / each), LEAST_IMAGES)
    return dataset.holding(dataset.samples[:count]), each * min(count, len(dataset))
