"""Named starting points for training, each a specification with a recipe."""

from msgspec.structs import replace

from frcnn.config.head_spec import DenseSpec
from frcnn.config.recipe import Augmentation, Caching, Recipe
from frcnn.config.settings import Settings, from_paper
from frcnn.config.spec import BackboneSpec, InputSpec, ModelSpec, NeckSpec
from frcnn.config.two_stage_spec import (
    AnchorSpec,
    BoxHeadSpec,
    EdgeHeadSpec,
    RoiSamplerSpec,
    RpnSpec,
    SamplerSpec,
    TwoStageSpec,
)
from frcnn.utils.errors import SettingError


class Preset(Settings, frozen=True):
    model: ModelSpec
    recipe: Recipe

    @property
    def needs_paper(self) -> bool:
        """Whether it has settings that only `frcnn.paper` knows."""
        return type(self.recipe) is not Recipe or type(self.model.head) not in (TwoStageSpec, DenseSpec)


_RESNET18 = ModelSpec(
    backbone=BackboneSpec("resnet18", "timm/resnet18.a1_in1k", layers=(2, 3, 4)),
    neck=NeckSpec("fpn", channels=96),
    head=TwoStageSpec(AnchorSpec(((16, 32), (56, 96), (160, 280)))),
)
_RESNET50 = replace(_RESNET18, backbone=BackboneSpec("resnet50", "timm/resnet50.a1_in1k", layers=(2, 3, 4)))
_FINE_TUNING = Recipe(trained_stages=3)
# The backbone, the neck, the anchors and the box head's width are those of the built-in model.
_DINOV2_SMALL = ModelSpec(
    input=InputSpec(518, size_divisor=14),
    backbone=BackboneSpec("vit_small_patch14_dinov2", "facebook/dinov2-small", layers=(4, 8, 10, 12)),
    neck=NeckSpec("simple_pyramid", inner_channels=160, dilations=(2, 4)),
    head=TwoStageSpec(
        anchors=AnchorSpec(((28, 56), (120, 260))),
        box_head=BoxHeadSpec(width=320),
        edge_head=EdgeHeadSpec(enabled=True),
        passes=1,
    ),
)
_DINOV2_BASE = BackboneSpec("vit_base_patch14_dinov2", "facebook/dinov2-base", layers=(3, 6, 9))
_ON_FEATURES = Recipe(min_validation_images=10, patience=20)
_VOC_HEAD = replace(
    _DINOV2_SMALL.two_stage,
    rpn=RpnSpec(post_nms_top_k=300),
    roi_sampler=RoiSamplerSpec(sampler=SamplerSpec(64)),
    box_head=BoxHeadSpec(width=320, dropout=0.1),
    edge_head=EdgeHeadSpec(),
    objectness_weight=0.15,
)
_DINOV2_VOC = Preset(
    replace(_DINOV2_SMALL, input=InputSpec(504, size_divisor=14), head=_VOC_HEAD),
    Recipe(
        batch_size=8,
        repeat_factor_threshold=0.05,
        augmentation=Augmentation(mirror_features=True, feature_dropout=0.1),
        cache=Caching(views=1),
        fits_data=False,
    ),
)
_DINOV2_MULTISCALE = Preset(
    replace(
        _DINOV2_VOC.model,
        head=replace(_VOC_HEAD, rpn=RpnSpec(), edge_head=EdgeHeadSpec(enabled=True, quality_weight=0.1)),
    ),
    replace(
        _DINOV2_VOC.recipe,
        augmentation=replace(_DINOV2_VOC.recipe.augmentation, scales=(0.45, 0.56, 0.7, 1)),
        cache=Caching(views=3, disk_gb=45),
    ),
)
_DINOV2_COCO = Preset(
    _DINOV2_MULTISCALE.model,
    replace(
        _DINOV2_VOC.recipe,
        repeat_factor_threshold=0.02,
        augmentation=replace(_DINOV2_VOC.recipe.augmentation, enlarges=False),
        cache=Caching(views=1, disk_gb=30),
    ),
)
_FAST = Preset(
    ModelSpec(
        input=InputSpec(352),
        backbone=BackboneSpec(
            "mobilenetv3_large_100", "timm/mobilenetv3_large_100.ra_in1k", layers=(2, 3, 4)
        ),
        neck=NeckSpec("fpn", channels=96),
        head=DenseSpec(),
    ),
    Recipe(
        learning_rate=1.5e-3,
        backbone_learning_rate=6e-4,
        trained_stages=2,
        min_validation_images=_ON_FEATURES.min_validation_images,
        fits_rare_classes=True,
    ),
)

PRESETS = {
    "dinov2-small": Preset(_DINOV2_SMALL, _ON_FEATURES),
    "dinov2-base": Preset(replace(_DINOV2_SMALL, backbone=_DINOV2_BASE), _ON_FEATURES),
    "dinov2-voc": _DINOV2_VOC,
    "dinov2-multiscale": _DINOV2_MULTISCALE,
    "dinov2-coco": _DINOV2_COCO,
    "fast": _FAST,
    "fast-voc": Preset(
        _FAST.model,
        Recipe(
            batch_size=16,
            backbone_learning_rate=4e-4,
            trained_stages=2,
            repeat_factor_threshold=0.05,
            augmentation=Augmentation(zoom=1.6, colour=0.3),
            fits_data=False,
        ),
    ),
    "resnet18-fpn": Preset(_RESNET18, _FINE_TUNING),
    "resnet50-fpn": Preset(_RESNET50, _FINE_TUNING),
}
DEFAULT_PRESET = "dinov2-small"


def preset_named(name: str) -> Preset:
    presets = PRESETS if name in PRESETS else PRESETS | from_paper("presets:PAPER_PRESETS")
    if name not in presets:
        raise SettingError(f"there is no preset {name!r}; choose from {', '.join(presets)}")
    return presets[name]


def recipe_for(spec: ModelSpec) -> Recipe:
    """How to go on training a model that has been trained before."""
    if spec.neck.kind == "simple_pyramid":
        return _ON_FEATURES
    if isinstance(spec.head, DenseSpec):
        return _FAST.recipe
    # Small steps keep what it knows, and its anchors stay on the levels that learned them.
    return Recipe(
        optimiser="adamw",
        batch_size=2,
        learning_rate=2e-4,
        backbone_learning_rate=5e-5,
        trained_stages=2,
        fits_data=False,
    )


def has_edge_head(spec: ModelSpec) -> bool:
    return isinstance(spec.head, TwoStageSpec) and spec.head.edge_head.enabled


def without_edge_head(preset: Preset) -> dict[str, object]:
    """The changes that leave a preset with the paper's two stages. The box head then runs twice instead."""
    return {"head.edge_head.enabled": False, "head.passes": 2} if has_edge_head(preset.model) else {}


MASKS = "head.mask_head.enabled"
ROTATED = "head.rotated_head.enabled"
KEYPOINTS = "head.keypoint_head.enabled"


def with_branches(
    masks: bool | None = None, rotated: bool | None = None, keypoints: bool | None = None
) -> dict[str, object]:
    """The changes that flags such as `--masks` and `--no-masks` stand for, where they were given."""
    flags = {"masks": (MASKS, masks), "rotated": (ROTATED, rotated), "keypoints": (KEYPOINTS, keypoints)}
    for name, (_, flag) in flags.items():
        if flag not in (None, True, False):
            raise SettingError(f"{name} must be True, False or None, not {flag!r}")
    return {setting: bool(flag) for setting, flag in flags.values() if flag is not None}
