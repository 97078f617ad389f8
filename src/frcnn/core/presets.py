"""Named starting points, each a specification with a recipe, and the changing of their fields by name."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from frcnn.core.errors import SettingError
from frcnn.core.recipe import Recipe
from frcnn.core.spec import AnchorSpec, BackboneSpec, InputSpec, ModelSpec, NeckSpec, Settings


class Preset(Settings, frozen=True):
    model: ModelSpec
    recipe: Recipe


_RESNET18 = ModelSpec(
    backbone=BackboneSpec("resnet18", "timm/resnet18.a1_in1k", layers=(2, 3, 4)),
    anchors=AnchorSpec(((16, 32), (56, 96), (160, 280))),
    neck=NeckSpec("pyramid", channels=96),
)
_RESNET50 = replace(_RESNET18, backbone=BackboneSpec("resnet50", "timm/resnet50.a1_in1k", layers=(2, 3, 4)))
_FINE_TUNING = Recipe(trained_stages=3)

PRESETS = {
    "dinov2-small": Preset(
        ModelSpec(
            backbone=BackboneSpec("vit_small_patch14_dinov2", "facebook/dinov2-small", layers=(3, 6, 9)),
            anchors=AnchorSpec(((20, 40), (90, 220))),
            input=InputSpec(518, step=14),
            neck=NeckSpec("split"),
        ),
        Recipe(),
    ),
    "resnet18-fpn": Preset(_RESNET18, _FINE_TUNING),
    "resnet50-fpn": Preset(_RESNET50, _FINE_TUNING),
}
DEFAULT_PRESET = "dinov2-small"


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise SettingError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def with_changes(preset: Preset, changes: Mapping[str, object]) -> Preset:
    """Change fields of the model or the recipe by their dotted names, such as `rpn.proposals`."""
    tree = msgspec.to_builtins(preset)
    for key, value in changes.items():
        fields = {name: group for part in tree.values() for name, group in _fields(part)}
        if key not in fields:
            endings = [name for name in fields if name.endswith(f".{key}")]
            close = endings or difflib.get_close_matches(key, fields, 1)
            hint = f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(fields)}"
            raise SettingError(f"there is no setting {key!r}; {hint}")
        fields[key][key.rpartition(".")[2]] = value
    try:
        return msgspec.convert(tree, Preset, strict=False)
    except msgspec.ValidationError as error:
        reason = str(error).replace("$.model.", "").replace("$.recipe.", "").replace(" - at `$.model`", "")
        raise SettingError(f"a setting cannot be used: {reason}") from error


def _fields(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dotted name, with the group that holds it."""
    for name, value in group.items():
        yield prefix + name, group
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
