"""Applying the mends that a person accepted to a copy of a dataset."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn.data.cleaning import check_images, clean_boxes
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import written_path
from frcnn.data.objects import Objects, corners_text, make_objects
from frcnn.data.outlines import has_outline, load_outlines, with_shapes
from frcnn.data.problems import summarise
from frcnn.evaluation.image_index import ImageIndex
from frcnn.labelling.suspects import DUPLICATE_IOU, Kind, image_name
from frcnn.labelling.table import Decision, Mend, read_decisions
from frcnn.structures.boxes import Flags, Floats, Size, clip, iou, sides
from frcnn.structures.shapes import Shape
from frcnn.structures.transform import Transform
from frcnn.utils.console import log, note, warn_all
from frcnn.utils.errors import DatasetError

_TOLERANCE = 1.0  # pixels, since a spreadsheet may round the corners
_SLACK = 0.1  # of an IoU, between the review and now


class _MisfitError(Exception):
    """A mend does not fit the dataset as it is now."""


def mended(dataset: Dataset, paths: Sequence[Path]) -> Dataset:
    """The dataset with the files' accepted mends. Those that do not fit it are reported and left out."""
    mends, conflicts = agreed_mends(paths)
    accepted = len(mends) + len(conflicts)
    misfits: list[str] = []
    index = ImageIndex(dataset.samples)
    by_sample: dict[Sample, list[Mend]] = defaultdict(list)
    for mend in mends:
        if len(matches := _images_called(mend.image, index, dataset)) == 1:
            by_sample[matches[0]].append(mend)
        else:
            misfits.append(f"{mend.where}: {len(matches) or 'no'} images are called {mend.image}")

    done: Counter[Kind] = Counter()
    changed: dict[Sample, Sample] = {}
    for sample, cleaned in _as_reviewed(dataset.with_samples(by_sample)).items():
        for mend in by_sample[sample]:
            try:
                cleaned = _applied(mend, cleaned, dataset.classes)
            except _MisfitError as misfit:
                misfits.append(f"{mend.where}: in {mend.image}, {misfit}")
            else:
                changed[sample] = replace(cleaned, labelled=True)
                done[mend.kind] += 1

    if misfits and not done:
        raise DatasetError(
            f"{misfits[0]}; none of the {accepted} accepted mends fits {dataset.path}, which may be mended "
            "already, or not the dataset that was reviewed"
        )
    if conflicts and not done:
        raise DatasetError(f"{conflicts[0]}; the files agree on none of the {accepted} accepted mends")
    warn_all([f"{cause}; that mend was skipped" for cause in conflicts + misfits])
    if done:
        kinds = ", ".join(f"{kind} {done[kind]}" for kind in Kind if done[kind])
        disputed = f" The files differ on {len(conflicts)}." if conflicts else ""
        unfit = f" The dataset does not fit {len(misfits)}." if misfits else ""
        note(f"Applied {done.total()} of {accepted} accepted mends: {kinds}.{disputed}{unfit}")
    else:
        log.warning("%s accepts no mend, so the labels stay as they are", " with ".join(map(str, paths)))
    return dataset.with_samples(changed.get(sample, sample) for sample in dataset.samples)


def _images_called(name: str, index: ImageIndex, dataset: Dataset) -> list[Sample]:
    """The whole name must end an image's path, so that cam1/0001.jpg never passes for cam2/0001.jpg."""
    ending = tuple(part for part in written_path(name).parts if part != "..")
    similar = (dataset.samples[number] for number in index.at(name))
    matches = [sample for sample in similar if sample.path.absolute().parts[-len(ending) :] == ending]
    return [sample for sample in matches if image_name(sample.path, dataset) == name] or matches


def _as_reviewed(dataset: Dataset) -> dict[Sample, Sample]:
    """Each sample with its boxes upright and clipped, as the review saw them. Its image may be absent."""
    readable, of_images = check_images(dataset.with_samples(s for s in dataset.samples if s.path.exists()))
    upright = {sample.path: sample for sample in readable.samples}
    cleaned, of_boxes = clean_boxes(dataset.with_samples(upright.get(s.path, s) for s in dataset.samples))
    cleaned, of_outlines = load_outlines(cleaned, must_fit=False)
    summarise(of_images + of_boxes + of_outlines)
    return dict(zip(dataset.samples, cleaned.samples, strict=True))


def _applied(mend: Mend, sample: Sample, classes: tuple[str, ...]) -> Sample:
    objects = sample.objects.copy()
    label = _label(mend.name, classes)
    new_label = _label(mend.new_name, classes) if mend.new_name else label
    if mend.kind is Kind.MISSING:
        box = _inside(mend.box if mend.new_box is None else mend.new_box, sample)
        if _repeats(objects, box, new_label, DUPLICATE_IOU).any():
            raise _MisfitError(f"the {classes[new_label]} at {corners_text(box)} has a label already")
        return replace(sample, objects=np.concatenate([objects, make_objects([box], [new_label])]))

    distances = np.where(objects["label"] == label, abs(objects["box"] - mend.box).max(axis=1), np.inf)
    if distances.min(initial=np.inf) > _TOLERANCE:
        raise _MisfitError(f"there is no {mend.name} at {corners_text(mend.box)}")
    # Of two equal labels, the first is the original.
    row = int(np.flatnonzero(distances == distances.min())[-1])
    is_corrected = mend.new_name or mend.new_box is not None  # by someone who means to keep the label
    if mend.kind is Kind.SPURIOUS and not is_corrected:
        return replace(sample, objects=np.delete(objects, row))
    if mend.kind is Kind.DUPLICATE and not is_corrected:
        return replace(sample, objects=_without_duplicate(objects, row, mend))
    objects["label"][row] = new_label
    renamed = replace(sample, objects=objects)
    return renamed if mend.new_box is None else _with_box(renamed, row, _inside(mend.new_box, sample))


