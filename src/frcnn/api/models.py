"""Loading and training a detector."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.datasets import as_dataset
from frcnn.core.console import note
from frcnn.core.errors import ModelError, SettingError
from frcnn.core.files import PathLike
from frcnn.core.presets import DEFAULT_PRESET
from frcnn.core.spec import LEAST_TILE
from frcnn.data.dataset import Dataset
from frcnn.inference.detector import Detector
from frcnn.training.schedule import Budget


def load(
    path: PathLike | None = None, *, tile: int | None = None, device: str = "auto", precision: str = "auto"
) -> Detector:
    """Load a model file, or the one in a run's folder. This needs no network.

    `tile` cuts large images into tiles of that many pixels, and 0 takes them whole. Without it the model
    does as it did in training.
    """
    if path is None:
        raise ModelError(
            "this version has no built-in model; make one with `frcnn train` and name it with --model"
        )
    if tile and tile < LEAST_TILE:
        raise SettingError(f"a tile must measure {LEAST_TILE} pixels or more, or 0 for none, not {tile}")
    from frcnn.model.runtime import Runtime, TorchBackend
    from frcnn.weights.model_file import load_model

    runtime = Runtime.choose(device, precision)
    detector = Detector(TorchBackend(load_model(Path(path)), runtime), tile)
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
    resume: bool = False,
    settings: Mapping[str, object] | None = None,
    format: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Detector:
    """Train a detector into the folder `out`, and return it with its best weights.

    The whole call takes `minutes`, or ten if neither they nor `epochs` are given. `val_split="none"` trains
    on all but the test split and keeps the last weights. `settings` changes fields of the model or the
    recipe by their dotted names. `resume` goes on from what an interrupted call saved.
    """
    budget = Budget(epochs, minutes)
    if not 0 <= seed < 2**63:
        raise SettingError(f"the seed must be 0 or more and below 2**63, not {seed}")
    join_team()
    dataset = as_dataset(data, format)
    from frcnn.model.runtime import Runtime, TorchBackend
    from frcnn.training.run import Request, run_training

    runtime = Runtime.choose(device, precision)
    request = Request(preset, settings or {}, train_split, val_split, seed)
    return Detector(TorchBackend(run_training(dataset, Path(out), request, budget, runtime, resume), runtime))


def join_team() -> None:
    """Under torchrun, share the work from here on with the other processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from frcnn.model import distributed

        distributed.join()
