"""The settings of R-CNN and SPPnet, which classify proposals with SVMs."""

from typing import Annotated

from msgspec import Meta

from frcnn.config.settings import Fraction, NonNegative, Positive, Settings
from frcnn.config.two_stage_spec import AnchorSpec, BoxHeadSpec, ProposalSpec, TwoStageSpec


class SvmSpec(Settings, frozen=True):
    """The linear SVMs and the box regression that are fitted once the network has been fine-tuned."""

    c: Positive = 0.001
    """The weight of the hinge loss against the regulariser, for features whose mean norm is 20."""
    positive_weight: Positive = 2
    """How much more a true box counts than a negative."""
    negative_iou: Fraction = 0.3
    """A proposal that overlaps every object of a class by less is a negative of that class."""
    regression_iou: Fraction = 0.6
    """A proposal that overlaps an object by this much is an example for box regression."""
    ridge: NonNegative = 1000
    """The weight of the regulariser in box regression."""


class SvmHeadSpec(TwoStageSpec, frozen=True):
    anchors: AnchorSpec = AnchorSpec(((128, 256, 512),))
    proposals: ProposalSpec = ProposalSpec("selective-search")
    box_head: BoxHeadSpec = BoxHeadSpec(class_specific_boxes=True)
    svm: SvmSpec = SvmSpec()

    def __post_init__(self) -> None:
        if not self.box_head.class_specific_boxes:
            raise ValueError("each class has its own box regression, so class_specific_boxes must be true")


class RcnnSpec(SvmHeadSpec, frozen=True, tag="rcnn"):
    """R-CNN, a two-stage head that warps each proposal's pixels and runs the whole network on them."""

    crop_size: Annotated[int, Meta(ge=16, le=1024)] = 224
    """The side of a warped proposal, in pixels. `head.pooler.context` says how much surrounds the box."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooler.image_scales:
            raise ValueError("R-CNN warps every proposal to one size, so it takes no image_scales")


class SppSpec(SvmHeadSpec, frozen=True, tag="sppnet"):
    """SPPnet, a two-stage head that pools a spatial pyramid of grids from each proposal."""

    coarser_grids: Annotated[tuple[Annotated[int, Meta(ge=1, le=16)], ...], Meta(min_length=1)] = (3, 2, 1)
    """The bins along a side of each grid that is pooled beside that of `head.pooler.output_size`."""
