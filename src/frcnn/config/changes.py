"""Changing the fields of a preset or a specification by their dotted names."""

import difflib
import json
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
from frcnn.config.upgrade import NOW_CONSTANTS, current_name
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
    changed: list[Any] = []
    for kind, tree in trees.items():
        try:
            changed.append(from_tree(tree, kind))
        except msgspec.ValidationError as error:
            raise SettingError(_refusal(str(error), tree, kind)) from error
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


def _refusal(error: str, tree: Tree, root: type) -> str:
    """Msgspec's complaint, in terms of the setting and the values that it takes."""
    reason, _, place = error.partition(" - at `$.")
    name = re.sub(rf"(\[.*|\.{TAG})?`$", "", place)
    value: Any = tree
    kind = inspect.type_info(from_paper("specs:EXTENDED")[root])
    for step in name.split(".") if name else ():
        group = next(group for group in groups_in(kind) if group.tag == value.get(TAG, group.tag))
        kind = next(field.type for field in group.fields if field.name == step)
        value = value[step]
    if fault := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", reason):
        owner = f"the {value[TAG]} {name}" if TAG in value else name or "the preset"
        return f"{owner} {'has no' if fault[1] == 'contains unknown' else 'needs its'} {fault[2]}"
    if not reason.startswith(("Expected `", "Invalid ", "Number out of range")):  # a group's own check
        return f"a setting{f' of {name}' if name else ''} cannot be used: {reason}"
    given = value[TAG] if place.endswith(f".{TAG}`") else value
    return f"{name} must be {_allowed(kind)}, not {json.dumps(given, ensure_ascii=False)}"


def _allowed(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            return " or ".join(map(_allowed, kind.types))
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values))
        case inspect.StructType():
            return str(kind.tag or "a group of settings")
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            return number + _bounded(" that is", bounds)
        case inspect.VarTupleType():
            length = _bounded(" whose length is", {"at least": kind.min_length, "at most": kind.max_length})
            return f"a list{length}, with each item {_allowed(kind.item_type)}"
        case inspect.TupleType():
            return f"a list of {len(kind.item_types)} items, each {_allowed(kind.item_types[0])}"
    return {inspect.BoolType: "true or false", inspect.NoneType: "null"}.get(type(kind), "text")


def _bounded(opening: str, bounds: Mapping[str, float | None]) -> str:
    stated = [f"{words} {bound:,.10g}" for words, bound in bounds.items() if bound is not None]
    return f"{opening} {' and '.join(stated)}" if stated else ""


def _hint(wrong: str, names: list[str]) -> str:
    if current_name(wrong) in names:
        return f"it is now called {current_name(wrong)}"
    if wrong.startswith(NOW_CONSTANTS):
        return "it has been removed, so leave it out"
    close = [name for name in names if name.endswith(f".{wrong}")] or difflib.get_close_matches(
        wrong, names, 1
    )
    return f"did you mean {' or '.join(close)}?" if close else "docs/settings.md lists them all"
