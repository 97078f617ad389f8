"""The functions of the public interface. Those that run a network import torch when they are called."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.core.console import note, track, warn_all
from frcnn.core.errors import DatasetError, ModelError, SettingError
from frcnn.core.presets import DEFAULT_PRESET
from frcnn.data import formats
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset, join
from frcnn.evaluation.protocols import protocol_named
from frcnn.evaluation.results import collect, read_results
from frcnn.evaluation.scoring import Scores, score
from frcnn.inference.backend import SCORING_THRESHOLD
from frcnn.inference.detector import Detector
from frcnn.training.schedule import Budget

if TYPE_CHECKING:
    from frcnn.model.runtime import Runtime

PathLike = str | os.PathLike[str]


def load(path: PathLike | None = None, *, device: str = "auto", precision: str = "auto") -> Detector:
    """Load a model file, or the one in a run's folder. This needs no network."""
    if path is None:
        raise ModelError(
            "this version has no built-in model; make one with `frcnn train` and name it with --model"
        )
    from frcnn.model.runtime import Runtime

    runtime = Runtime.choose(device, precision)
    detector = _load(Path(path), runtime)
    if "auto" in (device, precision):
        note(f"Running on {runtime}.")
    return detector


def read_dataset(path: PathLike, *more: PathLike) -> Dataset:
    """Read a dataset in VOC, COCO or YOLO layout, and log its warnings. Several join by class name."""
    parts = [formats.read_dataset(source) for source in (path, *more)]
    dataset = join(Path(path), parts) if more else parts[0]
    warn_all(dataset.warnings)
    return dataset


def train(
    data: Dataset | PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    preset: str = DEFAULT_PRESET,
    train_split: str | None = None,
    val_split: str | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Detector:
    """Train a detector into the folder `out`, and return it with its best weights.

    The whole call takes `minutes`, or ten if neither they nor `epochs` are given. `val_split="none"` trains
    on all but the test split and keeps the last weights. `settings` changes fields of the model or the
    recipe by their dotted names.
    """
    budget = Budget(epochs, minutes)
    if not 0 <= seed < 2**63:
        raise SettingError(f"the seed must be 0 or more and below 2**63, not {seed}")
    dataset = _as_dataset(data)
    from frcnn.model.runtime import Runtime
    from frcnn.training.run import run_training

    runtime = Runtime.choose(device, precision)
    model_path = run_training(
        dataset,
        Path(out),
        preset_name=preset,
        changes=settings or {},
        train_split=train_split,
        val_split=val_split,
        budget=budget,
        seed=seed,
        runtime=runtime,
    )
    return _load(model_path, runtime)


def evaluate(
    data: Dataset | PathLike,
    detector: Detector | PathLike,
    *,
    split: str | None = None,
    protocol: str = "coco",
) -> Scores:
    """Score a detector, or the file or folder that holds any detector's results, by a benchmark's rules.

    Without `split` this takes the test split, else the validation split, else every image.
    """
    rules, dataset = protocol_named(protocol), _as_dataset(data)
    if split is None:
        split = next((name for name in ("test", "val") if name in dataset.splits), None)
        if split and len(dataset.splits) > 1:
            note(f"Scoring the {split} split.")
    if split is not None:
        dataset = dataset.split(split)
    if not isinstance(detector, Detector):
        return score(dataset, read_results(Path(detector), dataset), rules)

    if not set(detector.classes) & set(dataset.classes):
        raise DatasetError(
            f"the model's classes ({', '.join(detector.classes)}) and those of {dataset.path} "
            f"({', '.join(dataset.classes)}) have no name in common"
        )
    readable = check_images(dataset)
    warn_all(readable.warnings[len(dataset.warnings) :])
    if not len(readable):
        raise DatasetError(f"none of the {len(dataset)} images of {dataset.path} can be read")
    found = detector.detect_many((sample.path for sample in readable.samples), SCORING_THRESHOLD)
    return score(readable, collect(readable, track(found, "Detecting", len(readable))), rules)


def _as_dataset(data: Dataset | PathLike | Sequence[PathLike]) -> Dataset:
    if isinstance(data, Dataset):
        return data
    return read_dataset(data) if isinstance(data, str | os.PathLike) else read_dataset(*data)


def _load(path: Path, runtime: "Runtime") -> Detector:
    from frcnn.model.runtime import TorchBackend
    from frcnn.weights.model_file import load_model

    return Detector(TorchBackend(load_model(path), runtime))
