"""Truth and detections that are in memory, as a mapping of arrays for each image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.data.dataset import Dataset, Sample, make_objects
from frcnn.evaluation.results import NameResolver, Results, make_results
from frcnn.utils.errors import DatasetError

Arrays = Mapping[str, ArrayLike]
_MARKS = {"crowd": "crowd", "iscrowd": "crowd", "difficult": "difficult", "area": "area"}


def from_arrays(
    truth: Sequence[Arrays], detections: Sequence[Arrays], classes: Sequence[str] | None
) -> tuple[Dataset, Results]:
    if len(truth) != len(detections):
        raise DatasetError(f"there is truth for {len(truth)} images, but detections for {len(detections)}")
    images = [_checked(arrays, f"truth[{number}]", ("labels",)) for number, arrays in enumerate(truth)]
    found = [
        _checked(arrays, f"detections[{number}]", ("labels", "scores"))
        for number, arrays in enumerate(detections)
    ]
    used = {label for arrays in (*images, *found) for label in arrays["labels"].tolist()}
    if classes is None:
        names = {
            label: str(label) for label in sorted(used, key=lambda label: (isinstance(label, str), label))
        }
    else:
        names = {**dict(enumerate(classes)), **{name: name for name in classes}}
        if unknown := used - names.keys():
            raise DatasetError(f"the label {unknown.pop()!r} is not one of the {len(classes)} classes")
    label_of = {name: label for label, name in enumerate(dict.fromkeys(names.values()))}

    def labels(arrays: Mapping[str, NDArray[Any]]) -> list[int]:
        return [label_of[names[label]] for label in arrays["labels"].tolist()]

    samples = []
    for number, arrays in enumerate(images):
        marks: dict[str, Any] = {field: arrays[key] for key, field in _MARKS.items() if key in arrays}
        objects = make_objects(arrays["boxes"], labels(arrays), **marks)
        samples.append(Sample(number, Path(f"image {number}"), Path(), objects))
    dataset = Dataset(Path("the arrays"), tuple(label_of), tuple(samples))
    parts = (
        make_results(number, labels(arrays), arrays["scores"], arrays["boxes"])
        for number, arrays in enumerate(found)
    )
    return dataset, NameResolver(dataset).finish(parts, "the arrays")


def _checked(given: Arrays, where: str, needed: tuple[str, ...]) -> dict[str, NDArray[Any]]:
    if missing := {"boxes", *needed} - given.keys():
        raise DatasetError(f"{where} has no {min(missing)!r}")
    arrays = {key: np.asarray(given[key]) for key in ("boxes", *needed, *_MARKS) if key in given}
    count = arrays["labels"].size
    for key, values in arrays.items():
        shape = (count, 4) if key == "boxes" else (count,)
        if values.shape != shape and (count or values.size):
            raise DatasetError(f"{where}[{key!r}] has the shape {list(values.shape)}, not {list(shape)}")
        if key != "labels" and (values.dtype.kind not in "biuf" or not np.isfinite(values).all()):
            raise DatasetError(f"{where}[{key!r}] holds something that is not a finite number")
    return arrays
