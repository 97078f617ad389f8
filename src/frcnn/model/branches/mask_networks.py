"""The layers of the two mask heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.head_spec import MaskHeadSpec
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import PoolerSpec, TwoStageSpec
from frcnn.model.backbones.base import Backbone
from frcnn.model.branches.grid_network import dilated_blocks, smooth_patterns
from frcnn.model.branches.mask_head import MaskHead
from frcnn.model.head import FeatureMaps
from frcnn.model.layers import ChannelNorm, Conv3x3, init_normal
from frcnn.model.neck import Neck
from frcnn.model.pooler import Pooler, Rois, crop_pixels, standardised

_ENLARGEMENT = 8  # two stages double the grid, and the output layer doubles it again
_LOGIT_SCALE = 4  # without it, a few hundred steps are too few for the output layers to become sure
_COLOUR_SCALE = 40  # the same for the weight of the colours' evidence, which is a single number
_MIN_COLOUR_GAP = 0.1  # squared, in standardised pixels; a smaller one gives little evidence


class DeconvolutionMaskHead(MaskHead):
    """The head of Mask R-CNN (He et al., 2017)."""

    def __init__(self, spec: MaskHeadSpec, class_count: int, pooler: Pooler, neck: Neck) -> None:
        super().__init__(spec, class_count, 2 * spec.output_size)
        self._pooler = pooler
        width = spec.channels
        inputs = [neck.channels] + [width] * (spec.convolutions - 1)
        self.convolutions = nn.ModuleList(Conv3x3(channels, width) for channels in inputs)
        self.deconvolution = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.output = nn.Conv2d(width, self.mask_count, 1)
        for layer in (*self.convolutions, self.deconvolution):
            nn.init.kaiming_normal_(layer.get_parameter("weight"), mode="fan_out")
        init_normal(self.output, 0.001)

    def forward(self, maps: FeatureMaps, rois: Rois, labels: Tensor) -> Tensor:
        x = self._pooler(maps.levels, rois).permute(0, 3, 1, 2)
        for layer in (*self.convolutions, self.deconvolution):
            x = layer(x).relu()
        return self.of_labels(self.output(x), labels)[:, 0]

    def levels(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() - 0.5

    def output_layers(self) -> list[nn.Module]:
        return [self.output]


class RefiningMaskHead(MaskHead):
    """Finds the object on the pooled grid, and then moves its edge to where the pixels show one.

    As in RefineMask, each stage doubles the grid and brings in finer detail. It also halves the channels, so
    a mask of 112 by 112 takes a fraction of the time of the published one of 28 by 28.
    """

    reads_pixels = True
    learns_from_regressed = True

    def __init__(
        self, spec: MaskHeadSpec, class_count: int, pooler: Pooler, neck: Neck, backbone: Backbone
    ) -> None:
        super().__init__(spec, class_count, _ENLARGEMENT * spec.output_size)
        self._pooler = pooler
        self._backbone_pooler = Pooler(pooler.spec, backbone.strides[-1:])
        width = spec.channels
        self.from_levels = nn.Sequential(nn.Conv2d(neck.channels, width, 1), ChannelNorm(width))
        self.from_backbone = nn.Sequential(nn.Conv2d(backbone.channels[-1], width, 1), ChannelNorm(width))
        # It is flat, so that the optimiser treats it as it does a bias.
        self.position_embedding = nn.Parameter(smooth_patterns(spec.output_size, width).flatten())
        self.blocks = dilated_blocks(width, spec.convolutions)
        self.activate = nn.Sequential(ChannelNorm(width), nn.GELU())
        self.stages = nn.ModuleList([_Refinement(width, 4), _Refinement(width // 2, 2)])
        self.coarse_output = nn.Conv2d(width, self.mask_count, 1)
        self.fine_output = nn.Conv2d(width // 4, 4 * self.mask_count, 1)
        self.colour_weight = nn.Parameter(torch.zeros(1))
        init_normal(self.coarse_output, 0.01)
        init_normal(self.fine_output, 0)

    def forward(self, maps: FeatureMaps, rois: Rois, labels: Tensor) -> Tensor:
        assert maps.batch.pixels is not None
        bins = self.spec.output_size
        pooled = self._backbone_pooler([self.from_backbone(maps.backbone[-1])], rois)
        x = (pooled + self.position_embedding.view(bins, bins, -1)).permute(0, 3, 1, 2)
        x = x + self.from_levels(self._pooler(maps.levels, rois).permute(0, 3, 1, 2))
        for block in self.blocks:
            x = x + block(x)
        x = self.activate(x)
        coarse = _LOGIT_SCALE * self.of_labels(self.coarse_output(x), labels)
        crops = standardised(crop_pixels(maps.batch.pixels, maps.batch.limits, rois, self.side))
        evidence = colour_evidence(crops, coarse.detach().sigmoid())
        details = torch.cat([crops, evidence], dim=1).contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x, details)
        # PyTorch's pixel shuffle fails on an empty batch. [R, 2, 2, H, W] -> [R, 2H, 2W]
        fine = self.of_labels(self.fine_output(x), labels).unflatten(1, (2, 2)).permute(0, 3, 1, 4, 2)
        logits = (_enlarged(coarse) + _COLOUR_SCALE * self.colour_weight * evidence)[:, 0]
        return logits + _LOGIT_SCALE * fine.reshape(logits.shape)

    def errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        """With the Dice loss, which gives a thin object as much weight as one that fills its box."""
        probabilities = logits.sigmoid()
        intersection = (probabilities * targets).sum(dim=(1, 2))
        total = (probabilities + targets).sum(dim=(1, 2))
        return super().errors(logits, targets) + 1 - (2 * intersection + 1) / (total + 1)

    def output_layers(self) -> list[nn.Module]:
        return [self.coarse_output, self.fine_output]


class _Refinement(nn.Module):
    def __init__(self, channels: int, pixels_per_bin: int) -> None:
        super().__init__()
        half = channels // 2
        self.narrow = nn.Conv2d(channels, half, 1)
        self.from_pixels = nn.Conv2d(3 + 1, half, 2 * pixels_per_bin, pixels_per_bin, pixels_per_bin // 2)
        self.mix = nn.Conv2d(half, half, 3, padding=1)

    def forward(self, x: Tensor, details: Tensor) -> Tensor:
        x = F.interpolate(self.narrow(x), scale_factor=2, mode="bilinear")
        return x + self.mix((x + self.from_pixels(details)).relu())


def colour_evidence(crops: Tensor, probabilities: Tensor) -> Tensor:
    """For each pixel, from -1 to 1, whether its colour is that of the background nearby or of the object.

    The colours come from the coarse mask's [R, 1, bins, bins] probabilities. As in a guided filter, they give
    each bin a linear function of a pixel, and the functions are interpolated.
    """
    colours = F.avg_pool2d(crops, _ENLARGEMENT)
    inside, outside = (
        F.avg_pool2d(colours * weights, 3, 1, 1) / (F.avg_pool2d(weights, 3, 1, 1) + 1e-6)
        for weights in (probabilities**2, (1 - probabilities) ** 2)
    )
    gap = inside - outside
    slopes = 2 * gap / (gap.square().sum(dim=1, keepdim=True) + _MIN_COLOUR_GAP)
    offsets = -(slopes * (inside + outside) / 2).sum(dim=1, keepdim=True)
    return ((_enlarged(slopes) * crops).sum(dim=1, keepdim=True) + _enlarged(offsets)).tanh()


def _enlarged(grid: Tensor) -> Tensor:
    return F.interpolate(grid, scale_factor=_ENLARGEMENT, mode="bilinear")


def build_mask_head(model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int) -> MaskHead:
    spec = model.head.mask_head
    aligned = model.head.pooler.aligned if isinstance(model.head, TwoStageSpec) else True
    pooling = PoolerSpec(spec.output_size, spec.sampling_ratio, context=1, aligned=aligned)
    pooler = Pooler(pooling, neck.pooled_strides)
    if spec.kind == "deconvolution":
        return DeconvolutionMaskHead(spec, class_count, pooler, neck)
    return RefiningMaskHead(spec, class_count, pooler, neck, backbone)
