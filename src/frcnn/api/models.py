"""Loading and training a detector."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.datasets import as_dataset
from frcnn.core.console import note
from frcnn.core.errors import ModelError, SettingError
from frcnn.core.files import PathLike
from frcnn.core.presets import DEFAULT_PRESET
from frcnn.data.dataset import Dataset
from frcnn.inference.detector import Detector
from frcnn.training.schedule import Budget

if TYPE_CHECKING:
    from frcnn.model.runtime import Runtime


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
    format: str | None = None,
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
    dataset = as_dataset(data, format)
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


def _load(path: Path, runtime: "Runtime") -> Detector:
    from frcnn.model.runtime import TorchBackend
    from frcnn.weights.model_file import load_model

    return Detector(TorchBackend(load_model(path), runtime))
