"""The settings of the dense head, which detects in one stage."""

from typing import Annotated

from msgspec import Meta

from frcnn.config.settings import TAG, BoxCount, Depth, Fraction, NonNegative, Positive, Settings
from frcnn.config.two_stage_spec import MaskHeadSpec


class AssignerSpec(Settings, frozen=True):
    """The assigner gives each object the cells that predict it best, as RTMDet's dynamic soft-label one."""

    top_k: Annotated[int, Meta(ge=1, le=100)] = 13
    """An object gets as many cells as the IoUs of this many of its best boxes add up to, and at least one."""
    iou_weight: NonNegative = 3
    """The weight of a box's overlap in a cell's cost, beside that of its class score."""
    centre_radius: Positive = 3
    """The distance from an object's centre, in strides, beyond which a cell's cost soon becomes too high."""


class DenseSpec(Settings, frozen=True, tag_field=TAG, tag="dense"):
    """A one-stage, anchor-free head, in which every cell gives a box and its class scores."""

    convolutions: Depth = 1
    """How many 3 by 3 convolutions the branch for classes and the one for boxes each have."""
    box_weight: NonNegative = 2
    """The weight of the boxes' generalised IoU loss, beside the scores' quality focal loss."""
    pre_nms_top_k: BoxCount = 1000
    """How many of an image's best pairs of a cell and a class go into NMS. In a crowd, more do."""
    nms_iou: Fraction = 0.6
    """The IoU above which a detection suppresses a worse one of its class."""
    voting_iou: Fraction = 0.75
    """Box voting makes a final box the weighted mean of those that overlap it this much. 1 turns it off."""
    assigner: AssignerSpec = AssignerSpec()
    mask_head: MaskHeadSpec = MaskHeadSpec()

    def check_levels(self, levels: int) -> None:
        """Any number of levels will do."""
