"""The folder that a run writes. Only rank 0 uses it, but for each process's own scratch files."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from filelock import FileLock, Timeout

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.files import folder_of, read_json
from frcnn.report.drawing import beside_truth
from frcnn.report.saving import save_picture
from frcnn.structures.calibration import Calibration
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError, ImageError, TrainingError
from frcnn.utils.files import DRAFT_PREFIX, relative_path, write_durably
from frcnn.utils.outputs import check_writable, guard_outputs
from frcnn.utils.process_group import ProcessGroup
from frcnn.weights.model_file import MODEL_NAME
from frcnn.weights.sources import UNFINISHED_MARK

T = TypeVar("T")

FORMAT_VERSION = 3
PICTURES = 8


@dataclass
class SplitNames:
    """How a run divided its images, each by its `image_name`."""

    train: list[str]
    val: list[str]
    leaked: list[str]

    @classmethod
    def of(cls, train: Dataset, val: Dataset, leaked: Sequence[Path] = ()) -> Self:
        root = root_of(train)
        return cls(
            [image_name(sample, root) for sample in train.samples],
            [image_name(sample, root) for sample in val.samples],
            [str(relative_path(path, root)) for path in leaked],
        )


def root_of(dataset: Dataset) -> Path:
    """For an archive this is where it was unpacked."""
    is_archive = dataset.path.suffix.lower() == ".zip"
    return dataset.folder if dataset.folder and is_archive else folder_of(dataset.path)


def image_name(sample: Sample, root: Path) -> str:
    """What a run calls an image, which stays the same when the dataset's folder moves."""
    return str(relative_path(sample.path, root))


def fingerprints(dataset: Dataset) -> dict[str, str]:
    """For each image, a digest of its labels, its splits and its file's length."""
    root = root_of(dataset)
    prints = {}
    for sample in dataset.samples:
        objects = sample.objects
        length = sample.path.stat().st_size if os.path.isfile(sample.path) else None  # noqa: PTH113
        marks = [objects[field].tolist() for field in ("box", "crowd", "difficult")]
        facts = [dataset.classes[label] for label in objects["label"]], marks, sorted(sample.splits), length
        prints[image_name(sample, root)] = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return prints


def digest_of(prints: Mapping[str, str]) -> str:
    """One digest of all the fingerprints, which a finished run keeps."""
    return hashlib.sha256(json.dumps(prints, sort_keys=True).encode()).hexdigest()[:16]


def holds_keys(path: Path, keys: set[str]) -> bool:
    """Whether a file is a JSON object with these keys, by which one of ours differs from a user's."""
    try:
        return keys <= read_json(path, dict[str, object], "JSON").keys()
    except DatasetError:
        return False


