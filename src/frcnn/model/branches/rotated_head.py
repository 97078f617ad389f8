"""The rotated head, which finds the rectangle that an object fills inside its upright box.

It regresses no angle, and so has no wrap-around to learn. It says which bins of a window lie in the rotated
box, and takes the rectangle with the same moments. A second look, through a window that is turned to fit
that rectangle, gives a thin object as many bins across as along.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.head_spec import RotatedHeadSpec
from frcnn.inference.backend import UNLIMITED, Selection
from frcnn.model.boxes import area, clip, iou
from frcnn.model.branches.grid_network import GridNetwork, bin_centres, drawn_rows
from frcnn.model.corners import (
    SIGNS,
    centres_and_axes,
    cross,
    envelopes,
    from_frames,
    into_frames,
    rotated_nms,
    upright_corners,
)
from frcnn.model.fixed_shapes import emptied, rows_where
from frcnn.model.head import FeatureMaps, Losses, Positives, RoiBranch
from frcnn.model.neck import Neck
from frcnn.structures.instances import Instances

_BINS = 16
_DEPTH = 3
_LOOKS = 2
_CONTEXT = 1.25
_MARGIN = 0.15  # of the long side, which a thin window needs to hold a box whose angle is a little off
_JITTER = 0.08  # the standard deviation of a training window's shift, in its own frame
_MIN_WHOLE = 0.8  # the IoU with its envelope that a box must keep in a view, for its corners to be learned
_MIN_EVIDENCE = 0.05  # for an angle; with less, its gradient is damped
_ROIS_AT_ONCE = 64


class RotatedHead(RoiBranch):
    reads_pixels = True
    suppresses = True

    def __init__(self, spec: RotatedHeadSpec, neck: Neck) -> None:
        super().__init__()
        self.spec = spec
        self.network = GridNetwork([neck.channels], neck.strides[:1], _BINS, spec.channels, _DEPTH, _LOOKS)
        # Doubt blurs the bins, which would make every rectangle too large.
        self.log_scales = nn.Parameter(torch.zeros(_LOOKS))

    def look(
        self, number: int, sources: Sequence[Tensor], limits: Tensor, boxes: Tensor, images: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Around [R, 4, 2] boxes: the windows, the [R, P] logits of their bins, and better boxes."""
        windows = _windows(boxes)
        logits = self.network(sources, limits, windows, images)[:, number]
        points = from_frames(bin_centres(_BINS, boxes.device), windows)
        return windows, logits, fitted_rectangles(points, logits.sigmoid(), self.log_scales[number].exp())

    def losses(self, maps: FeatureMaps, positives: Positives, generator: torch.Generator) -> Losses:
        objects = [target.objects for target in maps.batch.targets]
        true_boxes = torch.cat([image.boxes for image in objects])
        corners = torch.cat(
            [upright_corners(one.boxes) if one.corners is None else one.corners for one in objects]
        )
        is_whole = iou(envelopes(corners), true_boxes) > _MIN_WHOLE
        # A teacher's labels, for one, do not say how their objects are turned.
        is_known = torch.cat([torch.full_like(one.labels, one.corners is not None) for one in objects]) > 0
        rows = drawn_rows(positives, is_known, self.spec.count * len(objects), generator)
        rois = positives.regressed[rows]
        matched = positives.objects[rows]
        true = corners[matched]

        sources = self.network.sources(maps, maps.levels[:1])
        boxes = upright_corners(rois.boxes)
        loss = boxes.new_zeros(())
        for number in range(_LOOKS):
            boxes = _jittered(boxes.detach(), generator, turns=number > 0)
            windows, logits, boxes = self.look(number, sources, maps.batch.limits, boxes, rois.images)
            errors = F.binary_cross_entropy_with_logits(logits, _coverage(true, windows), reduction="none")
            loss = loss + (errors.mean(dim=1) + _corner_errors(boxes, true) * is_whole[matched]).sum()
        return {"head_rotated": loss / max(len(rows), 1)}

    def predict(
        self, maps: FeatureMaps, found: list[Instances[Tensor]], selection: Selection
    ) -> list[Instances[Tensor]]:
        sources = self.network.sources(maps, maps.levels[:1])
        results = []
        for image, one in enumerate(found):
            # A spare RoI goes first, since not every operation of ONNX Runtime takes an empty batch.
            boxes = torch.cat([maps.batch.limits.new_tensor([[0, 0, 1, 1]]), one.boxes])
            corners = self._corners(sources, maps.batch.limits, boxes, image)
            is_kept = rotated_nms(corners, F.pad(one.labels, (1, 0), value=-1), self.spec.nms_iou)[1:]
            upright = clip(envelopes(corners), maps.batch.limits[image])
            upright = emptied(upright[1:], is_kept & (area(one.boxes) > 0))
            kept = replace(one, boxes=upright, corners=corners[1:])[rows_where(is_kept)]
            results.append(
                kept if selection.max_detections == UNLIMITED else kept[: selection.max_detections]
            )
        return results

    def _corners(self, sources: Sequence[Tensor], limits: Tensor, boxes: Tensor, image: int) -> Tensor:
        def of_part(part: Tensor) -> Tensor:
            corners = upright_corners(part)
            images = torch.full_like(part[:, 0], image, dtype=torch.long)
            for number in range(_LOOKS):
                *_, corners = self.look(number, sources, limits, corners, images)
            return corners

        if torch.compiler.is_exporting():
            return of_part(boxes)
        distinct, copies = boxes.cpu().unique(
            dim=0, return_inverse=True
        )  # a box may stand for several classes
        return torch.cat(list(map(of_part, distinct.to(boxes.device).split(_ROIS_AT_ONCE))))[copies]

    def output_layers(self) -> list[nn.Module]:
        return [self.network.output]


