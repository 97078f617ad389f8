"""Labelling photos with a model's help, and choosing which to label."""

import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.models import load
from frcnn.data.dataset import Sample
from frcnn.inference.detector import Detector, provenance_of, without_masks
from frcnn.inference.sources import is_video
from frcnn.labelling.assisted.assistant import Assistant, Models
from frcnn.labelling.assisted.choosing import MIN_SCORE, Look, ranked
from frcnn.labelling.assisted.labels import checked_name
from frcnn.labelling.assisted.photos import add_photos, frames, read_photos
from frcnn.labelling.assisted.project import HIDDEN, Project, printable
from frcnn.labelling.assisted.suggesting import as_labels, distinct
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.utils.console import log, note, track
from frcnn.utils.errors import DatasetError, ImageError, SettingError
from frcnn.utils.files import PathLike

if TYPE_CHECKING:
    from frcnn.labelling.assisted.learner import Learner


@dataclass(frozen=True)
class NextPhoto:
    image: Path
    worth: float
    """It only compares the photos of one ranking. A near duplicate of an earlier photo has 0."""
    objects: int
    """How many the model finds at its default threshold."""


@contextmanager
def labelling(
    photos: Path,
    out: Path,
    *,
    classes: Sequence[str] = (),
    words: Sequence[str] = (),
    model: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Assistant]:
    """Open the project in `out` with these photos. The caller runs the assistant, which loads the models."""
    classes = [checked_name(name) for name in (*classes, *words)]
    is_reopened = (photos / HIDDEN).is_dir() and photos.resolve() == out.resolve()
    if not is_reopened and out.resolve().is_relative_to(photos.resolve()):
        raise SettingError(
            f"the copies in {out} would mix with the photos in {photos}; choose a folder outside it"
        )
    if not is_reopened and photos.resolve().is_relative_to(out.resolve()):
        raise SettingError(
            f"{photos} lies in {out}, and would pass for part of the dataset; choose another folder"
        )
    source = None if is_reopened else read_photos(photos)
    features = out / HIDDEN / "features"

    def first() -> Detector:
        return without_masks(load(model, words=words or None, device=device, precision=precision))

    def learner() -> "Learner":
        from frcnn.labelling.assisted.learner import Learner
        from frcnn.model.runtime import Runtime

        return Learner(out / HIDDEN, features, settings or {}, Runtime.choose(device, precision))

    with closing(Project(out)) as project:
        project.add_classes(classes)
        if source:
            add_photos(project, source)
        name = "your words" if words else printable(str(model or ""))
        assistant = Assistant(project, Models(first, learner, name, adds_classes=bool(model) and not classes))
        _add_frames(assistant, [s.path for s in source.samples if is_video(s.path)] if source else [])
        if not project.photos:
            raise DatasetError(f"{photos} holds nothing that can be labelled")
        try:
            yield assistant
        finally:
            shutil.rmtree(features, ignore_errors=True)


def _add_frames(assistant: Assistant, videos: Sequence[Path]) -> None:
    """The first frame is there when this returns. A long video's others follow while the person works."""
    project = assistant.project
    saved = frames(videos, project.hidden / "frames")

    def add(frame: Path) -> None:
        project.add(frame, printable(frame.name))
        assistant.wake()

    def add_the_rest() -> None:
        try:
            for frame in saved:
                add(frame)
        except OSError as error:
            log.warning("%s; no further frames are taken", error)

    if first := next(saved, None):
        add(first)
        threading.Thread(target=add_the_rest, daemon=True).start()


def next_photos(photos: Path, detector: Detector, count: int | None = None) -> list[NextPhoto]:
    """The photos that are most worth labelling, best first, of those that have no labels yet.

    A photo that the model was trained or validated on counts as labelled.
    """
    dataset = read_photos(photos)
    if video := next((s.path for s in dataset.samples if is_video(s.path)), None):
        raise SettingError(f"{video} is a video, whose frames have no paths; `frcnn label` takes its frames")
    provenance = provenance_of(detector)
    seen = split_digests(provenance.trained_on) | split_digests(provenance.held_out)
    digests = file_digests(sample.path for sample in dataset.samples)
    labelled = {s for s, digest in zip(dataset.samples, digests, strict=True) if s.labelled or digest in seen}
    if len(labelled) == len(dataset):
        raise DatasetError(f"every photo of {photos} has labels, or is one that the model learned from")
    if labelled:
        note(f"Leaving out {len(labelled)} photo(s) that have labels, or that the model learned from.")
    looks = dict(_looks(dataset.samples))
    paths = [sample.path for sample in looks if sample not in labelled]
    if not paths:
        raise DatasetError(f"none of the unlabelled photos of {photos} can be read")
    results = without_masks(detector).detect_many(paths, min(MIN_SCORE, detector.threshold), on_error=_skip)
    found = {one.image: distinct(as_labels(one), 0) for one in track(results, "Detecting", len(paths))}
    candidates = [sample for sample in looks if sample.path in found]
    order = ranked(
        [looks[sample] for sample in candidates],
        [found[sample.path] for sample in candidates],
        [look for sample, look in looks.items() if sample in labelled],
        [[dataset.classes[label] for label in sample.objects["label"]] for sample in labelled],
        count,
    )
    best = [(candidates[index].path, worth) for index, worth in order]
    return [NextPhoto(path, worth, len(distinct(found[path], detector.threshold))) for path, worth in best]


def _looks(samples: Sequence[Sample]) -> Iterator[tuple[Sample, Look]]:
    for sample in track(samples, "Comparing"):
        try:
            yield sample, Look.of(sample.path)
        except ImageError as error:
            _skip(error)


def _skip(error: ImageError) -> None:
    log.warning("%s; it is skipped", error)
