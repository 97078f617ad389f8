"""Each of these detectors as it was published, on VGG-16 and for PASCAL VOC."""

from msgspec.structs import asdict

from frcnn.config.published import VGG16, variant
from frcnn.config.spec import InputSpec
from frcnn.config.two_stage_spec import MatcherSpec, ProposalSpec
from frcnn.paper.specs.regions import RcnnSpec, SppSpec
from frcnn.paper.specs.single_shot import SsdSpec, YoloSpec

_SHORT_SIDES = (480, 576, 688, 864, 1200)
RCNN_CONTEXT = 224 / (224 - 2 * 16)
"""A warped proposal has 16 pixels around its box."""


def five_scales(short_side: int) -> tuple[float, ...]:
    """SPPnet's image pyramid, as multiples of an input that has this short side."""
    return tuple(round(side / short_side, 3) for side in _SHORT_SIDES)


FAST_RCNN = variant(
    VGG16, head={"proposals": ProposalSpec("selective-search"), "rpn": {"post_nms_top_k": 2000}}
)
RCNN = variant(
    FAST_RCNN,
    input=InputSpec(500, size_divisor=1),  # as large as VOC's photos are
    head=variant(
        RcnnSpec(**asdict(FAST_RCNN.head)),
        pooler={"context": RCNN_CONTEXT},
        roi_sampler={"matcher": MatcherSpec(0.5, 0.5)},
    ),
)
SPPNET = variant(
    FAST_RCNN,
    input=InputSpec(1147, size_divisor=1, short_side=688),  # the middle scale, which can then be cached
    head=variant(SppSpec(**asdict(FAST_RCNN.head)), pooler={"image_scales": five_scales(688)}),
)
MULTIBOX = variant(
    VGG16, head={"proposals": ProposalSpec("multibox"), "rpn": {"nms_iou": 0.5}, "objectness_weight": 0.5}
)
SSD300 = variant(VGG16, input=InputSpec(300, 1, square=True), backbone={"layers": (4, 5)}, head=SsdSpec())
YOLO = variant(VGG16, input=InputSpec(448, 1, square=True), head=YoloSpec())

TORCHVISION_SSD = {
    "ssd300_vgg16": variant(
        SSD300, input={"antialias": False}, head={"scales": (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)}
    )
}
"""torchvision's has the scales that SSD has for COCO, whatever it is trained on."""
