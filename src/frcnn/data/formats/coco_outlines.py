"""COCO's `segmentation`: polygons, or RLE that may be compressed."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from frcnn.data.deferred import LazyShape
from frcnn.data.files import read_json
from frcnn.structures import rle
from frcnn.structures.boxes import MAX_PIXELS, Size
from frcnn.structures.shapes import Bitmap, Polygons, Shape

ABSENT = msgspec.Raw(b"")
_LONGEST_EMPTY = 60  # bytes, of an empty list that is indented
_DIGIT = re.compile(rb"\d")
_Side = Annotated[int, msgspec.Meta(ge=1)]


class Encoded(msgspec.Struct, gc=False):
    size: tuple[_Side, _Side]
    counts: str | list[int]

    def compressed(self) -> rle.Rle:
        """Counts that were compressed already have not been checked."""
        height, width = self.size
        if height * width > MAX_PIXELS:
            raise ValueError(f"its mask has more than the limit of {MAX_PIXELS:,} pixels")
        if isinstance(self.counts, str):
            return {"size": [height, width], "counts": self.counts}
        return rle.from_runs(self.counts, Size(width, height))


Segmentation = Encoded | list[list[float] | float]
"""Scripts also write one polygon without the list around it."""
_DECODER = msgspec.json.Decoder(Segmentation, strict=False)


class _Annotation(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = ABSENT


class _File(msgspec.Struct):
    annotations: list[_Annotation]


class _LooseFile(msgspec.Struct):
    annotations: list[object]


def is_present(text: msgspec.Raw) -> bool:
    return len(text) > _LONGEST_EMPTY or (text is not ABSENT and _DIGIT.search(memoryview(text)) is not None)


def parsed(text: msgspec.Raw) -> Shape:
    return as_shape(_DECODER.decode(text))


def as_shape(segmentation: Segmentation) -> Shape:
    if isinstance(segmentation, Encoded):
        rle.areas([encoded := segmentation.compressed()])
        return Bitmap.of_image(encoded)
    parts = [part for part in segmentation if isinstance(part, list)]
    return Polygons.of(*parts) if parts else Polygons.of([x for x in segmentation if isinstance(x, float)])


def as_raw(entry: object) -> msgspec.Raw:
    """The segmentation of an annotation that has been parsed loosely."""
    if isinstance(entry, dict) and "segmentation" in entry:
        return msgspec.Raw(msgspec.json.encode(entry["segmentation"]))
    return ABSENT


def read_outlines(path: Path, is_sound: bool) -> list[LazyShape]:
    """One for each of a file's annotations."""
    what = "a COCO annotation file"
    if is_sound:
        texts = [entry.segmentation for entry in read_json(path, _File, what).annotations]
    else:
        texts = list(map(as_raw, read_json(path, _LooseFile, what).annotations))
    return [partial(parsed, text) for text in texts]
