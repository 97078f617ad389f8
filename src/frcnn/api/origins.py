"""Letting a `Detector` stand for the file that it came from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn.inference.detector import Detector, Origin, origin_of
from frcnn.utils.console import log
from frcnn.utils.errors import ModelError
from frcnn.utils.files import PathLike


def with_file(origin: Origin, path: Path) -> Origin:
    """`path` is a model's file, or the folder that holds it."""
    return replace(origin, path=path.absolute(), modified=_modified(path))


def stored_model(model: Detector | PathLike | None, **given: Any) -> tuple[PathLike | None, dict[str, Any]]:
    """A model's path, and the `given` arguments of `load`. A `Detector` fills those in that are None."""
    if not isinstance(model, Detector):
        return model, given
    origin = origin_of(model)
    earlier = {name: value for name, value in origin.arguments.items() if value is not None}
    if "words" in earlier.keys() - given.keys():
        raise ModelError(
            "a detector of words is no network of frcnn's; train one with frcnn.train(words=...)"
        )
    if origin.path and _modified(origin.path) != origin.modified:
        raise ModelError(f"{origin.path} has changed or gone since this detector was loaded; load it again")
    if lost := sorted(earlier.keys() - given.keys()):
        log.warning("only the model of %s is used here, without its %s", origin.name, " and ".join(lost))
    merged = {name: earlier.get(name) if value is None else value for name, value in given.items()}
    if given.get("settings"):
        merged["settings"] = {**earlier.get("settings", {}), **given["settings"]}
    return origin.path or origin.name, merged


def _modified(path: Path) -> int | None:
    file = path / "model.safetensors" if path.is_dir() else path
    return file.stat().st_mtime_ns if file.exists() else None
