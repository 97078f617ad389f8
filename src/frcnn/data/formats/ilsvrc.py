"""ILSVRC DET: VOC's XML with WordNet ids, beside the devkit's class map, image lists and blacklist."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from frcnn.data.builder import as_objects
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import numbered_lines, outermost, written_path
from frcnn.data.folder import Folder
from frcnn.data.formats import voc
from frcnn.data.formats.claims import CERTAIN, Claim, claim_files
from frcnn.data.objects import make_objects
from frcnn.data.tables import read_rows, split_fields
from frcnn.utils.errors import DatasetError

_SPLITS = ("train", "val", "test")


def claim(folder: Folder) -> Claim | None:
    class_maps = outermost(path for path in folder.with_suffix(".txt") if path.name.lower() == "map_det.txt")
    return claim_files(class_maps[:1], "is ILSVRC's class map", CERTAIN)


def read(folder: Folder, files: list[Path]) -> Dataset:
    (class_map,) = files
    entries = _class_map(class_map)
    names = {code: name for code, _, name in entries}
    label_of = {code: label for label, code in enumerate(names)}
    xml_of = {path.stem: path for path in sorted(folder.with_suffix(".xml"), key=lambda p: -len(p.parts))}
    blacklisted = _blacklisted(folder)
    samples = []
    warnings: list[str] = []
    for split, listing in _lists(folder).items():
        table = read_rows(listing, "image index")
        indices = table.numbers("index")[:, 0].astype(int).tolist()
        for written, index in zip(table.columns["image"], indices, strict=True):
            stem = written_path(written).name
            source = xml_of.get(stem, listing)
            objects = make_objects()
            size = None
            if source != listing:
                labels = voc.read_labels(source)
                warnings += [*labels.warnings, *(warning for _, warning in labels.without_area)]
                if unknown := {named.name for named in labels.objects} - names.keys():
                    warnings.append(f"{source}: {min(unknown)} is not in {class_map}; it was left out")
                objects = as_objects([named for named in labels.objects if named.name in names], label_of)
                size = labels.size
            elif split == "val":  # test images have no labels, nor do the training set's backgrounds
                raise DatasetError(f"{listing} lists {written}, but there is no {stem}.xml")
            image = folder.find_image(stem, source.parent) or source.with_name(f"{stem}.JPEG")
            banned = blacklisted.get(index) if split == "val" else None
            verified = frozenset(names[code] for code in names.keys() - banned) if banned else None
            sample = Sample(index, image, source, objects, size, frozenset([split]), verified=verified)
            samples.append(replace(sample, labelled=source != listing or split != "test"))
    return Dataset(
        folder.root,
        tuple(names.values()),
        tuple(samples),
        tuple(warnings),
        category_ids={class_map: {number: name for _, number, name in entries}},
        codes={name: code for code, name in names.items()},
    )


def _class_map(path: Path) -> list[tuple[str, int, str]]:
    """Each class's WordNet id, number and name."""
    entries = []
    for number, line in numbered_lines(path):
        fields = split_fields(line, 3)
        if len(fields) < 3 or not fields[1].isdecimal():
            raise DatasetError(f"{path}, line {number}: {line[:60]!r} is not `WordNet-id number name`")
        entries.append((fields[0], int(fields[1]), " ".join(fields[2:])))
    if len({name for *_, name in entries}) < len(entries):
        raise DatasetError(f"{path} gives several classes the same name; make the names unique")
    return entries


def _lists(folder: Folder) -> dict[str, Path]:
    # The full download also has the lists of the classification task.
    texts = [path for path in folder.with_suffix(".txt") if "CLS-LOC" not in path.parts]
    lists = {path.stem.lower(): path for path in outermost(p for p in texts if p.stem.lower() in _SPLITS)}
    if not lists:
        raise DatasetError(f"{folder.root} has ILSVRC's map_det.txt but no list of images, such as val.txt")
    return lists


def _blacklisted(folder: Folder) -> dict[int, set[str]]:
    """The WordNet ids that are not evaluated, by the index of the validation image."""
    codes = defaultdict(set)
    texts = [path for path in folder.with_suffix(".txt") if "clsloc" not in path.name.lower()]
    for path in outermost(path for path in texts if "blacklist" in path.name.lower()):
        table = read_rows(path, "index class")
        for index, code in zip(table.numbers("index")[:, 0], table.columns["class"], strict=True):
            codes[int(index)].add(code)
    return codes
