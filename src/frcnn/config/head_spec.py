"""The settings that every kind of head has, and those of the dense head."""

from typing import Annotated, Literal

from msgspec import Meta

from frcnn.config.settings import TAG, BoxCount, Depth, Fraction, NonNegative, Settings
from frcnn.structures.corners import ROTATED_NMS_IOU
from frcnn.structures.keypoints import Skeleton


class MaskHeadSpec(Settings, frozen=True):
    """The branch that gives each detection a mask, as in Mask R-CNN."""

    enabled: bool = False
    """Whether there is a mask head. Unless it is set, training turns it on if most objects have outlines."""
    kind: Literal["refining", "deconvolution"] = "refining"
    """`refining` enlarges the pooled grid eight times with the help of the pixels. `deconvolution` is the
    published head, which doubles it."""
    output_size: Annotated[int, Meta(ge=2, le=32)] = 14
    """The number of bins along each side of the grid that is pooled."""
    sampling_ratio: Annotated[int, Meta(ge=0, le=16)] = 2
    """RoIAlign's samples in a bin, along each axis. 0 takes one for each cell that the bin spans."""
    channels: Annotated[int, Meta(ge=4, le=1024)] = 64
    """The channels of the convolutions on that grid."""
    convolutions: Depth = 3
    """How many of them there are."""
    class_specific: bool = False
    """Whether there is a mask for each class, or one class-agnostic mask."""
    count: BoxCount = 6
    """How many positives of each image are drawn for the loss, on average."""
    snaps_to_pixels: bool = False
    """Whether a box is rounded to whole pixels before its mask is pasted, as in torchvision."""


class RotatedHeadSpec(Settings, frozen=True):
    """The branch that gives each detection a rotated box."""

    enabled: bool = False
    """Whether there is a rotated head. Unless it is set, training turns it on if the boxes are turned."""
    channels: Annotated[int, Meta(ge=4, le=1024)] = 32
    """The channels of its convolutions."""
    count: BoxCount = 8
    """How many positives of each image are drawn for the loss, on average."""
    nms_iou: Fraction = ROTATED_NMS_IOU
    """The IoU of the rotated boxes above which a detection suppresses a worse one of its class."""
    upright_nms_iou: Fraction = 0.85
    """Takes the place of the head's `nms_iou`, which would merge thin objects that lie side by side."""


class KeypointHeadSpec(Settings, frozen=True):
    """The branch that gives each detection its keypoints."""

    enabled: bool = False
    """Whether there is a keypoint head. Unless it is set, training turns it on if the labels have any."""
    kind: Literal["offsets", "deconvolution"] = "offsets"
    """`offsets` picks a bin for each point, and then its place in that bin. `deconvolution` is the head of
    Mask R-CNN, which enlarges the grid four times."""
    output_size: Annotated[int, Meta(ge=2, le=64)] = 16
    """The number of bins along each side of the grid."""
    channels: Annotated[int, Meta(ge=4, le=1024)] = 64
    """The channels of the convolutions on that grid."""
    convolutions: Depth = 4
    """How many of them there are."""
    count: BoxCount = 4
    """How many positives of each image are drawn for the loss, on average."""
    names: tuple[str, ...] = ()
    """The keypoints' names. Training takes them from the labels."""
    links: tuple[tuple[Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=0)]], ...] = ()
    """The pairs of keypoints, counted from 0, that a drawing joins. Training takes them from the labels."""

    @property
    def skeleton(self) -> Skeleton | None:
        return Skeleton.of(self.names, self.links) if self.enabled else None


class HeadSpec(Settings, frozen=True, kw_only=True, tag_field=TAG):
    mask_head: MaskHeadSpec = MaskHeadSpec()
    rotated_head: RotatedHeadSpec = RotatedHeadSpec()
    keypoint_head: KeypointHeadSpec = KeypointHeadSpec()

    @property
    def branch_names(self) -> set[str]:
        return {
            name for name in ("mask_head", "rotated_head", "keypoint_head") if getattr(self, name).enabled
        }

    def nms_and_voting(self, nms_iou: float, voting_iou: float) -> tuple[float, float]:
        """The IoUs for the head's upright boxes, given its own. Rotated boxes have their NMS later."""
        return (self.rotated_head.upright_nms_iou, 1) if self.rotated_head.enabled else (nms_iou, voting_iou)

    @property
    def type_name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def learned_proposals(self) -> str | None:
        """The method of proposals that has weights in this head, if there is one."""
        return None

    @property
    def needs_proposals(self) -> bool:
        """Whether each image must bring its own proposals."""
        return False

    @property
    def not_inherited(self) -> dict[str, object]:
        """The changes that take out of a trained head's design what belongs to its own data or run."""
        return {}

    def check_levels(self, levels: int) -> None:
        """Raise a `ValueError` if the head cannot read so many feature levels."""

    def check_exportable(self) -> None:
        """Raise a `SettingError` if the head cannot become an ONNX graph."""


class DenseSpec(HeadSpec, frozen=True, tag="dense"):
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
