"""The base class of all settings, and the ranges that they share.

A field's docstring is its entry in the manual's settings reference.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

Fraction = Annotated[float, Meta(ge=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Channels = Annotated[int, Meta(ge=1, le=4096)]
Depth = Annotated[int, Meta(ge=1, le=16)]
BoxCount = Annotated[int, Meta(ge=1, le=10**9)]

Tree = dict[str, Any]
"""Settings as plain values."""
TAG = "type"
"""The field that says which member of a tagged union a group of settings is."""


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of fields that `--set` can reach."""


S = TypeVar("S", bound=Settings)


def variant(settings: S, **changes: Any) -> S:
    """Like `replace`, but a dictionary changes some fields of a group and keeps the others."""
    fields = {
        name: variant(getattr(settings, name), **value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }
    return replace(settings, **fields)


def leaves(tree: Mapping[str, object], prefix: str = "") -> Tree:
    """Each value in nested groups, by its dotted name."""
    found: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            found |= leaves(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found


def from_paper(name: str) -> Any:
    """Find `module:name` in `frcnn.paper`, which builds on the other packages and so is not imported."""
    return resolve_name(f"frcnn.paper.{name}")
