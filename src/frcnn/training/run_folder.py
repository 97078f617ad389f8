"""The folder that a run writes. Only rank 0 uses it, but for each process's own scratch files."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout

from frcnn.config.renamed import current_changes
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.files import folder_of, read_json
from frcnn.data.images import thumbnail
from frcnn.report.curves import plot_curves
from frcnn.report.drawing import beside_truth
from frcnn.report.saving import save_picture
from frcnn.structures.calibration import Calibration
from frcnn.training.hooks import TensorBoardLog, rounded
from frcnn.training.migrations import migrated_settings
from frcnn.training.plan.splits import Splits
from frcnn.utils.console import log, shortened
from frcnn.utils.errors import DatasetError, ImageError, SettingError, TrainingError
from frcnn.utils.files import DRAFT_PREFIX, relative_path, write_durably, write_text
from frcnn.utils.outputs import check_writable, guard_outputs
from frcnn.weights.model_file import MODEL_NAME
from frcnn.weights.sources import UNFINISHED_MARK

T = TypeVar("T")

FORMAT_VERSION = 2
PICTURES = 8
FREE_SETTINGS = ("workers", "checkpoint_seconds")
"""These change no result, so a resumed run may have others."""
_PLOT_SECONDS = 60  # a plot can take as long as a small dataset's epoch


class SplitNames(msgspec.Struct):
    """How a run divided its images, each by its `image_name`."""

    train: list[str]
    val: list[str]
    leaked: list[str]


class _Classes(msgspec.Struct):
    classes: tuple[str, ...]


def root_of(dataset: Dataset) -> Path:
    """For an archive this is where it was unpacked."""
    return (
        dataset.folder
        if dataset.folder and dataset.path.suffix.lower() == ".zip"
        else folder_of(dataset.path)
    )


def image_name(sample: Sample, root: Path) -> str:
    """What a run calls an image, which stays the same when the dataset's folder moves."""
    return str(relative_path(sample.path, root))


def fingerprints(dataset: Dataset) -> dict[str, str]:
    """For each image, a digest of its labels, its splits and its file's length."""
    root = root_of(dataset)
    prints = {}
    for sample in dataset.samples:
        objects, length = sample.objects, sample.path.stat().st_size if os.path.isfile(sample.path) else None  # noqa: PTH113
        marks = [objects[field].tolist() for field in ("box", "crowd", "difficult")]
        facts = [dataset.classes[label] for label in objects["label"]], marks, sorted(sample.splits), length
        prints[image_name(sample, root)] = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return prints


def _digest(prints: Mapping[str, str]) -> str:
    """One digest of all the fingerprints, which a finished run keeps."""
    return hashlib.sha256(json.dumps(prints, sort_keys=True).encode()).hexdigest()[:16]


def holds_keys(path: Path, keys: set[str]) -> bool:
    """Whether a file is a JSON object with these keys, by which one of ours differs from a user's."""
    try:
        return keys <= read_json(path, dict[str, object], "JSON").keys()
    except DatasetError:
        return False


