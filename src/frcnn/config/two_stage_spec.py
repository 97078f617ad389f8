"""The settings of the two-stage head: an RPN proposes boxes, and a box head classifies and refines them."""

from typing import Annotated, Literal

from msgspec import Meta

from frcnn.config.head_spec import HeadSpec
from frcnn.config.settings import (
    TAG,
    BoxCount,
    Depth,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Positive,
    Settings,
)

PROPOSALS_PER_OBJECT = 3

Lengths = Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=32)]


class AnchorSpec(Settings, frozen=True):
    """The reference boxes at every feature cell."""

    sizes: tuple[Lengths, ...]
    """For each level, finest first, the square roots of the anchors' areas in input pixels."""
    ratios: Lengths = (0.5, 1.0, 2.0)
    """The aspect ratios, as height over width."""
    rounding: Literal["none", "corners", "window"] = "none"
    """`window` rounds the sides of a 16-pixel window at each ratio and then scales it, as the paper does."""
    offset: Fraction = 0.5
    """Where in its cell an anchor's centre lies."""
    spans_input: bool = False
    """Whether anchors are spaced by the input's size over the map's, as in torchvision, or by the stride."""


class MatcherSpec(Settings, frozen=True):
    """The matcher assigns each box to the object that it overlaps most, or to the background."""

    positive_iou: Fraction
    """A box that overlaps an object by this much is a positive."""
    negative_iou: Fraction
    """A box that overlaps every object by less is background. Boxes between the two are ignored."""
    best_per_object: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """How many of each object's closest boxes are positives whatever their IoU, ties included."""
    min_negative_iou: Fraction = 0
    """A box that overlaps every object by less is too easy to be background, and is ignored."""


class SamplerSpec(Settings, frozen=True):
    """The sampler draws a balanced set of the matched boxes."""

    count: BoxCount
    """How many boxes of each image are drawn for the loss."""
    positive_fraction: Fraction = 0.5
    """The largest fraction of them that may be positives."""


class QualityFocalLoss(Settings, frozen=True, tag_field=TAG, tag="quality_focal"):
    """Every anchor learns the IoU of its regressed box, by the quality focal loss."""


class SampledCrossEntropy(SamplerSpec, frozen=True, tag_field=TAG, tag="sampled_cross_entropy"):
    """A sample of the anchors learns object against background, as in the paper."""

    count: BoxCount = 256


class BoxLossSpec(Settings, frozen=True):
    """The loss of box regression."""

    kind: Literal["giou", "smooth_l1"] = "giou"
    """The box regression loss: the generalised IoU of the boxes, or smooth L1 on their deltas."""
    weight: NonNegative = 1
    """The weight of the loss, which the paper calls lambda."""
    beta: NonNegative = 1
    """The error at which smooth L1 turns linear. 0 gives plain L1."""
    per: Literal["positive", "sample", "position"] = "positive"
    """The sum is averaged over each `positive` box, each box in the `sample`, or each map `position`."""


class RpnSpec(Settings, frozen=True):
    """The region proposal network."""

    matcher: MatcherSpec = MatcherSpec(0.6, 0.4, best_per_object=6)
    objectness_loss: QualityFocalLoss | SampledCrossEntropy = QualityFocalLoss()
    box_loss: BoxLossSpec = BoxLossSpec()
    pre_nms_top_k: BoxCount = 1000
    """How many of the best boxes of each level go into NMS."""
    post_nms_top_k: BoxCount = 150
    """How many proposals the box head gets. This also caps proposals that come from another source."""
    crowd_score: Fraction = 0.15
    """Under the quality focal loss, proposals with this objectness pass both caps in detection, so that a
    crowd is counted whole. 1 turns that off, as does giving `post_nms_top_k` when a model is loaded."""
    pre_nms_top_k_train: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """The pre-NMS count in training. 0 makes it the same as in detection."""
    post_nms_top_k_train: BoxCount = 150
    """The post-NMS count in training."""
    nms_iou: Fraction = 0.7
    """The IoU above which a proposal suppresses a worse one. 1 turns NMS off."""
    nms_by_level: bool = False
    """Whether proposals suppress each other only within a level."""
    min_size: NonNegative = 1
    """Proposals with a shorter side than this, in input pixels, are dropped."""
    min_score: Fraction = 0
    """Proposals with a lower objectness than this are dropped."""
    width: Annotated[int, Meta(ge=0, le=4096)] = 0
    """The channels of the sliding window's output. 0 makes them the same as those of its input."""
    convolutions: Depth = 1
    """How many 3 by 3 convolutions the sliding window has."""
    softmax_objectness: bool = False
    """Whether objectness is a softmax over two logits, as in the paper, or a sigmoid of one."""
    ignore_border_anchors: bool = False
    """Whether anchors that cross the image's border are left out of the loss."""

    @property
    def grows_in_crowds(self) -> bool:
        """An objectness that was learned from a balanced sample is high nearly everywhere."""
        return self.crowd_score < 1 and isinstance(self.objectness_loss, QualityFocalLoss)


