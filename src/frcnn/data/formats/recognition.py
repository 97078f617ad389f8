"""The one place that decides among the formats' claims."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from frcnn.data.dataset import Dataset
from frcnn.data.files import first_bytes, read_json
from frcnn.data.folder import Folder
from frcnn.data.formats import csv, masks
from frcnn.data.formats.claims import POSSIBLE, RESEMBLES, Claim, json_keys, quoted
from frcnn.data.formats.unread import is_json_as_text, possible_label_files, unread_warnings
from frcnn.utils.errors import DatasetError, NoLabelsError

# A project often keeps its first labels beside a copy in one of these, which is then the one to read.
_COMMON = ("voc", "coco", "yolo", "cvat", "labelme", "labelstudio", "csv", "imagefolder")
_RARE = (
    "createml",
    "via",
    "vott",
    "keras",
    "supervisely",
    "sagemaker",
    "dota",
    "kitti",
    "pascal-text",
    "mot",
    "text",
    "masks",
)
_BENCHMARKS = ("caltech", "citypersons", "ilsvrc", "openimages", "visdrone")
FORMATS = {
    name: import_module(f"frcnn.data.formats.{name.replace('-', '_')}")
    for name in (*_COMMON, *_RARE, *_BENCHMARKS)
}
"""Each format's module."""
_COMMON_IN_ONE_FILE = ("coco", "cvat", "labelstudio", "csv", "imagefolder")
ONE_FILE = (
    *_COMMON_IN_ONE_FILE,
    "createml",
    "via",
    "vott",
    "keras",
    "sagemaker",
    "citypersons",
    "openimages",
)
"""The formats in which one file can hold a whole dataset."""
# Beside the format that labels the most images, one is a stray below the first and complete above the second.
_STRAY_FRACTION = 0.1
_COMPLETE_FRACTION = 0.9
_PARTS_OF_A_DATASET = ("images", "labels", "annotations", "jpegimages")


def claims_to(folder: Folder) -> dict[str, Claim]:
    """Each format's claim to a folder's files, the surest first."""
    claims = {name: claim for name, module in FORMATS.items() if (claim := module.claim(folder))}
    return dict(sorted(claims.items(), key=lambda item: -item[1].confidence))


def read_folder(folder: Folder, format: str | None) -> Dataset:
    """Read a folder in the given format or in its own, and say what else in it looks like labels."""
    claims = claims_to(folder)
    is_labelled = any(claim.confidence >= POSSIBLE for name, claim in claims.items() if name != "masks")
    # Beside other labels, PNG masks are no rival: they are the outlines of those labels' objects.
    adds_masks = is_labelled and format != "masks" and "masks" in claims
    if adds_masks:
        del claims["masks"]
    if format is None:
        dataset = _decide(folder, claims)
    elif format in claims:
        dataset = _read(folder, format, claims[format])
    else:
        raise DatasetError(f"{folder.root} holds no labels in the {format} format{_hint(folder, claims)}")
    if adds_masks:
        dataset = masks.with_png_masks(dataset, folder)
    used = {*claims[dataset.format].files, *(sample.source for sample in dataset.samples)}
    unused = [path for path in folder.files if path not in used]
    causes = dict.fromkeys(possible_label_files(folder, unused), "it looks like labels of another kind")
    for path in unused:
        if csv.has_confidences(folder, path):
            causes[path] = "a table with confidences is taken for a detector's results, unless you name it"
    for name, claim in claims.items():
        if claim.confidence >= POSSIBLE:
            cause = f"the dataset was read as {dataset.format}, and --format {name} reads such files instead"
            causes |= {path: cause for path in claim.files if path not in used}
    return replace(dataset, warnings=(*dataset.warnings, *unread_warnings(causes)))


