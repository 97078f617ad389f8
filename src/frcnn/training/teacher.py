"""Letting a teacher label the photos and the videos that nobody has labelled."""

import random
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from frcnn.config.presets import MASKS
from frcnn.config.recipe import Distillation
from frcnn.data.class_names import matching_labels
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import read_json, walk
from frcnn.data.image_files import save_image
from frcnn.data.images import is_image
from frcnn.data.objects import make_objects
from frcnn.inference.backend import UNLIMITED
from frcnn.inference.detector import Detector
from frcnn.inference.sources import find_images, is_video
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend
from frcnn.structures.boxes import Size
from frcnn.structures.provenance import file_digests
from frcnn.training.budget import FOR_THE_TEACHER, Budget
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.run_folder import RunFolder
from frcnn.utils.console import log, note, shortened, track
from frcnn.utils.errors import DatasetError, ImageError, ModelError, needing_extra
from frcnn.utils.files import write_durably
from frcnn.utils.outputs import is_ours
from frcnn.weights.model_file import load_model
from frcnn.weights.sources import model_path

_LABELS = "labels.json"
_DECODING_FRACTION = 0.3  # of the teacher's time, for taking frames out of videos
_FRAME_QUALITY = 95


class PseudoLabels(msgspec.Struct):
    """What the teacher found in one image."""

    path: str
    size: tuple[int, int]
    boxes: list[list[float]]
    names: list[str]
    scores: list[float]


def unlabelled_files(source: Path) -> list[Path]:
    """The photos and videos in a folder, or the one that is named."""
    if not source.is_dir():
        return find_images([source])
    if not (
        files := [path for path in walk(source) if (is_image(path) or is_video(path)) and not is_ours(path)]
    ):
        raise DatasetError(f"{source} holds no images or videos")
    return files


def taught_classes(known: Sequence[str], classes: Sequence[str], teacher_name: str) -> dict[str, str]:
    """For each of the teacher's classes that the data has too, the data's name for it."""
    shared = {known[theirs]: classes[ours] for theirs, ours in matching_labels(known, classes).items()}
    if not shared:
        raise ModelError(
            f"{teacher_name} knows none of the data's classes ({shortened(classes)}), so it cannot label "
            f"more images; if some of its own ({shortened(known)}) mean the same, rename the data's with "
            "`frcnn data convert --class-map`"
        )
    if unknown := [name for name in classes if name not in shared.values()]:
        log.warning("%s does not know %s, so only the labels teach that", teacher_name, ", ".join(unknown))
    return shared


@dataclass(frozen=True)
class Teacher:
    detector: Detector
    files: list[Path]
    taught: dict[str, str]
    dataset: Dataset

    @classmethod
    def of(cls, options: TrainOptions, dataset: Dataset, runtime: Runtime) -> Self | None:
        """Whatever is wrong with the model or the folder is found here, before the run begins."""
        if not (options.teacher and options.unlabelled):
            return None
        network = load_model(model_path(options.teacher), {MASKS: False})
        if network.spec.head.needs_proposals:
            raise ModelError(f"{options.teacher} needs proposals from outside, so it cannot be a teacher")
        files = unlabelled_files(Path(options.unlabelled))
        taught = taught_classes(network.classes, dataset.classes, options.teacher)
        return cls(Detector(TorchBackend(network, runtime)), files, taught, dataset)

    def with_unlabelled(self, plan: TrainPlan, folder: RunFolder) -> Dataset:
        """The plan's training images, and those that the teacher has labelled."""
        # The dataset's own folder may be the one with the unlabelled images, which it then lists as well.
        spoken_for = [s for s in self.dataset.samples if s.labelled or s.splits & {"val", "test"}]
        known = plan.train.with_samples({*plan.train.samples, *plan.val.samples, *spoken_for})

        def label() -> list[Sample]:
            if not folder.checkpoint_path.exists():  # what is there belongs to a run that never began
                shutil.rmtree(folder.pseudo_labels, ignore_errors=True)
            spec = plan.recipe.distillation
            budget = plan.budget.share(FOR_THE_TEACHER)
            return pseudo_labelled(
                self.files, self.detector, self.taught, known, spec, folder.pseudo_labels, budget
            )

        return plan.train.with_samples([*plan.train.samples, *plan.runtime.group.from_rank_zero(label)])


def pseudo_labelled(
    files: Sequence[Path],
    teacher: Detector,
    taught: dict[str, str],
    known: Dataset,
    spec: Distillation,
    folder: Path,
    budget: Budget,
) -> list[Sample]:
    """As many of the images as there is time for, but none of the `known` ones.

    `folder` keeps their labels and the videos' frames for a run that is resumed.
    """
    if not (folder / _LABELS).exists():
        label_images(files, teacher, taught, known, spec, folder, budget)
    labels = _trusted(stored_labels(folder), spec.threshold)
    sure = sum(score >= spec.threshold for image in labels for score in image.scores)
    note(f"The teacher found {sure} objects in {len(labels)} unlabelled images.")
    thresholds = dict.fromkeys(known.classes, spec.threshold)
    return [as_sample(image, known.classes, thresholds, set(taught.values()), folder) for image in labels]