def _without_duplicate(objects: Objects, row: int, mend: Mend) -> Objects:
    """The label that stays inherits the duplicate's outline, if it has none of its own."""
    duplicate = objects[row]
    others = np.delete(objects, row)
    twins = np.flatnonzero(_repeats(others, mend.box, duplicate["label"], DUPLICATE_IOU - _SLACK))
    if not len(twins):
        raise _MisfitError(f"the {mend.name} at {corners_text(mend.box)} is now that object's only label")
    twin = twins[iou(others["box"][twins], mend.box[None]).argmax()]
    if not has_outline(others)[twin]:
        others["shape"][twin] = duplicate["shape"]
    return others


def _with_box(sample: Sample, row: int, box: Floats) -> Sample:
    """The sample with one object in a new box. All else that is known of the object stays."""
    objects = sample.objects.copy()
    shapes = list(sample.outlines())
    record = objects[row]
    width, height = sides(box)
    area = record["area"]
    if (shape := shapes[row]) is not None:
        fits_old, fits_new = iou(np.array([shape.envelope]), np.stack([record["box"], box]))[0]
        if fits_old > fits_new:  # the outline shares the old box's fault
            shapes[row], growth = _fitted(shape, record["box"], box)
            area *= growth
    record["area_is_stated"] &= shape is not None
    record["area"] = area if record["area_is_stated"] else width * height
    record["corners"] = box[:2] + (record["corners"] - record["box"][:2]) * sides(box) / sides(record["box"])
    record["box"] = box
    record["sides"] = width, height
    record["height"] = height
    return with_shapes(replace(sample, objects=objects), shapes)


def _fitted(shape: Shape, old_box: Floats, new_box: Floats) -> tuple[Shape, float]:
    """An outline shifted and stretched from one box to another, and the factor by which its area grows."""
    # An outline may overhang the image where its box was clipped, and must still end up inside the new box.
    low = np.minimum(old_box[:2], shape.envelope[:2])
    high = np.maximum(old_box[2:], shape.envelope[2:])
    scale = sides(new_box) / (high - low)
    origin = low - new_box[:2] / scale
    first_pixel = (*origin, *(origin + 1 / scale))  # the window that becomes the output's first pixel
    return shape.transformed(Transform(first_pixel, Size(1, 1))), float(scale.prod())


def _label(name: str, classes: tuple[str, ...]) -> int:
    """A spreadsheet may have changed a name's letter case, or dropped its leading zeros."""

    def plain(text: str) -> str:
        return text.strip().casefold().lstrip("0")

    if name in classes:
        return classes.index(name)
    matches = [label for label, known in enumerate(classes) if name and plain(known) == plain(name)]
    if len(matches) != 1:
        raise _MisfitError(f"the class {name!r} is not one of the dataset's")
    return matches[0]


def _inside(box: Floats, sample: Sample) -> Floats:
    clipped = clip(box, sample.size) if sample.size else box
    if sides(clipped).min() <= 0:
        raise _MisfitError(f"the box {corners_text(box)} covers no part of the image")
    return clipped


def _repeats(objects: Objects, box: Floats, label: int, min_iou: float) -> Flags:
    return (objects["label"] == label) & (iou(objects["box"], box[None])[:, 0] >= min_iou)


def agreed_mends(paths: Sequence[Path]) -> tuple[list[Mend], list[str]]:
    """The accepted mends, each once, and a message for each suspect on which two files differ."""
    by_suspect: dict[Hashable, dict[Path, list[Decision]]] = defaultdict(lambda: defaultdict(list))
    for path in dict.fromkeys(paths):
        for decision in read_decisions(path):
            by_suspect[decision.suspect][path].append(decision)
    mends = []
    conflicts = []
    for by_file in by_suspect.values():
        # One file may have several rows for a place, since labels can be exactly alike.
        first, *others = sorted(by_file.values(), key=len, reverse=True)
        effects = set(map(_effect, first))
        if other := next((row for rows in others for row in rows if _effect(row) not in effects), None):
            conflicts.append(f"{first[0].where} and {other.where} disagree")
        else:
            mends += [decision.mend for decision in first if decision.mend]
    return mends, conflicts


def _effect(decision: Decision) -> Hashable:
    if not (mend := decision.mend):
        return None
    return mend.kind, mend.new_name.casefold(), None if mend.new_box is None else tuple(mend.new_box.round(1))
