"""Scoring the network while it trains."""

from dataclasses import dataclass

import torch

from frcnn.core.detections import Detections
from frcnn.data.dataset import Dataset, Sample
from frcnn.evaluation.protocols import COCO
from frcnn.evaluation.results import collect
from frcnn.evaluation.scoring import score
from frcnn.inference.backend import SCORING_THRESHOLD, Selection
from frcnn.inference.detector import to_detections
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches, ViewKey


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
    summary = score(dataset, collect(dataset, detections.values()), COCO).summary
    return Validation(
        {"val_loss": loss / len(dataset), "AP50": summary["AP50"], "AP": summary["AP"]}, detections
    )
