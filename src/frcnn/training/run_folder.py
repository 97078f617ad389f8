"""The folder that a run writes."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from frcnn.core.detections import Detections
from frcnn.core.errors import TrainingError
from frcnn.core.files import replacing
from frcnn.data.dataset import Sample
from frcnn.inference.backend import DEFAULT_THRESHOLD
from frcnn.report.curves import plot_curves
from frcnn.report.drawing import beside_truth
from frcnn.weights.model_file import MODEL_NAME

FORMAT_VERSION = 1
PICTURES = 8


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model_path = path, path / MODEL_NAME
        self._log_path = path / "metrics.jsonl"
        self._records: list[Mapping[str, float]] = []
        if self.model_path.exists():
            raise TrainingError(
                f"{path} holds a trained model already; choose another folder, or delete that one"
            )

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def write_settings(self, settings: Mapping[str, object]) -> None:
        text = msgspec.json.encode({"format_version": FORMAT_VERSION, **settings})
        (self.path / "settings.json").write_bytes(msgspec.json.format(text) + b"\n")

    def log(self, record: Mapping[str, float]) -> None:
        with self._log_path.open("a" if self._records else "w", encoding="utf-8") as file:
            print(json.dumps({key: round(value, 5) for key, value in record.items()}), file=file)
        self._records.append(record)

    def plot(self) -> None:
        with replacing(self.path / "curves.png") as draft:
            plot_curves(self._records, draft)

    def draw(self, detections: Mapping[Sample, Detections]) -> None:
        """Draw a few images' predictions beside their truth."""
        folder = self.path / "predictions"
        folder.mkdir(exist_ok=True)
        for number, (sample, found) in enumerate(list(detections.items())[:PICTURES], 1):
            picture = beside_truth(sample, found[found.scores >= DEFAULT_THRESHOLD])
            picture.save(folder / f"{number}-{sample.path.stem[:200]}.jpg", quality=90)