def _decide(folder: Folder, claims: Mapping[str, Claim]) -> Dataset:
    top = max((claim.confidence for claim in claims.values()), default=0)
    if top < POSSIBLE:
        known = f"a known layout ({', '.join(FORMATS)})"
        hint = _hint(folder, claims)
        has_suspects = bool(hint)
        if folder.images and not has_suspects:
            known = "a known layout"
            hint = _next_steps(folder.root)
        if folder.root.name.lower() in _PARTS_OF_A_DATASET:
            hint += ". Name the folder that holds both the images and the labels, if there is one"
        raise NoLabelsError(f"{folder.root} holds no labels in {known}{hint}", has_suspects)
    rivals = {name: claim for name, claim in claims.items() if claim.confidence == top}
    datasets: dict[str, Dataset | DatasetError] = {}
    for name, claim in rivals.items():
        try:
            datasets[name] = _read(folder, name, claim)
        except DatasetError as error:
            datasets[name] = error
    remaining = _without_strays(datasets)
    if len(remaining) > 1:
        listed = " and ".join(f"{name} ({rivals[name].reason})" for name in remaining)
        raise DatasetError(
            f"{folder.root} holds labels in more than one format: {listed}; choose one with --format"
        )
    dataset = datasets[remaining[0]]
    if isinstance(dataset, DatasetError):
        if others := [name for name, other in datasets.items() if isinstance(other, Dataset)]:
            raise DatasetError(f"{dataset}. Or read the folder's other labels, with --format {others[0]}")
        raise dataset
    return dataset


def _next_steps(photos: Path) -> str:
    name = shlex.quote(str(photos))
    return (
        f", only photos. To label them with a model's help, run `frcnn label {name} --out labels`. "
        f'To train without labels, run `frcnn train {name} --words "lemon, kiwi" --out runs/mine`'
    )


def _without_strays(datasets: Mapping[str, Dataset | DatasetError]) -> list[str]:
    """The formats that are left to choose from, going by how many images each gives objects."""
    counts = {
        name: sum(len(sample.objects) > 0 for sample in dataset.samples)
        for name, dataset in datasets.items()
        if isinstance(dataset, Dataset)
    }
    max_count = max(counts.values(), default=0)
    # Nothing shows that files which cannot be read are few.
    counts = {name: counts.get(name, max(max_count, 1)) for name in datasets}
    max_count = max(counts.values())
    max_stray = max(1, _STRAY_FRACTION * max_count)
    remaining = [name for name, count in counts.items() if count == max_count or count > max_stray]
    common = [name for name in remaining if name in _COMMON]
    return common if any(counts[name] >= _COMPLETE_FRACTION * max_count for name in common) else remaining


def _read(folder: Folder, name: str, claim: Claim) -> Dataset:
    files = claim.files
    if name in _COMMON_IN_ONE_FILE:
        # A split's file that is damaged past recognition must be refused, not passed over.
        file_names = {path.name for path in files}
        files = [path for path in folder.files if path.name in file_names]
    return replace(FORMATS[name].read(folder, files), format=name)


def _hint(folder: Folder, claims: Mapping[str, Claim]) -> str:
    """What the files of a folder that is refused are most like."""
    suspects = list(possible_label_files(folder, folder.files))
    if claims:
        name, claim = next(iter(claims.items()))
        if claim.confidence >= RESEMBLES or not suspects:
            return f". Its files most resemble {name}: {claim.reason}"
    elif archives := folder.with_suffix(".zip"):
        return f". If {archives[0]} holds them, name that file"
    suspects += folder.with_suffix(".csv", ".tsv", ".json")
    return f": {describe_unknown(suspects[0])}" if suspects else ""


def describe_unknown(path: Path) -> str:
    """Why a file that resembles no format cannot be read."""
    suffix = path.suffix.lower()
    if suffix in csv.SUFFIXES:
        return f"{path} {csv.NO_HEADER}"
    if is_json_as_text(path):
        return f"{path} holds JSON, which is read only from a file whose name ends in .json"
    if suffix not in (".json", ".jsonl", ".txt", ".xml"):
        return f"{path} is not a kind of file that labels are read from"
    if suffix != ".json":
        first_line = first_bytes(path, 200).strip().partition(b"\n")[0].decode(errors="replace")
        return f"{path} is in no known format; it begins with {first_line[:60]!r}"
    try:
        read_json(path, object, "JSON")
    except DatasetError as error:
        return str(error)
    keys = sorted(key for key in json_keys(path) if key[-1:].isalnum())
    return f"{path} is JSON in no known format" + (f"; among its keys are {quoted(keys[:8])}" if keys else "")
