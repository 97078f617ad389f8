"""The seams between the network, its head and the head's branches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import frcnn
from frcnn.config.changes import with_changes
from frcnn.config.presets import preset_named
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.inference.backend import Selection
from frcnn.model import network
from frcnn.model.boxes import area
from frcnn.model.head import Head, RoiBranch
from frcnn.model.suppression import select_detections
from networks import noise, target
from shapes import SMALL_DENSE_MODEL, SMALL_MODEL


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
        for image, truth in enumerate(maps.batch.targets):
            true = truth.objects.boxes
            x, y = ((true[:, :2] + true[:, 2:]) / 2 / self.stride).long().T
            wanted[image, y, x, truth.objects.labels] = 1
            errors.append((boxes[image, y, x] - true).abs().sum() / self.stride)
        classes = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        return {"centres": classes / len(boxes), "boxes": sum(errors) / len(boxes)}

    def predict_boxes(self, maps, selection):
        return [
            select_detections(
                boxes.view(-1, 1, 4).expand(-1, scores.shape[-1], -1), scores.flatten(0, 1), selection, 0.5
            )
            for boxes, scores in (
                (boxes, logits.sigmoid()) for boxes, logits in zip(*self(maps), strict=True)
            )
        ]

    def output_layers(self):
        return [self.output]


@pytest.mark.slow
def test_a_head_of_another_kind_trains_saves_and_detects_with_no_other_change(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(network.HEADS, TwoStageSpec, CentreHead)
    frcnn.train(shapes, tmp_path, preset="resnet18-fpn", epochs=8, settings=SMALL_MODEL, precision="float32")
    assert frcnn.evaluate(shapes, frcnn.load(tmp_path, precision="float32")).summary["AP50"] > 0.5
    assert '"centres"' in (tmp_path / "metrics.jsonl").read_text()


class AreaBranch(RoiBranch):
    """Learns the logarithm of a box's area, and gives it in the place of the score."""

    def __init__(self):
        super().__init__()
        self.output = nn.Linear(4, 1)

    def losses(self, maps, positives, generator):
        boxes = positives.regressed.boxes.detach()
        return {"area": (self.output(boxes)[:, 0] - area(boxes).log()).abs().sum()}

    def predict(self, maps, found, selection):
        return [replace(one, scores=self.output(one.boxes)[:, 0]) for one in found]

    def output_layers(self):
        return [self.output]


@pytest.mark.parametrize(("preset", "small"), [("resnet18-fpn", SMALL_MODEL), ("fast", SMALL_DENSE_MODEL)])
def test_a_branch_of_another_kind_learns_and_predicts_on_either_head(preset, small):
    model = network.Network(with_changes(preset_named(preset), small).model, ["a"])
    model.head.add_branches({"areas": (branch := AreaBranch())})
    model.losses(noise(64, 64, target([[8, 8, 56, 56]])), torch.Generator())["area"].backward()
    assert branch.output.weight.grad.any()
    assert branch.output.weight in set(model.parameter_groups().other)
    assert "head.areas.output.weight" in model.state_dict()
    (found,) = model.predict(noise(64, 64), Selection(0, max_detections=3))
    assert found.scores.tolist() == pytest.approx(branch.output(found.boxes)[:, 0].tolist())
