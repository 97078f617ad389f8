"""What a label file says of an object that frcnn does not use, but carries through a conversion."""

import json
import math
from collections.abc import Container, Mapping

import msgspec
import numpy as np

from frcnn.structures.boxes import Flags, Ints

Value = bool | int | float | str
Attributes = tuple[tuple[str, Value], ...]
"""Names and values, in the order of the names."""

NO_ATTRIBUTES = -1
FLAG_STORE: tuple[Attributes, ...] = (
    (("truncated", True),),
    (("occluded", True),),
    (("occluded", True), ("truncated", True)),
)
"""The attributes of every sample in a format that has only these two. `flag_indices` point into it."""
_FLAGS = ("crowd", "difficult", "occluded", "truncated")
_TRUE_WORDS = ("1", "1.0", "true", "yes")
_FLAG_WORDS = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


def attributes_of(given: Mapping[str, object], without: Container[str] = ()) -> Attributes:
    """All but those that are empty, and the usual ones that have the value which goes without saying."""
    kept: dict[str, Value] = {}
    for written, value in given.items():
        name = written.strip()
        if not name or name.lower() in without or value is None or value == "":
            continue
        if name in (*_FLAGS, "pose"):
            word = str(value).strip().lower()
            value = _FLAG_WORDS.get(word, value) if name in _FLAGS else value
            if value is False or word == "unspecified":
                continue
        kept[name] = _plain(value)
    return tuple(sorted(kept.items()))


def is_true(value: object) -> bool:
    return str(value).strip().lower() in _TRUE_WORDS


def flag_indices(truncated: Flags, occluded: Flags) -> Ints:
    return truncated.astype(np.int64) + 2 * occluded.astype(np.int64) + NO_ATTRIBUTES


def as_text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def from_text(text: str | None) -> Value:
    """A number or a truth value if `as_text` would spell it so, which leaves `007` as text."""
    text = (text or "").strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number: int | float = msgspec.json.decode(text.encode("ascii"), type=int | float)
    except ValueError:
        return text
    return number if as_text(number) == text else text


def _plain(value: object) -> Value:
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return json.dumps(value)
