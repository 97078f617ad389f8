"""The two keypoint heads. Each gives every point a distribution over a grid on the detection's box."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.head_spec import KeypointHeadSpec
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import PoolerSpec, TwoStageSpec
from frcnn.inference.backend import UNLIMITED, Selection
from frcnn.model.backbones.base import Backbone
from frcnn.model.boxes import centres_and_sides, decode, enlarge
from frcnn.model.branches.grid_network import GridNetwork, bin_centres, drawn_rows
from frcnn.model.corners import upright_corners
from frcnn.model.head import FeatureMaps, Losses, Positives, RoiBranch
from frcnn.model.layers import Conv3x3
from frcnn.model.neck import Neck
from frcnn.model.pooler import Pooler, Rois
from frcnn.structures.instances import Instances
from frcnn.utils.errors import SettingError

_CONTEXT = 1.25  # a point on an object's edge may lie outside the box that was found
_JITTER = 0.05  # the standard deviation of the deltas by which a training box is moved
_SPREAD = 0.7  # in bins, of the distribution that is learned around a true point
_PEAK = 1.6  # the bins within so many of the likeliest vote on a point
_EXPORTED_SIDE = 224
_ROIS_AT_ONCE = 32


class KeypointHead(RoiBranch):
    def __init__(self, spec: KeypointHeadSpec) -> None:
        super().__init__()
        self.spec = spec
        self._skeleton = spec.skeleton

    def on_maps(self, maps: FeatureMaps) -> Callable[[Rois], Tensor]:
        """The function that gives the raw outputs for RoIs of this batch."""
        raise NotImplementedError

    def points(self, outputs: Tensor, boxes: Tensor) -> Tensor:
        """The [R, K, 3] keypoints."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, boxes: Tensor, true: Tensor, is_labelled: Tensor) -> Tensor:
        """Against [R, K, 2] true points."""
        raise NotImplementedError

    def losses(self, maps: FeatureMaps, positives: Positives, generator: torch.Generator) -> Losses:
        """Learn from a sample of the positives whose objects have keypoints."""
        objects = [target.objects for target in maps.batch.targets]
        shape = len(self.spec.names), 3
        keypoints = torch.cat(
            [
                one.boxes.new_zeros(len(one), *shape) if one.keypoints is None else one.keypoints
                for one in objects
            ]
        )
        rows = drawn_rows(positives, keypoints[..., 2].any(dim=1), self.spec.count * len(objects), generator)
        rois = positives.regressed[rows]
        jitter = _JITTER * torch.randn(len(rows), 4, generator=generator).to(rois.boxes)
        rois = Rois(decode(jitter, rois.boxes.detach()), rois.images)
        true, visibility = keypoints[positives.objects[rows]].split([2, 1], dim=2)
        is_labelled = (
            (visibility > 0) & (true >= 0) & (true <= maps.batch.limits[rois.images, None, :2])
        ).all(dim=2)
        return {"head_keypoints": self.loss(self.on_maps(maps)(rois), rois.boxes, true, is_labelled)}

    def predict(
        self, maps: FeatureMaps, found: list[Instances[Tensor]], selection: Selection
    ) -> list[Instances[Tensor]]:
        outputs_of = self.on_maps(maps)
        results = []
        for image, one in enumerate(found):
            wanted = one.boxes
            if selection.max_keypoints != UNLIMITED or selection.detail_threshold:
                wanted = wanted[one.scores >= selection.detail_threshold][: selection.max_keypoints]
            # A spare RoI goes first, since not every operation of ONNX Runtime takes an empty batch.
            boxes = torch.cat([wanted.new_tensor([[0, 0, 1, 1]]), wanted])
            parts = []
            for part in [boxes] if torch.compiler.is_exporting() else boxes.split(_ROIS_AT_ONCE):
                rois = Rois(part, torch.full_like(part[:, 0], image, dtype=torch.long))
                parts.append(self.points(outputs_of(rois), part))
            limits = F.pad(maps.batch.limits[image, :2], (0, 1), value=1)
            keypoints = torch.minimum(torch.cat(parts)[1:].clamp(min=0), limits)
            if wanted is not one.boxes:
                keypoints = F.pad(keypoints, (0, 0, 0, 0, 0, len(one) - len(keypoints)))
            results.append(replace(one, keypoints=keypoints, skeleton=self._skeleton))
        return results


