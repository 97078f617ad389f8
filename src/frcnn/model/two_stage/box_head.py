"""The box head, which classifies each RoI and refines it by box regression."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import decode
from frcnn.model.head import Losses
from frcnn.model.layers import conv_relu_stack, copy_outputs, dropout, init_normal
from frcnn.model.losses import box_regression_losses
from frcnn.model.matcher import IGNORED
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.roi_sampler import SampledRois
from frcnn.utils.errors import SettingError

DELTA_WEIGHTS = (10, 5)  # of the shifts, and of the log growths
_CONVOLUTIONS = 4
_MAX_WEIGHTS = 10**9  # of one layer


class BoxOutputs(NamedTuple):
    logits: Tensor
    """[R, 1 + K + spares], with background first."""
    deltas: Tensor
    """[R, 1 + K, 4] with background first, or [R, 1, 4] if they are class-agnostic."""


class BoxHead(nn.Module):
    def __init__(self, model: ModelSpec, channels: int, backbone_channels: int, class_count: int) -> None:
        super().__init__()
        spec = model.two_stage.box_head
        self.spec = spec
        self.class_count = class_count
        width = spec.width
        self.convolutions: nn.Module = nn.Sequential()
        self.grid: nn.Linear | None = None
        if spec.kind == "residual":
            if model.neck.kind != "none" or max(model.backbone.layers) != 3:
                raise SettingError(
                    "head.box_head.kind: residual needs neck.kind=none and backbone.layers=[3]"
                )
            from frcnn.model.backbones.timm_models import resnet_top

            self.convolutions, width = resnet_top(model.backbone)
        else:
            if spec.kind == "convolutional":
                self.convolutions = conv_relu_stack(channels, _CONVOLUTIONS)
            self.grid = _bounded_linear(channels * model.two_stage.pooler.output_size**2, width)
        # The neck is narrow to be fast. This path gives the head all that the backbone knows of a class.
        self.summary = nn.Linear(backbone_channels, width) if spec.reads_backbone else None
        self.hidden = nn.Sequential(nn.ReLU())
        if spec.kind == "mlp_norm":
            self.hidden = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        elif spec.kind == "mlp":
            self.hidden.extend([nn.Linear(width, width), nn.ReLU()])
        self.classifier = _bounded_linear(width, 1 + class_count + spec.spare_logits)
        self.regressor = _bounded_linear(width, 4 * (1 + class_count) if spec.class_specific_boxes else 4)
        init_normal(self.classifier, 0.01)
        init_normal(self.regressor, 0.001 if spec.class_specific_boxes else 0.01)

    def forward(
        self, pooled: Tensor, summaries: Tensor | None, generator: torch.Generator | None = None
    ) -> BoxOutputs:
        """The outputs for [R, size, size, C] features. A generator turns dropout on."""
        x = self.features(pooled, summaries, generator)
        deltas = self.regressor(x).float().unflatten(1, (self.regressor.out_features // 4, 4))
        return BoxOutputs(self.classifier(x).float(), deltas)

    def features(
        self, pooled: Tensor, summaries: Tensor | None, generator: torch.Generator | None = None
    ) -> Tensor:
        """The [R, width] outputs of the last hidden layer."""
        x = self.convolutions(pooled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # by way of [R, C, size, size]
        x = self.grid(x.flatten(1)) if self.grid else x.mean(dim=(1, 2))
        if self.summary and summaries is not None:
            x = x + self.summary(summaries.flatten(1))
        for layer in self.hidden:
            x = layer(x)
            if isinstance(layer, nn.ReLU | nn.GELU):
                x = dropout(x, self.spec.dropout, generator)
        return x

    def losses(self, outputs: BoxOutputs, sampled: SampledRois, targets: Sequence[Target[Tensor]]) -> Losses:
        logits = outputs.logits
        classes = sampled.classes
        positives = sampled.positives
        if any(target.unverified is not None for target in targets):
            # What has no label may be of a class that nobody looked for, which then leaves the softmax.
            all_verified = torch.zeros(self.class_count, dtype=torch.bool, device=logits.device)
            masks = [all_verified if target.unverified is None else target.unverified for target in targets]
            unverified = F.pad(torch.stack(masks), (1, self.spec.spare_logits))
            logits = logits.masked_fill(unverified[sampled.rois.images] & (classes == 0)[:, None], -torch.inf)
        deltas = self._deltas_of_positives(outputs, sampled)
        loss = self.spec.box_loss
        references = sampled.rois.boxes[positives].detach()
        errors = box_regression_losses(deltas, references, sampled.true_boxes, loss, DELTA_WEIGHTS)
        is_positive = sampled.objects >= 0
        count = (classes != IGNORED).sum().clamp(min=1)
        box_count = is_positive.sum().clamp(min=1) if loss.per == "positive" else count
        return {
            "head_class": F.cross_entropy(logits, classes, ignore_index=IGNORED, reduction="sum") / count,
            "head_box": (errors * is_positive).sum() / box_count,
        }

    def regressed_positives(self, outputs: BoxOutputs, sampled: SampledRois) -> Rois:
        """The positives, each moved as its true class would have it."""
        positives = sampled.rois[sampled.positives]
        deltas = self._deltas_of_positives(outputs, sampled)
        return Rois(decode(deltas, positives.boxes, DELTA_WEIGHTS).nan_to_num(), positives.images)

    def _deltas_of_positives(self, outputs: BoxOutputs, sampled: SampledRois) -> Tensor:
        by_class = outputs.deltas.expand(-1, 1 + self.class_count, -1)
        return by_class[sampled.positives, sampled.classes[sampled.positives]]

    def scores(self, outputs: BoxOutputs) -> Tensor:
        """The [R, K] probabilities of the classes."""
        return outputs.logits.softmax(dim=1)[:, 1 : 1 + self.class_count]

    def boxes(self, outputs: BoxOutputs, references: Tensor) -> Tensor:
        """The regressed boxes: [R, K, 4], or [R, 1, 4] if they are class-agnostic."""
        deltas = outputs.deltas[:, 1:] if self.spec.class_specific_boxes else outputs.deltas
        return decode(deltas, references[:, None], DELTA_WEIGHTS).nan_to_num()

    def copy_classes(self, source: "BoxHead", source_labels: Mapping[int, int]) -> bool:
        def layout(head: BoxHead) -> tuple[str, int, int]:
            return head.spec.kind, head.classifier.in_features, head.regressor.in_features

        if layout(self) != layout(source):
            return False
        rows = with_background(source_labels)
        copy_outputs(self.classifier, source.classifier, rows)
        if self.spec.class_specific_boxes == source.spec.class_specific_boxes:
            box_rows = rows if self.spec.class_specific_boxes else {0: 0}
            copy_outputs(self.regressor, source.regressor, box_rows, width=4)
        return True


def with_background(source_labels: Mapping[int, int]) -> dict[int, int]:
    """The same pairs of labels, as rows of a softmax in which background comes first."""
    return {0: 0} | {label + 1: source_label + 1 for label, source_label in source_labels.items()}


def _bounded_linear(inputs: int, outputs: int) -> nn.Linear:
    if inputs * outputs > _MAX_WEIGHTS:
        raise SettingError(
            f"a layer of the box head would have {inputs * outputs:,} weights, and the limit is "
            f"{_MAX_WEIGHTS:,}; lower head.box_head.width, head.pooler.output_size or neck.channels"
        )
    return nn.Linear(inputs, outputs)
