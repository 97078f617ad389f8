"""The keypoints in a COCO file. Each category names its own, and the dataset has those of them all."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from frcnn.data.files import convert
from frcnn.structures.boxes import Floats
from frcnn.structures.keypoints import Skeleton
from frcnn.utils.iteration import grouped


class KeypointFields(msgspec.Struct, gc=False, kw_only=True):
    """Those of a category. They may hold anything, since a fault in them must not cost the boxes."""

    keypoints: object = None
    skeleton: object = None
    flip_idx: object = None
    sigmas: object = None

    def declared(self) -> Skeleton | None:
        with suppress(ValueError):
            if names := convert(self.keypoints or [], list[str | int]):
                links = convert(self.skeleton or [], list[list[int]])
                first = int(all(0 not in link for link in links))  # COCO counts from 1, and some tools from 0
                from_zero = [[end - first for end in link] for link in links]
                flip = convert(self.flip_idx or [], list[int])
                return Skeleton.of(names, from_zero, flip, convert(self.sigmas or [], list[float]))
        return None


class FileKeypoints(NamedTuple):
    skeleton: Skeleton | None
    store: Floats
    """[N, K, 3], with a row for each annotation."""
    faults: dict[int, str]


def read_keypoints(
    categories: Mapping[str, KeypointFields],
    annotations: Mapping[int, tuple[str, Sequence[float]]],
    count: int,
) -> FileKeypoints:
    """`annotations` has the category and the numbers of those of the `count` that have any, by index."""
    skeletons = {key: skeleton for key, fields in categories.items() if (skeleton := fields.declared())}
    if not (skeletons or annotations):
        return FileKeypoints(None, np.zeros((count, 0, 3)), {})
    for key, lengths in grouped((key, len(values)) for key, values in annotations.values()).items():
        skeletons.setdefault(key, Skeleton.numbered(statistics.mode(lengths) // 3))
    union = Skeleton.union(skeletons.values())
    store = np.zeros((count, len(union.names), 3))
    faults = {}
    for index, (key, values) in annotations.items():
        names = skeletons[key].names
        if len(values) == 3 * len(names) and np.isfinite(values).all():
            store[index] = union.arranged(np.reshape(values, (-1, 3)), names)
        else:
            faults[index] = f"does not have {3 * len(names)} numbers for its {len(names)} keypoints"
    store[..., 2] = store[..., 2].clip(min=0)
    return FileKeypoints(union if union.names else None, store, faults)
