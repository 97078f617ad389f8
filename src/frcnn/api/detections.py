"""Writing a detector's output as labels, or as a benchmark's submission."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from frcnn.api.datasets import as_dataset
from frcnn.data.class_maps import read_class_map
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections, compacted, skeleton_of
from frcnn.data.export import export, guard_export, refuse_other_data
from frcnn.data.files import walk
from frcnn.data.objects import by_image, corners_of, has_corners, make_objects
from frcnn.data.writers import WRITERS
from frcnn.data.writers.common import ImagePaths
from frcnn.evaluation.results import NameResolver, collect
from frcnn.evaluation.submissions import SUBMISSIONS
from frcnn.evaluation.submissions.numbering import distinct_ids
from frcnn.inference.pipeline import FrameResult, Sink
from frcnn.inference.sinks.tables import csv_of_photos
from frcnn.structures.boxes import Size
from frcnn.structures.keypoints import MIN_KEYPOINT_SCORE
from frcnn.structures.shapes import Bitmap
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import log
from frcnn.utils.errors import SettingError
from frcnn.utils.files import PathLike, was_cut_short, write_folder
from frcnn.utils.outputs import check_writable

SUFFIXES = {name: writer.suffix for name, writer in WRITERS.items()} | {
    name: submission.suffix for name, submission in SUBMISSIONS.items()
}
"""Each format that detections can be written in, with the ending of its files."""


@explains_arguments
def write_detections(
    detections: Iterable[Detections],
    out: PathLike,
    format: str,
    *,
    benchmark: Dataset | PathLike | None = None,
    class_map: Mapping[str, str] | PathLike | None = None,
    sources: Sequence[PathLike] = (),
) -> None:
    """Write the detections of image files into the folder `out`. No file is ever replaced.

    The formats of `write_dataset` give pre-labels, to be corrected in an annotation tool. `coco-results` and
    its like give a submission, whose images and classes are named as in `benchmark`. `sources` are the
    files and folders that are being detected in, so that a clash with them is refused before the work.
    """
    labels = Labels(Path(out), format.lower(), benchmark, class_map, sources)
    with labels.during_run():
        for found in detections:
            labels.add(found)


@dataclass
class Labels(Sink):
    """Gathers the detections of all images, and writes them at the end."""

    folder: Path
    format: str
    benchmark: Dataset | PathLike | None
    class_map: Mapping[str, str] | PathLike | None
    sources: Sequence[PathLike]
    _found: list[Detections] = field(default_factory=list)

    @contextmanager
    def during_run(self) -> Iterator[None]:
        # All that can be refused is refused first, since the detections may take hours.
        format = self.format
        sources = tuple(map(Path, self.sources))
        if format not in SUFFIXES:
            raise SettingError(f"there is no format {format!r}; choose from {', '.join(SUFFIXES)}")
        _guard_folder(self.folder, format, sources)
        if self.benchmark is None and format in ("coco-results", "ilsvrc-results"):
            raise SettingError(f"{format} numbers its images and classes; give their list with --benchmark")
        if self.benchmark is not None and format in WRITERS:
            raise SettingError(f"--benchmark is for a submission, such as coco-results, and not for {format}")
        dataset = None if self.benchmark is None else as_dataset(self.benchmark)
        renaming = read_class_map(self.class_map)
        if format in SUBMISSIONS:
            _check_names([path for path in dict.fromkeys(sources) if path.is_file()], format, dataset)
        yield
        _save(self._found, self.folder, format, dataset, renaming)

    def write(self, result: FrameResult) -> None:
        self.add(result.found)

    def add(self, found: Detections) -> None:
        self._found.append(compacted(found) if isinstance(found, Detections) else found)


def _save(
    found: Sequence[Detections],
    folder: Path,
    format: str,
    dataset: Dataset | None,
    renaming: Mapping[str, str],
) -> None:
    if dataset is None:
        classes = found[0].classes if found else ()
        renaming = _for_classes(renaming, classes)
        if format == "csv" and folder.suffix.lower() == ".csv":  # a lone table has no list of classes to keep
            classes = tuple(name for one in found for name in one.names)
        dataset = _unlabelled(found, (renaming.get(name, name) for name in classes))
    extras = _extras(found, format)
    skeleton = skeleton_of(found[0]) if "points" in extras else None
    if skeleton and not dataset.skeleton:
        dataset = dataset.with_samples(replace(sample, skeleton=skeleton) for sample in dataset.samples)
    results = collect(NameResolver(dataset, renaming, extras=extras), found, whole=False)
    results = results[results["label"] >= 0]
    if format in SUBMISSIONS:
        write_folder(folder, SUBMISSIONS[format].write(dataset, results))
        return
    objects = make_objects(results["box"], results["label"], score=results["score"])
    shapes = tuple(map(Bitmap.of_image, results["mask"])) if "mask" in extras else ()
    if "corners" in extras:
        objects["corners"] = results["corners"]
    objects["shape"][: len(shapes)] = np.arange(len(shapes))
    keypoints = results["points"] if skeleton else None
    if keypoints is not None:
        objects["keypoints"] = np.arange(len(objects))
        if format != "csv":  # a label has a visibility in place of the score
            keypoints[..., 2] = 2 * (keypoints[..., 2] >= MIN_KEYPOINT_SCORE)
    pairs = zip(dataset.samples, by_image(objects, results["image"], len(dataset)), strict=True)
    labelled = (
        replace(sample, objects=image_objects, shapes=shapes, keypoints=keypoints)
        for sample, image_objects in pairs
    )
    writer = WRITERS[format]
    if format == "csv":
        writer = replace(writer, files=_csv_files, loses=("outlines", "areas"), holds_keypoints=True)
    export(dataset.with_samples(labelled), folder, writer)


def _extras(found: Sequence[Detections], format: str) -> list[str]:
    """The fields that all the detections have beside their boxes, but for those that a submission lacks."""
    extras = []
    for name, column, plural in (
        ("mask", "shapes", "masks"),
        ("corners", "corners", "rotated boxes"),
        ("points", "keypoints", "keypoints"),
    ):
        if not found or any(getattr(one, column, None) is None for one in found):
            continue
        if format in SUBMISSIONS and name not in SUBMISSIONS[format].extras:
            log.warning("%s cannot hold the %s, so they were left out", format, plural)
        else:
            extras.append(name)
    return extras


def _csv_files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    """Pre-labels with the columns of any table of detections."""
    is_rotated = has_corners(dataset.all_objects()).any()
    photos = []
    for sample, path in zip(dataset.samples, image_paths, strict=True):
        assert sample.size is not None
        scored = replace(sample.instances(), scores=sample.objects["score"])
        if is_rotated:
            scored = replace(scored, corners=corners_of(sample.objects))
        photos.append(Detections.from_instances(scored, dataset.classes, sample.size, Path(path)))
    return {"annotations.csv": csv_of_photos(photos)}


def _guard_folder(folder: Path, format: str, sources: tuple[Path, ...]) -> None:
    if format in WRITERS:
        guard_export(Dataset(Path(), (), (), named=sources), folder, WRITERS[format])
    else:
        check_writable(folder)
    if was_cut_short(folder):  # what is there may be our own, which only the new files can show
        return
    if earlier := next((path for path in walk(folder) if path.suffix == SUFFIXES[format]), None):
        raise SettingError(f"{folder} holds such files already, like {earlier.name}; choose another folder")
    if format in WRITERS:
        refuse_other_data(folder)


def _check_names(images: Sequence[Path], format: str, benchmark: Dataset | None) -> None:
    """Refuse images that a submission could not name, or could not tell apart."""
    if benchmark is not None:
        naming = NameResolver(benchmark)
        first: dict[int, Path] = {}
        for image in images:
            if (other := first.setdefault(naming.image_at(str(image), str(benchmark.path)), image)) != image:
                raise SettingError(f"{other} and {image} are one image of {benchmark.path}; leave one out")
    elif format != "caltech-results":  # whose names include the folders
        distinct_ids(Dataset(Path(), (), tuple(Sample(image.stem, image, image) for image in images)))


def _for_classes(renaming: Mapping[str, str], classes: Sequence[str]) -> Mapping[str, str]:
    """A class map whose old names are spelt as the detector spells them, where only letter case differs."""
    spelling = {name.casefold(): name for name in classes}
    respelt = {spelling.get(old.casefold(), old): new for old, new in renaming.items() if old not in classes}
    return {**respelt, **{old: new for old, new in renaming.items() if old in classes}}


def _unlabelled(detections: Sequence[Detections], names: Iterable[str]) -> Dataset:
    """The images that were looked at, under the detector's classes."""
    samples = []
    for found in detections:
        if found.image is None:
            raise SettingError("only detections that were made in image files can be written")
        samples.append(
            Sample(found.image.stem, found.image, found.image, size=Size(found.width, found.height))
        )
    return Dataset(Path("the detections"), tuple(dict.fromkeys(filter(None, names))), tuple(samples))
