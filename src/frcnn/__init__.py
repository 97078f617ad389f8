"""Faster R-CNN. The names here are the public interface; the modules beneath them may change."""

from frcnn.api import evaluate, load, read_dataset, train
from frcnn.core.detections import Detections
from frcnn.core.errors import FrcnnError
from frcnn.data.dataset import Dataset
from frcnn.evaluation.scoring import Scores
from frcnn.inference.detector import Detector
from frcnn.report.drawing import draw

__all__ = [
    "Dataset",
    "Detections",
    "Detector",
    "FrcnnError",
    "Scores",
    "draw",
    "evaluate",
    "load",
    "read_dataset",
    "train",
]