class RoiSamplerSpec(Settings, frozen=True):
    """Which proposals the box head learns from."""

    matcher: MatcherSpec = MatcherSpec(0.5, 0.5)
    sampler: SamplerSpec = SamplerSpec(96)
    jittered_copies: Annotated[int, Meta(ge=0, le=100)] = 2
    """How many randomly shifted copies of each ground-truth box are added to the proposals."""


class PoolerSpec(Settings, frozen=True):
    """How a grid of features is pooled from each RoI."""

    output_size: Annotated[int, Meta(ge=1, le=64)] = 7
    """The number of bins along each side of the grid."""
    sampling_ratio: Annotated[int, Meta(ge=0, le=16)] = 2
    """RoIAlign's samples in a bin, along each axis. 0 takes one for each cell that the bin spans."""
    context: Annotated[float, Meta(gt=0, le=100)] = 1.2
    """A box is enlarged by this factor before pooling, so that the head sees where the object ends."""
    kind: Literal["align", "max"] = "align"
    """`align` is RoIAlign, and `max` is the paper's RoI max pooling."""
    aligned: bool = True
    """Whether RoIAlign takes a cell's value to lie at its centre, or at its corner."""


class BoxHeadSpec(Settings, frozen=True):
    """The layers that classify each RoI and regress its box."""

    kind: Literal["mlp_norm", "mlp", "convolutional", "residual"] = "mlp_norm"
    """`mlp` is two linear layers, to which `mlp_norm` adds a layer norm. `convolutional` is four
    convolutions and a linear layer, and `residual` is a ResNet's last stage."""
    width: Annotated[int, Meta(ge=1, le=16384)] = 256
    """The width of the linear layers."""
    reads_backbone: bool = True
    """Whether the head also gets the backbone's last map, averaged over the box."""
    dropout: FractionBelowOne = 0
    """The dropout rate after each hidden layer."""
    class_specific_boxes: bool = False
    """Whether box regression gives a box for each class, or one class-agnostic box."""
    spare_logits: Annotated[int, Meta(ge=0, le=100_000)] = 0
    """Outputs that take part in the softmax but belong to no class, like the gaps in COCO's ids."""
    box_loss: BoxLossSpec = BoxLossSpec(weight=2)

    def __post_init__(self) -> None:
        if self.box_loss.per == "position":
            raise ValueError("the box head's box_loss.per must be positive or sample")


class EdgeHeadSpec(Settings, frozen=True):
    """The layers that look at the pixels around each of the box head's boxes, and tighten its edges."""

    enabled: bool = False
    """Whether there is an edge head. It gives one class-agnostic box for each RoI."""
    bins: Annotated[int, Meta(ge=4, le=64)] = 16
    """The number of positions across an RoI over which an edge's distribution lies."""
    context: Annotated[float, Meta(gt=1, le=4)] = 1.5
    """A box is enlarged by this factor, which is as far as its edges can move."""
    channels: Annotated[int, Meta(ge=1, le=256)] = 32
    """The channels of the hidden layers."""
    count: BoxCount = 24
    """How many positives of each image are drawn for the loss, on average."""
    quality_weight: Fraction = 0.4
    """A score becomes its geometric mean with the box's quality, which has this weight. 0 is off."""


class TwoStageSpec(HeadSpec, frozen=True, tag="two_stage"):
    """Faster R-CNN's head, in which a box head classifies and refines proposals."""

    anchors: AnchorSpec
    rpn: RpnSpec = RpnSpec()
    roi_sampler: RoiSamplerSpec = RoiSamplerSpec()
    pooler: PoolerSpec = PoolerSpec()
    box_head: BoxHeadSpec = BoxHeadSpec()
    edge_head: EdgeHeadSpec = EdgeHeadSpec()
    passes: Depth = 2
    """How often detection runs the box head, each time on the boxes that it last gave."""
    objectness_weight: Fraction = 0.3
    """The final score is a geometric mean of the class score and the objectness, which has this weight."""
    nms_iou: Fraction = 0.5
    """The IoU above which a detection suppresses a worse one of its class."""
    voting_iou: Fraction = 1
    """Box voting makes a final box the weighted mean of those that overlap it this much. 1 turns it off."""

    @property
    def learned_proposals(self) -> str | None:
        return "rpn"

    @property
    def not_inherited(self) -> dict[str, object]:
        return {"head.box_head.spare_logits": 0}

    def check_levels(self, levels: int) -> None:
        sizes = self.anchors.sizes
        if len(sizes) != levels or len(set(map(len, sizes))) != 1:
            raise ValueError(
                f"head.anchors.sizes must hold {levels} lists of equal length, one for each level"
            )
