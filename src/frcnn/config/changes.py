"""Changing the fields of a preset or a specification by their dotted names."""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from frcnn.config.presets import Preset
from frcnn.config.recipe import Recipe
from frcnn.config.settings import TAG, Settings, Tree, from_paper, leaves
from frcnn.config.spec import ModelSpec
from frcnn.config.upgrade import current_name
from frcnn.utils.errors import SettingError

S = TypeVar("S", Preset, ModelSpec)
G = TypeVar("G", bound=Settings)
Changes = Mapping[str, object]


def with_changes(settings: S, changes: Changes) -> S:
    """Apply changes such as `{"head.rpn.post_nms_top_k": 300}`, in their order.

    A preset's fields are named without the `model.` or `recipe.` that would come first.
    """
    parts: dict[type, Settings] = {ModelSpec: settings}
    if isinstance(settings, Preset):
        parts = {ModelSpec: settings.model, Recipe: settings.recipe}
    trees = {kind: msgspec.to_builtins(part) for kind, part in parts.items()}
    owners = {name: kind for kind in trees for name in fields_of(kind)}
    for name, value in plain_changes(changes).items():
        if name not in owners:
            raise SettingError(f"there is no setting {name!r}; {_hint(name, list(owners))}")
        _set(trees[owners[name]], fields_of(owners[name]), name, value)
    try:
        changed: list[Any] = [from_tree(tree, kind) for kind, tree in trees.items()]
    except msgspec.ValidationError as error:
        reason = str(error).replace("$.", "")
        if other := re.fullmatch(r"Object contains unknown field `(\w+)` - at `head`", reason):
            reason = f"the {trees[ModelSpec]['head'][TAG]} head has no {other[1]}"
        raise SettingError(f"a setting cannot be used: {reason}") from error
    if isinstance(settings, Preset):
        return type(settings)(*changed)
    return changed[0]


def from_tree(tree: Tree, kind: type[G]) -> G:
    """A `ModelSpec` or a `Recipe` from plain values. The paper's have more fields, and more kinds of head."""
    try:
        return msgspec.convert(tree, kind, strict=False)
    except msgspec.ValidationError:
        return from_paper("specs:from_tree")(tree, kind)


def is_set(name: str, changes: Changes) -> bool:
    """Whether the changes set a field, by its own name or by giving a whole group that holds it."""
    return any(
        name == changed or (name.startswith(f"{changed}.") and isinstance(value, dict))
        for changed, value in plain_changes(changes).items()
    )


def plain_changes(changes: Changes) -> Tree:
    """The changes with only such values as JSON has, so that a path becomes text."""
    plain: Tree = {}
    for name, value in msgspec.to_builtins(dict(changes), enc_hook=str).items():
        # A head that is given without its type stays the one it is, and only the named fields change.
        is_partial = name == "head" and isinstance(value, dict) and TAG not in value
        plain |= leaves({name: value}) if is_partial else {name: value}
    return plain


@cache
def fields_of(kind: type) -> dict[str, inspect.Field]:
    """Every field of a `ModelSpec` or a `Recipe`, at any depth, by its dotted name. The paper's count too."""

    def walk(kind: inspect.Type, prefix: str) -> Iterator[tuple[str, inspect.Field]]:
        for group in groups_in(kind):
            for field in group.fields:
                yield prefix + field.name, field
                yield from walk(field.type, f"{prefix}{field.name}.")

    return dict(walk(inspect.type_info(from_paper("specs:EXTENDED")[kind]), ""))


def groups_in(kind: inspect.Type) -> list[inspect.StructType]:
    """The groups of settings that a field may hold: none, one, or the members of a union."""
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [member for member in members if isinstance(member, inspect.StructType)]


def _set(tree: Tree, fields: Mapping[str, inspect.Field], name: str, value: object) -> None:
    *groups, last = name.split(".")
    for depth, group in enumerate(groups, 1):
        path = ".".join(groups[:depth])
        if group not in tree:  # it is one of the paper's, or an earlier change left it out
            tree[group] = {} if fields[path].required else msgspec.to_builtins(fields[path].default)
        if not isinstance(tree := tree[group], dict):
            raise SettingError(f"{path} is a group of settings, so it cannot be {tree!r}")
    is_type_name = isinstance(value, str) and any(group.tag for group in groups_in(fields[name].type))
    tree[last] = {TAG: value} if is_type_name else value


def _hint(wrong: str, names: list[str]) -> str:
    if current_name(wrong) in names:
        return f"it is now called {current_name(wrong)}"
    close = [name for name in names if name.endswith(f".{wrong}")] or difflib.get_close_matches(
        wrong, names, 1
    )
    return f"did you mean {' or '.join(close)}?" if close else "docs/settings.md lists them all"
