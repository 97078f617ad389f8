"""The settings of SSD and of the first YOLO, which detect in one stage on a square input."""

from typing import Annotated

from msgspec import Meta

from frcnn.config.settings import (
    TAG,
    BoxCount,
    Channels,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Positive,
    Settings,
)
from frcnn.config.two_stage_spec import MaskHeadSpec

_SSD_MAPS = 6
_Scales = Annotated[tuple[Positive, ...], Meta(min_length=_SSD_MAPS + 1, max_length=_SSD_MAPS + 1)]
_Ratios = Annotated[tuple[tuple[Positive, ...], ...], Meta(min_length=_SSD_MAPS, max_length=_SSD_MAPS)]


class SingleShotSpec(Settings, frozen=True, tag_field=TAG):
    mask_head: MaskHeadSpec = MaskHeadSpec()

    def check_levels(self, levels: int) -> None:
        """Any number of levels will do."""


class SsdSpec(SingleShotSpec, frozen=True, tag="ssd"):
    """SSD, which scores and regresses default boxes on six maps. It needs `input.square`."""

    scales: _Scales = (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05)
    """The side of each map's smaller square, over the input's. The larger lies between this and the next."""
    ratios: _Ratios = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    """Each map's aspect ratios, each of which gives a wide default box and a tall one."""
    channels: Annotated[int, Meta(ge=8, le=4096)] = 1024
    """The channels of the convolutions that stand for fc6 and fc7. Later layers have fractions of them."""
    positive_iou: Fraction = 0.5
    """A default box that overlaps an object by this much is a positive, as is each object's best."""
    negatives_per_positive: NonNegative = 3
    """Hard negative mining keeps this many background boxes, those of the highest loss, for each positive."""
    unused_logits: Annotated[int, Meta(ge=0, le=100_000)] = 0
    """Outputs that take part in the softmax but belong to no class, like the gaps in COCO's ids."""
    pre_nms_top_k: BoxCount = 400
    """How many of each class's best boxes go into NMS."""
    nms_iou: Fraction = 0.45
    """The IoU above which a detection suppresses a worse one of its class."""


class YoloSpec(SingleShotSpec, frozen=True, tag="yolo"):
    """The first YOLO, whose fully connected layers give a grid of boxes. It needs `input.square`."""

    grid: Annotated[int, Meta(ge=1, le=14)] = 7
    """The number of cells along each side of the grid. A cell detects one object at most."""
    boxes_per_cell: Annotated[int, Meta(ge=1, le=16)] = 2
    """How many boxes a cell gives. They share its class probabilities."""
    channels: Annotated[int, Meta(ge=1, le=1024)] = 1024
    """The channels of the four convolutions before the fully connected layers."""
    hidden_width: Channels = 4096
    """The width of the hidden fully connected layer."""
    hidden_dropout: FractionBelowOne = 0.5
    """The dropout rate after that layer."""
    box_weight: NonNegative = 5
    """The weight of the boxes' squared error, which its paper calls lambda coord."""
    background_weight: NonNegative = 0.5
    """The weight of the confidence of a box that has no object, which its paper calls lambda noobj."""
    nms_iou: Fraction = 0.5
    """The IoU above which a detection suppresses a worse one of its class."""
