"""The results of VOC, ILSVRC, Caltech, MOTChallenge and VisDrone: text with a row for each detection."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.data.formats.caltech import FRAME_STEP, frame_id
from frcnn.data.formats.visdrone import CLASSES, OPTIONAL, ROW
from frcnn.data.formats.voc import CORNERS, ONE_BASED
from frcnn.data.tables import Table, read_rows
from frcnn.evaluation.results import UNKNOWN, NameResolver, Results, make_results, scores_or_one
from frcnn.evaluation.submissions.frames import frames_of
from frcnn.evaluation.submissions.numbering import (
    PEOPLE,
    distinct_ids,
    label_of_unnamed,
    names_by_number,
    numbers_by_label,
)
from frcnn.structures.boxes import Ints
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError

VOC_FILE = re.compile(r"comp\d+_(?:[0-9a-f-]{36}_)?det_[^_]+_(.+)")
CALTECH_FILE = re.compile(r"set\d+/V\d+")
_UNSAFE = re.compile(r"[^a-z0-9_ -]")


def read_voc(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    """A file for each class."""
    for path, name in zip(files, classes_of_files(files, resolver, VOC_FILE), strict=True):
        if len(table := read_rows(path, "image score xmin ymin xmax ymax")):
            images = resolver.images(table.columns["image"], table.where)
            yield _one_based_results(table, images, resolver.label(name))


def classes_of_files(files: list[Path], resolver: NameResolver, usual_stem: re.Pattern[str]) -> list[str]:
    known = [*resolver.dataset.classes, *resolver.class_map]
    name_of = {as_file_name(name): name for name in known} | {name: name for name in known}
    name_of |= {stem: name for name, stem in file_stems(known).items()}
    names = [_class_of(path, name_of, usual_stem) for path in files]
    resolver.expect(names)
    return names


def _class_of(path: Path, name_of: dict[str, str], usual_stem: re.Pattern[str]) -> str:
    if named := usual_stem.fullmatch(path.stem):
        return name_of.get(named[1]) or unquote(named[1])
    # Other scripts put a prefix of their own before the class.
    words = path.stem.split("_")
    endings = ("_".join(words[start:]) for start in range(len(words)))
    return next((name_of[ending] for ending in endings if ending in name_of), path.stem)


def file_stems(classes: Sequence[str]) -> dict[str, str]:
    """A name for each class's file. Those that would share one, on any system, are escaped as in a URL."""
    plain = {name: as_file_name(name) for name in classes}
    uses = Counter(stem.casefold() for stem in plain.values())
    return {
        name: _UNSAFE.sub(_escape, name) if uses[stem.casefold()] > 1 or unquote(name) != name else stem
        for name, stem in plain.items()
    }


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def write_voc(dataset: Dataset, results: Results) -> dict[str, str]:
    split = as_file_name(dataset.splits[0]).replace("_", "-") if len(dataset.splits) == 1 else "test"
    ids = distinct_ids(dataset)
    lines: list[list[str]] = [[] for _ in dataset.classes]
    for found in results:
        lines[found["label"]].append(f"{ids[found['image']]} {_score_and_corners(found)}\n")
    files = (f"comp4_det_{split}_{stem}.txt" for stem in file_stems(dataset.classes).values())
    return dict(zip(files, map("".join, lines), strict=True))


