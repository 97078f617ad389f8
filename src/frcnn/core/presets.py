"""Named starting points, each a specification with a recipe, and the changing of their fields by name."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from frcnn.core import published
from frcnn.core.errors import SettingError
from frcnn.core.recipe import Augmentation, Caching, Recipe
from frcnn.core.spec import (
    AnchorSpec,
    BackboneSpec,
    HeadSpec,
    InputSpec,
    ModelSpec,
    NeckSpec,
    RpnSpec,
    Sampling,
    Settings,
)

S = TypeVar("S", bound=Settings)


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
_DINOV2 = BackboneSpec("vit_small_patch14_dinov2", "facebook/dinov2-small", layers=(3, 6, 9))

_PAPER = Recipe(
    scheme="alternating",
    optimiser="sgd",
    batch_size=2,
    learning_rate=1e-3,
    weight_decay=5e-4,
    warm_up=0,
    drop_at=0.75,
    most_gradient=0,
    trained_stages=3,
    rare_class_share=0,
    augmentation=Augmentation(zoom=1, colour=0),
    fits_data=False,
)
_PAPER_COCO = replace(_PAPER, batch_size=16, learning_rate=3e-3)

PRESETS = {
    "dinov2-small": Preset(
        ModelSpec(
            backbone=_DINOV2,
            anchors=AnchorSpec(((20, 40), (90, 220))),
            input=InputSpec(518, step=14),
            neck=NeckSpec("split"),
        ),
        Recipe(),
    ),
    "dinov2-voc": Preset(
        ModelSpec(
            backbone=replace(_DINOV2, layers=(4, 8, 10, 12)),
            anchors=AnchorSpec(((28, 56), (120, 260))),
            input=InputSpec(504, step=14),
            neck=NeckSpec("split", inner_channels=160, dilations=(2, 4)),
            rpn=RpnSpec(proposals=300),
            head=HeadSpec(width=320, sampling=Sampling(64), dropout=0.1, passes=1, objectness_share=0.15),
        ),
        Recipe(
            batch_size=8,
            rare_class_share=0.05,
            augmentation=Augmentation(mirror_features=True, feature_dropout=0.1),
            cache=Caching(views=1),
            fits_data=False,
        ),
    ),
    "resnet18-fpn": Preset(_RESNET18, _FINE_TUNING),
    "resnet50-fpn": Preset(_RESNET50, _FINE_TUNING),
    "vgg16": Preset(published.VGG16, _PAPER),
    "zf": Preset(published.ZF, replace(_PAPER, trained_stages=5)),
    "resnet101": Preset(published.RESNET101, replace(_PAPER, trained_stages=2)),
    "resnet18": Preset(published.RESNET18, replace(_PAPER, trained_stages=2)),
    "vgg16-coco": Preset(published.for_coco(published.VGG16), _PAPER_COCO),
    "resnet101-coco": Preset(published.for_coco(published.RESNET101), replace(_PAPER_COCO, trained_stages=2)),
}
DEFAULT_PRESET = "dinov2-small"


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise SettingError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def recipe_for(spec: ModelSpec) -> Recipe:
    """How to go on training a model that has been trained before."""
    if spec.neck.kind == "split":
        return Recipe()
    # Small steps keep what it knows, and its anchors stay on the levels that learned them.
    return Recipe(
        optimiser="adamw",
        batch_size=2,
        learning_rate=2e-4,
        backbone_learning_rate=5e-5,
        trained_stages=2,
        fits_data=False,
    )


def proposing(count: int) -> dict[str, object]:
    """The changes that make an RPN give `count` proposals, which needs far more boxes before NMS."""
    return {"rpn.proposals": count, "rpn.candidates": max(3 * count, 6000)}


def with_changes(settings: S, changes: Mapping[str, object]) -> S:
    """Change fields of a preset or a specification by their dotted names, such as `rpn.proposals`."""
    tree = msgspec.to_builtins(settings)
    for key, value in changes.items():
        parts = tree.values() if isinstance(settings, Preset) else [tree]
        fields = {name: group for part in parts for name, group in _fields(part)}
        if key not in fields:
            endings = [name for name in fields if name.endswith(f".{key}")]
            close = endings or difflib.get_close_matches(key, fields, 1)
            hint = f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(fields)}"
            raise SettingError(f"there is no setting {key!r}; {hint}")
        fields[key][key.rpartition(".")[2]] = msgspec.to_builtins(value, enc_hook=str)
    try:
        return msgspec.convert(tree, type(settings), strict=False)
    except msgspec.ValidationError as error:
        reason = re.sub(r"\$\.(model\.|recipe\.)?", "", str(error).replace(" - at `$.model`", ""))
        raise SettingError(f"a setting cannot be used: {reason}") from error


def _fields(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dotted name, with the group that holds it."""
    for name, value in group.items():
        yield prefix + name, group
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
