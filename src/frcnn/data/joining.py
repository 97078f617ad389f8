"""Making one dataset of several."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.data.attributes import NO_ATTRIBUTES
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.deferred import DeferredShapes, LazyShape
from frcnn.data.objects import NO_SHAPE, OBJECT, Objects
from frcnn.structures.boxes import Flags
from frcnn.structures.keypoints import Skeleton
from frcnn.utils.console import note


def _unordered(objects: Objects) -> list[tuple[int, list[float]]]:
    return sorted(zip(objects["label"].tolist(), objects["box"].tolist(), strict=True))


def _are_sought(objects: Objects, verified: frozenset[str] | None, classes: tuple[str, ...]) -> Flags:
    return np.array([verified is None or classes[label] in verified for label in objects["label"]], bool)


def _with_other_classes(first: Sample, second: Sample, classes: tuple[str, ...]) -> Sample:
    """One image's labels, with those that a second dataset gives it of classes that the first lacks."""
    if first.verified is None:
        return first
    verified = None if second.verified is None else first.verified | second.verified
    if verified and verified.issuperset(classes):
        verified = None
    added = second.objects[~_are_sought(second.objects, first.verified, classes)]
    if not len(added):
        return replace(first, verified=verified)
    if len({first.size, second.size} - {None}) > 1:  # then their boxes are not in the same pixels
        return first
    objects = np.concatenate([first.objects, added], dtype=OBJECT)
    owners = [first] * len(first.objects) + [second] * len(added)
    outlines: list[LazyShape] = [
        None if index == NO_SHAPE else partial(owner.shapes.__getitem__, index)
        for owner, index in zip(owners, objects["shape"].tolist(), strict=True)
    ]
    attributes = first.object_attributes() + replace(second, objects=added).object_attributes()
    for name, none in (("shape", NO_SHAPE), ("attributes", NO_ATTRIBUTES)):
        objects[name] = np.where(objects[name] == none, none, np.arange(len(objects)))
    shapes = DeferredShapes(first.source, len(outlines), partial(list, outlines)) if any(outlines) else ()
    joined = replace(first, objects=objects, shapes=shapes, attributes=attributes, verified=verified)
    if skeleton := first.skeleton or second.skeleton:
        points = [sample.object_keypoints(skeleton) for sample in (first, replace(second, objects=added))]
        return joined.with_keypoints(np.concatenate(points), skeleton)
    return joined


def with_splits(parts: Sequence[Dataset]) -> Sequence[Dataset]:
    """A dataset without splits that is joined to one with them is more to train on."""
    if all(part.splits for part in parts) or not any(part.splits for part in parts):
        return parts
    # An image that another part lists too stays in the split that it has there.
    placed = {sample.path for part in parts for sample in part.samples if sample.splits}
    joined = []
    for part in parts:
        if not part.splits:
            note(f"{part.path} has no splits, so its {len(part)} images join the train split.")
            part = part.with_samples(
                s if s.path in placed else replace(s, splits=frozenset(["train"])) for s in part.samples
            )
        joined.append(part)
    return joined


def join_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Datasets that were read apart, as if their paths had been read together."""
    named = tuple(dict.fromkeys(path for part in parts for path in part.named))
    return replace(join(parts[0].path, with_splits(parts)), named=named)


def join(path: Path, parts: Sequence[Dataset]) -> Dataset:
    """Merge datasets, matching classes by name. An image that several list is kept once.

    A dataset says nothing of the classes that it does not list, but one that lists none is all background.
    """
    if len(parts) == 1:
        return replace(parts[0], path=path)
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    warnings = [warning for part in parts for warning in part.warnings]
    samples: dict[Path, Sample] = {}
    skeletons = [skeleton for part in parts if (skeleton := part.skeleton)]
    skeleton = Skeleton.union(skeletons) if skeletons else None
    for part in parts:
        listed = frozenset(part.classes) if 0 < len(part.classes) < len(classes) else None
        for sample in part.with_classes(classes).samples:
            if skeleton and sample.skeleton != skeleton:
                sample = sample.with_keypoints(sample.object_keypoints(skeleton), skeleton)
            verified = listed if sample.verified is None else sample.verified
            repeated = replace(sample, origin=sample.origin or part.path, verified=verified)
            first = samples.get(sample.path)
            if first is None:
                samples[sample.path] = repeated
                continue
            if first.labelled and repeated.labelled:
                kept = _with_other_classes(first, repeated, classes)
                shared = kept.objects[_are_sought(kept.objects, verified, classes)]
                if _unordered(shared) != _unordered(sample.objects):
                    warnings.append(
                        f"{sample.source} labels {sample.path.name} differently from {first.source}; "
                        "the latter was kept"
                    )
            else:
                kept = repeated if repeated.labelled else first
            samples[sample.path] = replace(kept, splits=first.splits | sample.splits)
    facts: dict[str, Any] = {
        name: {key: value for part in parts for key, value in getattr(part, name).items()}
        for name in ("category_ids", "codes", "superclasses", "ancestors")
    }
    formats = " and ".join(dict.fromkeys(part.format for part in parts))
    return Dataset(
        path, classes, tuple(samples.values()), tuple(warnings), formats, folder=parts[0].folder, **facts
    )