def label_images(
    files: Sequence[Path],
    teacher: Detector,
    taught: dict[str, str],
    known: Dataset,
    spec: Distillation,
    folder: Path,
    budget: Budget,
) -> None:
    """Store in `folder` whatever the teacher finds, even if it is unsure."""
    folder.mkdir(parents=True, exist_ok=True)
    decoding = budget.share(_DECODING_FRACTION)
    photos = _not_in(known, list(filter(is_image, files)))
    videos = list(filter(is_video, files))
    frames = list(_frames(videos, spec.frame_seconds, folder, decoding))
    if not (images := photos + frames):
        raise DatasetError("there are no unlabelled images that are not in the labelled data as well")
    labels = _labelled(images, teacher, taught, spec.ignored_threshold, budget)
    write_durably(folder / _LABELS, msgspec.json.encode(labels))


def stored_labels(folder: Path) -> list[PseudoLabels]:
    return read_json(folder / _LABELS, list[PseudoLabels], "a teacher's labels")


def _trusted(labels: Sequence[PseudoLabels], threshold: float) -> list[PseudoLabels]:
    """A teacher that is in doubt misses objects too, and its student would learn those as background."""
    trusted = [image for image in labels if image.scores and np.median(image.scores) >= threshold]
    if len(trusted) < len(labels):
        log.warning(
            "leaving out %d of the %d unlabelled images, in which the teacher found nothing, or mostly boxes "
            "that score under %g; if they hold objects, label a few of them or train the teacher for longer",
            len(labels) - len(trusted),
            len(labels),
            threshold,
        )
    return trusted


def _not_in(dataset: Dataset, photos: list[Path]) -> list[Path]:
    """A labelled photo must not be learned twice, and a held-out one not at all, whatever its name."""
    labelled = set(file_digests(sample.path for sample in dataset.samples)) - {b""}
    others = [
        path for path, digest in zip(photos, file_digests(photos), strict=True) if digest not in labelled
    ]
    if len(others) < len(photos):
        note(f"Leaving out {len(photos) - len(others)} unlabelled image(s) that the labelled data has too.")
    return others


def _frames(videos: Sequence[Path], gap: float, folder: Path, budget: Budget) -> Iterator[Path]:
    """Save a frame of the videos every `gap` seconds. Each video has an equal part of the time."""
    for index, path in enumerate(videos):
        with needing_extra("video"):
            from frcnn.video.files import open_video

        share = budget.share(1 / (len(videos) - index))
        try:
            with open_video(path) as video:
                for frame in video.frames(max(round(gap * video.rate), 1)):
                    saved = folder / f"{index}-{frame.number}.jpg"
                    save_image(frame.picture, saved, quality=_FRAME_QUALITY)
                    yield saved
                    if share.is_spent:
                        log.warning("there was time for only the first %.0f seconds of %s", frame.time, path)
                        break
        except ImageError as error:
            log.warning("%s; it is skipped", error)


def _labelled(
    images: list[Path], teacher: Detector, taught: dict[str, str], threshold: float, budget: Budget
) -> list[PseudoLabels]:
    shuffled = random.Random(0).sample(images, len(images))
    labels = []
    results = teacher.detect_many(
        shuffled,
        threshold,
        classes=taught,
        max_detections=UNLIMITED,
        on_error=lambda error: log.warning("%s; it is skipped", error),
    )
    for found in track(results, "Labelling", len(images)):
        assert found.image is not None
        path = str(found.image.absolute())
        size = (found.width, found.height)
        names = [taught[name] for name in found.names]
        labels.append(PseudoLabels(path, size, found.boxes.tolist(), names, found.scores.tolist()))
        if budget.is_spent and len(labels) < len(images):
            log.warning(
                "the teacher had time for %d of the %d unlabelled images; give more minutes to use them all",
                len(labels),
                len(images),
            )
            break
    return labels


def as_sample(
    labels: PseudoLabels,
    classes: Sequence[str],
    thresholds: Mapping[str, float],
    taught: Collection[str],
    folder: Path,
) -> Sample:
    """What the teacher was unsure of becomes a region that is neither an object nor background."""
    objects = make_objects(labels.boxes, [classes.index(name) for name in labels.names])
    is_sure = np.array(labels.scores) >= [thresholds[name] for name in labels.names]
    return Sample(
        labels.path,
        Path(labels.path),
        folder / _LABELS,
        objects[is_sure],
        Size(*labels.size),
        regions=objects[~is_sure],
        verified=frozenset(taught) if len(taught) < len(classes) else None,
    )
