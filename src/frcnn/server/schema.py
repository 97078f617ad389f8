"""What the server takes and gives, as its OpenAPI schema describes it, and what it makes of unknown keys."""

import difflib
from collections.abc import Iterable
from typing import Annotated

from fastapi import HTTPException, Query
from pydantic import BaseModel, Field

Threshold = Annotated[
    Annotated[float, Field(ge=0, le=1)] | Annotated[str, Field(pattern="^best$|=")] | None,
    Query(description="The lowest score to report: a number, `best` for each class's, or `0.4,car=0.6`"),
]
Classes = Annotated[list[str] | None, Query(description="Only these, as in `car,bus`. It may be repeated")]


class Mask(BaseModel):
    size: tuple[int, int] = Field(description="The upright image's height and width")
    counts: str = Field(description="COCO's compressed RLE")


class Found(BaseModel):
    name: str = Field(alias="class")
    score: float
    box: tuple[float, float, float, float] = Field(
        description="x1, y1, x2, y2 in pixels of the upright image"
    )
    corners: list[tuple[float, float]] | None = Field(
        None, description="Present if the model gives rotated boxes: four points, clockwise on the screen"
    )
    keypoints: list[tuple[float, float, float]] | None = Field(
        None, description="Present if the model gives keypoints: each one's x, y and score"
    )
    mask: Mask | None = Field(None, description="Present if the model gives masks, unless masks=false")
    rings: list[list[int]] | None = Field(
        None,
        description="With a preview, the mask's contours as x, y, x, y and so on, in 10,000ths of the image",
    )


class Preview(BaseModel):
    picture: str = Field(description="The upright image as the server decoded it: a JPEG in a data URL")
    capped: bool = Field(description="Whether `max_detections` was reached")


class Skeleton(BaseModel):
    names: list[str] = Field(description="Of the keypoints, in their order")
    links: list[tuple[int, int]] = Field(description="The pairs of them that a line joins, counted from 0")


class Result(BaseModel):
    image: str | None = Field(description="The upload's file name, if it came in a form")
    width: int
    height: int
    detections: list[Found]
    preview: Preview | None = Field(None, description="Present only if the query asks for it")
    warnings: list[str] = Field([], description="Present only if the query has keys that are ignored")


class Model(BaseModel):
    classes: list[str]
    colours: list[str]
    threshold: float = Field(description="The default threshold")
    best_thresholds: dict[str, float] | None = Field(description="What `threshold=best` uses, by class")
    masks: bool = Field(description="Whether detections come with masks")
    skeleton: Skeleton | None = Field(None, description="Present if detections come with keypoints")
    most_bytes: int
    most_pixels: int


class Refusal(BaseModel):
    detail: str


_FILE = {"type": "string", "format": "binary"}
UPLOAD = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}},
    },
}
REFUSALS = {
    400: "The upload is no image, or an option cannot be used",
    408: "The upload took too long",
    413: "The upload has too many bytes or pixels",
    503: "The queue is full; try again after Retry-After seconds",
}


_KEYS = ("threshold", "classes", "max_detections", "masks", "preview")
# Each key as we spell it, and as other detectors do.
_SPELLINGS = {key: key for key in _KEYS} | {
    "confidence": "threshold",
    "conf_thres": "threshold",
    "score": "threshold",
    "min_score": "threshold",
    "labels": "classes",
    "top_k": "max_detections",
}
_MIN_SIMILARITY = 0.75
_MIN_ABBREVIATION = 3
_MAX_NAMED = 10
_MAX_KEY_LENGTH = 40


def check_keys(given: Iterable[str]) -> list[str]:
    """Refuse a mistyped key, and only warn of others, since caches and proxies add them. No value shows."""
    unknown = [key[:_MAX_KEY_LENGTH] for key in given if key not in _KEYS]
    for key in unknown:
        if meant := _meant_by(key.lower()):
            raise HTTPException(400, f"there is no query key {key!r}; did you mean {meant}?")
    warnings = [
        f"the query key {key!r} is ignored; the keys are {', '.join(_KEYS)}" for key in unknown[:_MAX_NAMED]
    ]
    if len(unknown) > _MAX_NAMED:
        warnings.append(f"{len(unknown) - _MAX_NAMED} more query keys are ignored")
    return warnings


def _meant_by(key: str) -> str | None:
    close = difflib.get_close_matches(key, _SPELLINGS, 1, _MIN_SIMILARITY)
    if len(key) >= _MIN_ABBREVIATION:
        close += [spelling for spelling in _SPELLINGS if spelling.startswith(key)]
    return _SPELLINGS[close[0]] if close else None
