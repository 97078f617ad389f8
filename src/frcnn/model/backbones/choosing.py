"""What `--backbone NAME` does: it asks timm about the network, and fits a preset around it."""

import numpy as np
import torch
from msgspec.structs import replace

from frcnn.config.changes import with_changes
from frcnn.config.presets import DEFAULT_PRESET, Preset, preset_named
from frcnn.config.spec import BackboneSpec
from frcnn.config.two_stage_spec import AnchorSpec, TwoStageSpec
from frcnn.model.backbones import build_backbone
from frcnn.model.backbones.timm_models import FIRST_STAGE_STRIDE, map_strides, timm_config
from frcnn.utils.errors import SettingError

# These repositories hold networks that timm can build, under the names of the transformers library.
_OTHER_REPOSITORIES = {
    f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")
}
_PYRAMID_PRESET = "resnet18-fpn"
_SINGLE_LEVEL_STRIDE = 16  # the paper's
_PYRAMID_STRIDES = range(7, 33)
_TRIAL_SHAPES = ((3, 5), (7, 2))  # in cells of the coarsest map


def preset_around(name: str, preset_name: str | None) -> Preset:
    """A preset with this backbone. Without a preset's name, the one that suits the backbone is taken."""
    architecture, weights = _source(name)
    stage_strides = [stride for stride in map_strides(architecture).values() if stride >= FIRST_STAGE_STRIDE]
    is_isotropic = len(set(stage_strides)) == 1
    preset = preset_named(preset_name or (DEFAULT_PRESET if is_isotropic else _PYRAMID_PRESET))
    spec = preset.model

    neck = spec.neck.kind
    if is_isotropic:
        # The last quarter of the blocks is left out, to save time.
        depth = len(stage_strides)
        layers = sorted({max(round(depth * quarters / 4), 1) for quarters in (1, 2, 3)})
        neck = "none" if neck == "none" or stage_strides[0] % 2 else "simple_pyramid"
    else:
        last_at = {stride: layer for layer, stride in enumerate(stage_strides, 1)}
        layers = [last_at[stride] for stride in last_at if stride in _PYRAMID_STRIDES]
        if neck == "none" or len(layers) < 2:
            layers = [last_at[min(last_at, key=lambda stride: abs(stride - _SINGLE_LEVEL_STRIDE))]]
        neck = "none" if len(layers) == 1 else "fpn"
        if spec.neck.kind == "none":  # a head without a neck may read the stages before too
            layers = [layer for layer in last_at.values() if layer <= layers[0]][-len(spec.backbone.layers) :]

    backbone = BackboneSpec(architecture, weights, tuple(layers))
    divisor = stage_strides[layers[-1] - 1]
    size = replace(spec.input, size_divisor=divisor, pad_size_divisor=1).with_side(spec.input.long_side)
    if not _runs(backbone, [(rows * divisor, columns * divisor) for rows, columns in _TRIAL_SHAPES]):
        side = max(timm_config(architecture).input_size[1:])
        backbone = replace(backbone, fixed_size=side)
        size = replace(size, long_side=side, size_divisor=1)
        if not _runs(backbone, [(side, side)], exactly=False):
            raise SettingError(
                f"timm cannot give the feature maps of {architecture}; choose another backbone"
            )
    levels = (len(layers) if neck == "fpn" else 1 + (neck == "simple_pyramid")) + spec.neck.extra_level
    changes: dict[str, object] = {"backbone": backbone, "input": size, "neck.kind": neck}
    if isinstance(spec.head, TwoStageSpec):
        changes["head.anchors.sizes"] = _anchor_sizes(spec.head.anchors, levels)
    return with_changes(preset, changes)


def _source(name: str) -> tuple[str, str]:
    """The architecture, and the hub repository or else the address of its weights."""
    name = name.strip().removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if name in _OTHER_REPOSITORIES:
        return _OTHER_REPOSITORIES[name], name
    config = timm_config(name)
    architecture = f"{config.architecture}.{config.tag}" if config.tag else name
    return architecture, config.hf_hub_id or str(config.url or "")


def _runs(spec: BackboneSpec, shapes: list[tuple[int, int]], *, exactly: bool = True) -> bool:
    """Whether a backbone takes inputs of these shapes, and gives maps whose cells cover them `exactly`."""
    try:
        with torch.device("meta"):
            backbone = build_backbone(spec).eval()
            for height, width in shapes:
                cells = [tuple(level.shape[2:]) for level in backbone(torch.zeros(1, height, width, 3))]
                if exactly and cells != [(height // stride, width // stride) for stride in backbone.strides]:
                    return False
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def _anchor_sizes(anchors: AnchorSpec, levels: int) -> list[list[float]]:
    """The preset's anchor sizes, or the same range of them spread over another number of levels."""
    sizes = np.array(anchors.sizes)
    if len(sizes) != levels:
        sizes = np.geomspace(sizes.min(), sizes.max(), levels * -(-sizes.size // levels)).round()
    return sizes.reshape(levels, -1).tolist()
