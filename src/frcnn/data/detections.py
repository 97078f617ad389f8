"""What a detector found in one image."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from frcnn.config.spec import PixelRange
from frcnn.data.images import ImageSource, crop_boxes, crop_rotated, read_image
from frcnn.structures.boxes import Flags, Floats, Size, area, rescale
from frcnn.structures.corners import rotated_area
from frcnn.structures.instances import ArrayInstances, per_instance
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.shapes import Bitmap, Shape, pasted
from frcnn.structures.tracing import polygons_of
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import shortened
from frcnn.utils.errors import FrcnnError, SettingError

if TYPE_CHECKING:
    import supervision

UNCONFIRMED = -1
"""The track id of a detection whose track is not confirmed yet."""

CORNERS = ("x1", "y1", "x2", "y2")
_TABLE_CORNERS = ("xmin", "ymin", "xmax", "ymax")
COLUMNS = (
    *(
        "filename",
        "width",
        "height",
        "class",
        *_TABLE_CORNERS,
        "score",
        "frame",
        "time",
        "id",
        "area",
        "zone",
    ),
    *("image", *CORNERS),  # the file and the box again, since programs read them under both names
)
"""Those of every table of detections."""


@dataclass(frozen=True)
class Detection:
    """One object, in plain Python values."""

    name: str
    score: float
    box: tuple[float, float, float, float]
    label: int
    id: int | None = None
    """Its track, if it is tracked and the track is confirmed."""
    corners: tuple[tuple[float, float], ...] | None = None
    """The four of its rotated box, if it has one, clockwise on the screen."""
    keypoints: tuple[tuple[float, float, float], ...] | None = None
    """Each one's x, y and score, if it has them."""

    @property
    def mask(self) -> Flags | None:
        """Its [H, W] mask, if it has one, made anew each time."""
        return None

    def __repr__(self) -> str:
        track = "" if self.id is None else f" #{self.id}"
        x1, y1, x2, y2 = self.box
        score = percent(self.score)
        return f"<Detection {self.name}{track} {score}% at {x1:.0f},{y1:.0f} to {x2:.0f},{y2:.0f}>"


@dataclass(frozen=True, repr=False, kw_only=True)
class _OutlinedDetection(Detection):
    shape: Shape = field(compare=False)
    image_size: Size

    @property
    def mask(self) -> Flags:
        return self.shape.mask(self.image_size)


