"""The base class of all settings, and the ranges that they share.

A field's docstring is its entry in the manual's settings reference.
"""

from typing import Annotated

from msgspec import Meta, Struct

Fraction = Annotated[float, Meta(ge=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Channels = Annotated[int, Meta(ge=1, le=4096)]
Depth = Annotated[int, Meta(ge=1, le=16)]
BoxCount = Annotated[int, Meta(ge=1, le=10**9)]

TAG = "type"
"""The field that says which member of a tagged union a group of settings is."""


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of fields that `--set` can reach."""
