"""What a detector is made of. A model file stores this, so a new field's default must keep old behaviour."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from frcnn.config.head_spec import DenseSpec
from frcnn.config.settings import Channels, NonNegative, Positive, Settings
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.structures.boxes import Size
from frcnn.utils.errors import SettingError

MIN_TILE = 64
MIN_SIDE, MAX_SIDE = 16, 4096  # of the network's input

Divisor = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Length = Annotated[int, Meta(ge=0, le=10**6)]
Dilation = Annotated[int, Meta(ge=1, le=256)]
PixelRange = tuple[float, float]

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "nearest": round,
    "half_up": lambda value: math.floor(value + 0.5),
    "down": math.floor,
}


class InputSpec(Settings, frozen=True):
    """How an image is resized for the network."""

    long_side: Annotated[int, Meta(ge=MIN_SIDE, le=MAX_SIDE)] = 512
    """The image is resized so that its long side has this many pixels."""
    size_divisor: Divisor = 32
    """Both sides are resized to a multiple of this, so that the feature cells cover the image exactly."""
    tile: Length = 0
    """Larger images are cut into tiles of this many pixels, and each tile is one input. 0 turns that off."""
    short_side: Length = 0
    """If this is not 0, it is an upper limit on the short side of the resized image."""
    rounding: Literal["nearest", "half_up", "down"] = "nearest"
    """How the resized sides are rounded."""
    antialias: bool = True
    """Whether detection smooths an image as it shrinks it. Training always does."""
    pad_size_divisor: Divisor = 1
    """The normalised input is padded with zeros, on the right and below, to a multiple of this."""
    square: bool = False
    """Whether the image is stretched so that both its sides measure `long_side`."""
    pixel_range: PixelRange | None = None
    """The values that become black and white in an image of more than 8 bits. Training measures them in
    its images. Without them, each such image is scaled by itself."""

    def __post_init__(self) -> None:
        if self.pixel_range and not -math.inf < self.pixel_range[0] < self.pixel_range[1] < math.inf:
            raise ValueError("pixel_range must be two numbers, of which the first is the lower")
        if 0 < self.tile < MIN_TILE:
            raise ValueError(f"a tile must measure {MIN_TILE} pixels or more, or 0 for none, not {self.tile}")

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        original = Size(1, 1) if self.square else original
        scale = zoom * self.long_side / max(original)
        if self.short_side:
            scale = min(scale, zoom * self.short_side / min(original))
        multiples = (_ROUNDINGS[self.rounding](side * scale / self.size_divisor) for side in original)
        return Size(*(max(multiple, 1) * self.size_divisor for multiple in multiples))

    def with_side(self, side: float) -> Self:
        """The same input, scaled so that its long side is near `side`."""
        multiple = min(max(round(side / self.size_divisor), 2), MAX_SIDE // self.size_divisor)
        short_side = round(self.short_side * side / self.long_side)
        return replace(self, long_side=multiple * self.size_divisor, short_side=short_side)


class BackboneSpec(Settings, frozen=True):
    """The pretrained network that turns pixels into feature maps. `--backbone` fills all this in."""

    architecture: str
    """A timm name, the paper's `vgg16` or `zf`, or torchvision's `mobilenet_v3_large`."""
    weights: str
    """Where training gets the first weights: a hub repository, a safetensors file, or the address of a
    timm checkpoint. Empty means random, and all stages then learn unless `trained_stages` is set."""
    layers: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1)]
    """The stages, or a transformer's blocks, whose outputs are read, counted from 1. Later ones are cut."""
    width: Annotated[float, Meta(gt=0, le=4)] = 1
    """A multiplier for the channels of `vgg16` and `zf`."""
    norm_epsilon: NonNegative = 1e-5
    """The epsilon of the frozen batch norms in a ResNet or in `mobilenet_v3_large`."""
    stride_in_1x1: bool = False
    """Whether a ResNet's bottleneck strides in its first convolution, as in Caffe, or in its 3 by 3."""
    pixel_mean: tuple[NonNegative, NonNegative, NonNegative] | None = None
    """What is subtracted from red, green and blue, which go from 0 to 255. By default it suits `weights`."""
    pixel_std: tuple[Positive, Positive, Positive] | None = None
    """What the pixels are then divided by. By default it suits `weights`."""
    fixed_size: Annotated[int, Meta(ge=0, le=MAX_SIDE)] = 0
    """For a network that takes only one square input, its side. Images are padded to it. 0 is any size."""


class NeckSpec(Settings, frozen=True):
    """The layers that turn the backbone's maps into the feature levels that the head reads."""

    kind: Literal["none", "fpn", "simple_pyramid"] = "fpn"
    """`fpn` is a feature pyramid network. `simple_pyramid` makes two levels of one map, after ViTDet."""
    channels: Channels = 64
    """The channels of each level."""
    inner_channels: Channels = 192
    """The channels with which a simple pyramid works inside."""
    dilations: Annotated[tuple[Dilation, ...], Meta(max_length=16)] = ()
    """A simple pyramid gets a further residual block with each dilation, which widens its receptive field."""
    layer_norm: bool = True
    """Whether an FPN normalises its lateral connections."""
    extra_level: bool = False
    """Whether to add a coarser level by subsampling the last. It has anchors, but no RoI is pooled there."""


class ModelSpec(Settings, frozen=True):
    backbone: BackboneSpec
    head: TwoStageSpec | DenseSpec  # or one of the heads of `frcnn.paper`
    input: InputSpec = InputSpec()
    neck: NeckSpec = NeckSpec()

    def __post_init__(self) -> None:
        self.head.check_levels(self.level_count)
        if 0 < self.backbone.fixed_size < max(self.input.size_for(Size(1, 1))):
            raise ValueError(
                f"{self.backbone.architecture} takes inputs of at most {self.backbone.fixed_size} pixels, "
                f"not {self.input.long_side}"
            )

    @property
    def level_count(self) -> int:
        levels = {"none": 1, "simple_pyramid": 2, "fpn": len(self.backbone.layers)}[self.neck.kind]
        return levels + self.neck.extra_level

    @property
    def two_stage(self) -> TwoStageSpec:
        """The head, for what cannot be done without proposals."""
        if not isinstance(self.head, TwoStageSpec):
            raise SettingError("only a two-stage detector has proposals, and this one has a single stage")
        return self.head

    @property
    def has_rpn(self) -> bool:
        return self.head.learned_proposals == "rpn"
