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
from frcnn.config.renamed import DEFAULT, RENAMED, current_changes, current_name
from frcnn.config.settings import TAG, Settings
from frcnn.config.spec import ModelSpec
from frcnn.utils.errors import SettingError

S = TypeVar("S", Preset, ModelSpec)
Changes = Mapping[str, object]
Tree = dict[str, Any]


def with_changes(settings: S, changes: Changes) -> S:
    """Apply changes such as `{"head.rpn.post_nms_top_k": 300}`, in their order.

    A preset's fields are named without the `model.` or `recipe.` that would come first.
    """
    tree = msgspec.to_builtins(settings)
    if isinstance(settings, Preset):
        _apply(changes, {ModelSpec: tree["model"], Recipe: tree["recipe"]})
    else:
        _apply(changes, {ModelSpec: tree})
    try:
        return msgspec.convert(tree, type(settings), strict=False)
    except msgspec.ValidationError as error:
        reason = re.sub(r"\$\.(model\.|recipe\.)?", "", str(error).replace(" - at `$.model`", ""))
        if other := re.fullmatch(r"Object contains unknown field `(\w+)` - at `head`", reason):
            head = tree.get("model", tree)["head"][TAG]
            reason = f"the {head} head has no {other[1]}"
        raise SettingError(f"a setting cannot be used: {reason}") from error


def is_set(name: str, changes: Changes) -> bool:
    """Whether the changes set a field, by its own name or by replacing a group that holds it."""
    return any(f"{name}.".startswith(f"{changed}.") for changed in changes)


def in_current_names(stored: Tree, settings: type[Settings]) -> Tree:
    """A specification or a recipe that was stored under the earlier names, as it is stored today."""
    tree: Tree = {}
    _apply(stored, {settings: tree})
    if isinstance(tree.get("head"), dict):
        tree["head"][TAG] = "two_stage"  # the only kind that there was
    return tree


def plain_changes(changes: Changes) -> Tree:
    """The changes with only such values as JSON has, so that a path becomes text."""
    return msgspec.to_builtins(dict(changes), enc_hook=str)


@cache
def fields_of(settings: type[Settings]) -> dict[str, inspect.Field]:
    """Every field under a class of settings, at any depth, by its dotted name."""

    def walk(kind: inspect.Type, prefix: str) -> Iterator[tuple[str, inspect.Field]]:
        for group in groups_in(kind):
            for field in group.fields:
                yield prefix + field.name, field
                yield from walk(field.type, f"{prefix}{field.name}.")

    return dict(walk(inspect.type_info(settings), ""))


def groups_in(kind: inspect.Type) -> list[inspect.StructType]:
    """The groups of settings that a field may hold: none, one, or the members of a union."""
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return [member for member in members if isinstance(member, inspect.StructType)]


def _apply(changes: Changes, trees: Mapping[type[Settings], Tree]) -> None:
    owners = {name: settings for settings in trees for name in fields_of(settings)}
    for name, value in current_changes(plain_changes(changes)):
        if name not in owners:
            raise SettingError(f"there is no setting {name!r}; {_hint(name, list(owners))}")
        _set(trees[owners[name]], fields_of(owners[name]), name, value)


def _set(tree: Tree, fields: Mapping[str, inspect.Field], name: str, value: object) -> None:
    *groups, last = name.split(".")
    for depth, group in enumerate(groups, 1):
        path = ".".join(groups[:depth])
        if group not in tree:  # an earlier change replaced its parent and left it out
            tree[group] = {} if fields[path].required else msgspec.to_builtins(fields[path].default)
        if not isinstance(tree := tree[group], dict):
            raise SettingError(f"{path} is a group of settings, so it cannot be {tree!r}")
    if value is DEFAULT:
        tree.pop(last, None)
    elif isinstance(value, str) and any(group.tag for group in groups_in(fields[name].type)):
        tree[last] = {TAG: value}  # a member of a tagged union, with its defaults
    else:
        tree[last] = value


def _hint(wrong: str, names: list[str]) -> str:
    known = names + [old for old in RENAMED if current_name(old) in names]
    close = [name for name in known if name.endswith(f".{wrong}")] or difflib.get_close_matches(
        wrong, known, 1
    )
    if close:
        return f"did you mean {' or '.join(dict.fromkeys(map(current_name, close)))}?"
    return "docs/settings.md lists them all"
