"""What a detector is made of. A model file stores this, so a new field's default must keep old behaviour."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from frcnn.core.boxes import Size

LEAST_TILE = 64
LEAST_SIDE, MOST_SIDE = 16, 4096  # of an input

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Lengths = Annotated[tuple[Positive, ...], Meta(min_length=1)]

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "half_up": lambda value: math.floor(value + 0.5),
    "down": math.floor,
}


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of fields that `--set` can reach."""


class InputSpec(Settings, frozen=True):
    long_side: Annotated[int, Meta(ge=LEAST_SIDE, le=MOST_SIDE)] = 512
    step: Count = 32
    """Both sides are resized to a multiple of this, so that feature cells cover the image exactly."""
    tile: Whole = 0
    """Larger images are cut into tiles of this many of their own pixels, each an input. 0 is none."""
    short_side: Whole = 0
    """If not 0, the image is made only as large as gives it this short side."""
    rounding: Literal["nearest", "half_up", "down"] = "nearest"
    antialias: bool = True
    """Whether an image is smoothed as it shrinks. Training always does so."""
    padding: Count = 1
    """The normalised input is padded with zeros, on the right and below, to a multiple of this."""

    def __post_init__(self) -> None:
        if 0 < self.tile < LEAST_TILE:
            raise ValueError(
                f"a tile must measure {LEAST_TILE} pixels or more, or 0 for none, not {self.tile}"
            )

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        scale = zoom * self.long_side / max(original)
        if self.short_side:
            scale = min(scale, zoom * self.short_side / min(original))
        steps = (_ROUNDINGS[self.rounding](side * scale / self.step) for side in original)
        return Size(*(max(count, 1) * self.step for count in steps))

    def with_side(self, side: float) -> Self:
        """The same input, scaled so that its long side is near `side`."""
        long_side = min(max(round(side / self.step), 2), MOST_SIDE // self.step) * self.step
        return replace(self, long_side=long_side, short_side=round(self.short_side * side / self.long_side))


class BackboneSpec(Settings, frozen=True):
    architecture: str
    """`vgg16`, `zf`, `mobilenet_v3_large`, or the timm name of a ResNet or a vision transformer."""
    weights: str
    """Where training gets its first weights: a hub repository, a safetensors file, or nothing for random."""
    layers: Annotated[tuple[Count, ...], Meta(min_length=1)]
    """The stages or blocks that are read, counted from 1. Later ones are not built."""
    width: Annotated[float, Meta(gt=0, le=4)] = 1
    """Multiplies the channels of `vgg16` and `zf`."""
    norm_epsilon: Amount = 1e-5
    strides_early: bool = False
    """Whether a bottleneck strides in its first convolution, and not in its 3 by 3."""


class NeckSpec(Settings, frozen=True):
    kind: Literal["none", "pyramid", "split"] = "pyramid"
    """`none` passes the last map on; `pyramid` is an FPN; `split` makes two levels of the last map."""
    channels: Count = 64
    inner_channels: Count = 192
    """The width at which a `split` neck works."""
    dilations: tuple[Count, ...] = ()
    """A `split` neck has a further residual block for each, which lets a cell see that much further."""
    normalises: bool = True
    """Whether a pyramid normalises what it takes from the backbone."""
    extra_level: bool = False
    """Whether the RPN also reads every second cell of the coarsest level."""


class AnchorSpec(Settings, frozen=True):
    sizes: tuple[Lengths, ...]
    """For each level, finest first, the square roots of the anchors' areas in input pixels."""
    ratios: Lengths = (0.5, 1.0, 2.0)
    """Height over width."""
    rounding: Literal["none", "corners", "window"] = "none"
    """`window` rounds the sides of a window of 16 pixels at each ratio, and then scales that."""
    centre: Share = 0.5
    """Where in its cell an anchor lies."""
    spans_input: bool = False
    """Whether a level's anchors are spaced by the input's size over the map's, and not by its stride."""


class Labelling(Settings, frozen=True):
    positive_iou: Share
    negative_iou: Share
    """Below this a box is background. Between the two it is left out of the loss."""
    best_per_object: Whole = 0
    """How many of an object's closest boxes are positive whatever their IoU, ties included."""
    least_iou: Share = 0
    """Below this a box is too easy to be background, and is left out."""


class Sampling(Settings, frozen=True):
    count: Count
    positive_share: Share = 0.5


class BoxLoss(Settings, frozen=True):
    kind: Literal["giou", "smooth_l1"] = "giou"
    weight: Amount = 1
    knee: Amount = 1
    """The error at which smooth L1 turns linear. 0 gives L1."""
    per: Literal["positive", "sample", "position"] = "positive"
    """What the sum is divided by: the positives, all that were sampled, or the cells of the RPN's maps."""


class RpnSpec(Settings, frozen=True):
    labelling: Labelling = Labelling(0.6, 0.4, best_per_object=6)
    sampling: Sampling | None = None
    """With a sample, scores learn object against background. Without, all learn their box's IoU."""
    candidates: Count = 1000
    """How many boxes of each level go into NMS."""
    nms_iou: Share = 0.7
    """1 turns NMS off."""
    proposals: Count = 150
    training_proposals: Count = 150
    training_candidates: Whole = 0
    """0 is as many as `candidates`."""
    width: Whole = 0
    """Of the sliding window's output. 0 is that of its input."""
    convolutions: Count = 1
    scores_background: bool = False
    """Whether an anchor has a second logit, for background, with a softmax over the two."""
    ignores_border_anchors: bool = False
    """Whether anchors that leave the image are left out of the loss."""
    box_loss: BoxLoss = BoxLoss()
    least_side: Amount = 1
    """Of a proposal, in input pixels."""
    least_score: Share = 0
    nms_by_level: bool = False
    uses_scores: bool = True
    """Without them, detection takes a random sample of the boxes, and does no NMS."""
    uses_offsets: bool = True
    """Without them, detection takes the anchors as they are."""
    own: Literal["nothing", "neck", "backbone"] = "nothing"
    """How much of the network under it the RPN has a copy of, and does not share with the head."""


class ProposalSpec(Settings, frozen=True):
    """Where the head's regions come from. `rpn.proposals` and `rpn.training_proposals` say how many."""

    method: Literal["rpn", "windows", "selective-search", "edge-boxes", "file"] = "rpn"
    """`windows` is every anchor, which makes a one-stage detector."""
    path: str = ""
    """The file of proposals, or the edge model of EdgeBoxes."""


class PoolerSpec(Settings, frozen=True):
    bins: Count = 7
    samples: Whole = 2
    """Per bin and axis. 0 is one for each cell that a bin spans."""
    context: Positive = 1.2
    """How much a box is enlarged before pooling, so that the head sees where the object ends."""
    kind: Literal["align", "max"] = "align"
    """RoIAlign, or the maximum of the whole cells under each bin."""
    centred: bool = True
    """Whether RoIAlign takes a cell's value to lie at its centre, and not at its corner."""


class HeadSpec(Settings, frozen=True):
    width: Count = 256
    reads_backbone: bool = True
    """Whether the head also gets the backbone's last map, averaged over the box."""
    labelling: Labelling = Labelling(0.5, 0.5)
    sampling: Sampling = Sampling(96)
    jittered_copies: Whole = 2
    """How many shaken copies of each true box join the proposals in training."""
    passes: Count = 2
    """How often detection runs the head, each time on the boxes that it last gave."""
    objectness_share: Share = 0.3
    """The weight of the proposal's score in the geometric mean that is the final score."""
    nms_iou: Share = 0.5
    kind: Literal["normed", "dense", "convolutional", "residual"] = "normed"
    """Two layers with a norm, two without, four convolutions and a layer, or the ResNet's last stage."""
    dropout: Rate = 0
    boxes_per_class: bool = False
    spare_logits: Whole = 0
    """Outputs that take part in the softmax and belong to no class, as the gaps in COCO's ids do."""
    box_loss: BoxLoss = BoxLoss(weight=2)
    voting_iou: Share = 1
    """A final box is the mean, by score, of those that overlap it by this much. 1 turns that off."""


class ModelSpec(Settings, frozen=True):
    backbone: BackboneSpec
    anchors: AnchorSpec
    input: InputSpec = InputSpec()
    neck: NeckSpec = NeckSpec()
    rpn: RpnSpec = RpnSpec()
    pooler: PoolerSpec = PoolerSpec()
    head: HeadSpec = HeadSpec()
    proposals: ProposalSpec = ProposalSpec()

    def __post_init__(self) -> None:
        levels = {"none": 1, "split": 2, "pyramid": len(self.backbone.layers)}[self.neck.kind]
        levels += self.neck.extra_level
        if len(self.anchors.sizes) != levels or len(set(map(len, self.anchors.sizes))) != 1:
            raise ValueError(f"anchors.sizes must hold {levels} lists of equal length, one for each level")
        if self.head.box_loss.per == "position":
            raise ValueError("head.box_loss.per must be positive or sample")