class RunFolder:
    def __init__(self, path: Path, rank: int = 0, tensorboard: bool = False) -> None:
        self.path = path
        self.model_path = path / MODEL_NAME
        self._settings_path = path / "settings.json"
        self._unfinished = path / "frcnn-resume"
        self._metrics_path = path / "metrics.jsonl"
        self._curves_path = path / "curves.png"
        self._pictures_path = path / "predictions"
        self._is_rank_zero = rank == 0
        self._data_path = path / UNFINISHED_MARK
        self._numbering_path = self._unfinished / "numbering.json"
        self._split_path = self._unfinished / "split.json"
        self.checkpoint_path = self._unfinished / "checkpoint.pt"
        self._lock = FileLock(self._unfinished / "lock", timeout=0)
        self.scratch = self._unfinished / f"scratch-{rank}"
        self.pseudo_labels = self._unfinished / "pseudo-labels"
        self._next_plot = time.monotonic() + _PLOT_SECONDS
        self._events_path = path / "tensorboard" if tensorboard else None
        self._events: TensorBoardLog | None = None

    @property
    def finished(self) -> bool:
        return self.model_path.exists() and not self._data_path.exists()

    @contextmanager
    def claimed(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Hold the folder for one run, unless that would replace a user's files or another run has it."""
        if not self._is_rank_zero:
            yield
            return
        is_a_run = holds_keys(self._settings_path, {"format_version", "model", "recipe"})
        outputs = [self._settings_path, self.model_path, self._metrics_path, self._curves_path]
        # The pictures' names are not known yet, so any file that could have one counts.
        outputs += self._pictures_path.glob(f"[1-{PICTURES}]-*.jpg")
        guard_outputs(outputs, inputs, may_replace=lambda _: is_a_run or self.checkpoint_path.exists())
        for folder in filter(None, (self._pictures_path, self._unfinished, self._events_path)):
            check_writable(folder)
        new_folders = [folder for folder in self._unfinished.parents if not folder.exists()]
        self._unfinished.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise TrainingError(
                f"another training is running in {self.path}; wait for it, or choose another folder"
            ) from None
        try:
            for draft in (*self.path.glob(f"{DRAFT_PREFIX}*"), *self._unfinished.glob(f"{DRAFT_PREFIX}*")):
                draft.unlink()  # of a run that was killed
            yield
        finally:
            self._lock.release()
            if self._events:
                self._events.close()
            if not (self._data_path.exists() or self.checkpoint_path.exists()):
                shutil.rmtree(self._unfinished, ignore_errors=True)
                with suppress(OSError):  # they are empty only if the command was refused
                    for folder in new_folders:
                        folder.rmdir()

    def as_first_joined(self, dataset: Dataset) -> Dataset:
        """A stopped run of format 1 knew fewer splits and joined datasets' images, and must keep to those."""
        if not self.checkpoint_path.exists() or holds_keys(self._settings_path, {"data_digest"}):
            return dataset
        then = self._read(self._data_path, dict[str, str], "a run's list of images")
        root = root_of(dataset)
        without_splits = fingerprints(
            dataset.with_samples(replace(s, splits=frozenset()) for s in dataset.samples)
        )
        had_none = {name for name, _ in without_splits.items() & then.items()}
        return dataset.with_samples(
            replace(s, origin=None, splits=frozenset() if image_name(s, root) in had_none else s.splits)
            for s in dataset.samples
        )

    def as_first_numbered(self, dataset: Dataset) -> Dataset:
        """A run keeps the order of its classes, although it may not have read the list that gives another."""
        if not holds_keys(self._settings_path, {"classes"}):
            return dataset
        first = self._read(self._settings_path, _Classes, "a run's settings").classes
        used = {dataset.classes[label] for label in set(dataset.all_objects()["label"].tolist())}
        return dataset.with_classes(first) if used <= set(first) <= set(dataset.classes) else dataset

    def earlier_settings(
        self, asked: Mapping[str, Any], dataset: Dataset, resume: bool
    ) -> dict[str, Any] | None:
        """The settings of the run that is here, if there is one and it may go on as this one."""
        has_learned = self.model_path.exists() or self.checkpoint_path.exists()
        try:
            return self._resumable_settings(asked, dataset, resume)
        except TrainingError:
            if has_learned:
                raise
            return None  # a run that ended before its first step has left nothing to protect

    def _resumable_settings(self, asked: Mapping[str, Any], dataset: Dataset, resume: bool) -> dict[str, Any]:
        if not resume:
            what = (
                "a trained model already" if self.finished else "an unfinished run, which --resume continues"
            )
            raise TrainingError(f"{self.path} holds {what}; for a new run, choose another folder")
        settings = self._read(self._settings_path, dict[str, Any], "a run's settings")
        if settings.get("format_version") not in (1, FORMAT_VERSION):
            raise TrainingError(f"{self.path} was written by a newer frcnn; upgrade it")
        then, now = (
            {name: request.get(name) for name in asked}
            for request in (settings, json.loads(json.dumps(asked)))
        )
        if difference := next(_differences(_comparable(then), _comparable(now)), None):
            raise TrainingError(
                "{} was started with {} = {}, not {}; repeat its command".format(self.path, *difference)
            )
        if not self.finished:
            self._check_data(dataset)
        elif settings.get("data_digest") not in (None, _digest(fingerprints(dataset))):
            log.warning(
                "the data differs from that which %s was trained on; to learn from it, choose another folder",
                self.path,
            )
        try:
            return migrated_settings(settings) if settings["format_version"] == 1 else settings
        except (KeyError, SettingError) as error:
            raise TrainingError(
                f"{self._settings_path} is damaged ({error}); train into another folder"
            ) from error

    def _check_data(self, dataset: Dataset) -> None:
        """Refuse other images or labels. An image that has been lost or damaged is only left out."""
        then = self._read(self._data_path, dict[str, str], "a run's list of images")
        root = root_of(dataset)
        is_of_earlier_release = not self._split_path.exists()  # which misread some kinds of labels
        relabelled = []
        for name, old, new in _differences(then, fingerprints(dataset)):
            try:
                thumbnail(root / name)
            except ImageError as error:
                if new is None:  # otherwise the data check names it
                    log.warning("%s; the run goes on without it", error)
                continue
            if old and new and is_of_earlier_release:
                relabelled.append(name)
                continue
            change = "is new" if old is None else "is gone" if new is None else "or its labels changed"
            raise TrainingError(
                f"the data differs from that which {self.path} was started with: {name} {change}"
            )
        if relabelled:
            log.warning(
                "the labels of %s read differently than when the run began; it goes on with today's",
                shortened(relabelled),
            )

    def begin(self, settings: Mapping[str, object], dataset: Dataset) -> dict[str, object]:
        """Record a new run, and return its settings as they are stored."""
        prints = fingerprints(dataset)
        stored = {**settings, "data_digest": _digest(prints)}
        self.write_settings(stored)
        write_durably(self._data_path, json.dumps(prints).encode())
        return stored

    def write_settings(self, settings: Mapping[str, object]) -> None:
        content = {"format_version": None, **settings} | {"format_version": FORMAT_VERSION}
        write_durably(
            self._settings_path, f"{json.dumps(content, indent=2, default=msgspec.to_builtins)}\n".encode()
        )

    def write_split(self, splits: Splits) -> None:
        root = root_of(splits.train)
        names = {
            "train": [image_name(sample, root) for sample in splits.train.samples],
            "val": [image_name(sample, root) for sample in splits.val.samples],
            "leaked": [str(relative_path(path, root)) for path in splits.leaked],
        }
        write_durably(self._split_path, json.dumps(names).encode())

    def read_split(self) -> SplitNames | None:
        path = self._split_path
        return self._read(path, SplitNames, "a run's list of images") if path.exists() else None

    def write_numbering(self, names: Sequence[str]) -> None:
        """Record the image that each number in a checkpoint stands for."""
        write_durably(self._numbering_path, json.dumps(names).encode())

    def read_numbering(self) -> list[str] | None:
        path = self._numbering_path
        return self._read(path, list[str], "a run's list of images") if path.exists() else None

    def log(self, records: Sequence[Mapping[str, float]], *, last: bool) -> None:
        write_text(self._metrics_path, "".join(f"{json.dumps(rounded(record))}\n" for record in records))
        if self._events_path:
            self._events = self._events or TensorBoardLog(self._events_path)
            self._events.write(records)
        if last or time.monotonic() > self._next_plot:
            plot_curves(records, self._curves_path)
            self._next_plot = time.monotonic() + _PLOT_SECONDS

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

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def finish(self) -> None:
        self.clear_scratch()
        if self._is_rank_zero:
            self._data_path.unlink(missing_ok=True)
            self.checkpoint_path.unlink(missing_ok=True)

    def _read(self, path: Path, shape: type[T], what: str) -> T:
        try:
            return read_json(path, shape, what)
        except DatasetError as error:
            raise TrainingError(f"{error}; the run cannot go on, so train into another folder") from error


def _comparable(request: dict[str, Any]) -> dict[str, Any]:
    """A request whose changes have today's names, whichever ones it was typed with."""
    changes = {
        name: value for name, value in current_changes(request["changes"] or {}) if name not in FREE_SETTINGS
    }
    return request | {"changes": changes}


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The values that have changed, each by the name of its innermost key."""
    for name in {**then, **now}:
        old = then.get(name)
        new = now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new)
        elif old != new:
            yield name, old, new