@dataclass(frozen=True, eq=False, repr=False)
class Detections(ArrayInstances):
    """The objects found in one image, best first.

    `boxes` is [N, 4], with x1, y1, x2, y2 in pixels of the upright original image. `scores` go from 0 to 1,
    and `labels` are indices into `classes`. Indexing with a mask, an index array or a slice picks some.
    A number picks one `Detection`, and iteration gives each.
    """

    classes: tuple[str, ...]
    """Every class that the detector knows."""
    width: int
    height: int
    image: Path | None = None
    """The image's file, if it came from one."""
    frame: int | None = None
    """In a video, the frame's number from 0, and its time in seconds."""
    time: float | None = None
    track_ids: NDArray[np.int64] | None = field(default=None, kw_only=True, metadata=per_instance())
    """[N], with -1 until a track is confirmed. It is None without tracking."""
    weak: ArrayInstances | None = field(default=None, kw_only=True)
    """The boxes that fell a little short of the threshold, by which a tracker holds on to a faint object."""
    stream: str | None = field(default=None, kw_only=True)
    """In place of `image`, a camera's name or a stream's address without its secrets."""
    model_threshold: float = field(default=1, kw_only=True)
    """The default threshold of the detector, if it is known."""
    pixel_range: PixelRange | None = field(default=None, kw_only=True)
    """How the detector scales an image of more than 8 bits, so that drawings and crops show what it saw."""

    @classmethod
    def from_instances(
        cls, found: ArrayInstances, classes: tuple[str, ...], size: Size, image: Path | None
    ) -> Self:
        return cls(
            **found.columns(),
            classes=classes,
            skeleton=found.skeleton,
            width=size.width,
            height=size.height,
            image=image,
        )

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.classes[label] for label in self.labels]

    @property
    def ids(self) -> list[int | None] | None:
        """Each box's track, which is None until it is confirmed. Without tracking there is no list."""
        if self.track_ids is None:
            return None
        return [None if track == UNCONFIRMED else track for track in self.track_ids.tolist()]

    @property
    def near_miss(self) -> Detection | None:
        """Where nothing was found, the likeliest object that came near the threshold, if one did."""
        if len(self) or not self.weak:
            return None
        return Detections.from_instances(self.weak, self.classes, self._size, self.image)[0]

    @property
    def areas(self) -> Floats:
        """The [N] areas in pixels: of the mask or rotated box where there is one, and else of the box."""
        areas = area(self.boxes.astype(float).reshape(-1, 4))
        if self.corners is not None:
            areas = rotated_area(self.corners.astype(float))
        for row, shape in enumerate(self.shapes or ()):
            if shape is not None and self.width:
                areas[row] = np.count_nonzero(shape.patch(self._size).pixels)
        return areas

    @property
    def masks(self) -> Flags | None:
        """The [N, H, W] masks, or None without masks. They are made anew each time, at a byte a pixel."""
        return None if self.shapes is None else pasted(self.shapes, self._size)

    @property
    def polygons(self) -> list[list[Floats]] | None:
        """For each object, a [P, 2] polygon around each of its parts, or None without masks.

        As in COCO's files, a polygon reaches a hole by a cut of no width.
        """
        if self.shapes is None:
            return None
        return [[] if shape is None else polygons_of(shape, self._size) for shape in self.shapes]

    def __iter__(self) -> Iterator[Detection]:
        nothing = [None] * len(self)
        columns = self.scores.tolist(), self.boxes.tolist(), self.labels.tolist()
        points = self._as_tuples(self.corners), self._as_tuples(self.keypoints)
        for score, box, label, track, shape, corners, keypoints in zip(
            *columns, self.ids or nothing, self.shapes or nothing, *points, strict=True
        ):
            values = self.classes[label], score, tuple(box), label, track, corners, keypoints
            if shape is None:
                yield Detection(*values)
            else:
                yield _OutlinedDetection(*values, shape=shape, image_size=self._size)

    def __contains__(self, wanted: object) -> bool:
        return wanted in (self.names if isinstance(wanted, str) else list(self))

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> Detection: ...
    @overload
    def __getitem__(self, which: Any) -> Self: ...
    def __getitem__(self, which: Any) -> Self | Detection:
        if isinstance(which, bool | np.bool_ | str):
            # `names` is a list, so `found.names == "car"` is a lone False, by which NumPy would pick nothing.
            raise SettingError(
                f"detections cannot be indexed with a lone {which!r}; "
                'to pick a class, write found.of("car"), not found[found.names == "car"]'
            )
        rows = np.arange(len(self))[np.asarray(which) if hasattr(which, "__array__") else which]
        if rows.ndim == 0:
            return next(iter(self[[rows]]))
        if rows.ndim > 1:
            raise SettingError("index detections with a number, a slice, or a flat mask or array of indices")
        # Nothing says which of the weak boxes the same choice would have kept.
        return replace(super().__getitem__(rows), weak=None)

    @explains_arguments
    def of(self, *names: str | Iterable[str]) -> Self:
        """The detections of these classes."""
        wanted = {name for given in names for name in known_classes(given, self.classes)}
        is_wanted = np.array([name in wanted for name in self.classes], bool)
        weak = self.weak and self.weak[is_wanted[self.weak.labels]]
        return replace(self[is_wanted[self.labels]], weak=weak)

    def counts(self) -> dict[str, int]:
        """How many there are of each class that is present, commonest first."""
        return dict(Counter(self.names).most_common())

    @explains_arguments
    def crops(self, image: "ImageSource | None" = None, *, bgr: bool = False) -> list[Image.Image]:
        """Each box's part of the image, which is read again from its file unless it is given.

        The part in a rotated box is turned upright, by the smallest angle that does so.
        """
        if image is None and (image := photo_of(self)) is None:
            raise SettingError("these detections came from no image file; give the image, as in crops(image)")
        picture = read_image(image, bgr=bgr, pixel_range=self.pixel_range)
        if self.corners is not None:
            return [
                crop_rotated(picture, corners)
                for corners in points_at(Size(*picture.size), self, self.corners)
            ]
        return crop_boxes(picture, boxes_at(Size(*picture.size), self))

    def to_dict(self) -> dict[str, Any]:
        """The record that `frcnn detect --json` prints."""
        return {
            **self._origin(),
            "width": self.width,
            "height": self.height,
            "detections": [
                {
                    "class": one.name,
                    "score": one.score,
                    "box": list(one.box),
                    **_points(one),
                    **self._track(one),
                    **_mask(one),
                }
                for one in self
            ],
        }

    def to_records(self) -> list[dict[str, Any]]:
        """A flat row for each detection, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        blank = blank_record(self)
        return [
            blank
            | {"class": one.name, "score": one.score, "id": one.id, "area": pixels, "zone": zone}
            | dict(zip(_TABLE_CORNERS + CORNERS, one.box * 2, strict=True))
            | dict(zip(point_columns(self), chain(*one.corners or (), *one.keypoints or ()), strict=True))
            for one, pixels, zone in zip(self, self.areas.tolist(), self._zone_cells(), strict=True)
        ]

    def to_supervision(self) -> "supervision.Detections":
        """A copy for the `supervision` library. A track that is not confirmed yet has the id -1 there."""
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise FrcnnError(f"to_supervision needs {error.name}; run `pip install supervision`") from error
        data = {
            "class_name": np.array(self.names, str),
            "xyxyxyxy": copy(self.corners),
            "keypoints": copy(self.keypoints),
        }
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            mask=self.masks,
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={name: column for name, column in data.items() if column is not None},
        )

    def __repr__(self) -> str:
        frame = "" if self.frame is None else f"frame {self.frame} of "
        source = "an image" if self.image is None else Path(self.image).name
        counts = shortened([f"{count} {name}" for name, count in self.counts().items()]) or "nothing"
        if self.near_miss:
            counts += f", but nearly {self.near_miss.name} at {self.near_miss.score:.1%}"
        return f"<{type(self).__name__} in {frame}{source} ({self.width}x{self.height}): {counts}>"

    @property
    def _size(self) -> Size:
        return Size(self.width, self.height)

    def _origin(self) -> dict[str, Any]:
        moment = {} if self.frame is None else {"frame": self.frame, "time": self.time}
        return {"image": self.stream if self.image is None else str(self.image), **moment}

    def _as_tuples(self, points: Floats | None) -> list[Any]:
        return [None] * len(self) if points is None else [tuple(map(tuple, rows)) for rows in points.tolist()]

    def _track(self, one: Detection) -> dict[str, int | None]:
        return {} if self.track_ids is None else {"id": one.id}

    def _zone_cells(self) -> Sequence[str | None]:
        return [None] * len(self)


def blank_record(found: Detections) -> dict[str, Any]:
    """A row of `COLUMNS` with only what is known of the image."""
    origin = found._origin()
    size = {"width": found.width, "height": found.height}
    return dict.fromkeys([*COLUMNS, *point_columns(found)]) | origin | size | {"filename": origin["image"]}


def skeleton_of(found: ArrayInstances) -> Skeleton | None:
    """Keypoints that came without names are numbered."""
    return None if found.keypoints is None else found.skeleton or Skeleton.numbered(found.keypoints.shape[1])


def point_columns(found: Detections) -> list[str]:
    """Those that follow `COLUMNS`, in the tables of a model that gives rotated boxes or keypoints."""
    columns = [f"corner{number}_{axis}" for number in "1234" for axis in "xy" if found.corners is not None]
    if skeleton := skeleton_of(found):
        columns += [f"keypoint_{name}_{value}" for name in skeleton.names for value in ("x", "y", "score")]
    return columns


def _points(one: Detection) -> dict[str, object]:
    fields = {"corners": one.corners, "keypoints": one.keypoints}
    return {name: [list(point) for point in points] for name, points in fields.items() if points}


def _mask(one: Detection) -> dict[str, object]:
    return {"mask": one.shape.encoded(one.image_size)} if isinstance(one, _OutlinedDetection) else {}


def known_classes(names: str | Iterable[str], classes: Sequence[str]) -> set[str]:
    """One name or several as a set. A misspelt one would pick nothing in silence, and so is refused."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in given:
        if name not in classes:
            raise SettingError(f"the model has no class {name!r}; its classes are {', '.join(classes)}")
    return set(given)


