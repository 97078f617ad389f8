"""The specifications of torchvision's and Detectron2's detectors."""

from msgspec.structs import replace

from frcnn.config.head_spec import KeypointHeadSpec, MaskHeadSpec
from frcnn.config.settings import variant
from frcnn.config.spec import BackboneSpec, InputSpec, ModelSpec, NeckSpec
from frcnn.config.two_stage_spec import (
    AnchorSpec,
    BoxHeadSpec,
    BoxLossSpec,
    MatcherSpec,
    PoolerSpec,
    RoiSamplerSpec,
    RpnSpec,
    SampledCrossEntropy,
    SamplerSpec,
    TwoStageSpec,
)

_SIZES = (32, 64, 128, 256, 512)
_SHARP_L1 = BoxLossSpec("smooth_l1", beta=1 / 9, per="sample")
_L1 = BoxLossSpec("smooth_l1", beta=0, per="sample")

MASK_HEAD = MaskHeadSpec(kind="deconvolution", channels=256, convolutions=4, class_specific=True, count=128)
"""Mask R-CNN's, which gives 28 by 28 for each class."""
KEYPOINT_HEAD = KeypointHeadSpec(
    True, "deconvolution", output_size=14, channels=512, convolutions=8, count=128
)
"""Keypoint R-CNN's, which gives 56 by 56 for each point."""

_FPN = ModelSpec(
    input=InputSpec(1333, 1, short_side=800, rounding="down", antialias=False, pad_size_divisor=32),
    backbone=BackboneSpec("resnet50", "timm/resnet50.a1_in1k", layers=(1, 2, 3, 4)),
    neck=NeckSpec("fpn", channels=256, layer_norm=False, extra_level=True),
    head=TwoStageSpec(
        anchors=AnchorSpec(tuple((size,) for size in _SIZES), rounding="corners", offset=0, spans_input=True),
        rpn=RpnSpec(
            matcher=MatcherSpec(0.7, 0.3, best_per_object=1),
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
        box_head=BoxHeadSpec(
            "mlp", 1024, reads_backbone=False, class_specific_boxes=True, box_loss=_SHARP_L1
        ),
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
RELEASED = (
    *TORCHVISION,
    "maskrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "keypointrcnn_resnet50_fpn",
    "ssd300_vgg16",
)
"""torchvision's COCO models. Its Mask R-CNN and Keypoint R-CNN are its Faster R-CNN with a branch."""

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
