"""The folder that a run writes. Only a team's leader uses it, but for each member's own scratch files."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from frcnn.core.detections import Detections
from frcnn.core.errors import DatasetError, TrainingError
from frcnn.core.files import replacing, write_durably, write_text
from frcnn.core.team import team
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import folder_of, read_json
from frcnn.inference.backend import DEFAULT_THRESHOLD
from frcnn.report.curves import plot_curves
from frcnn.report.drawing import beside_truth
from frcnn.weights.model_file import MODEL_NAME

FORMAT_VERSION = 1
PICTURES = 8
_PLOT_SECONDS = 60  # a plot can take as long as a small dataset's epoch


def fingerprints(dataset: Dataset) -> dict[str, str]:
    """For each image, a digest of its labels, its splits and its file's length."""
    root, prints = folder_of(dataset.path), {}
    for sample in dataset.samples:
        objects, length = sample.objects, sample.path.stat().st_size if os.path.isfile(sample.path) else None  # noqa: PTH113
        marks = [objects[field].tolist() for field in ("box", "crowd", "difficult")]
        facts = [dataset.classes[label] for label in objects["label"]], marks, sorted(sample.splits), length
        prints[os.path.relpath(sample.path, root)] = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return prints


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model_path = path, path / MODEL_NAME
        self._settings_path, self._unfinished = path / "settings.json", path / "frcnn-resume"
        # A run is unfinished for as long as this file exists.
        self._data_path = self._unfinished / "data.json"
        self.checkpoint_path = self._unfinished / "checkpoint.pt"
        self.scratch = self._unfinished / f"scratch-{team().rank}"
        self._next_plot = time.monotonic() + _PLOT_SECONDS

    @property
    def finished(self) -> bool:
        return self.model_path.exists() and not self._data_path.exists()

    def earlier_settings(
        self, request: Mapping[str, object], data: Mapping[str, str], resume: bool
    ) -> dict[str, Any] | None:
        """The settings of the run that is here, if there is one and it may go on as this one."""
        if not (self.model_path.exists() or self._data_path.exists()):
            return None
        if not resume:
            what = (
                "a trained model already" if self.finished else "an unfinished run, which --resume continues"
            )
            raise TrainingError(f"{self.path} holds {what}; for a new run, choose another folder")
        try:
            settings = read_json(self._settings_path, dict[str, Any], "a run's settings")
            earlier = (
                data
                if self.finished
                else read_json(self._data_path, dict[str, str], "a run's list of images")
            )
        except DatasetError as error:
            raise TrainingError(f"{error}; the run cannot go on, so train into another folder") from error
        if settings.get("format_version") != FORMAT_VERSION:
            raise TrainingError(f"{self.path} was written by a newer frcnn; upgrade it")
        for name, then, now in _differences(settings, json.loads(json.dumps(request)), request):
            raise TrainingError(
                f"{self.path} was started with {name} = {then}, not {now}; repeat its command"
            )
        for name, then, now in _differences(earlier, data, {**earlier, **data}):
            change = "is new" if then is None else "is gone" if now is None else "or its labels changed"
            raise TrainingError(
                f"the data differs from that which {self.path} was started with: {name} {change}"
            )
        return settings

    def begin(self, settings: Mapping[str, object], data: Mapping[str, str]) -> None:
        self.write_settings(settings)
        self.checkpoint_path.unlink(missing_ok=True)
        write_durably(self._data_path, json.dumps(data).encode())

    def write_settings(self, settings: Mapping[str, object]) -> None:
        text = json.dumps(msgspec.to_builtins({"format_version": FORMAT_VERSION, **settings}), indent=2)
        write_durably(self._settings_path, f"{text}\n".encode())

    def log(self, records: Sequence[Mapping[str, float]], *, last: bool) -> None:
        lines = (json.dumps({key: round(value, 5) for key, value in record.items()}) for record in records)
        write_text(self.path / "metrics.jsonl", "".join(f"{line}\n" for line in lines))
        if last or time.monotonic() > self._next_plot:
            with replacing(self.path / "curves.png") as draft:
                plot_curves(records, draft)
            self._next_plot = time.monotonic() + _PLOT_SECONDS

    def draw(self, detections: Mapping[Sample, Detections]) -> None:
        """Draw predictions beside their truth."""
        for number, (sample, found) in enumerate(detections.items(), 1):
            with replacing(self.path / "predictions" / f"{number}-{sample.path.stem[:60]}.jpg") as draft:
                beside_truth(sample, found[found.scores >= DEFAULT_THRESHOLD]).save(draft, quality=90)

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def finish(self) -> None:
        self._data_path.unlink(missing_ok=True)
        shutil.rmtree(self._unfinished, ignore_errors=True)


def _differences(
    then: Mapping[str, Any], now: Mapping[str, Any], names: Mapping[str, object]
) -> list[tuple[str, Any, Any]]:
    """The first value that has changed, by the name of its innermost key."""
    for name in names:
        old, new = then.get(name), now.get(name)
        if old != new:
            return (
                _differences(old, new, old | new)
                if isinstance(old, dict) and isinstance(new, dict)
                else [(name, old, new)]
            )
    return []