def boxes_at(size: Size, found: Detections) -> Floats:
    """The boxes in the pixels of their image, once that is resized to `size`."""
    if not found.width:  # another detector's boxes, which came without a size
        return found.boxes.astype(float)
    return rescale(found.boxes.astype(float), Size(found.width, found.height), size)


def points_at(size: Size, found: Detections, points: Floats) -> Floats:
    """The same for [..., 2] points of the detections."""
    return points * (np.divide(size, found._size) if found.width else 1)


def photo_of(found: Detections) -> Path | None:
    """The file in which they were found, unless that is a video."""
    return found.image if found.frame is None else None


def compacted(found: Detections) -> Detections:
    """What is needed to score or write them later. RLE takes far less memory than a network's masks."""
    shapes = found.shapes and [
        shape and Bitmap.of_image(shape.encoded(found._size)) for shape in found.shapes
    ]
    return replace(found, shapes=shapes, weak=None)


def percent(score: float) -> int:
    """The highest threshold that keeps a detection. Scores are compared as float32."""
    nearest = round(100 * score)
    return nearest if np.float32(score) >= np.float32(nearest / 100) else nearest - 1


def listed_classes(texts: Iterable[str], known: Sequence[str]) -> list[str] | None:
    """The names in texts such as `car,bus`, or None for all."""
    names = []
    for text in filter(None, texts):
        parts = [name.strip() for name in text.split(",") if name.strip()]
        # A name may hold a comma itself. Text without a name stays, to be refused.
        names += [text] if text in known or not parts else parts
    return names or None
