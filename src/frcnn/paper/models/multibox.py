"""MultiBox, whose fully connected layers propose boxes for the whole image at once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.two_stage_spec import MatcherSpec, PoolerSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import from_centres
from frcnn.model.head import FeatureMaps, Losses
from frcnn.model.layers import init_normal
from frcnn.model.matcher import IGNORED, match
from frcnn.model.neck import Neck
from frcnn.model.pooler import Pooler, Rois
from frcnn.model.suppression import nms_in_each_image
from frcnn.model.two_stage.proposals import Proposals, ProposalSource, as_proposals
from frcnn.paper.specs import PaperHeadSpec

_GRID = PoolerSpec(output_size=7, sampling_ratio=4, context=1)
_ONLY_IGNORED_REGIONS = MatcherSpec(1, 1)


class MultiBox(ProposalSource):
    """Boxes are in fractions of the image's sides. Each prior has five outputs that no other shares."""

    def __init__(self, spec: PaperHeadSpec, neck: Neck) -> None:
        super().__init__()
        self.spec = spec.multibox
        self.selection = spec.rpn
        count = self.spec.priors
        channels = self.spec.channels
        width = self.spec.width
        self.reduce = nn.Conv2d(neck.channels, channels, 1)
        self.pooler = Pooler(_GRID, neck.strides[-1:])
        self.hidden = nn.Linear(channels * _GRID.output_size**2, width)
        self.output = nn.Linear(width, count * (4 + 1))
        init_normal(self.output, 0.001)
        nn.init.constant_(self.output.bias[4::5], -math.log(count))  # about one object in an image
        # Training puts these where the objects are. They are a parameter so that a checkpoint holds them.
        self.priors = nn.Parameter(from_centres(torch.rand(count, 2), torch.rand(count, 2)).clamp(0, 1))

    def forward(self, maps: FeatureMaps) -> Proposals:
        return self._select(*self.outputs(maps), _extents(maps), self.selection.post_nms_top_k)

    def proposals_and_losses(self, maps: FeatureMaps, generator: torch.Generator) -> tuple[Proposals, Losses]:
        boxes, logits = self.outputs(maps)
        extents = _extents(maps)
        by_image = zip(boxes, logits, extents, maps.batch.targets, strict=True)
        scores, errors = torch.stack([self._losses(*image) for image in by_image]).mean(dim=0)
        with torch.no_grad():
            proposals = self._select(boxes, logits, extents, self.selection.post_nms_top_k_train)
        return proposals, {"multibox_score": scores, "multibox_box": errors}

    def output_layers(self) -> list[nn.Module]:
        return [self.output]

    def outputs(self, maps: FeatureMaps) -> tuple[Tensor, Tensor]:
        """The [N, P, 4] boxes, and the [N, P] logits of their confidence."""
        whole_images = Rois.of(F.pad(_extents(maps)[:, None, :2], (2, 0)).unbind())
        grids = self.pooler([self.reduce(maps.levels[-1]).relu()], whole_images)
        outputs = self.output(self.hidden(grids.flatten(1)).relu()).float().unflatten(1, (-1, 5))
        return self.priors.detach() + outputs[..., :4], outputs[..., 4]

    def _losses(self, boxes: Tensor, logits: Tensor, extent: Tensor, target: Target[Tensor]) -> Tensor:
        priors = self.priors.detach()
        true_boxes = target.objects.boxes / extent
        objects, matched = bipartite_matching(true_boxes, priors)
        wanted = torch.zeros_like(logits).index_fill(0, matched, 1)
        counted = (match(priors * extent, target, _ONLY_IGNORED_REGIONS) != IGNORED) | wanted.bool()
        scores = F.binary_cross_entropy_with_logits(logits, wanted, counted.float(), reduction="sum")
        errors = (boxes[matched] - true_boxes[objects]).square().sum() / 2
        return torch.stack([scores, self.spec.box_weight * errors])

    def _select(self, boxes: Tensor, logits: Tensor, extents: Tensor, count: int) -> Proposals:
        boxes = boxes.clamp(0, 1) * extents[:, None]
        usable = (boxes[..., 2:] - boxes[..., :2] >= max(self.selection.min_size, 1)).all(dim=-1)
        kept = nms_in_each_image(boxes, logits, usable, None, self.selection.nms_iou, count)
        return [
            as_proposals(boxes[image][rows], logits[image][rows].sigmoid()) for image, rows in enumerate(kept)
        ]


def bipartite_matching(objects: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the pairs, one for each object, whose corners have the least squared distance in all."""
    from scipy.optimize import linear_sum_assignment  # which is slow to import

    costs = (objects[:, None] - priors).square().sum(dim=-1)
    rows, columns = linear_sum_assignment(costs.cpu().numpy())
    return torch.as_tensor(rows, device=priors.device), torch.as_tensor(columns, device=priors.device)


def _extents(maps: FeatureMaps) -> Tensor:
    """[N, 4], each image's width and height twice."""
    return maps.batch.limits
