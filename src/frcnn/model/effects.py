"""Refusing settings that would do nothing, or that contradict each other."""

from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple

import msgspec

from frcnn.config.changes import Changes, fields_of, plain_changes
from frcnn.config.presets import Preset, has_edge_head
from frcnn.config.recipe import Recipe
from frcnn.config.settings import from_paper, leaves
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import QualityFocalLoss
from frcnn.utils.errors import SettingError


class Need(NamedTuple):
    names: str
    """Patterns for the settings that take effect only if the need is met."""
    what: str
    is_met: Callable[[Preset], object]


def _is_resnet(preset: Preset) -> bool:
    from frcnn.model.backbones.timm_models import is_resnet

    return is_resnet(preset.model.backbone.architecture)


_NEEDS = (
    Need(
        "backbone.width",
        "the backbone vgg16 or zf",
        lambda p: p.model.backbone.architecture in ("vgg16", "zf"),
    ),
    Need("backbone.stride_in_1x1", "a ResNet", _is_resnet),
    Need(
        "backbone.norm_epsilon",
        "a ResNet or mobilenet_v3_large",
        lambda p: p.model.backbone.architecture == "mobilenet_v3_large" or _is_resnet(p),
    ),
    Need("neck.channels", "another neck.kind than none", lambda p: p.model.neck.kind != "none"),
    Need("neck.layer_norm", "neck.kind=fpn", lambda p: p.model.neck.kind == "fpn"),
    Need(
        "neck.inner_channels neck.dilations",
        "neck.kind=simple_pyramid",
        lambda p: p.model.neck.kind == "simple_pyramid",
    ),
    Need(
        "head.rpn.crowd_score",
        "head.rpn.objectness_loss=quality_focal",
        lambda p: isinstance(p.model.two_stage.rpn.objectness_loss, QualityFocalLoss),
    ),
    Need(
        "head.rpn.box_loss.beta",
        "the kind smooth_l1",
        lambda p: p.model.two_stage.rpn.box_loss.kind == "smooth_l1",
    ),
    Need(
        "head.box_head.box_loss.beta",
        "the kind smooth_l1",
        lambda p: p.model.two_stage.box_head.box_loss.kind == "smooth_l1",
    ),
    Need(
        "head.pooler.sampling_ratio",
        "head.pooler.kind=align",
        lambda p: p.model.two_stage.pooler.kind == "align",
    ),
    Need("head.edge_head.*", "head.edge_head.enabled=true", lambda p: has_edge_head(p.model)),
    Need("head.mask_head.*", "--masks", lambda p: p.model.head.mask_head.enabled),
    Need("head.rotated_head.*", "--rotated", lambda p: p.model.head.rotated_head.enabled),
    Need("head.keypoint_head.*", "--keypoints", lambda p: p.model.head.keypoint_head.enabled),
    Need("head.nms_iou head.voting_iou", "upright boxes", lambda p: not p.model.head.rotated_head.enabled),
    Need("backbone_learning_rate", "trained_stages of 1 or more", lambda p: p.recipe.trained_stages),
    Need("backbone_learning_rate", "another optimiser than sgd", lambda p: p.recipe.optimiser != "sgd"),
    Need(
        "cache.* augmentation.mirror_features",
        "a frozen backbone, with trained_stages=0",
        lambda p: not p.recipe.trained_stages,
    ),
    Need("fits_rare_classes", "fits_data=true", lambda p: p.recipe.fits_data),
)
_ONLY_IN_TRAINING = (
    "backbone.weights head.roi_sampler.* head.rpn.*.* *.ignore_border_anchors *.box_loss.* *.box_weight "
    "*.count *dropout *_train"
)
_WITH_TEACHER = Need("distillation.*", "--teacher or --words", lambda _: False)
_LOWER_AND_UPPER = (
    ("head.rpn.matcher.negative_iou", "head.rpn.matcher.positive_iou"),
    ("head.rpn.matcher.min_negative_iou", "head.rpn.matcher.negative_iou"),
    ("head.roi_sampler.matcher.negative_iou", "head.roi_sampler.matcher.positive_iou"),
    ("head.roi_sampler.matcher.min_negative_iou", "head.roi_sampler.matcher.negative_iou"),
    ("distillation.ignored_threshold", "distillation.threshold"),
)


def check_for_training(preset: Preset, changes: Changes, *, has_teacher: bool) -> None:
    """`preset` is the one to which the user's changes have been applied."""
    _check_needs(preset, changes, () if has_teacher else (_WITH_TEACHER,))
    values = leaves(msgspec.to_builtins(preset.model) | msgspec.to_builtins(preset.recipe))
    for lower, upper in _LOWER_AND_UPPER:
        if lower in values and values[lower] > values[upper]:
            raise SettingError(
                f"{lower} is {values[lower]}, but must not be above {upper}, which is {values[upper]}"
            )


def check_for_detection(spec: ModelSpec, changes: Changes) -> None:
    names = f"{_ONLY_IN_TRAINING} {from_paper('effects:ONLY_IN_TRAINING')}"
    _check_needs(Preset(spec, Recipe()), changes, (Need(names, "`frcnn train`", lambda _: False),))


def _check_needs(preset: Preset, changes: Changes, first_needs: tuple[Need, ...]) -> None:
    fields = fields_of(ModelSpec) | fields_of(Recipe)
    for name, value in leaves(plain_changes(changes)).items():
        if name not in fields or name.endswith(".enabled"):
            continue
        # A group that is given whole has fields that nobody meant to change.
        if (tuple(value) if isinstance(value, list) else value) in (fields[name].default, {}):
            continue
        for need in (*first_needs, *from_paper("effects:NEEDS"), *_NEEDS):
            if any(fnmatch(name, pattern) for pattern in need.names.split()) and not need.is_met(preset):
                raise SettingError(f"{name} would do nothing here; it takes effect only with {need.what}")
