"""The names that `import frcnn` gives."""

from frcnn.api.conversion import export_model, import_model
from frcnn.api.datasets import (
    check_dataset,
    describe_dataset,
    draw_dataset,
    edit_dataset,
    read_dataset,
    write_dataset,
)
from frcnn.api.detections import write_detections
from frcnn.api.evaluation import compare, evaluate, evaluate_arrays
from frcnn.api.models import load, train
from frcnn.api.review import mend_dataset, review_dataset
from frcnn.api.torch_module import torch_module
from frcnn.data.dataset import Dataset
from frcnn.data.detections import Detection, Detections
from frcnn.evaluation.analysis.comparison import Comparison
from frcnn.evaluation.scores import Scores
from frcnn.evaluation.windows import evaluate_windows
from frcnn.inference.detector import Detector
from frcnn.paper.proposing import proposal_recall, propose
from frcnn.report.drawing import draw
from frcnn.report.notebook import attach_displays
from frcnn.utils.errors import FrcnnError
from frcnn.video.tracking.tracker import Tracker

__all__ = [
    "Comparison",
    "Dataset",
    "Detection",
    "Detections",
    "Detector",
    "FrcnnError",
    "Scores",
    "Tracker",
    "check_dataset",
    "compare",
    "describe_dataset",
    "draw",
    "draw_dataset",
    "edit_dataset",
    "evaluate",
    "evaluate_arrays",
    "evaluate_windows",
    "export_model",
    "import_model",
    "load",
    "mend_dataset",
    "proposal_recall",
    "propose",
    "read_dataset",
    "review_dataset",
    "torch_module",
    "train",
    "write_dataset",
    "write_detections",
]

attach_displays()
