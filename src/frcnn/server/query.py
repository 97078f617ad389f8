"""Unknown keys in a query. A mistyped one is refused. Others are not, since caches and proxies add them."""

import difflib
from collections.abc import Iterable

from fastapi import HTTPException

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
    """Refuse a mistyped key, and give a warning for each other unknown one. No value is repeated."""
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
