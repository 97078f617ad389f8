"""Plain names for the values in `--help`, where Typer gives types such as `<bool>` and `<list[Path]>`."""

import re
from functools import partial
from typing import Any

from typer.core import TyperGroup

_NAMES = {"bool": "", "str": "TEXT", "path": "PATH", "int": "N", "float": "NUMBER"}
_TYPE = re.compile(rf"<(?:list\[)?({'|'.join(_NAMES)})(?: range)?]?>", re.IGNORECASE)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _rename_values(self, ctx)
        return super().parse_args(ctx, args)


def _rename_values(command: Any, context: Any) -> None:
    """A metavar would not do, since Typer shows an argument's type all the same."""
    for parameter in command.get_params(context):
        parameter.display_type_rich = partial(_value_name, parameter)
    for inner in getattr(command, "commands", {}).values():
        _rename_values(inner, context)


def _value_name(parameter: Any, ctx: Any) -> str:
    shown = type(parameter).display_type_rich(parameter, ctx) or ""
    return _TYPE.sub(lambda found: _NAMES[found[1].lower()], shown)
