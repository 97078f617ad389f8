"""What there is to label: a folder's photos, a dataset's images, or the frames of videos."""

import hashlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import as_file_name, folder_of, walk
from frcnn.data.folder import Folder
from frcnn.data.formats import read_dataset
from frcnn.data.formats.recognition import ONE_FILE
from frcnn.data.image_files import opened, save_image
from frcnn.data.images import SUFFIXES, inspect_image, is_image, read_image
from frcnn.data.outlines import outlined_fraction, without_outlines
from frcnn.data.problems import summarise
from frcnn.inference.sources import find_images, is_video
from frcnn.labelling.assisted.project import Project, printable
from frcnn.utils.console import log, warn_all
from frcnn.utils.errors import ImageError, NoLabelsError, needing_extra

FRAME_SECONDS = 1
_NEVER_LABELS = (*SUFFIXES["JPEG"], *SUFFIXES["HEIF"])  # whereas a PNG may be a mask
_MAX_OPENED = 2000
_QUALITY = 92
_MAX_SHOWN_SIDE = 8192


def read_photos(source: Path) -> Dataset:
    """A dataset with its labels in its images' pixels, or else a folder's photos or videos, unlabelled."""
    files = list(walk(source, warn=lambda _: None))
    may_have_labels = any(path.suffix.lower() not in _NEVER_LABELS for path in files)
    if may_have_labels or not (files or is_image(source) or is_video(source)):
        try:
            dataset = read_dataset(source)
        except NoLabelsError as error:
            if error.has_suspects:
                log.warning("%s. Its photos are taken as unlabelled", error)
        else:
            warn_all(dataset.warnings)
            if source.is_dir() and dataset.format in ONE_FILE:  # which may list only the labelled photos
                others = Folder(source).backgrounds(sample.path for sample in dataset.samples)
                dataset = dataset.with_samples([*dataset.samples, *others])
            dataset, problems = dataset.in_image_pixels()
            summarise(problems)
            return dataset if outlined_fraction(dataset) else without_outlines(dataset)
    # Telling our own drawings from photos means opening every file.
    if len(paths := list(filter(is_image, files))) <= _MAX_OPENED:
        paths = find_images([source])
    samples = (Sample(path.stem, path, path, labelled=False) for path in paths)
    return Dataset(source, (), tuple(samples))


def add_photos(project: Project, dataset: Dataset) -> None:
    """All but the videos."""
    project.add_classes(dataset.classes)
    if dataset.skeleton:
        log.warning("the page cannot edit keypoints, so the copies in %s will have none", project.folder)
    root = (dataset.folder or folder_of(dataset.path)).parts
    missing = []
    for sample in dataset.samples:
        if is_video(sample.path):
            continue
        parts = sample.path.parts
        name = "/".join(parts[len(root) :] if parts[: len(root)] == root else parts[-1:])
        try:
            project.add(sample.path, printable(name), (dataset, sample))
        except FileNotFoundError:
            missing.append(sample.path)
    if missing:
        log.warning("%d images, such as %s, do not exist, and were left out", len(missing), missing[0])


def frames(videos: Sequence[Path], folder: Path) -> Iterator[Path]:
    """Save a frame for every second of the videos, and give each as soon as it is there."""
    for path in videos:
        with needing_extra("video"):
            from frcnn.video.files import open_video

        status = path.stat()
        own = (
            folder
            / hashlib.sha256(ascii((path.name, status.st_size, status.st_mtime)).encode()).hexdigest()[:16]
        )
        try:
            with open_video(path) as video:
                for frame in video.frames(max(round(FRAME_SECONDS * video.rate), 1)):
                    saved = own / f"{as_file_name(path.stem[:50])}_{frame.number:06}.jpg"
                    if not saved.exists():
                        save_image(frame.picture, saved, quality=_QUALITY)
                    yield saved
        except ImageError as error:
            log.warning("%s; it is skipped", error)


def as_jpeg(path: Path, max_side: int | None = None) -> bytes:
    """The upright picture that the labels belong to, whatever a browser would make of its file."""
    with opened(path, path) as image:
        is_plain = (
            image.format == "JPEG" and image.mode in ("RGB", "L") and max(image.size) <= _MAX_SHOWN_SIDE
        )
        if is_plain and not max_side and inspect_image(path).orientation == 1:
            return path.read_bytes()
    picture = small_picture(path, max_side or _MAX_SHOWN_SIDE)
    picture.save(content := BytesIO(), "JPEG", quality=_QUALITY, exif=b"")
    return content.getvalue()


def small_picture(path: Path, max_side: int) -> Image.Image:
    with opened(path, path) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        if is_jpeg:  # which then decodes at as little as an eighth of its size
            image.draft(None, (max_side, max_side))
        picture = read_image(image if is_jpeg else path)
        picture.thumbnail((max_side, max_side))
        return picture.copy()