def fitted_rectangles(points: Tensor, weights: Tensor, scale: Tensor | float = 1) -> Tensor:
    """The [R, 4, 2] corners of the rectangles that have the moments of [R, P, 2] weighted points.

    With the points as complex numbers z, both E[z^2]^2 and minus the fourth cumulant point along four times
    the angle. The first is the surer for a long box. The second still shows the angle of a square.
    """
    weights = (weights + 1e-6) / (weights + 1e-6).sum(dim=1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (weights * values).sum(dim=1, keepdim=True)

    centre_x, centre_y = map(mean, points.unbind(dim=-1))
    x = points[..., 0] - centre_x
    y = points[..., 1] - centre_y
    spread = mean(x**2 + y**2) + 1e-6
    real = (x**2 - y**2) / spread  # of z^2
    imaginary = 2 * x * y / spread
    cosine = 4 * (mean(real) ** 2 - mean(imaginary) ** 2) - mean(real**2 - imaginary**2)
    sine = 8 * mean(real) * mean(imaginary) - mean(2 * real * imaginary)
    angle = torch.atan2(sine, cosine + 1e-9) / 4
    if angle.requires_grad:
        trust = (torch.hypot(sine, cosine) / _MIN_EVIDENCE).clamp(max=1).detach()
        angle = trust * angle + (1 - trust) * angle.detach()
    cos = angle.cos()
    sin = angle.sin()
    # Points that are spread evenly from -a to a have the variance a^2 / 3.
    across = scale * (3 * mean((x * cos + y * sin) ** 2) + 1e-4).sqrt()
    down = scale * (3 * mean((y * cos - x * sin) ** 2) + 1e-4).sqrt()
    u, v = points.new_tensor(SIGNS).unbind(dim=1)
    return torch.stack(
        [centre_x + u * across * cos - v * down * sin, centre_y + u * across * sin + v * down * cos], dim=-1
    )


def _windows(boxes: Tensor) -> Tensor:
    _, across, down = centres_and_axes(boxes)
    reaches = torch.cat([across, down], dim=1).square().sum(dim=2).sqrt().clamp(min=1e-3)  # [R, 2]
    growth = _CONTEXT + _MARGIN * reaches.amax(dim=1, keepdim=True) / reaches
    return from_frames(boxes.new_tensor(SIGNS) * growth[:, None], boxes)


def _jittered(boxes: Tensor, generator: torch.Generator, *, turns: bool) -> Tensor:
    """A head soon knows its training images, but the boxes in new ones are less exact."""
    shifts, growths, (angles, _) = _JITTER * torch.randn(3, 2, len(boxes), 1, generator=generator).to(boxes)
    moved = from_frames(
        boxes.new_tensor(SIGNS) * growths.permute(1, 2, 0).exp() + shifts.permute(1, 2, 0), boxes
    )
    centres = moved.mean(dim=1, keepdim=True)
    x, y = (moved - centres).unbind(dim=-1)
    angles = angles * turns / 2
    return centres + torch.stack(
        [x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()], -1
    )


def _coverage(corners: Tensor, windows: Tensor) -> Tensor:
    """[R, P], about how much of each bin of the windows lies in the true boxes."""
    starts = into_frames(corners, windows)[:, None]  # [R, 1, 4, 2]
    sides = starts.roll(-1, dims=2) - starts
    lengths = sides.norm(dim=-1)
    depths = cross(sides, bin_centres(_BINS, corners.device)[:, :, None] - starts) / lengths.clamp(min=1e-6)
    covered = (0.5 + depths * _BINS / 2).clamp(0, 1).where(lengths > 1e-6, 1)
    return (
        (covered[..., :2] + covered[..., 2:] - 1).relu().prod(dim=-1)
    )  # between each pair of opposite sides


def _corner_errors(boxes: Tensor, true: Tensor) -> Tensor:
    """How far the corners are off in the true box's frame, as IoU feels it, whichever of them comes first."""
    found = into_frames(boxes, true)
    wanted = into_frames(true, true)
    errors = torch.stack([(found.roll(shift, dims=1) - wanted).abs().mean(dim=(1, 2)) for shift in range(4)])
    return (2 * errors.amin(dim=0)).log1p()