class OffsetKeypointHead(KeypointHead):
    """Each bin says how likely it is to hold a point, where it sees that point, and whether it is there.

    With the offsets, a coarse grid is enough. The backbone's own features tell it which part a bin shows.
    """

    reads_pixels = True

    def __init__(self, spec: KeypointHeadSpec, backbone: Backbone, neck: Neck) -> None:
        super().__init__(spec)
        channels = [neck.channels, backbone.channels[-1]]
        strides = [neck.strides[0], backbone.strides[-1]]
        self.network = GridNetwork(
            channels, strides, spec.output_size, spec.channels, spec.convolutions, 4 * len(spec.names)
        )

    def on_maps(self, maps: FeatureMaps) -> Callable[[Rois], Tensor]:
        sources = self.network.sources(maps, [maps.levels[0], maps.backbone[-1]])

        def outputs_of(rois: Rois) -> Tensor:
            windows = upright_corners(enlarge(rois.boxes, _CONTEXT))
            outputs = self.network(sources, maps.batch.limits, windows, rois.images)
            return outputs.unflatten(1, (len(self.spec.names), 4)).transpose(2, 3)  # [R, K, bins * bins, 4]

        return outputs_of

    def points(self, outputs: Tensor, boxes: Tensor) -> Tensor:
        origins, units, bins = self._grids(boxes)
        probabilities = outputs[..., 0].softmax(dim=2)
        peaks = bins[probabilities.argmax(dim=2)]
        votes = probabilities * ((bins - peaks[:, :, None]).square().sum(dim=3) < _PEAK**2)
        mass = votes.sum(dim=2, keepdim=True)
        places = (votes[..., None] * (bins + outputs[..., 1:3])).sum(dim=2) / mass
        scores = _presence(outputs).sigmoid()[..., None] * mass.sqrt()
        return torch.cat([origins + places * units, scores], dim=2)

    def loss(self, outputs: Tensor, boxes: Tensor, true: Tensor, is_labelled: Tensor) -> Tensor:
        origins, units, bins = self._grids(boxes)
        places = (true - origins) / units
        is_learned = is_labelled & (places.abs() < self.spec.output_size / 2).all(dim=2)
        offsets = places[:, :, None] - bins
        wanted = (-offsets.square().sum(dim=3) / (2 * _SPREAD**2)).softmax(dim=2)
        of_bins = F.kl_div(outputs[..., 0].log_softmax(dim=2), wanted, reduction="none")
        of_offsets = wanted * (outputs[..., 1:3] - offsets).abs().sum(dim=3)
        of_presence = F.binary_cross_entropy_with_logits(
            _presence(outputs), is_labelled.float(), reduction="sum"
        )
        of_places = (of_bins + of_offsets).sum(dim=2)[is_learned].sum()
        return of_places / is_learned.sum().clamp(min=1) + of_presence / max(is_labelled.numel(), 1)

    def _grids(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The [R, 1, 2] centres of the grids and sides of their bins, and the bins' own centres, in bins."""
        centres, sides = centres_and_sides(boxes[:, None])
        count = self.spec.output_size
        return (
            centres,
            (_CONTEXT * sides / count).clamp(min=1e-3),
            bin_centres(count, boxes.device)[0] * count / 2,
        )

    def output_layers(self) -> list[nn.Module]:
        return [self.network.output]


def _presence(outputs: Tensor) -> Tensor:
    """The [R, K] logits that someone would label each point, by the bins where it is likeliest."""
    return (outputs[..., 0].detach().softmax(dim=2) * outputs[..., 3]).sum(dim=2)


class DeconvolutionKeypointHead(KeypointHead):
    """The keypoint head of Mask R-CNN (He et al., 2017)."""

    def __init__(self, spec: KeypointHeadSpec, pooler: Pooler, neck: Neck) -> None:
        super().__init__(spec)
        self._pooler = pooler
        inputs = [neck.channels] + [spec.channels] * (spec.convolutions - 1)
        self.convolutions = nn.ModuleList(Conv3x3(channels, spec.channels) for channels in inputs)
        self.output = nn.ConvTranspose2d(spec.channels, len(spec.names), 4, stride=2, padding=1)
        for layer in (*self.convolutions, self.output):
            nn.init.kaiming_normal_(layer.get_parameter("weight"), mode="fan_out")

    def on_maps(self, maps: FeatureMaps) -> Callable[[Rois], Tensor]:
        return partial(self, maps)

    def forward(self, maps: FeatureMaps, rois: Rois) -> Tensor:
        """[R, K, side, side] logits."""
        x = self._pooler(maps.levels, rois).permute(0, 3, 1, 2)
        for layer in self.convolutions:
            x = layer(x).relu()
        return F.interpolate(self.output(x).float(), scale_factor=2, mode="bilinear")

    def points(self, outputs: Tensor, boxes: Tensor) -> Tensor:
        """The best pixel of each map, once that is resized to its box. A graph has one size for all boxes."""
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
        if torch.compiler.is_exporting():
            peaks = _peaks(outputs, _EXPORTED_SIDE, _EXPORTED_SIDE)
        else:
            sizes = sides.ceil().long().tolist()
            peaks = torch.cat(
                [_peaks(logits[None], *size) for logits, size in zip(outputs, sizes, strict=True)]
            )
        return torch.cat(
            [boxes[:, None, :2] + peaks[..., :2] * sides[:, None], peaks[..., 2:].sigmoid()], dim=2
        )

    def loss(self, outputs: Tensor, boxes: Tensor, true: Tensor, is_labelled: Tensor) -> Tensor:
        side = outputs.shape[3]
        cells = (
            ((true - boxes[:, None, :2]) / (boxes[:, None, 2:] - boxes[:, None, :2]) * side).floor().long()
        )
        is_learned = is_labelled & ((cells >= 0) & (cells < side)).all(dim=2)
        columns, rows = cells[is_learned].unbind(dim=1)
        total = F.cross_entropy(outputs.flatten(2)[is_learned], rows * side + columns, reduction="sum")
        return total / max(len(rows), 1)

    def output_layers(self) -> list[nn.Module]:
        return [self.output]


def _peaks(logits: Tensor, width: int, height: int) -> Tensor:
    """[R, K, 3] places, as fractions of the box, with their logits."""
    best, places = F.interpolate(logits, (height, width), mode="bicubic").flatten(2).max(dim=2)
    return torch.stack([(places % width + 0.5) / width, (places // width + 0.5) / height, best], dim=2)


def build_keypoint_head(model: ModelSpec, backbone: Backbone, neck: Neck) -> KeypointHead:
    spec = model.head.keypoint_head
    if not spec.names:
        raise SettingError("the model has no keypoint head; train one on labels that have keypoints")
    if spec.kind == "offsets":
        return OffsetKeypointHead(spec, backbone, neck)
    # Each library pools for its keypoints as it does for its boxes.
    pooling = model.head.pooler if isinstance(model.head, TwoStageSpec) else PoolerSpec()
    pooler = Pooler(
        PoolerSpec(spec.output_size, pooling.sampling_ratio, context=1, aligned=pooling.aligned),
        neck.pooled_strides,
    )
    return DeconvolutionKeypointHead(spec, pooler, neck)
