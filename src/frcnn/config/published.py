"""The specifications of detectors that others have published: the paper's, torchvision's and Detectron2's."""

from typing import Any, TypeVar

from msgspec.structs import replace

from frcnn.config.settings import Settings
from frcnn.config.spec import BackboneSpec, InputSpec, ModelSpec, NeckSpec
from frcnn.config.two_stage_spec import (
    AnchorSpec,
    BoxHeadSpec,
    BoxLossSpec,
    MaskHeadSpec,
    MatcherSpec,
    PoolerSpec,
    RoiSamplerSpec,
    RpnSpec,
    SampledCrossEntropy,
    SamplerSpec,
    TwoStageSpec,
)

S = TypeVar("S", bound=Settings)


def variant(settings: S, **changes: Any) -> S:
    """Like `replace`, but a dictionary changes some fields of a group and keeps the others."""
    fields = {
        name: variant(getattr(settings, name), **value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }
    return replace(settings, **fields)


_PAPER_HEAD = TwoStageSpec(
    anchors=AnchorSpec(((128, 256, 512),), rounding="window"),
    rpn=RpnSpec(
        matcher=MatcherSpec(0.7, 0.3, best_per_object=1),
        objectness_loss=SampledCrossEntropy(256),
        box_loss=BoxLossSpec("smooth_l1", weight=10, per="position"),
        pre_nms_top_k=6000,
        post_nms_top_k=300,
        pre_nms_top_k_train=12000,
        post_nms_top_k_train=2000,
        min_size=16,
        softmax_objectness=True,
        ignore_border_anchors=True,
    ),
    roi_sampler=RoiSamplerSpec(
        MatcherSpec(0.5, 0.5, min_negative_iou=0.1), SamplerSpec(128, 0.25), jittered_copies=0
    ),
    pooler=PoolerSpec(7, context=1, kind="max"),
    box_head=BoxHeadSpec(
        kind="mlp",
        width=4096,
        reads_backbone=False,
        dropout=0.5,
        class_specific_boxes=True,
        box_loss=BoxLossSpec("smooth_l1", per="sample"),
    ),
    passes=1,
    objectness_weight=0,
    nms_iou=0.3,
)
VGG16 = ModelSpec(
    input=InputSpec(1000, size_divisor=1, short_side=600),
    backbone=BackboneSpec("vgg16", "timm/vgg16.tv_in1k", layers=(5,)),
    neck=NeckSpec("none"),
    head=_PAPER_HEAD,
)
ZF = variant(VGG16, backbone=BackboneSpec("zf", "", layers=(5,)), head={"pooler": {"output_size": 6}})
RESNET101 = variant(
    VGG16,
    backbone=BackboneSpec("resnet101", "timm/resnet101.tv_in1k", layers=(3,)),
    head={
        "rpn": {"width": 512},
        "pooler": {"output_size": 14},
        "box_head": {"kind": "residual", "dropout": 0},
    },
)
RESNET18 = variant(
    VGG16,
    backbone=BackboneSpec("resnet18", "timm/resnet18.a1_in1k", layers=(3,)),
    head={"box_head": {"width": 1024, "dropout": 0}},
)


def for_coco(spec: ModelSpec) -> ModelSpec:
    """The paper's changes for COCO: a fourth anchor scale, and background from an IoU of 0."""
    head = {"anchors": {"sizes": ((64, 128, 256, 512),)}, "roi_sampler": {"matcher": MatcherSpec(0.5, 0.5)}}
    return variant(spec, head=head)


_SIZES = (32, 64, 128, 256, 512)
_SHARP_L1 = BoxLossSpec("smooth_l1", beta=1 / 9, per="sample")
_L1 = BoxLossSpec("smooth_l1", beta=0, per="sample")

MASK_HEAD = MaskHeadSpec(kind="deconvolution", channels=256, convolutions=4, class_specific=True, count=128)
"""Mask R-CNN's, which gives 28 by 28 for each class."""

_FPN = ModelSpec(
    input=InputSpec(1333, 1, short_side=800, rounding="down", antialias=False, pad_size_divisor=32),
    backbone=BackboneSpec("resnet50", "timm/resnet50.a1_in1k", layers=(1, 2, 3, 4)),
    neck=NeckSpec("fpn", channels=256, layer_norm=False, extra_level=True),
    head=TwoStageSpec(
        anchors=AnchorSpec(tuple((size,) for size in _SIZES), rounding="corners", offset=0, spans_input=True),
        rpn=RpnSpec(
            matcher=_PAPER_HEAD.rpn.matcher,
            objectness_loss=SampledCrossEntropy(256),
            box_loss=_SHARP_L1,
            post_nms_top_k=1000,
            pre_nms_top_k_train=2000,
            post_nms_top_k_train=2000,
            nms_by_level=True,
            min_size=1e-3,
        ),
        roi_sampler=RoiSamplerSpec(sampler=SamplerSpec(512, 0.25), jittered_copies=0),
        pooler=PoolerSpec(context=1, aligned=False),
        box_head=replace(_PAPER_HEAD.box_head, width=1024, dropout=0, box_loss=_SHARP_L1),
        mask_head=replace(MASK_HEAD, snaps_to_pixels=True),
        passes=1,
        objectness_weight=0,
    ),
)
_MOBILENET = variant(
    _FPN,
    backbone=BackboneSpec("mobilenet_v3_large", "", layers=(14, 17)),
    head={"anchors": {"sizes": (_SIZES,) * 3}, "rpn": {"min_score": 0.05}},
)
TORCHVISION = {
    "fasterrcnn_resnet50_fpn": _FPN,
    "fasterrcnn_resnet50_fpn_v2": variant(
        _FPN, head={"rpn": {"convolutions": 2}, "box_head": {"kind": "convolutional"}}
    ),
    "fasterrcnn_mobilenet_v3_large_fpn": _MOBILENET,
    "fasterrcnn_mobilenet_v3_large_320_fpn": variant(
        _MOBILENET,
        input={"long_side": 640, "short_side": 320},
        head={"rpn": {"pre_nms_top_k": 150, "post_nms_top_k": 150}},
    ),
}
RELEASED = (*TORCHVISION, "maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2", "ssd300_vgg16")
"""torchvision's COCO models. Its Mask R-CNN is its Faster R-CNN with the mask head turned on."""

_DETECTRON2_FPN = variant(
    _FPN,
    input={"rounding": "half_up", "antialias": True},
    backbone={"weights": "", "stride_in_1x1": True},
    head={
        "anchors": {"rounding": "none", "spans_input": False},
        "rpn": {"post_nms_top_k_train": 1000, "box_loss": _L1, "min_size": 1e-6},
        "pooler": {"sampling_ratio": 0, "aligned": True},
        "box_head": {"box_loss": _L1},
        "mask_head": replace(MASK_HEAD, sampling_ratio=0),
    },
)
DETECTRON2 = {
    "detectron2_fpn": _DETECTRON2_FPN,
    "detectron2_c4": variant(
        _DETECTRON2_FPN,
        input={"pad_size_divisor": 1},
        backbone={"layers": (3,)},
        neck=NeckSpec("none"),
        head={
            "anchors": {"sizes": (_SIZES,)},
            "rpn": {"pre_nms_top_k": 6000, "pre_nms_top_k_train": 12000, "post_nms_top_k_train": 2000},
            "pooler": {"output_size": 14},
            "box_head": {"kind": "residual"},
        },
    ),
}