class RunFolder:
    def __init__(self, path: Path, group: ProcessGroup) -> None:
        self.path = path
        self.group = group
        self.model_path = path / MODEL_NAME
        self.settings_path = path / "settings.json"
        self.metrics_path = path / "metrics.jsonl"
        self.curves_path = path / "curves.png"
        self._pictures_path = path / "predictions"
        self._data_path = path / UNFINISHED_MARK
        self._unfinished = self._data_path.parent
        self._numbering_path = self._unfinished / "numbering.json"
        self.split_path = self._unfinished / "split.json"
        self.checkpoint_path = self._unfinished / "checkpoint.pt"
        self.scratch = self._unfinished / f"scratch-{group.rank}"
        self.pseudo_labels = self._unfinished / "pseudo-labels"

    @property
    def finished(self) -> bool:
        return self.model_path.exists() and not self._data_path.exists()

    @contextmanager
    def claimed(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Hold the folder for one run, unless that would replace a user's files or another run has it."""
        if not self.group.is_rank_zero:
            yield
            return
        is_a_run = holds_keys(self.settings_path, {"format_version", "model", "recipe"})
        outputs = [self.settings_path, self.model_path, self.metrics_path, self.curves_path]
        # The pictures' names are not known yet, so any file that could have one counts.
        outputs += self._pictures_path.glob(f"[1-{PICTURES}]-*.jpg")
        guard_outputs(outputs, inputs, may_replace=lambda _: is_a_run or self.checkpoint_path.exists())
        for folder in (self._pictures_path, self._unfinished):
            check_writable(folder)
        new_folders = [folder for folder in self._unfinished.parents if not folder.exists()]
        self._unfinished.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._unfinished / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise TrainingError(
                f"another training is running in {self.path}; wait for it, or choose another folder"
            ) from None
        try:
            for draft in (*self.path.glob(f"{DRAFT_PREFIX}*"), *self._unfinished.glob(f"{DRAFT_PREFIX}*")):
                draft.unlink()  # of a run that was killed
            yield
        finally:
            lock.release()
            if not (self._data_path.exists() or self.checkpoint_path.exists()):
                shutil.rmtree(self._unfinished, ignore_errors=True)
                with suppress(OSError):  # they are empty only if the command was refused
                    for folder in new_folders:
                        folder.rmdir()

    def begin(self, plan: TrainPlan, dataset: Dataset) -> None:
        """Record a new run's data, and the plan for it."""
        self._clear_scratch()
        if not self.group.is_rank_zero:
            return
        prints = fingerprints(dataset)
        settings = {
            "data": str(dataset.path),
            "data_digest": digest_of(prints),
            "classes": dataset.classes,
            **plan.options.stored(),
            "processes": self.group.size,
            "model": plan.model,
            "recipe": plan.recipe,
            "reasons": plan.reasons,
        }
        self.write(settings, SplitNames.of(plan.train, plan.val, plan.leaked), prints)

    def write(self, settings: Mapping[str, object], split: SplitNames, prints: Mapping[str, str]) -> None:
        _write(self.split_path, vars(split))
        _write(self._data_path, prints)
        _write(self.settings_path, {"format_version": None, **settings} | {"format_version": FORMAT_VERSION})

    def update_settings(self, **settings: object) -> None:
        if self.group.is_rank_zero:
            _write(self.settings_path, self.read_settings() | settings)

    def read_settings(self) -> dict[str, Any]:
        return _read(self.settings_path, dict[str, Any], "a run's settings")

    def read_fingerprints(self) -> dict[str, str]:
        return _read(self._data_path, dict[str, str])

    def read_split(self) -> SplitNames:
        return _read(self.split_path, SplitNames)

    def write_numbering(self, names: list[str]) -> None:
        """Record the image that each number in a checkpoint stands for."""
        if self.group.is_rank_zero:
            _write(self._numbering_path, names)

    def numbering(self, default: list[str]) -> list[str]:
        if not self._numbering_path.exists():  # as in format 1, whose images still have the same order
            self.write_numbering(default)
        return self.group.from_rank_zero(lambda: _read(self._numbering_path, list[str]))

    def draw(self, detections: Mapping[Sample, Detections], calibration: Calibration) -> None:
        """Draw predictions, which have raw scores, beside their truth."""
        for number, (sample, raw) in enumerate(detections.items(), 1):
            found = replace(raw, scores=calibration(raw.scores))
            try:
                picture = beside_truth(sample, found, calibration.threshold)
            except ImageError as error:
                log.warning("%s; it is not drawn", error)
                continue
            save_picture(picture, self._pictures_path / f"{number}-{sample.path.stem[:60]}.jpg")

    @contextmanager
    def abandoned_on_divergence(self) -> Iterator[None]:
        """A run whose loss is not finite would fail again if it went on, so its room is freed."""
        try:
            yield
        except TrainingError as error:
            if self.model_path.exists():
                self._clear_scratch()
                raise TrainingError(f"{error}. The last good model is {self.model_path}") from error
            self.finish()
            raise TrainingError(f"{error}. No model was good enough to save") from error

    def finish(self) -> None:
        self._clear_scratch()
        if self.group.is_rank_zero:
            self._data_path.unlink(missing_ok=True)
            self.checkpoint_path.unlink(missing_ok=True)

    def _clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


def _write(path: Path, content: object) -> None:
    # Not msgspec's encoder, which refuses a file name that is not UTF-8.
    write_durably(path, f"{json.dumps(content, indent=2, default=msgspec.to_builtins)}\n".encode())


def _read(path: Path, shape: type[T], what: str = "a run's list of images") -> T:
    try:
        return read_json(path, shape, what)
    except DatasetError as error:
        raise TrainingError(f"{error}; the run cannot go on, so train into another folder") from error
