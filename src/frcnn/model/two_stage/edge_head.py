"""The edge head, which looks at an object's pixels and says where each of its four edges lies.

As in LocNet and side-aware boundary localisation (SABL), an edge is a distribution over positions across
the RoI. The head is convolutional, so what it learns of an edge in one place holds in every other, and a few
hundred steps teach it more than they teach the box head's linear layers.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.two_stage_spec import EdgeHeadSpec, PoolerSpec
from frcnn.model.boxes import centres_and_sides, decode, enlarge
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.layers import init_normal
from frcnn.model.losses import giou_loss
from frcnn.model.pooler import Pooler, Rois, cell_centres, crop_pixels, standardised

_PIXELS_PER_BIN = 2
_PRIOR_SCALE = 0.12  # of a side; at first an edge is expected about this near to where it is
_JITTER = 0.05  # the standard deviation of the deltas by which a training box is moved
_QUALITY_POWER = 3  # gives a fair box, with an IoU of 0.8, a quality near the default threshold of 0.5
_DISTRIBUTION_WEIGHT = 0.5
_GIOU_WEIGHT = 2


class Edges(NamedTuple):
    boxes: Tensor
    """[R, 4] boxes, with each edge at the mean of its distribution."""
    quality: Tensor
    """[R], from 0 to 1. It falls as the distributions widen."""


class EdgeHead(nn.Module):
    positions: Tensor
    """[bins] centres of the bins, from the box's centre and in units of its side."""

    def __init__(self, spec: EdgeHeadSpec, channels: int, stride: int) -> None:
        super().__init__()
        self.spec = spec
        width = spec.channels
        bins = spec.bins
        self.values_per_roi = bins * bins * width
        self._pooler = Pooler(PoolerSpec(bins, sampling_ratio=1, context=1), [stride])
        self.from_features = nn.Conv2d(channels, width, 1)
        self.from_pixels = nn.Conv2d(3, width, 2 * _PIXELS_PER_BIN, _PIXELS_PER_BIN, _PIXELS_PER_BIN // 2)
        # It is flat, so that the optimiser treats it as it does a bias.
        self.position_embedding = nn.Parameter(torch.zeros(self.values_per_roi))
        self.hidden = nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True))
        self.output = nn.Conv2d(width, 2 * 4, 3, padding=1)
        init_normal(self.output, 0.01)
        self.register_buffer("positions", (cell_centres(bins) - 0.5) * spec.context, persistent=False)
        distances = (self.positions - torch.tensor([[-0.5], [-0.5], [0.5], [0.5]])).abs()
        self.prior = nn.Parameter(-distances.flatten() / _PRIOR_SCALE)

    def forward(self, maps: FeatureMaps, rois: Rois) -> Tensor:
        """The [R, 4, bins] logits of where the left, top, right and bottom edges lie."""
        assert maps.batch.pixels is not None
        bins = self.spec.bins
        surroundings = Rois(enlarge(rois.boxes, self.spec.context), rois.images)
        crops = crop_pixels(maps.batch.pixels, maps.batch.limits, surroundings, _PIXELS_PER_BIN * bins)
        pooled = self._pooler([self.from_features(maps.levels[0])], surroundings)
        pooled = (pooled + self.position_embedding.view(bins, bins, -1)).permute(0, 3, 1, 2)
        x = self.hidden(pooled + self.from_pixels(standardised(crops)))
        evidence, attention = self.output(x).float().chunk(2, dim=1)  # each [R, 4, bins, bins]
        # An object touches a side of its box in few places, so attention picks those along the side.
        left, right = (evidence[:, 0::2] * attention[:, 0::2].softmax(dim=2)).sum(dim=2).unbind(dim=1)
        top, bottom = (evidence[:, 1::2] * attention[:, 1::2].softmax(dim=3)).sum(dim=3).unbind(dim=1)
        return torch.stack([left, top, right, bottom], dim=1) + self.prior.view(4, bins)

    def edges(self, logits: Tensor, references: Tensor) -> Edges:
        """What the logits say of the [R, 4] boxes that they were computed for."""
        probabilities = logits.softmax(dim=2)
        means = (probabilities * self.positions).sum(dim=2)
        deviations = (probabilities * (self.positions - means[..., None]).abs()).sum(dim=2)
        centres, sides = centres_and_sides(references)
        # To first order, a box loses as much IoU as its four edges are off, in units of its sides.
        expected_iou = (-deviations.sum(dim=1)).exp()
        return Edges(centres.repeat(1, 2) + means * sides.repeat(1, 2), expected_iou**_QUALITY_POWER)

    def losses(
        self, maps: FeatureMaps, rois: Rois, true_boxes: Tensor, is_real: Tensor, generator: torch.Generator
    ) -> Losses:
        """Learn from some of the boxes that the box head gave for these true ones, but not from padding."""
        device = rois.boxes.device
        count = min(len(rois.boxes), self.spec.count * len(maps.batch))
        order = torch.randperm(len(rois.boxes), generator=generator, device=generator.device).to(device)
        jitter = _JITTER * torch.randn(count, 4, generator=generator, device=generator.device).to(device)
        rows = order[(~is_real[order]).byte().argsort(stable=True)[:count]]  # padding goes last
        is_real = is_real[rows]
        rois = Rois(decode(jitter, rois.boxes[rows]), rois.images[rows])
        true_boxes = true_boxes[rows]

        logits = self(maps, rois)
        distribution = -(self.target_distributions(true_boxes, rois.boxes) * logits.log_softmax(dim=2))
        overlap = giou_loss(self.edges(logits, rois.boxes).boxes, true_boxes)
        errors = _DISTRIBUTION_WEIGHT * distribution.sum(dim=2).mean(dim=1) + _GIOU_WEIGHT * overlap
        return {"head_edges": (errors * is_real).sum() / is_real.sum().clamp(min=1)}

    def target_distributions(self, true_boxes: Tensor, references: Tensor) -> Tensor:
        """[R, 4, bins], in which the two bins beside a true edge share it, as in distribution focal loss."""
        centres, sides = centres_and_sides(references)
        true = (true_boxes - centres.repeat(1, 2)) / sides.repeat(1, 2).clamp(min=1e-6)
        true = true.clamp(self.positions[0], self.positions[-1])
        bin_width = self.spec.context / self.spec.bins
        return (1 - (true[..., None] - self.positions).abs() / bin_width).relu()
