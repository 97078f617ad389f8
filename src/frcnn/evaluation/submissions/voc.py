"""PASCAL VOC's results: a text file for each class."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from frcnn.data.dataset import Dataset
from frcnn.data.files import as_file_name
from frcnn.data.formats.voc import ONE_BASED
from frcnn.data.tables import read_rows
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.evaluation.submissions.numbering import distinct_ids

SUFFIX = ".txt"
_NAME = re.compile(r"comp\d+_(?:[0-9a-f-]{36}_)?det_[^_]+_(.+)")
_UNSAFE = re.compile(r"[^a-z0-9_ -]")


def recognises(path: Path) -> bool:
    return _NAME.fullmatch(path.stem) is not None


def read(files: list[Path], resolver: NameResolver) -> list[Results]:
    known = [*resolver.dataset.classes, *resolver.class_map]
    name_of = {as_file_name(name): name for name in known} | {name: name for name in known}
    name_of |= {stem: name for name, stem in _file_stems(known).items()}
    names = [_class_of(path, name_of) for path in files]
    resolver.expect(names)
    parts = []
    for path, name in zip(files, names, strict=True):
        if len(table := read_rows(path, "image score xmin ymin xmax ymax")):
            images = resolver.images(table.columns["image"], table.where)
            scores = table.numbers("score")[:, 0]
            boxes = table.numbers("xmin", "ymin", "xmax", "ymax") - ONE_BASED
            parts.append(make_results(images, resolver.label(name), scores, boxes))
    return parts


def _class_of(path: Path, name_of: dict[str, str]) -> str:
    if named := _NAME.fullmatch(path.stem):
        return name_of.get(named[1]) or unquote(named[1])
    # Other scripts put a prefix of their own before the class.
    words = path.stem.split("_")
    endings = ("_".join(words[start:]) for start in range(len(words)))
    return next((name_of[ending] for ending in endings if ending in name_of), path.stem)


def _file_stems(classes: Sequence[str]) -> dict[str, str]:
    """A name for each class's file. Those that would share one, on any system, are escaped as in a URL."""
    plain = {name: as_file_name(name) for name in classes}
    uses = Counter(stem.casefold() for stem in plain.values())
    return {
        name: _UNSAFE.sub(_escape, name) if uses[stem.casefold()] > 1 or unquote(name) != name else stem
        for name, stem in plain.items()
    }


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def write(dataset: Dataset, results: Results) -> dict[str, str]:
    split = as_file_name(dataset.splits[0]).replace("_", "-") if len(dataset.splits) == 1 else "test"
    ids = distinct_ids(dataset)
    lines: list[list[str]] = [[] for _ in dataset.classes]
    for found in results:
        box = " ".join(f"{value:.3f}" for value in found["box"] + ONE_BASED)
        lines[found["label"]].append(f"{ids[found['image']]} {found['score']} {box}\n")
    files = (f"comp4_det_{split}_{stem}.txt" for stem in _file_stems(dataset.classes).values())
    return dict(zip(files, map("".join, lines), strict=True))
