"""The seam between the network and its head."""

import torch
import torch.nn.functional as F
from torch import nn

import frcnn
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.model import network
from frcnn.model.head import Head, ParameterGroups
from frcnn.model.suppression import select_detections
from shapes import SMALL_MODEL


class CentreHead(Head):
    """A one-stage head, with no anchors and no proposals: the cell at an object's centre gives its box."""

    def __init__(self, model, backbone, neck, class_count):
        super().__init__()
        self.stride, self.output = neck.strides[-1], nn.Conv2d(neck.channels, 4 + class_count, 3, padding=1)
        nn.init.constant_(self.output.bias[4:], -4)

    def forward(self, maps):
        outputs = self.output(maps.levels[-1]).permute(0, 2, 3, 1)
        y, x = torch.meshgrid(*map(torch.arange, outputs.shape[1:3]), indexing="ij")
        cells = torch.stack([x - 1, y - 1, x + 2, y + 2], dim=-1).to(outputs.device)
        return self.stride * (cells + outputs[..., :4]), outputs[..., 4:]

    def losses(self, maps, generator):
        boxes, logits = self(maps)
        wanted, errors = torch.zeros_like(logits), []
        for image, target in enumerate(maps.batch.targets):
            true = target.objects.boxes
            x, y = ((true[:, :2] + true[:, 2:]) / 2 / self.stride).long().T
            wanted[image, y, x, target.objects.labels] = 1
            errors.append((boxes[image, y, x] - true).abs().sum() / self.stride)
        classes = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        return {"centres": classes / len(boxes), "boxes": sum(errors) / len(boxes)}

    def predict(self, maps, selection):
        return [
            select_detections(
                boxes.view(-1, 1, 4).expand(-1, scores.shape[-1], -1), scores.flatten(0, 1), selection, 0.5
            )
            for boxes, scores in (
                (boxes, logits.sigmoid()) for boxes, logits in zip(*self(maps), strict=True)
            )
        ]

    def parameter_groups(self):
        return ParameterGroups.of_new_layers(self, [self.output])


def test_a_head_of_another_kind_trains_saves_and_detects_with_no_other_change(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(network.HEADS, TwoStageSpec, CentreHead)
    frcnn.train(shapes, tmp_path, preset="resnet18-fpn", epochs=8, settings=SMALL_MODEL, precision="float32")
    assert frcnn.evaluate(shapes, frcnn.load(tmp_path, precision="float32")).summary["AP50"] > 0.5
    assert '"centres"' in (tmp_path / "metrics.jsonl").read_text()
