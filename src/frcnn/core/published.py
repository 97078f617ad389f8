"""The specifications of detectors that others have published: the paper's, torchvision's and Detectron2's."""

from msgspec.structs import replace

from frcnn.core.spec import (
    AnchorSpec,
    BackboneSpec,
    BoxLoss,
    HeadSpec,
    InputSpec,
    Labelling,
    ModelSpec,
    NeckSpec,
    PoolerSpec,
    RpnSpec,
    Sampling,
)

_RPN = RpnSpec(Labelling(0.7, 0.3, best_per_object=1), Sampling(256), training_proposals=2000)
_HEAD = HeadSpec(
    kind="dense",
    reads_backbone=False,
    boxes_per_class=True,
    jittered_copies=0,
    passes=1,
    objectness_share=0,
    box_loss=BoxLoss("smooth_l1", per="sample"),
)

VGG16 = ModelSpec(
    backbone=BackboneSpec("vgg16", "timm/vgg16.tv_in1k", layers=(5,)),
    anchors=AnchorSpec(((128, 256, 512),), rounding="window"),
    input=InputSpec(1000, step=1, short_side=600),
    neck=NeckSpec("none"),
    rpn=replace(
        _RPN,
        candidates=6000,
        training_candidates=12000,
        proposals=300,
        scores_background=True,
        ignores_border_anchors=True,
        box_loss=BoxLoss("smooth_l1", weight=10, per="position"),
        least_side=16,
    ),
    pooler=PoolerSpec(7, context=1, kind="max"),
    head=replace(
        _HEAD,
        width=4096,
        dropout=0.5,
        labelling=Labelling(0.5, 0.5, least_iou=0.1),
        sampling=Sampling(128, 0.25),
        nms_iou=0.3,
    ),
)
ZF = replace(VGG16, backbone=BackboneSpec("zf", "", layers=(5,)), pooler=replace(VGG16.pooler, bins=6))
RESNET101 = replace(
    VGG16,
    backbone=BackboneSpec("resnet101", "timm/resnet101.tv_in1k", layers=(3,)),
    rpn=replace(VGG16.rpn, width=512),
    pooler=replace(VGG16.pooler, bins=14),
    head=replace(VGG16.head, kind="residual", dropout=0),
)
RESNET18 = replace(
    VGG16,
    backbone=BackboneSpec("resnet18", "timm/resnet18.a1_in1k", layers=(3,)),
    head=replace(VGG16.head, width=1024, dropout=0),
)


def for_coco(spec: ModelSpec) -> ModelSpec:
    """The paper's changes for COCO: a fourth anchor scale, and background from an IoU of 0."""
    return replace(
        spec,
        anchors=replace(spec.anchors, sizes=((64, 128, 256, 512),)),
        head=replace(spec.head, labelling=Labelling(0.5, 0.5)),
    )


_SIZES = (32, 64, 128, 256, 512)
_SHARP, _L1 = BoxLoss("smooth_l1", knee=1 / 9, per="sample"), BoxLoss("smooth_l1", knee=0, per="sample")

_FPN = ModelSpec(
    backbone=BackboneSpec("resnet50", "timm/resnet50.a1_in1k", layers=(1, 2, 3, 4)),
    anchors=AnchorSpec(tuple((size,) for size in _SIZES), rounding="corners", centre=0, spans_input=True),
    input=InputSpec(1333, step=1, short_side=800, rounding="down", antialias=False, padding=32),
    neck=NeckSpec("pyramid", channels=256, normalises=False, extra_level=True),
    rpn=replace(
        _RPN, proposals=1000, training_candidates=2000, box_loss=_SHARP, least_side=1e-3, nms_by_level=True
    ),
    pooler=PoolerSpec(context=1, centred=False),
    head=replace(_HEAD, width=1024, sampling=Sampling(512, 0.25), box_loss=_SHARP),
)
_MOBILENET = replace(
    _FPN,
    backbone=BackboneSpec("mobilenet_v3_large", "", layers=(14, 17)),
    anchors=replace(_FPN.anchors, sizes=(_SIZES,) * 3),
    rpn=replace(_FPN.rpn, least_score=0.05),
)
TORCHVISION = {
    "fasterrcnn_resnet50_fpn": _FPN,
    "fasterrcnn_resnet50_fpn_v2": replace(
        _FPN, rpn=replace(_FPN.rpn, convolutions=2), head=replace(_FPN.head, kind="convolutional")
    ),
    "fasterrcnn_mobilenet_v3_large_fpn": _MOBILENET,
    "fasterrcnn_mobilenet_v3_large_320_fpn": replace(
        _MOBILENET,
        input=replace(_FPN.input, long_side=640, short_side=320),
        rpn=replace(_MOBILENET.rpn, candidates=150, proposals=150),
    ),
}

_CAFFE_FPN = replace(
    _FPN,
    backbone=replace(_FPN.backbone, weights="", strides_early=True),
    anchors=AnchorSpec(_FPN.anchors.sizes, centre=0),
    input=replace(_FPN.input, rounding="half_up", antialias=True),
    rpn=replace(_FPN.rpn, training_proposals=1000, box_loss=_L1, least_side=1e-6),
    pooler=PoolerSpec(samples=0, context=1),
    head=replace(_FPN.head, box_loss=_L1),
)
DETECTRON2 = {
    "detectron2_fpn": _CAFFE_FPN,
    "detectron2_c4": replace(
        _CAFFE_FPN,
        backbone=replace(_CAFFE_FPN.backbone, layers=(3,)),
        anchors=AnchorSpec((_SIZES,), centre=0),
        input=replace(_CAFFE_FPN.input, padding=1),
        neck=NeckSpec("none"),
        rpn=replace(_CAFFE_FPN.rpn, candidates=6000, training_candidates=12000, training_proposals=2000),
        pooler=replace(_CAFFE_FPN.pooler, bins=14),
        head=replace(_CAFFE_FPN.head, kind="residual"),
    ),
}
