"""The paper's networks, and its ancestors and successors as they were published, on VGG-16 and for VOC."""

from msgspec.structs import asdict, replace

from frcnn.config.presets import Preset
from frcnn.config.recipe import Augmentation, Caching, Recipe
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
from frcnn.paper.specs import (
    PaperHeadSpec,
    PaperRecipe,
    ProposalSpec,
    RcnnSpec,
    SppSpec,
    SsdSpec,
    YoloSpec,
    as_head,
)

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


_SHORT_SIDES = (480, 576, 688, 864, 1200)
RCNN_CONTEXT = 224 / (224 - 2 * 16)
"""A warped proposal has 16 pixels around its box."""


def five_scales(short_side: int) -> tuple[float, ...]:
    """SPPnet's image pyramid, as multiples of an input that has this short side."""
    return tuple(round(side / short_side, 3) for side in _SHORT_SIDES)


_FAST_HEAD = as_head(
    PaperHeadSpec, _PAPER_HEAD, proposals=ProposalSpec("selective-search"), rpn={"post_nms_top_k": 2000}
)
FAST_RCNN = variant(VGG16, head=_FAST_HEAD)
RCNN = variant(
    FAST_RCNN,
    input=InputSpec(500, size_divisor=1),  # as large as VOC's photos are
    head=as_head(
        RcnnSpec,
        _FAST_HEAD,
        pooler={"context": RCNN_CONTEXT},
        roi_sampler={"matcher": MatcherSpec(0.5, 0.5)},
    ),
)
SPPNET = variant(
    FAST_RCNN,
    input=InputSpec(1147, size_divisor=1, short_side=688),  # the middle scale, which can then be cached
    head=as_head(SppSpec, _FAST_HEAD, pooler={"image_scales": five_scales(688)}),
)
MULTIBOX = variant(
    VGG16,
    head=as_head(
        PaperHeadSpec,
        _PAPER_HEAD,
        proposals=ProposalSpec("multibox"),
        rpn={"nms_iou": 0.5},
        objectness_weight=0.5,
    ),
)
SSD300 = variant(VGG16, input=InputSpec(300, 1, square=True), backbone={"layers": (4, 5)}, head=SsdSpec())
YOLO = variant(VGG16, input=InputSpec(448, 1, square=True), head=YoloSpec())

TORCHVISION_SSD = {
    "ssd300_vgg16": variant(
        SSD300, input={"antialias": False}, head={"scales": (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)}
    )
}
"""torchvision's has the scales that SSD has for COCO, whatever it is trained on."""

_AT_ONCE = Recipe(
    optimiser="sgd",
    batch_size=2,
    learning_rate=1e-3,
    weight_decay=5e-4,
    warmup_fraction=0,
    step_decay_at=0.75,
    max_grad_norm=0,
    trained_stages=3,
    repeat_factor_threshold=0,
    augmentation=Augmentation(zoom=1, colour=0),
    fits_data=False,
)
_PAPER = PaperRecipe(**asdict(_AT_ONCE), scheme="alternating")
_PAPER_COCO = replace(_PAPER, batch_size=16, learning_rate=3e-3)
# Their authors' batches, of 32 and 64, need more memory than many machines have.
_SINGLE_SHOT = replace(
    _AT_ONCE,
    batch_size=8,
    warmup_fraction=0.03,
    max_grad_norm=10,
    augmentation=Augmentation(zoom=1.5, colour=0.4),
)

PAPER_PRESETS = {
    "vgg16": Preset(VGG16, _PAPER),
    "zf": Preset(ZF, replace(_PAPER, trained_stages=5)),
    "resnet101": Preset(RESNET101, replace(_PAPER, trained_stages=2)),
    "resnet18": Preset(RESNET18, replace(_PAPER, trained_stages=2)),
    "vgg16-coco": Preset(for_coco(VGG16), _PAPER_COCO),
    "resnet101-coco": Preset(for_coco(RESNET101), replace(_PAPER_COCO, trained_stages=2)),
    "rcnn": Preset(RCNN, _AT_ONCE),
    "sppnet": Preset(SPPNET, replace(_AT_ONCE, trained_stages=0, cache=Caching(views=2))),
    "fast-rcnn": Preset(FAST_RCNN, _AT_ONCE),
    "multibox": Preset(MULTIBOX, replace(_AT_ONCE, warmup_fraction=0.03, max_grad_norm=10)),
    "ssd300": Preset(SSD300, _SINGLE_SHOT),
    "yolo": Preset(YOLO, _SINGLE_SHOT),
}


def proposing(count: int) -> dict[str, object]:
    """The changes that make an RPN give `count` proposals, which needs far more boxes before NMS."""
    return {"head.rpn.post_nms_top_k": count, "head.rpn.pre_nms_top_k": max(3 * count, 6000)}
