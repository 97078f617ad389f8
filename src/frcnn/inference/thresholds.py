"""Score thresholds as a user gives them: one number, a mapping by class, or the model's own."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, Literal

from msgspec import Meta

from frcnn.data.detections import known_classes
from frcnn.utils.console import log, shortened
from frcnn.utils.errors import SettingError

Threshold = float | Mapping[str, float] | Literal["best"] | None
"""None stands for the model's own default."""
BestThresholds = Mapping[str, Annotated[float, Meta(ge=0, le=1)] | None]
"""By class, the threshold that had the best F1 in validation, or None if no object of it was found there.

A model that was never validated has no entries.
"""

_CLASS_THRESHOLD = re.compile(r"([^=]+)=([^,]*),?")  # a name may hold a comma itself
_GENERAL_FIRST = re.compile(r"\s*(best|[\d.]+)\s*,(.*=.*)", re.IGNORECASE)


def parse_thresholds(texts: Sequence[str], default: float | None) -> tuple[Threshold, dict[str, float]]:
    """Every `--threshold` of a command, such as `0.4,car=0.6`: one for all classes, and the exceptions."""
    general: Threshold = default
    by_name: dict[str, float] = {}
    for text in texts:
        both = _GENERAL_FIRST.fullmatch(text)
        for part in map(parse_threshold, both.groups() if both else [text]):
            if isinstance(part, Mapping):
                by_name |= part
            else:
                general = part
    return general, by_name


def parse_threshold(text: str) -> Threshold:
    """A threshold as it is typed on a command line: `0.3`, `best` or `car=0.6,bus=0.3`."""
    if text.strip().lower() == "best":
        return "best"
    try:
        if "=" in text and not _CLASS_THRESHOLD.sub("", text).strip():
            return {name.strip(): float(value) for name, value in _CLASS_THRESHOLD.findall(text)}
        return float(text)
    except ValueError:
        raise SettingError(
            f"the threshold must be a number, best, or a list such as car=0.6,bus=0.3, not {text!r}"
        ) from None


def by_class(threshold: Threshold, classes: Sequence[str], default: float) -> dict[str, float]:
    """Every class's threshold. One that a mapping leaves out has the default."""
    if threshold is None:
        return dict.fromkeys(classes, default)
    if isinstance(threshold, Mapping):
        known_classes(threshold, classes)
        return {
            name: _checked(threshold.get(name, default), f"the threshold of {name!r}") for name in classes
        }
    if not _is_number(threshold):
        raise SettingError(f"the threshold must be a number, a mapping by class or 'best', not {threshold!r}")
    return dict.fromkeys(classes, _checked(threshold, "the threshold"))


def with_default(best: BestThresholds, classes: Sequence[str], default: float) -> dict[str, float]:
    """A model's best thresholds, with the default for each class that validation could not judge."""
    if not best:
        raise SettingError(
            "this model stores no best thresholds. Only a model that was trained with a validation split has "
            "them, which the built-in one was not. Give a number, or find each class's best threshold on "
            "your own data with `frcnn evaluate --report`"
        )
    known = {name: threshold for name in classes if (threshold := best.get(name)) is not None}
    if lacking := [name for name in classes if name not in known]:
        log.warning(
            "the model has no best threshold for %s, of which validation found no object; %g is used",
            shortened(lacking),
            default,
        )
    return dict.fromkeys(classes, default) | known


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0  # or one of an array or a tensor


def _checked(value: Any, what: str) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise SettingError(
            f"{what} must be between 0 and 1, not {value if _is_number(value) else repr(value)}"
        )
    return float(value)
