"""SageMaker Ground Truth's manifest: a line of JSON for each image, with a key for each labelling job."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from frcnn.data.builder import DatasetBuilder, ImageLabels, NamedBox, class_name, recorded_size
from frcnn.data.dataset import Dataset
from frcnn.data.files import convert, decode_json, numbered_lines
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import Claim, claim_keys
from frcnn.data.geometry import box_from_corner

_VERIFICATION = "groundtruth/label-verification"
# Whoever sets up a verification job chooses the words of its verdicts.
_BAD = re.compile(r"\b(bad|incorrect|inaccurate|invalid|wrong|poor|reject|fail|not?\b)")
_GOOD = re.compile(r"\b(good|correct|accurate|valid|right|accept|approve|pass|ok|yes)")


class _Boxes(msgspec.Struct):
    annotations: list[object]
    image_size: list[dict[str, float]] = []


class _Metadata(msgspec.Struct, rename="kebab"):
    class_map: dict[str, str] = {}
    creation_date: str = ""
    type: str = ""
    class_name: str = ""
    adjustment_status: str | None = None


class _Object(msgspec.Struct):
    class_id: int | str
    left: float
    top: float
    width: float
    height: float


class _Job(NamedTuple):
    """What one job made of one image."""

    name: str
    boxes: _Boxes
    metadata: _Metadata


@dataclass
class _Image:
    """Chained jobs each write a manifest, so several lines may describe one image."""

    source: Path
    line: int
    splits: frozenset[str] = frozenset()
    jobs: list[_Job] = field(default_factory=list)
    verdicts: list[_Metadata] = field(default_factory=list)

    def add(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if isinstance(value, dict) and "annotations" in value:
                job = _Job(name, convert(value, _Boxes), convert(line.get(f"{name}-metadata", {}), _Metadata))
                if job not in self.jobs:
                    self.jobs.append(job)
            elif isinstance(value, dict) and value.get("type") == _VERIFICATION and "class-name" in value:
                self.verdicts.append(convert(value, _Metadata))


def claim(folder: Folder) -> Claim | None:
    usual = ["class-map", "image_size", "job-name", "human-annotated"]
    return claim_keys(folder, ["source-ref", "class_id"], usual, ".manifest", ".jsonl", ".json")


def read(folder: Folder, files: list[Path]) -> Dataset:
    builder = DatasetBuilder(folder)
    images = _images(builder, files)
    classes_of: dict[str, set[str]] = defaultdict(set)  # a line's class-map has only that image's classes
    for image in images.values():
        for job in image.jobs:
            classes_of[job.name].update(name.strip() for name in job.metadata.class_map.values())
    all_classes = set().union(*classes_of.values())
    passed_over: set[str] = set()
    unknown_verdicts: set[str] = set()
    for address, image in images.items():
        jobs = _current(image.jobs, classes_of)
        verdict = _verdict(image.verdicts, jobs)
        if not jobs or _BAD.search(verdict):
            fault = (
                f"has boxes that a verification job called {verdict!r}" if jobs else "has not been labelled"
            )
            builder.leave_out(None, f"{image.source}, line {image.line}: {address} {fault}")
            continue
        if verdict and not _GOOD.search(verdict):
            unknown_verdicts.add(verdict)
        passed_over.update(job.name for job in image.jobs if job not in jobs)
        labels = _labels(address, image, jobs)
        sought = frozenset().union(*(classes_of[job.name] for job in jobs))
        if sought and sought != all_classes:
            labels.verified = sought
        builder.add(labels, image.splits)
    if passed_over:
        builder.warnings.append(
            f"{folder.root} has the boxes of several jobs; each image's latest were taken, and not those of "
            + ", ".join(sorted(passed_over))
        )
    builder.warnings += [
        f"{folder.root} has boxes that a verification job called {verdict!r}; they were kept, "
        "so remove those lines if that means that they are wrong"
        for verdict in sorted(unknown_verdicts)
    ]
    return builder.dataset()


def _images(builder: DatasetBuilder, files: list[Path]) -> dict[str, _Image]:
    images: dict[str, _Image] = {}
    damaged = set()
    for path in files:
        for number, text in numbered_lines(path):
            address = None
            try:
                line = decode_json(text, dict[str, Any])
                address = convert(line.get("source-ref"), str)
                image = images.setdefault(address, _Image(path, number))
                image.splits |= builder.folder.splits_of_file(path)
                image.add(line)
            except ValueError as error:
                builder.leave_out(None, f"{path}, line {number}: {error}")
                damaged.add(address)
    return {address: image for address, image in images.items() if address not in damaged}


def _current(jobs: list[_Job], classes_of: Mapping[str, set[str]]) -> list[_Job]:
    """A job replaces the earlier ones that share a class with it, and adds to those of other classes."""
    current: list[_Job] = []
    for job in sorted(jobs, key=lambda job: job.metadata.creation_date):
        own = classes_of[job.name]
        kept = [
            other for other in current if other.name != job.name and own.isdisjoint(classes_of[other.name])
        ]
        # An adjustment may have renamed every box, and a job that names no class may share any.
        if kept == current and (job.metadata.adjustment_status or not own):
            kept = current[:-1]
        current = [*kept, job]
    return current


def _verdict(verdicts: list[_Metadata], jobs: list[_Job]) -> str:
    """The last word on the boxes as they now are, or nothing if they have changed since."""
    latest = max(verdicts, key=lambda verdict: verdict.creation_date, default=None)
    if latest is None or any(job.metadata.creation_date > latest.creation_date for job in jobs):
        return ""
    return latest.class_name.lower().replace("_", " ")


def _labels(address: str, image: _Image, jobs: list[_Job]) -> ImageLabels:
    size = next((size for job in jobs for size in job.boxes.image_size), {})
    key = address.partition("://")[2].partition("/")[2] or address  # without the bucket
    labels = ImageLabels(image.source, key, recorded_size(size.get("width"), size.get("height")))
    for job in jobs:
        entries = enumerate(job.boxes.annotations, 1)
        labels.read(f"line {image.line}, object", entries, partial(_object, job.metadata.class_map))
    return labels


def _object(names: Mapping[str, str], entry: object) -> NamedBox:
    box = convert(entry, _Object)
    if names and str(box.class_id) not in names:
        raise ValueError(f"the class {box.class_id} is not in the class-map")
    name = class_name(names.get(str(box.class_id), box.class_id))
    return NamedBox(name, box_from_corner(box.left, box.top, box.width, box.height))