def read_ilsvrc(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    """One file, with images and classes by number."""
    names = names_by_number(resolver.dataset) or {}
    for path in files:
        table = read_rows(path, "image class score xmin ymin xmax ymax")
        numbers = table.numbers("class")[:, 0].astype(int).tolist()
        labels = resolver.labels([names.get(number, number) for number in numbers])
        yield _one_based_results(table, resolver.images(table.columns["image"], table.where), labels)


def write_ilsvrc(dataset: Dataset, results: Results) -> dict[str, str]:
    numbers = numbers_by_label(dataset)
    lines = (
        f"{dataset.samples[found['image']].id} {numbers[found['label']]} {_score_and_corners(found)}\n"
        for found in results
    )
    return {"detections.txt": "".join(lines)}


def _one_based_results(table: Table, images: Ints, labels: Ints | int) -> Results:
    scores = table.numbers("score")[:, 0]
    return make_results(images, labels, scores, table.numbers(*CORNERS) - ONE_BASED)


def _score_and_corners(found: np.void) -> str:
    return " ".join([str(found["score"]), *(f"{value:.3f}" for value in found["box"] + ONE_BASED)])


def read_caltech(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    """A file for each video, in a folder for each set."""
    samples = resolver.dataset.samples
    image_of = {name: image for image, sample in enumerate(samples) for name in (sample.path.stem, sample.id)}
    label = 0 if resolver.dataset.format == "caltech" else label_of_unnamed(resolver, files[0])
    return (_read_video(path, resolver, image_of, label) for path in files)


def _read_video(path: Path, resolver: NameResolver, image_of: dict[int | str, int], label: int) -> Results:
    table = read_rows(path, "frame x y w h score")
    video = f"{path.absolute().parent.name}_{path.stem}"
    values = table.numbers("frame", "x", "y", "w", "h", "score")
    table.refuse(values[:, 0] % 1 != 0, "the frame is not a whole number")
    step = FRAME_STEP if resolver.dataset.format == "caltech" else 1
    rows = np.flatnonzero((values[:, 0] % step == 0) & (values[:, 0] > 0))
    # The video must be known, whereas frames past its end are skipped.
    if len(rows) and not any(str(name).startswith(f"{video}_") for name in image_of):
        resolver.images([frame_id(video, FRAME_STEP)], lambda _: table.where(rows[0]))
    images = np.array([image_of.get(frame_id(video, int(frame)), -1) for frame in values[rows, 0]], int)
    values = values[rows[images >= 0]]
    return make_results(images[images >= 0], label, values[:, 5], values[:, 1:5], xywh=True)


def write_caltech(dataset: Dataset, results: Results) -> dict[str, str]:
    places = []
    for sample in dataset.samples:
        name = sample.id if isinstance(sample.id, str) else sample.path.stem
        path = f"{sample.path.parent.as_posix()}_{name}".replace("/", "_")
        if not (named := re.search(r"(set\d+)_(V\d+)_(?:images_)?I(\d+)$", path)):
            raise DatasetError(
                f"{sample.path} is not named as Caltech's frames are, such as set06_V000_I00029"
            )
        places.append((f"{named[1]}/{named[2]}.txt", int(named[3]) + 1))
    lines: dict[str, list[str]] = {file: [] for file, _ in places}
    people = [label for label, name in enumerate(dataset.classes) if name.lower() in PEOPLE]
    if not people:
        raise DatasetError("no class is called person; rename one with --class-map")
    for found in results[np.isin(results["label"], people)]:
        file, frame = places[found["image"]]
        lines[file].append(f"{frame},{_corner_and_size(found)},{found['score']}\n")
    return {file: "".join(rows) for file, rows in lines.items()}


def read_mot(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    """A file for each video, named after it or as its `det/det.txt`. Frames and pixels count from 1."""
    for path in files:
        table = read_rows(path, "frame id left top width height", optional="score x y z")
        if not len(table):
            continue
        frames = table.numbers("frame")[:, 0]
        table.refuse((frames % 1 != 0) | (frames < 0) | (frames > 1e9), "the frame is not a whole number")
        first = int(0 not in frames)
        if not first:
            log.warning("%s has a frame 0, so its frames were counted from 0", path)
        video = path.absolute()
        while video.stem.lower() == "det":
            video = video.parent
        images = frames_of(resolver, video, frames.astype(int) - first, str(path), is_alone=len(files) == 1)
        scores = table.numbers("score", default=-1)[:, 0]
        scores = scores_or_one(scores * np.nan if (scores == -1).all() else scores, path)
        boxes = table.numbers("left", "top", "width", "height") - [1, 1, 0, 0]
        yield make_results(images, _mot_labels(table, resolver), scores, boxes, xywh=True)[images != UNKNOWN]


def _mot_labels(table: Table, resolver: NameResolver) -> Ints | int:
    """Trackers of several classes put the class where MOTChallenge has a place in the world."""
    numbers = table.numbers("x", default=-1)[:, 0]
    if ((numbers >= 0) & (numbers % 1 == 0)).all():
        names = [f"{number:.0f}" for number in numbers.tolist()]
        if not set(names).isdisjoint([*resolver.class_map, *resolver.dataset.classes]):
            return resolver.labels(names)
        if len(set(names)) > 1:
            raise DatasetError(
                f"{table.path} seems to give classes in its eighth column; "
                "give each number's name with --class-map"
            )
    return label_of_unnamed(resolver, table.path)


def read_visdrone(files: list[Path], resolver: NameResolver) -> Iterator[Results]:
    """A file for each image, best detection first."""
    names = dict(enumerate(CLASSES, 1))
    for path in files:
        values = read_rows(path, ROW, optional=OPTIONAL).numbers(*ROW.split())
        labels = resolver.labels([names.get(number, number) for number in values[:, 5].astype(int).tolist()])
        yield make_results(resolver.image_of_file(path), labels, values[:, 4], values[:, :4], xywh=True)


def write_visdrone(dataset: Dataset, results: Results) -> dict[str, str]:
    files = [f"{as_file_name(name)}.txt" for name in distinct_ids(dataset)]
    numbers = {
        label: CLASSES.index(name) + 1 for label, name in enumerate(dataset.classes) if name in CLASSES
    }
    if not numbers:
        raise DatasetError(
            f"no class is one of VisDrone's ({', '.join(CLASSES)}); rename them with --class-map"
        )
    results = results[np.isin(results["label"], list(numbers))]
    lines: list[list[str]] = [[] for _ in dataset.samples]
    for found in results[np.argsort(-results["score"], kind="stable")]:
        box = _corner_and_size(found)
        lines[found["image"]].append(f"{box},{found['score']},{numbers[found['label']]},-1,-1\n")
    return dict(zip(files, map("".join, lines), strict=True))


def _corner_and_size(found: np.void) -> str:
    return ",".join(f"{value:.3f}" for value in (*found["box"][:2], *found["sides"]))
