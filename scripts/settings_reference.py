"""Write the manual's reference of settings from their types and docstrings.

python scripts/settings_reference.py
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as types

from frcnn.config.changes import groups_in
from frcnn.config.presets import DEFAULT_PRESET, PRESETS
from frcnn.config.settings import TAG
from frcnn.paper.specs import EXTENDED

PAGE = Path(__file__).parents[1] / "docs/settings.md"
_INTRODUCTION = f"""# Settings

`--set KEY=VALUE` changes one setting, and may be repeated. In Python, give `settings={{KEY: VALUE}}`. A value
is read as JSON, or else as plain text. A whole group can be set at once, and the fields that it leaves out
then get their defaults. Where a group comes in several types, such as a loss, you can give a type's name,
as in `--set head.rpn.objectness_loss=sampled_cross_entropy`.

```sh
frcnn train DATA --out runs/large --set input.long_side=644 --set augmentation.mirror=false
frcnn detect photos --model runs/large --set head.rpn.post_nms_top_k=50
```

`train` takes every setting. Commands that load a model take those of its settings that change no layer. The
values below are those of the preset `{DEFAULT_PRESET}`, and a run's `settings.json` lists the ones that it
used. Training [fits some of them to the data](training.md#what-training-decides-for-you) unless you set
them: the input's size and tile, the anchors and the numbers of proposals. A value outside its range is
refused at once. So is a setting that would do nothing in the model at hand, or that contradicts another.

This page is generated from the code by `python scripts/{Path(__file__).name}`.
"""


def page() -> str:
    preset = PRESETS[DEFAULT_PRESET]
    sections = [_INTRODUCTION]
    for title, settings in (("Training", preset.recipe), ("The model", preset.model)):
        sections += [f"## {title}\n", *_sections(types.type_info(EXTENDED[type(settings)]), settings, "")]
    return "\n".join(sections)


def _sections(kind: types.Type, values: object, prefix: str) -> Iterator[str]:
    """A table of a group's own fields, and then the sections of the groups inside it."""
    if prefix:
        yield f"### `{prefix[:-1]}`\n"
    inner = {}
    groups = groups_in(kind)
    for group in groups:
        rows = []
        docs = _docstrings(group.cls)
        is_default = len(groups) == 1 or group.tag == msgspec.to_builtins(values).get(TAG)
        inherited = {
            name
            for other in groups
            if other.cls in group.cls.__mro__[1:]
            for name in other.cls.__struct_fields__
        }
        for field in group.fields:
            value = getattr(values, field.name, field.default) if is_default else field.default
            if groups_in(field.type):
                inner[field.name] = inner.get(field.name) or list(
                    _sections(field.type, value, f"{prefix}{field.name}.")
                )
            elif field.name not in inherited:
                shown = json.dumps(msgspec.to_builtins(value))
                rows.append(
                    f"| `{prefix}{field.name}` | `{shown}` | {_range(field.type)} | {docs[field.name]} |\n"
                )
        if prefix and (summary := inspect.cleandoc(group.cls.__doc__ or "")):
            remark = " (the default)" if len(groups) > 1 and is_default else ""
            yield f"With the `{TAG}` `{group.tag}`{remark}: {summary}\n" if group.tag else f"{summary}\n"
        if rows:
            yield "| Key | Value | Range | Meaning |\n| --- | --- | --- | --- |\n" + "".join(rows)
    for sections in inner.values():  # two types may share a group
        yield from sections


def _docstrings(settings: type) -> dict[str, str]:
    """The string under each field of a class and its bases, which Python itself does not keep."""
    docs = {}
    for base in reversed(settings.__mro__):
        if base.__module__.startswith("frcnn."):
            (definition,) = ast.parse(inspect.getsource(base)).body
            for statement, following in pairwise(definition.body):
                if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                    docs[statement.target.id] = " ".join(following.value.value.split())
    return docs


def _range(kind: Any) -> str:
    if isinstance(kind, types.UnionType):
        return " or ".join(map(_range, kind.types))
    if isinstance(kind, types.LiteralType):
        return ", ".join(f"`{value}`" for value in kind.values)
    if isinstance(kind, types.IntType | types.FloatType):
        low = f"{kind.ge:g}" if kind.gt is None else f"above {kind.gt:g}"
        if kind.le is None and kind.lt is None:
            return f"{low} or more"
        return f"{low} to {kind.le:,.10g}" if kind.lt is None else f"{low} to below {kind.lt:,.10g}"
    names = {types.BoolType: "`true`, `false`", types.StrType: "text", types.NoneType: "`null`"}
    return names.get(type(kind), "a list")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
