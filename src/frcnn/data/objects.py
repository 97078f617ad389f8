"""The records of labelled objects, which a sample holds as one array."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.data.attributes import NO_ATTRIBUTES
from frcnn.structures.boxes import Flags, Floats, Ints, sides
from frcnn.structures.corners import upright_corners

BOX_FIELDS = [
    ("box", np.float64, 4),
    # Kept beside the corners because (x + w) - x is not always w, and a benchmark's score can turn on it.
    ("sides", np.float64, 2),
    ("image", np.int64),  # an index into the dataset's samples, once boxes of several images are together
    ("label", np.int64),  # and into its classes
]
OBJECT = np.dtype(
    [
        *BOX_FIELDS,
        ("area", np.float64),  # which decides whether it is small, medium or large
        ("height", np.float64),  # as the pedestrian benchmarks state it
        ("visible", np.float64),  # the fraction that is not hidden; infinite where nothing says so
        ("score", np.float64),  # of a pre-label; NaN where no detector gave one
        ("corners", np.float64, (4, 2)),  # of a rotated box, whose envelope `box` is; otherwise NaN
        ("shape", np.int32),  # an index into its sample's `shapes`, or `NO_SHAPE`
        ("attributes", np.int32),  # and into its `attributes`, or `NO_ATTRIBUTES`
        ("keypoints", np.int32),  # and into its `keypoints`, or `NO_KEYPOINTS`
        ("crowd", np.bool_),
        ("difficult", np.bool_),
        ("brushed", np.bool_),  # a mask that is a crowd only because CVAT's export calls every mask one
        ("area_is_stated", np.bool_),  # by the file; otherwise `area` is that of the box
    ],
    align=True,
)
Objects = NDArray[np.void]
"""An array of `OBJECT` records."""

NO_SHAPE = -1
NO_KEYPOINTS = -1


def box_records(dtype: np.dtype[np.void], boxes: ArrayLike, *, xywh: bool = False) -> NDArray[np.void]:
    """Records that hold these corners, or these x, y, width and height, and zeros besides."""
    values = np.asarray(boxes, np.float64).reshape(-1, 4)
    records = np.zeros(len(values), dtype)
    records["box"] = values
    records["sides"] = values[:, 2:] if xywh else sides(values)
    if xywh:
        records["box"][:, 2:] += values[:, :2]
    return records


def box_areas(records: NDArray[np.void]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):  # a damaged file can hold any number
        return records["sides"][:, 0] * records["sides"][:, 1]


def make_objects(
    boxes: ArrayLike = (), labels: ArrayLike = (), *, xywh: bool = False, **fields: ArrayLike
) -> Objects:
    objects = box_records(OBJECT, boxes, xywh=xywh)
    usual = {
        "area": box_areas(objects),
        "height": objects["sides"][:, 1],
        "visible": np.inf,
        "score": np.nan,
        "corners": np.nan,
        "shape": NO_SHAPE,
        "attributes": NO_ATTRIBUTES,
        "keypoints": NO_KEYPOINTS,
    }
    for name, values in {"label": labels, **usual, **fields}.items():
        objects[name] = values
    return objects


def is_ordinary(objects: Objects) -> Flags:
    """Which objects are neither crowds nor difficult. Only those are learned from and counted."""
    return (~objects["crowd"] | objects["brushed"]) & ~objects["difficult"]


def has_corners(objects: Objects) -> Flags:
    return np.isfinite(objects["corners"][:, 0, 0])


def has_keypoints(objects: Objects) -> Flags:
    return np.not_equal(objects["keypoints"], NO_KEYPOINTS)


def corners_of(objects: Objects) -> Floats:
    """The [N, 4, 2] corners of the objects' rotated boxes, or else of their upright ones."""
    return np.where(has_corners(objects)[:, None, None], objects["corners"], upright_corners(objects["box"]))


def by_image(objects: Objects, images: Ints, count: int) -> list[Objects]:
    """Deal objects out to `count` images, keeping their order."""
    ends = np.bincount(images, minlength=count).cumsum().tolist()
    objects = objects.take(np.argsort(images, kind="stable"))  # indexing would copy a field at a time
    return [objects[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def corners_text(box: Floats) -> str:
    return ", ".join(f"{value:g}" for value in box)


NO_OBJECTS = make_objects()
