"""What a detector is made of. A model file stores this, so a new field's default must keep old behaviour."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from frcnn.core.boxes import Size

LEAST_TILE = 64

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Lengths = Annotated[tuple[Positive, ...], Meta(min_length=1)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """A group of fields that `--set` can reach."""


class InputSpec(Settings, frozen=True):
    long_side: Annotated[int, Meta(ge=16, le=4096)] = 512
    step: Count = 32
    """Both sides are resized to a multiple of this, so that feature cells cover the image exactly."""
    tile: Annotated[int, Meta(ge=0)] = 0
    """Larger images are cut into tiles of this many of their own pixels, each an input. 0 is none."""

    def __post_init__(self) -> None:
        if 0 < self.tile < LEAST_TILE:
            raise ValueError(
                f"a tile must measure {LEAST_TILE} pixels or more, or 0 for none, not {self.tile}"
            )

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        scale = zoom * self.long_side / max(original)
        return Size(*(max(round(side * scale / self.step), 1) * self.step for side in original))


class BackboneSpec(Settings, frozen=True):
    architecture: str
    """The timm name of a ResNet or a vision transformer."""
    weights: str
    """Where training gets its first weights: a hub repository, a safetensors file, or nothing for random."""
    layers: Annotated[tuple[Count, ...], Meta(min_length=1)]
    """The stages or blocks that are read, counted from 1. Later ones are not built."""


class NeckSpec(Settings, frozen=True):
    kind: Literal["none", "pyramid", "split"] = "pyramid"
    """`none` passes the last map on; `pyramid` is an FPN; `split` makes two levels of the last map."""
    channels: Count = 64
    inner_channels: Count = 192
    """The width at which a `split` neck works."""


class AnchorSpec(Settings, frozen=True):
    sizes: tuple[Lengths, ...]
    """For each level, finest first, the square roots of the anchors' areas in input pixels."""
    ratios: Lengths = (0.5, 1.0, 2.0)
    """Height over width."""


class Labelling(Settings, frozen=True):
    positive_iou: Share
    negative_iou: Share
    """Below this a box is background. Between the two it is left out of the loss."""
    best_per_object: Annotated[int, Meta(ge=0)] = 0
    """How many of an object's closest boxes are positive whatever their IoU, ties included."""


class Sampling(Settings, frozen=True):
    count: Count
    positive_share: Share = 0.5


class RpnSpec(Settings, frozen=True):
    labelling: Labelling = Labelling(0.6, 0.4, best_per_object=6)
    sampling: Sampling | None = None
    """With a sample, scores learn object against background. Without, all learn their box's IoU."""
    candidates: Count = 1000
    """How many boxes of each level go into NMS."""
    nms_iou: Share = 0.7
    proposals: Count = 150
    training_proposals: Count = 150


class PoolerSpec(Settings, frozen=True):
    bins: Count = 7
    samples: Count = 2
    """Per bin and axis."""
    context: Positive = 1.2
    """How much a box is enlarged before pooling, so that the head sees where the object ends."""


class HeadSpec(Settings, frozen=True):
    width: Count = 256
    reads_backbone: bool = True
    """Whether the head also gets the backbone's last map, averaged over the box."""
    labelling: Labelling = Labelling(0.5, 0.5)
    sampling: Sampling = Sampling(96)
    jittered_copies: Annotated[int, Meta(ge=0)] = 2
    """How many shaken copies of each true box join the proposals in training."""
    passes: Count = 2
    """How often detection runs the head, each time on the boxes that it last gave."""
    objectness_share: Share = 0.3
    """The weight of the proposal's score in the geometric mean that is the final score."""
    nms_iou: Share = 0.5


class ModelSpec(Settings, frozen=True):
    backbone: BackboneSpec
    anchors: AnchorSpec
    input: InputSpec = InputSpec()
    neck: NeckSpec = NeckSpec()
    rpn: RpnSpec = RpnSpec()
    pooler: PoolerSpec = PoolerSpec()
    head: HeadSpec = HeadSpec()

    def __post_init__(self) -> None:
        levels = {"none": 1, "split": 2, "pyramid": len(self.backbone.layers)}[self.neck.kind]
        if len(self.anchors.sizes) != levels or len(set(map(len, self.anchors.sizes))) != 1:
            raise ValueError(f"anchors.sizes must hold {levels} lists of equal length, one for each level")
